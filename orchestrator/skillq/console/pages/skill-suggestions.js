// A skill's Suggestions tab: usage hints, the proposed change, and reports on applied changes.

import {
  renderBadge,
  renderCallout,
  renderCard,
  renderMutedText,
  renderProperties,
  renderTable,
  renderTime,
} from "../components/common.js";
import { openDialog, showToast } from "../components/dialog.js";
import { renderInlineValue } from "../components/value-viewer.js";
import { deleteResource, encodePath, postJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { formatPercent } from "../lib/format.js";
import { hasRight, session } from "../lib/session.js";

const TONES = { kept: "success", undone: "error", "on probation": "waiting" };

export function renderSuggestionsTab({ skill, suggestion }) {
  if (!suggestion) return renderMutedText("Loading…");
  const { flags, proposal, obstacle: blockedReason, changes } = suggestion;
  const tuningPath = encodePath`skills/${skill.name}/tuning`;
  const missingRightMessage = hasRight("publish") ? "" : "This takes a token that was created with --publish.";
  const hasProposal = Object.keys(proposal).length > 0;
  const confirmApply = () =>
    openDialog({
      title: "Apply this change?",
      text: `It holds for the project ${session.me.project}, and is kept only if the next 100 calls are no worse.`,
      fields: renderEdits(proposal),
      action: "Apply",
      run: () => postJson(tuningPath, { proposal }).then(() => showToast("The change is on probation.")),
    });
  const confirmReset = () =>
    openDialog({
      title: "Take back every change?",
      text: "The skill is then as its author wrote it.",
      action: "Take back",
      danger: true,
      run: () =>
        deleteResource(tuningPath, { last_change_at: changes.at(-1).at }).then(() =>
          showToast("The changes are taken back."),
        ),
    });
  const renderButton = (selector, label, onclick, disabledReason) =>
    h(selector, { onclick, disabled: Boolean(disabledReason), title: disabledReason }, label);
  return [
    renderCard(
      [
        "Suggestions",
        hasProposal && renderButton("button.primary", "Apply", confirmApply, missingRightMessage || blockedReason),
      ],
      flags.map((flag) => renderCallout("waiting", flag)),
      hasProposal && renderEdits(proposal),
      renderMutedText(
        blockedReason || missingRightMessage,
        ` Suggestions come from the calls and the feedback of ${session.me.project}.`,
      ),
    ),
    changes.length > 0 &&
      renderCard(
        ["Reports", renderButton("button", "Take back", confirmReset, missingRightMessage)],
        renderReports(changes),
      ),
    renderCard(
      "Hints",
      skill.hints.length
        ? skill.hints.map((hint) => renderCallout("running", hint))
        : renderMutedText("None yet. Every 500 runs, skillq looks for inputs under which it does better or worse."),
    ),
  ];
}

function renderEdits({ description, examples = [], not_for: notFor = [], defaults }) {
  const renderLines = (items) => items.map((item) => h("p", item));
  return renderProperties([
    ["Description", description],
    ["Examples", renderLines(examples)],
    ["Not for", renderLines(notFor)],
    ["Defaults", defaults && renderInlineValue(defaults)],
  ]);
}

function renderReports(changes) {
  const renderStatistics = (runs) =>
    runs
      ? [
          h("p", `${formatPercent(runs.successes, runs.calls)} of ${runs.calls} succeeded`),
          runs.rounds && h("small", `${runs.rounds} rounds`),
        ]
      : "–";
  return renderTable(
    ["Applied", "Change", "Before", "After", "Verdict"],
    changes
      .toReversed()
      .map((change, index) => [
        index,
        [h("p", renderTime(change.at)), h("small", change.by)],
        renderEdits(change.edits),
        renderStatistics(change.before),
        renderStatistics(change.after),
        renderBadge(change.verdict, TONES[change.verdict]),
      ]),
  );
}
