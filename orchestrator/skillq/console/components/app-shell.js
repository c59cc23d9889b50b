// The layout around every page: navigation with job counts, the account menu and the outage banner.
import { h } from "../lib/dom.js";
import { formatCompact } from "../lib/format.js";
import { isServerUnavailable } from "../lib/poller.js";
import { buildLink, getRoute } from "../lib/router.js";
import { getFlowerUrl, session, signOut } from "../lib/session.js";
import { getOppositeTheme, switchTheme } from "../lib/theme.js";
import { renderBrand, renderExternalLink, renderIconButton } from "./common.js";
import { renderDialog, renderToasts } from "./dialog.js";
import { renderIcon } from "./icons.js";

const STATUSES = ["queued", "running", "scheduled", "error"];
const focusMain = (main) => main.focus({ preventScroll: true });

export function renderAppShell(path, overview, content) {
  return h(
    ".shell",
    { key: "shell" },
    h("button.skip", { onclick: () => focusMain(document.querySelector("main")) }, "Skip to the content"),
    h("header.side", h("a.home", { href: buildLink([]) }, renderBrand()), renderNavigation(overview), renderAccount()),
    h(
      ".stage",
      h(
        ".outage",
        { role: "alert" },
        isServerUnavailable() &&
          h("p", renderIcon("warning"), "The server is unavailable, so this page may be out of date. Trying again…"),
      ),
      h("main", { key: path, tabindex: -1, afterMount: focusMain }, content),
    ),
    renderDialog(),
    renderToasts(),
  );
}

function renderNavigation(overview) {
  const section = getRoute().parts[0] ?? "overview";
  const jobs = overview?.jobs ?? {};
  const unservedCount = overview?.domains.filter((domain) => domain.depth && !domain.workers).length;
  const renderItem = (name, label, count, countLabel, tone) =>
    h(
      "a",
      { href: buildLink(name === "overview" ? [] : [name]), "aria-current": section === name ? "page" : null },
      renderIcon(name),
      h("span", label),
      count > 0 &&
        h(
          "span.nav-count",
          { class: tone, title: countLabel },
          formatCompact(count),
          h("span.visually-hidden", ` ${countLabel}`),
        ),
    );
  return h(
    "nav",
    { "aria-label": "Main" },
    renderItem("overview", "Overview", unservedCount, "without a worker", "error"),
    renderItem("catalog", "Catalog"),
    renderItem("jobs", "Jobs"),
    h(
      ".statuses",
      STATUSES.map((status) =>
        h(
          "a",
          { href: buildLink(["jobs"], { status }) },
          h("span.dot", { class: status }),
          h("span", status),
          h("span.amount", overview && formatCompact(jobs[status])),
        ),
      ),
    ),
    renderItem("approvals", "Approvals", overview?.approvals, "waiting", "waiting"),
    session.me && getFlowerUrl() && renderExternalLink(getFlowerUrl(), "Flower"),
  );
}

function renderAccount() {
  const { me } = session;
  return h(
    ".account",
    h(".who", h("strong", me?.project), h("small", me && (me.rights.join(", ") || "runs jobs"))),
    renderIconButton(getOppositeTheme(), `Switch to ${getOppositeTheme()}`, switchTheme),
    renderIconButton("leave", "Sign out", () => signOut()),
  );
}
