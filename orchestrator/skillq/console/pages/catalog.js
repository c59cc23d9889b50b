// The catalog page: paginated browsing and search of published skills.

import {
  renderBadge,
  renderCommand,
  renderEmptyState,
  renderHeading,
  renderPager,
  renderSelect,
  renderSkillIcon,
} from "../components/common.js";
import { renderIcon } from "../components/icons.js";
import { getJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { formatCount, formatNumber, sumValues } from "../lib/format.js";
import { buildCurrentLink, buildLink, getRoute, navigateTo, replaceLocation } from "../lib/router.js";

const PAGE_SIZE = 48;
const SEARCH_DEBOUNCE_MS = 150;

export function createCatalogPage() {
  let timer = null;
  let pendingQuery = null; // The search text that is not yet in the URL.
  function handleSearchInput({ target }) {
    pendingQuery = target.value;
    clearTimeout(timer);
    timer = setTimeout(() => {
      replaceLocation(buildCurrentLink({ q: pendingQuery, offset: null }));
      pendingQuery = null;
    }, SEARCH_DEBOUNCE_MS);
  }
  return {
    title: "Catalog",
    getPollIntervalMs: () => 15_000,
    stop: () => clearTimeout(timer),
    async load() {
      const { q, domain } = getRoute().query;
      const offset = Math.max(parseInt(getRoute().query.offset, 10) || 0, 0);
      return { offset, ...(await getJson("catalog", { q, domain, offset, limit: PAGE_SIZE })) };
    },
    render(catalogPage) {
      const { q = "", domain = "" } = getRoute().query;
      const skillCount = sumValues(Object.values(catalogPage.domains));
      const domains = Object.entries(catalogPage.domains).sort(([a], [b]) => a.localeCompare(b));
      const handleDomainChange = ({ target }) => navigateTo(buildCurrentLink({ domain: target.value, offset: null }));
      const placeholder = "Search by name, or say what you need";
      return [
        renderHeading("Catalog", `${formatCount(skillCount, "skill")} in ${formatCount(domains.length, "domain")}`),
        h(
          ".toolbar",
          { role: "search" },
          h(
            ".search",
            renderIcon("search"),
            h("input", {
              type: "search",
              value: pendingQuery ?? q,
              placeholder,
              "aria-label": "Search skills",
              oninput: handleSearchInput,
            }),
          ),
          renderSelect({ value: domain, "aria-label": "Domain", onchange: handleDomainChange }, [
            ["", "All domains"],
            ...domains.map(([name, count]) => [name, `${name} (${formatNumber(count)})`]),
          ]),
        ),
        catalogPage.skills.length ? renderResults(catalogPage) : h(".card", renderNoSkills(skillCount)),
      ];
    },
  };
}

function renderNoSkills(skillCount) {
  const resetLink = h("a", { href: buildLink(["catalog"]) }, "Show every skill");
  if (skillCount)
    return renderEmptyState("search", "No skill matches", "Try other words, or another domain.", resetLink);
  return renderEmptyState(
    "catalog",
    "The catalog is empty",
    "Publish the starter skills, or a directory of your own.",
    renderCommand("skillq publish starters"),
  );
}

function renderResults({ skills, total, offset }) {
  const end = offset + skills.length;
  return [
    h("ul.skills", { key: offset, afterMount: () => scrollTo(0, 0) }, skills.map(renderSkillCard)),
    renderPager(
      `${formatNumber(offset + 1)}–${formatNumber(end)} of ${formatNumber(total)}`,
      ["Previous", offset > 0 && buildCurrentLink({ offset: Math.max(offset - PAGE_SIZE, 0) || null })],
      ["Next", end < total && buildCurrentLink({ offset: end })],
    ),
  ];
}

function renderSkillCard(skill) {
  return h(
    "li",
    { key: skill.name },
    h(
      "a.card",
      { href: buildLink(["catalog", skill.name]) },
      h("header", renderSkillIcon(skill), h("div", h("h2", skill.name), h("small", skill.version))),
      h("p", skill.description),
      h(
        ".about",
        renderBadge(skill.domain),
        renderBadge(skill.kind, skill.kind === "workflow" && "queued"),
        skill.canary_percent != null && renderBadge(`canary ${formatNumber(skill.canary_percent)}%`, "waiting"),
      ),
    ),
  );
}
