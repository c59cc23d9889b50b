// The signed-in session. The token is in sessionStorage, so it is discarded when the tab closes.
import { scheduleRender } from "./dom.js";

const STORAGE_KEY = "skillq.token";

export const session = { token: sessionStorage.getItem(STORAGE_KEY), me: null, notice: "" };

export function signIn(token) {
  sessionStorage.setItem(STORAGE_KEY, token);
  Object.assign(session, { token, me: null, notice: "" });
  dispatchEvent(new Event("sessionchange"));
}

export function signOut(notice = "") {
  sessionStorage.removeItem(STORAGE_KEY);
  Object.assign(session, { token: null, me: null, notice });
  dispatchEvent(new Event("sessionchange"));
  scheduleRender();
}

// A page in the back/forward cache keeps its variables, while a later page of the tab can sign out or change the token.
addEventListener("pagehide", () => (document.body.style.visibility = "hidden"));
addEventListener("pageshow", () => {
  const token = sessionStorage.getItem(STORAGE_KEY);
  if (token !== session.token) token ? signIn(token) : signOut();
  document.body.style.visibility = "";
});

export const hasRight = (right) => session.me.rights.some((granted) => granted === right || granted === "admin");

/** Returns the URL of `path` in Flower, or null unless an http or https Flower URL is configured. */
export function getFlowerUrl(path = "") {
  return /^https?:\/\//i.test(session.me.flower_url) ? session.me.flower_url + path : null;
}
