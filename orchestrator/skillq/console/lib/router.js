// Hash routing. URLs have the form #/section/name?query.

export function getRoute() {
  const [, path, query] = /^#?([^?]*)\??(.*)$/s.exec(location.hash);
  const parts = path.split("/").filter(Boolean).map(decodeSegment);
  return { parts, query: Object.fromEntries(new URLSearchParams(query)) };
}

function decodeSegment(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

/** Returns "?name=value…" for the non-empty values of `query`, or "" if there are none. */
export function buildQueryString(query = {}) {
  const text = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== "")));
  return text && `?${text}`;
}

export const buildLink = (parts, query) => `#/${parts.map(encodeURIComponent).join("/")}${buildQueryString(query)}`;

/** Returns a link to the current page with `changes` merged into its query string. */
export const buildCurrentLink = (changes) => buildLink(getRoute().parts, { ...getRoute().query, ...changes });

export function navigateTo(href) {
  location.hash = href;
}

/** Navigates to `href` without adding a history entry. */
export function replaceLocation(href) {
  history.replaceState(null, "", href);
  dispatchEvent(new Event("hashchange"));
}
