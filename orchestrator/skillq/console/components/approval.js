// Approval cards: the question and input of a waiting job, with Approve and Reject buttons.
import { createUuid, encodePath, getJson, ignoreClientError, postJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { truncateText } from "../lib/format.js";
import { refreshAll } from "../lib/poller.js";
import { hasRight } from "../lib/session.js";
import { renderBadge, renderJobLink, renderMutedText, renderTime } from "./common.js";
import { runAction, showToast } from "./dialog.js";
import { renderFiles } from "./job-result.js";
import { renderFields, renderSection } from "./value-viewer.js";

const MAX_CLOSED_CARDS = 50;
const OUTCOMES = { approve: "Approved", reject: "Rejected" };

/** A job can ask for approval more than once, so a request is identified by its time too. */
const getRequestKey = (job) => `${job.job_id} ${job.changed_at}`;

/** A card stays in its position after its request is decided, so that no other card moves under the pointer. */
export class ApprovalList {
  #cards = new Map();

  get openCount() {
    return [...this.#cards.values()].filter(isOpen).length;
  }

  /** Updates the cards from `jobs`, the jobs that are waiting now. Does nothing once `isCurrent()` is false. */
  async update(jobs, isCurrent) {
    const cards = await Promise.all(jobs.map((job) => this.#cards.get(getRequestKey(job)) ?? loadCard(job)));
    if (!isCurrent()) return;
    for (const card of cards.filter(Boolean)) this.#cards.set(card.key, card);
    for (const card of this.#cards.values()) card.isListed = cards.includes(card);
    this.#removeClosed(MAX_CLOSED_CARDS);
  }

  /** The input of the job `pageJobId` is left out, because its page shows it. */
  render(pageJobId) {
    const cards = [...this.#cards.values()];
    const clearButton = h("button.small", { onclick: () => this.#removeClosed(0) }, "Clear decided requests");
    return [
      cards.map((card) => renderApprovalCard(card, card.subject.info.job_id !== pageJobId)),
      !cards.every(isOpen) && h(".actions", clearButton),
    ];
  }

  #removeClosed(keptCount) {
    const closed = [...this.#cards.values()].filter((card) => !isOpen(card));
    for (const card of closed.reverse().slice(keptCount)) this.#cards.delete(card.key);
  }
}

const isOpen = (card) => card.isListed && !card.outcome;

async function loadCard(job) {
  const inspectJob = (id) => ignoreClientError(getJson(encodePath`jobs/${id}/inspection`));
  const inspection = await inspectJob(job.job_id);
  if (!inspection || getRequestKey(inspection.info) !== getRequestKey(job)) return null;
  // An approval step has no input of its own, so the card shows the input of its workflow.
  const subject = (job.kind === "approval" && (await inspectJob(job.parent_id))) || inspection;
  return { key: getRequestKey(job), job: inspection.info, subject, nonce: createUuid() };
}

function renderApprovalCard(card, showsInput) {
  const {
    job,
    subject: { info, input, files: inputFiles },
  } = card;
  return h(
    "article.approval",
    { key: card.key, class: !isOpen(card) && "closed", role: !isOpen(card) && "group" },
    h("h2.lines", truncateText(job.question ?? `Run ${job.skill}?`, 4000)),
    h(
      ".about",
      renderBadge(info.skill),
      job.step && h("span", `step ${job.step}`),
      h("span", `project ${job.project}`),
      h("span", "asked ", renderTime(job.changed_at)),
      renderJobLink(info.job_id),
    ),
    showsInput && renderSection("Input", renderFields(input, "input")),
    showsInput &&
      inputFiles.length > 0 &&
      renderFiles(
        info.job_id,
        "given",
        inputFiles.map((name) => ({ name })),
      ),
    h(
      ".decision",
      hasRight("approve")
        ? renderControls(card)
        : renderMutedText("Deciding takes a token that was created with --approve."),
      !isOpen(card) && h("strong", { role: "status" }, card.outcome ?? "No longer waiting"),
    ),
  );
}

function renderControls(card) {
  async function sendDecision(verb, { target }) {
    const reason = target.closest(".decision").querySelector("input").value;
    card.isSending = true;
    await runAction(async () => {
      const body = { reason, asked_at: card.job.changed_at, nonce: `${card.nonce} ${verb}` };
      await postJson(encodePath`jobs/${card.job.job_id}/${verb}`, body);
      card.outcome = OUTCOMES[verb];
      showToast(`${card.outcome}.`);
    });
    await refreshAll();
    card.isSending = false;
  }
  const renderButton = (selector, verb, text) =>
    h(selector, { "data-effect": true, disabled: card.isSending, onclick: (event) => sendDecision(verb, event) }, text);
  return [
    h("input", { "aria-label": "Reason", placeholder: "Reason (optional)", readonly: !isOpen(card) }),
    renderButton("button", "reject", "Reject"),
    renderButton("button.primary", "approve", "Approve"),
  ];
}
