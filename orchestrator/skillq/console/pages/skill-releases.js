// A skill's Versions tab: the canary, statistics for each version, pins and release history.

import { renderMeter } from "../components/chart.js";
import { renderBadge, renderCard, renderMutedText, renderTable, renderTime } from "../components/common.js";
import { openDialog, renderReasonField, showToast } from "../components/dialog.js";
import { encodePath, postJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { formatDuration, formatNumber, formatPercent } from "../lib/format.js";
import { buildLink } from "../lib/router.js";

const TONES = { latest: "success", promoted: "success", canary: "waiting", widened: "waiting", "rolled back": "error" };
const formatSuccessRate = (runs) => formatPercent(runs.success, runs.success + runs.error);

export function renderVersionsTab({ history, control, pins = [] }) {
  const { name, canary, versions, events } = history;
  const latest = versions.find(({ state }) => state === "latest")?.version;
  const permissionProps = { disabled: !control.may_release, title: control.obstacle || null };
  const canRollBack = !canary && versions.some(({ state }) => state === "available");
  const renderRollBackButton = (version) =>
    h("button", { ...permissionProps, onclick: () => confirmRollBack(name, version, pins) }, "Roll back");
  const promoteButton = h(
    "button.primary",
    { ...permissionProps, onclick: () => confirmPromote(name, canary.version, pins) },
    "Promote",
  );
  const permissionNote =
    !control.may_release && renderMutedText(`${control.obstacle} The operator can do it from the command line.`);
  return [
    canary &&
      renderCard(
        ["Canary", renderRollBackButton(canary.version), promoteButton],
        renderCanary(name, canary, latest),
        permissionNote,
      ),
    renderCard(
      ["Versions", canRollBack && renderRollBackButton(latest)],
      renderVersionTable(name, versions),
      canRollBack && permissionNote,
    ),
    pins.length > 0 && renderCard("Pins", renderPins(pins)),
    renderCard(
      "History",
      events.length ? h("ol.events", events.map(renderEvent)) : renderMutedText("Nothing is recorded."),
    ),
  ];
}

function confirmPromote(name, version, pins) {
  const promoteVersion = async () => reportRelease(await postJson(encodePath`skills/${`${name}@${version}`}/promote`));
  const fields = renderPins(pins.filter((pin) => pin.version !== version));
  openDialog({
    title: `Promote ${version}?`,
    text: "It gets every call that is not pinned.",
    fields,
    action: "Promote",
    run: promoteVersion,
  });
}

function confirmRollBack(name, expect, pins) {
  const rollBackVersion = async ({ reason }) =>
    reportRelease(await postJson(encodePath`skills/${name}/rollback`, { reason, expect }));
  const text = "From now on it gets only the calls that are pinned to it.";
  const fields = [renderPins(pins.filter((pin) => pin.version === expect)), renderReasonField()];
  openDialog({ title: `Roll back ${expect}?`, text, fields, action: "Roll back", danger: true, run: rollBackVersion });
}

function reportRelease({ version, warnings }) {
  if (warnings.length) showToast(`${version} is now the latest. ${warnings.join(" ")}`, "waiting");
  else showToast(`Calls now go to ${version}.`);
}

function renderPins(pins) {
  const rows = pins.map(({ holder, pin, version }, index) => [index, holder, h("code", pin), version]);
  return rows.length > 0 && renderTable(["Pinned by", "Pin", "Runs"], rows);
}

function renderCounts(counts, buildHref) {
  const entries = Object.entries(counts).map(([name, count]) =>
    h(buildHref ? "a.badge" : "span.badge", { href: buildHref?.(name) }, `${name} ${formatNumber(count)}`),
  );
  return entries.length ? h(".about", entries) : h("span.muted", "–");
}

const renderErrorCodes = (skill, runs) => renderCounts(runs.codes, (code) => buildLink(["jobs"], { skill, code }));

function renderCanary(name, canary, latest) {
  const renderRow = (version, state, runs) => [
    state,
    [h("strong", version), " ", renderBadge(state, TONES[state])],
    formatNumber(runs.calls),
    formatSuccessRate(runs),
    formatDuration(runs.p50_s),
    formatDuration(runs.p95_s),
    renderErrorCodes(name, runs),
  ];
  return [
    h(
      ".progress",
      renderMeter(canary.percent / 100, "waiting"),
      renderMutedText(
        `${canary.version} gets ${formatNumber(canary.percent)}% of the calls. This stage began `,
        renderTime(canary.since),
        ", and these are its figures.",
      ),
    ),
    renderTable(
      ["Version", ">Calls", ">Success", ">Median", ">p95", "Errors"],
      [renderRow(canary.version, "canary", canary.new), renderRow(latest, "latest", canary.old)],
    ),
  ];
}

function renderVersionTable(name, versions) {
  const columns = ["Version", ">Calls", ">Success", ">Median", ">p95", ">p99", ">Rounds", "Errors", "Refused fields"];
  const renderVersionLabel = (version, state) =>
    state === "gone"
      ? h("strong", version)
      : h("a.strong", { href: buildLink(["catalog", `${name}@${version}`]) }, version);
  return renderTable(
    columns,
    versions.map(({ version, state, runs }) => [
      version,
      [renderVersionLabel(version, state), " ", renderBadge(state, TONES[state])],
      formatNumber(runs.calls),
      formatSuccessRate(runs),
      ...[runs.p50_s, runs.p95_s, runs.p99_s].map(formatDuration),
      runs.rounds ?? "–",
      renderErrorCodes(name, runs),
      renderCounts(runs.invalid_fields),
    ]),
  );
}

function renderEvent({ at, event: eventName, version, by, detail, changes }) {
  return h(
    "li",
    { key: `${at} ${eventName}` },
    h("span.dot", { class: TONES[eventName] }),
    h(
      "div",
      h("p", h("strong", version), ` ${eventName} `, h("small", by && `by ${by} · `, renderTime(at))),
      detail && renderMutedText(detail),
      changes.map((change) =>
        h(
          "p.change",
          change.breaking && renderBadge("breaking", "error"),
          " ",
          h("code", change.where),
          ` ${change.what}`,
        ),
      ),
    ),
  );
}
