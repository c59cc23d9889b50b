// Entry point: selects the page for the current URL and polls its data.
//
// A page factory takes the last URL segment and returns {title, load, getPollIntervalMs, render}. Optional members are
// `stop`, and `renderPlaceholder`, which is used until the first load ends. `load` and `getPollIntervalMs` are passed to
// a Poller. A page object lives until the URL path changes; a change of the query string only reloads its data.

import { renderAppShell } from "./components/app-shell.js";
import { renderEmptyState, renderError } from "./components/common.js";
import { closeDialog, showToast } from "./components/dialog.js";
import { getJson } from "./lib/api.js";
import { guardClicks } from "./lib/click-guard.js";
import { escapeInvisible, h, mountApp, scheduleRender } from "./lib/dom.js";
import { Poller } from "./lib/poller.js";
import { buildLink, getRoute } from "./lib/router.js";
import { session, signIn } from "./lib/session.js";
import { applyTheme } from "./lib/theme.js";
import { createApprovalsPage } from "./pages/approvals.js";
import { createCatalogPage } from "./pages/catalog.js";
import { createJobPage } from "./pages/job.js";
import { createJobsPage } from "./pages/jobs.js";
import { createOverviewPage } from "./pages/overview.js";
import { renderSignIn } from "./pages/sign-in.js";
import { createSkillPage } from "./pages/skill.js";
import { createTracePage } from "./pages/trace.js";

const PAGES = new Map([
  ["", createOverviewPage],
  ["catalog", createCatalogPage],
  ["catalog/*", createSkillPage],
  ["jobs", createJobsPage],
  ["jobs/*", createJobPage],
  ["traces/*", createTracePage],
  ["approvals", createApprovalsPage],
]);
const COUNTS_POLL_INTERVAL_MS = 3000;

let countsPoller = null;
let currentRoute = null;

function createNotFoundPage() {
  const renderPage = () =>
    renderEmptyState("search", "There is no such page", h("a", { href: buildLink([]) }, "Go to the overview"));
  return { title: "Not found", load: async () => true, render: renderPage };
}

function handleNavigation() {
  const tokenMatch = /^#token=([^&]*)/.exec(location.hash);
  if (tokenMatch) {
    history.replaceState(null, "", buildLink([]));
    return signIn(tokenMatch[1]);
  }
  const { parts } = getRoute();
  if (currentRoute?.path === buildLink(parts)) {
    currentRoute.poller.refresh();
    return scheduleRender();
  }
  leavePage();
  if (session.token) {
    const page = (PAGES.get(parts.map((part, index) => (index ? "*" : part)).join("/")) ?? createNotFoundPage)(
      parts[1],
    );
    currentRoute = {
      path: buildLink(parts),
      page,
      poller: new Poller((isCurrent) => loadPage(page, isCurrent), page.getPollIntervalMs),
    };
  }
  document.title = currentRoute ? `${escapeInvisible(currentRoute.page.title)} · skillq` : "Sign in · skillq";
  scrollTo(0, 0);
  scheduleRender();
}

async function loadPage(page, isCurrent) {
  if (!session.me) {
    const me = await getJson("me");
    if (!isCurrent()) return null;
    session.me = me;
    scheduleRender();
  }
  return page.load(isCurrent);
}

function leavePage() {
  closeDialog();
  currentRoute?.poller.stop();
  currentRoute?.page.stop?.();
  currentRoute = null;
}

function restartApp() {
  leavePage();
  countsPoller?.stop();
  countsPoller = session.token
    ? new Poller(
        () => getJson("overview", { pulses: 1 }),
        () => COUNTS_POLL_INTERVAL_MS,
      )
    : null;
  handleNavigation();
}

/** Calls `renderPage` and renders its exception as an error, so that the navigation still works. */
function renderSafely(renderPage) {
  try {
    return renderPage();
  } catch (error) {
    reportError(error);
    return renderError({ message: `The console cannot show this page: ${error.message}` });
  }
}

function renderContent({ page, poller: { data, error } }) {
  const isRejected = error && !error.isUnavailable;
  if (data) return [isRejected && renderError(error), renderSafely(() => page.render(data))];
  if (page.renderPlaceholder && session.me) return [isRejected && renderError(error), page.renderPlaceholder()];
  if (isRejected)
    return renderEmptyState("search", error.message, h("a", { href: buildLink([]) }, "Go to the overview"));
  return h("p.loading", { role: "status" }, "Loading…");
}

applyTheme();
guardClicks(() =>
  showToast("That button moved under the pointer, so the click was ignored. Check it and click again.", "waiting"),
);
addEventListener("hashchange", handleNavigation);
addEventListener("sessionchange", restartApp);
restartApp();
mountApp(document.getElementById("app"), () =>
  currentRoute ? renderAppShell(currentRoute.path, countsPoller.data, renderContent(currentRoute)) : renderSignIn(),
);
