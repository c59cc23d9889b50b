// The skill page, with its About, Try it, Versions and Suggestions tabs.

import {
  renderBadge,
  renderBreadcrumbs,
  renderCard,
  renderHeading,
  renderLinkTabs,
  renderProperties,
  renderSkillIcon,
  renderSkillLink,
  renderTable,
} from "../components/common.js";
import { renderGraph } from "../components/graph.js";
import { renderSchemaTable } from "../components/schema.js";
import { renderText } from "../components/value-viewer.js";
import { encodePath, getJson, ignoreClientError } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { formatDuration, formatNumber, formatPercent } from "../lib/format.js";
import { buildLink, getRoute } from "../lib/router.js";
import { renderVersionsTab } from "./skill-releases.js";
import { SkillRunForm } from "./skill-run-form.js";
import { renderSuggestionsTab } from "./skill-suggestions.js";

const TABS = new Map([
  ["", "About"],
  ["try", "Try it"],
  ["versions", "Versions"],
  ["learning", "Suggestions"],
]);
const getActiveTab = () => (TABS.has(getRoute().query.tab) ? getRoute().query.tab : "");

export function createSkillPage(reference) {
  const getResource = (resource) => getJson(encodePath`skills/${reference}/${resource}`);
  let versionData = null; // Immutable for a digest, so it is loaded once.
  let runForm = null;
  return {
    title: reference,
    getPollIntervalMs: () => 5000,
    stop: () => runForm?.stop(),
    async load() {
      const [skill, history, suggestions, pins] = await Promise.all([
        getJson(encodePath`skills/${reference}`),
        getResource("history"),
        getActiveTab() === "learning" ? getJson("suggestions", { skill: reference }) : [],
        getActiveTab() === "versions" ? getResource("pins") : [],
      ]);
      if (versionData?.digest !== skill.digest) {
        const [instructions, definition, control] = await Promise.all([
          ignoreClientError(getResource("instructions")),
          skill.flow && getResource("graph"),
          getResource("control"),
        ]);
        versionData = { digest: skill.digest, instructions, definition, control };
      }
      return { ...versionData, skill, history, pins, suggestion: suggestions[0] };
    },
    render(data) {
      const {
        skill,
        history: { canary },
      } = data;
      const tabs = [...TABS].filter(([name]) => name !== "try" || skill.kind !== "instructions");
      const renderRunTab = () => {
        runForm ??= new SkillRunForm(reference);
        return runForm.render(skill);
      };
      const renderersByTab = {
        "": renderAboutTab,
        try: renderRunTab,
        versions: renderVersionsTab,
        learning: renderSuggestionsTab,
      };
      return [
        renderBreadcrumbs(
          ["Catalog", buildLink(["catalog"])],
          [skill.domain, buildLink(["catalog"], { domain: skill.domain })],
        ),
        renderHeading(
          [renderSkillIcon(skill), skill.name],
          [
            renderBadge(skill.version),
            renderBadge(skill.kind),
            skill.confirm && renderBadge("needs approval", "waiting"),
            canary && renderBadge(`canary ${canary.version} at ${formatNumber(canary.percent)}%`, "waiting"),
          ],
          h("a.button", { href: buildLink(["jobs"], { skill: skill.name }) }, "See its jobs"),
        ),
        h("p.lead", skill.description),
        renderLinkTabs(
          "nav.tabs",
          "About this skill",
          tabs.map(([name, label]) => [
            label,
            buildLink(["catalog", reference], { tab: name }),
            name === getActiveTab(),
          ]),
        ),
        h(".stack", { key: getActiveTab() }, renderersByTab[getActiveTab()](data)),
      ];
    },
  };
}

function renderAboutTab({ skill, history, instructions, definition }) {
  const errors = Object.entries(skill.errors).map(([code, meaning]) => [code, h("code", code), meaning]);
  return h(
    ".columns.wide",
    h(
      ".stack",
      definition && renderCard("Steps", renderGraph(definition)),
      renderCard("Input", renderSchemaTable(skill.input)),
      renderCard("Output", renderSchemaTable(skill.output)),
      errors.length > 0 && renderCard("Errors", renderTable(["Code", "Meaning"], errors)),
      instructions?.trim() && renderCard("Instructions", renderText(instructions.trim(), "instructions.md")),
    ),
    h(
      ".stack",
      renderUsage(history.versions.find(({ version }) => version === skill.version)?.runs),
      renderDetails(skill),
    ),
  );
}

function renderUsage(runs) {
  return (
    runs?.calls > 0 &&
    renderCard(
      "This version",
      renderProperties([
        ["Calls", formatNumber(runs.calls)],
        ["Success", formatPercent(runs.success, runs.success + runs.error)],
        ["Median", formatDuration(runs.p50_s)],
        ["p95", formatDuration(runs.p95_s)],
      ]),
    )
  );
}

function renderDetails(skill) {
  const renderLines = (items) => items.filter(Boolean).map((item) => h("p", item));
  const limits = Object.entries(skill.limits).filter(([, limit]) => limit != null);
  return renderCard(
    "Details",
    renderProperties([
      ["Domain", skill.domain],
      ["Tags", skill.tags.join(", ")],
      ["Aliases", skill.aliases.join(", ")],
      [
        "Use it for",
        renderLines(skill.examples.map((example) => example.query ?? (typeof example === "string" && example))),
      ],
      ["Not for", renderLines(skill.not_for)],
      ["Hints", renderLines(skill.hints)],
      ["Calls", renderLines(skill.calls.map((name) => (name.includes("*") ? name : renderSkillLink(name))))],
      ["Scripts", renderLines(skill.scripts)],
      ["Dependencies", skill.dependencies.join(", ")],
      ["Network", skill.network.join(", ")],
      ["Secrets", skill.secrets.join(", ")],
      ["Retries", skill.at_most_once ? "It never runs twice" : skill.retries],
      ["Rate", skill.rate],
      ["Concurrency", skill.concurrency],
      ["Limits", !skill.flow && renderLines(limits.map(([name, limit]) => h("code", `${name}: ${limit}`)))],
      ["Digest", h("code", skill.digest.slice(0, 12))],
    ]),
  );
}
