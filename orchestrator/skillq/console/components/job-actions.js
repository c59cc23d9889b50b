// Buttons that cancel, retry, replay and rate a job. Some responses contain unmasked data, so only their job ids
// and statuses are used.
import { encodePath, getJson, ignoreClientError, postJob, postJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { isFinal } from "../lib/format.js";
import { buildLink, navigateTo } from "../lib/router.js";
import { renderSelect } from "./common.js";
import { openDialog, renderLabelledField, renderReasonField, runAction, showToast } from "./dialog.js";

const openJob = (result) => navigateTo(buildLink(["jobs", result.job_id]));

export function renderCancelButton(job) {
  const confirmCancel = () =>
    openDialog({
      title: `Cancel ${job.skill}?`,
      text: "It stops now, with its children. What it has already done is not undone.",
      fields: renderReasonField(),
      action: "Cancel the job",
      danger: true,
      async run({ reason }) {
        const { status } = await postJson(encodePath`jobs/${job.job_id}/cancel`, { reason });
        showToast(status === "cancelled" ? "Cancelled." : "The job had already ended.");
      },
    });
  return !isFinal(job.status) && h("button", { onclick: confirmCancel }, "Cancel");
}

export function renderRetryButton(job, selector = "button.primary") {
  if (!["error", "cancelled"].includes(job.status) || job.root_id || job.retried_as) return null;
  const retryJob = async () => openJob(await postJson(encodePath`jobs/${job.job_id}/retry`));
  const text = `${job.skill} must never run twice, and this job started. Check whether it took effect.`;
  const confirmRetry = () => openDialog({ title: "Retry it?", text, action: "Retry", danger: true, run: retryJob });
  const onclick = job.at_most_once && job.attempts ? confirmRetry : () => runAction(retryJob);
  return h(selector, { key: `retry ${job.job_id}`, "data-effect": true, onclick }, "Retry");
}

export function renderReplayButton(job) {
  async function replayJob({ version }, confirmed = false) {
    try {
      openJob(await postJob(encodePath`jobs/${job.job_id}/replay`, { version, confirmed }));
    } catch (error) {
      if (!error.details?.needs_confirmation) throw error;
      const replayConfirmed = () => replayJob({ version }, true);
      openDialog({
        title: "Replay it anyway?",
        text: error.message,
        action: "Replay anyway",
        danger: true,
        run: replayConfirmed,
      });
    }
  }
  async function chooseVersion() {
    const history = await ignoreClientError(getJson(encodePath`skills/${job.skill}/history`));
    const storedVersions = history?.versions.filter(({ state }) => state !== "gone") ?? [];
    const options = [
      ["", "The latest"],
      ...storedVersions.map(({ version, state }) => [version, `${version} (${state})`]),
    ];
    const text = "Its input runs again as a new job, and you see how the results differ.";
    const fields = renderLabelledField("Version", renderSelect({ name: "version" }, options));
    openDialog({ title: `Replay ${job.skill}`, text, fields, action: "Replay", run: replayJob });
  }
  const canReplay = isFinal(job.status) && job.kind !== "approval" && !job.skill.startsWith("adhoc:");
  return canReplay && h("button", { onclick: () => runAction(chooseVersion) }, "Replay");
}

export function renderFeedbackButton(job) {
  const renderInput = (name) => h("input", { name });
  const openFeedbackDialog = () =>
    openDialog({
      title: `Was ${job.skill} the right skill?`,
      text: "The answer sharpens search for this job's project.",
      fields: [
        renderLabelledField(
          "Verdict",
          renderSelect({ name: "right" }, [
            ["", "It was the wrong skill"],
            ["yes", "It was right"],
          ]),
        ),
        renderLabelledField("The skill that it should have been (optional)", renderInput("should_be")),
        renderLabelledField("The request in words, if the job came without them", renderInput("request")),
        renderLabelledField("Note (optional)", renderInput("note")),
      ],
      action: "Send",
      async run({ right, should_be, request, note }) {
        const body = { right: Boolean(right), should_be: should_be.trim() || null, request: request || null, note };
        await postJson(encodePath`jobs/${job.job_id}/feedback`, body);
        showToast("The feedback is recorded.");
      },
    });
  return isFinal(job.status) && job.kind !== "approval" && h("button", { onclick: openFeedbackDialog }, "Feedback");
}
