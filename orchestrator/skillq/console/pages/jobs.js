// The job list page. Its filters and pagination cursor are in the URL.

import {
  renderCallout,
  renderEmptyState,
  renderHeading,
  renderJobLink,
  renderLinkTabs,
  renderPager,
  renderSelect,
} from "../components/common.js";
import { renderLabelledField } from "../components/dialog.js";
import { findJobs, renderJobTable } from "../components/job-list.js";
import { h, scheduleRender } from "../lib/dom.js";
import { formatCount, formatDateTime } from "../lib/format.js";
import { refreshAll } from "../lib/poller.js";
import { buildCurrentLink, buildLink, getRoute, navigateTo } from "../lib/router.js";
import { hasRight } from "../lib/session.js";

const PAGE_SIZE = 50;
const STATUSES = ["queued", "running", "waiting", "scheduled", "success", "error", "cancelled"];
const EXACT_FILTERS = ["status", "skill", "domain", "code", "project", "parent"];
const PERIODS = [
  ["", "Any time"],
  ["900", "15 minutes"],
  ["3600", "1 hour"],
  ["86400", "1 day"],
  ["604800", "7 days"],
];
const SUBTITLE = "Latest change first. The list holds still while you point at it.";

export function createJobsPage() {
  let activeSearch = null; // The partial result of a search that needs several requests.
  let isPaused = false;
  let lastSearch = null;
  return {
    title: "Jobs",
    // A multi-request search repeats only on demand, and older pages change less often.
    getPollIntervalMs: (search) => !isPaused && search.requestCount === 1 && (getRoute().query.cursor ? 15_000 : 3000),
    async load(isCurrent) {
      const address = location.hash;
      if (lastSearch?.address === address && lastSearch.requestCount === 1 && isInUse()) return lastSearch;
      const shouldContinue = (search) => {
        if (isCurrent()) activeSearch = search;
        scheduleRender();
        return isCurrent() && !search.isStopped;
      };
      activeSearch = null;
      try {
        const search = await findJobs(buildApiQuery(getRoute().query), PAGE_SIZE, shouldContinue);
        lastSearch = { ...search, address };
        return lastSearch;
      } finally {
        if (isCurrent()) activeSearch = null;
      }
    },
    renderPlaceholder: () => renderPage(null),
    render: renderPage,
  };

  function renderPage(loaded) {
    const { query } = getRoute();
    const search = activeSearch ?? (loaded?.address === location.hash ? loaded : null);
    const togglePause = () => {
      isPaused = !isPaused;
      refreshAll();
    };
    return [
      renderHeading(
        "Jobs",
        query.parent ? ["The children of ", renderJobLink(query.parent)] : SUBTITLE,
        loaded?.requestCount > 1
          ? h("button", { onclick: refreshAll }, "Search again")
          : h("button", { onclick: togglePause }, isPaused ? "Resume updates" : "Pause updates"),
      ),
      renderLinkTabs(
        "nav.tabs",
        "Status",
        ["", ...STATUSES].map((status) => [
          status || "all",
          buildCurrentLink({ status, cursor: null }),
          status === (query.status ?? ""),
        ]),
      ),
      renderFilters(query),
      activeSearch &&
        h(
          "div",
          { role: "status" },
          renderCallout(
            "running",
            "Few jobs match, so the search goes on…",
            h("span", `It has looked back to ${formatDateTime(activeSearch.cursor / 1000)}.`),
            h("button.small", { onclick: () => (activeSearch.isStopped = true) }, "Stop"),
          ),
        ),
      search &&
        (search.jobs.length
          ? h(".card.flush", renderJobTable(search.jobs))
          : !activeSearch && renderNoJobs(query, search)),
      search &&
        !activeSearch &&
        renderPager(
          search.jobs.length > 0 && formatCount(search.jobs.length, "job"),
          ["Latest", query.cursor && buildCurrentLink({ cursor: null })],
          ["Older", search.cursor && buildCurrentLink({ cursor: search.cursor })],
        ),
    ];
  }
}

/** Returns whether the table is hovered, focused or has selected text. Its rows must not move then. */
function isInUse() {
  const list = document.querySelector("main table");
  const selection = getSelection();
  const isHovered = list?.matches(":hover") && matchMedia("(hover: hover)").matches;
  return isHovered || list?.matches(":focus-within") || (list?.contains(selection.anchorNode) && String(selection));
}

function buildApiQuery(query) {
  const formatTimestamp = (milliseconds) => new Date(milliseconds).toJSON(); // Null for an invalid date.
  const end = query.until ? Date.parse(query.until) : Date.now();
  return {
    ...Object.fromEntries([...EXACT_FILTERS, "cursor"].map((name) => [name, query[name]])),
    since: query.within && formatTimestamp(end - query.within * 1000),
    until: query.until && formatTimestamp(end),
  };
}

const isFiltered = (query) => [...EXACT_FILTERS, "within", "until"].some((name) => query[name]);

function renderFilters(query) {
  const applyFilters = ({ currentTarget: form }) =>
    navigateTo(
      buildCurrentLink({
        ...Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()])),
        cursor: null,
      }),
    );
  const renderInput = (name, props) => h("input", { name, value: query[name] ?? "", spellcheck: "false", ...props });
  return h(
    "form.filters",
    { role: "search", onsubmit: applyFilters, onchange: applyFilters },
    renderLabelledField("Skill", renderInput("skill", { placeholder: "Any" })),
    renderLabelledField("Domain", renderInput("domain", { placeholder: "Any" })),
    renderLabelledField("Error code", renderInput("code", { placeholder: "Any" })),
    hasRight("admin") && renderLabelledField("Project", renderInput("project", { placeholder: "Any" })),
    renderLabelledField("Within", renderSelect({ name: "within", value: query.within ?? "" }, PERIODS)),
    renderLabelledField("Before", renderInput("until", { type: "datetime-local" })),
    h(".actions", h("button", "Filter"), isFiltered(query) && h("a.button", { href: buildLink(["jobs"]) }, "Clear")),
  );
}

function renderNoJobs(query, { cursor }) {
  const emptyState = cursor
    ? ["None found so far", "Choose Older to go on with the search."]
    : isFiltered(query) || query.cursor
      ? ["No job matches", "Names must be written out. Try fewer filters."]
      : ["No jobs yet", h("a", { href: buildLink(["catalog"]) }, "Choose a skill from the catalog and try it")];
  return h(".card", renderEmptyState("jobs", ...emptyState));
}
