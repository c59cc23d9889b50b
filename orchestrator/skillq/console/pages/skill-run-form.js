// A skill's "Try it" tab: submits a job from a form and polls its result.

import {
  renderCallout,
  renderCard,
  renderEmptyState,
  renderError,
  renderJobLink,
  renderMutedText,
  renderStatus,
} from "../components/common.js";
import { Form } from "../components/form.js";
import { renderCancelButton } from "../components/job-actions.js";
import { formatElapsed } from "../components/job-list.js";
import { mayBeBlocked, renderBlockers, renderJobResult, renderLogs } from "../components/job-result.js";
import { ApiError, encodePath, getJson, postJob, postJson } from "../lib/api.js";
import { waitForDoubleClickTimeout } from "../lib/click-guard.js";
import { h, scheduleRender } from "../lib/dom.js";
import { formatBytes, isFinal } from "../lib/format.js";
import { Poller } from "../lib/poller.js";
import { buildLink } from "../lib/router.js";

export class SkillRunForm {
  #files = [];
  #form = null;
  #schemaJson = null;
  #jobPoller = null;
  #error = null;
  #isSending = false;
  #isStopped = false;

  constructor(reference) {
    this.reference = reference;
  }

  stop() {
    this.#isStopped = true;
    this.#jobPoller?.stop();
  }

  render(skill) {
    const resetForm = () => ([this.#form, this.#schemaJson] = [new Form(skill.input), JSON.stringify(skill.input)]);
    const isOutdated = () => this.#schemaJson !== JSON.stringify(skill.input);
    if (isOutdated() && !this.#form?.hasInput) resetForm();
    const outdatedNotice =
      isOutdated() &&
      renderCallout(
        "waiting",
        `The input schema has changed in ${skill.version}.`,
        h("button.small", { type: "button", onclick: resetForm }, "Discard the input and load the new form"),
      );
    const form = this.#form;
    const viewButton =
      form.fields.length > 0 &&
      h("button.small", { onclick: () => form.switchView() }, form.isJson ? "Use the form" : "Edit as JSON");
    return h(
      ".columns",
      renderCard(
        ["Input", viewButton],
        h(
          "form.stack",
          { onsubmit: ({ target }) => this.#handleSubmit(target) },
          form.render(),
          this.#renderFilePicker(),
          this.#error && renderError(this.#error),
          h(
            ".actions",
            h("button.primary", { "data-effect": true, disabled: this.#isSending }, "Run"),
            h("small", "This is a real job."),
          ),
          outdatedNotice,
        ),
      ),
      h(".sticky", this.#renderResult()),
    );
  }

  #renderFilePicker() {
    const handleChange = ({ target }) => {
      const added = [...target.files];
      this.#files = [...this.#files.filter((old) => added.every((file) => file.name !== old.name)), ...added];
      target.value = "";
    };
    const removeFile = (file) => (this.#files = this.#files.filter((other) => other !== file));
    return h(
      ".field",
      h(
        "label.picker",
        h("input.visually-hidden", { type: "file", multiple: true, onchange: handleChange }),
        h("strong", "Add files"),
        h("small", " They appear in the skill's working directory."),
      ),
      h(
        "ul.files",
        this.#files.map((file) =>
          h(
            "li",
            { key: file.name },
            h(
              "button",
              { type: "button", "aria-label": `Remove ${file.name}`, onclick: () => removeFile(file) },
              h("span", file.name),
              h("small", formatBytes(file.size)),
              "×",
            ),
          ),
        ),
      ),
    );
  }

  async #handleSubmit(element) {
    const input = this.#form.readInput();
    this.#error = null;
    if (!this.#form.problems.length) await this.#submitJob(input);
    if (this.#form.problems.length) setTimeout(() => element.querySelector('[aria-invalid="true"]')?.focus());
  }

  async #submitJob(input) {
    this.#isSending = true;
    const doubleClickEnd = waitForDoubleClickTimeout();
    this.#jobPoller?.stop();
    this.#jobPoller = null;
    try {
      const uploadFile = async (file) => [file.name, { id: (await postJson("files", file)).id }];
      const files = Object.fromEntries(await Promise.all(this.#files.map(uploadFile)));
      const { job_id: id } = await postJob("jobs", { skill: this.reference, input, files });
      if (!this.#isStopped) this.#jobPoller = pollJob(id);
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      this.#form.problems = error.details.problems ?? [];
      this.#error = this.#form.problems.length ? null : error;
    } finally {
      doubleClickEnd.then(() => {
        this.#isSending = false;
        scheduleRender();
      });
    }
  }

  #renderResult() {
    if (!this.#jobPoller?.data) {
      const emptyState = renderEmptyState("play", "No result yet", "Fill in the form and run it.");
      return renderCard(
        "Result",
        this.#jobPoller?.error
          ? renderError(this.#jobPoller.error)
          : this.#jobPoller
            ? renderMutedText("Accepted…")
            : emptyState,
      );
    }
    const { info, result, blockers } = this.#jobPoller.data;
    const approvalsLink = h("a", { href: buildLink(["approvals"]) }, "Open the approvals");
    return renderCard(
      ["Result", renderCancelButton(info)],
      h(
        ".about",
        { role: "status" },
        renderStatus(info.status),
        h("span", formatElapsed(info)),
        renderJobLink(info.job_id),
      ),
      renderBlockers(blockers),
      info.status === "waiting" && renderCallout("waiting", "It waits for a person.", approvalsLink),
      renderJobResult(result),
      renderLogs(result),
    );
  }
}

function pollJob(id) {
  let pollCount = 0;
  async function loadJob() {
    const job = await getJson(encodePath`jobs/${id}/inspection`);
    return { ...job, blockers: mayBeBlocked(job.info) ? await getJson(encodePath`jobs/${id}/obstacles`) : [] };
  }
  return new Poller(loadJob, ({ info }) => !isFinal(info.status) && Math.min(100 * ++pollCount, 1500));
}
