// The job page. Input and result come only from the inspection endpoint, which masks secrets.

import { ApprovalList } from "../components/approval.js";
import {
  renderBreadcrumbs,
  renderCard,
  renderExternalLink,
  renderHeading,
  renderJobLink,
  renderMutedText,
  renderProperties,
  renderSkillLink,
  renderStatus,
  renderTime,
} from "../components/common.js";
import { renderGraph } from "../components/graph.js";
import {
  renderCancelButton,
  renderFeedbackButton,
  renderReplayButton,
  renderRetryButton,
} from "../components/job-actions.js";
import { findJobs, formatElapsed, renderChildList } from "../components/job-list.js";
import {
  mayBeBlocked,
  renderBlockers,
  renderComparison,
  renderFiles,
  renderJobResult,
  renderLogs,
} from "../components/job-result.js";
import { renderFields, renderJson, renderSection } from "../components/value-viewer.js";
import { encodePath, getJson, ignoreClientError } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { formatDateTime, formatDuration, formatNumber, isFinal } from "../lib/format.js";
import { buildLink } from "../lib/router.js";
import { getFlowerUrl } from "../lib/session.js";

const [MAX_CHILDREN, MAX_APPROVALS] = [25, 5];
const PENDING_MESSAGES = {
  scheduled: "It is scheduled for later.",
  queued: "It waits for a worker.",
  running: "It is running. The result appears here when it ends.",
  waiting: "It waits for a person.",
};

export function createJobPage(id) {
  const getResource = (resource) => getJson(encodePath`jobs/${id}/${resource}`);
  const approvals = new ApprovalList();
  let definition = null;
  return {
    title: `Job ${id.slice(0, 8)}`,
    getPollIntervalMs: ({ info }) => !isFinal(info.status) && (info.status === "running" ? 700 : 1500),
    async load(isCurrent) {
      const job = await getResource("inspection");
      const { info } = job;
      const isWorkflow = info.kind === "workflow";
      const [children, steps, blockers, approvalRequests, comparison] = await Promise.all([
        findJobs({ parent: id }, MAX_CHILDREN, () => false),
        isWorkflow && getResource("steps"),
        mayBeBlocked(info) ? getResource("obstacles") : [],
        info.status === "waiting" ? getResource("approvals") : [],
        info.replay_of && !info.parent_id && isFinal(info.status) && ignoreClientError(getResource("comparison")),
        isWorkflow && !definition && ignoreClientError(getResource("graph")).then((graph) => (definition = graph)),
      ]);
      await approvals.update(approvalRequests.slice(0, MAX_APPROVALS), isCurrent);
      return { ...job, children, steps, blockers, approvals, comparison, definition };
    },
    render: renderJobPage,
  };
}

function renderJobPage({
  info,
  result,
  input,
  context,
  files: inputFiles,
  children,
  steps,
  blockers,
  approvals,
  comparison,
  definition,
}) {
  const id = info.job_id;
  const childrenLink = h("a", { href: buildLink(["jobs"], { parent: id }) }, "See all");
  return [
    renderBreadcrumbs(
      ["Jobs", buildLink(["jobs"])],
      ...(info.parent_id ? [["Parent job", buildLink(["jobs", info.parent_id])]] : []),
    ),
    renderHeading(
      [info.skill, h("span", { role: "status" }, renderStatus(info.status))],
      h("code", id),
      h("a.button", { href: buildLink(["traces", id]) }, "Trace"),
      renderFeedbackButton(info),
      renderReplayButton(info),
      renderCancelButton(info),
      renderRetryButton(info),
    ),
    approvals.render(id),
    renderBlockers(blockers),
    h(
      ".columns.wide",
      h(
        ".stack",
        comparison &&
          renderCard(["Difference", h("span", "from ", renderJobLink(info.replay_of))], renderComparison(comparison)),
        definition?.nodes.length > 0 &&
          renderCard("Steps", renderGraph(definition, { id, steps, status: info.status })),
        renderCard(
          "Result",
          !isFinal(info.status) && renderMutedText(PENDING_MESSAGES[info.status]),
          renderJobResult(result),
        ),
        renderCard(
          "Input",
          renderFields(input, "input"),
          inputFiles.length > 0 &&
            renderSection(
              "Files given",
              renderFiles(
                id,
                "given",
                inputFiles.map((name) => ({ name })),
              ),
            ),
          context && renderSection("Context", renderJson(context, "context")),
        ),
        (result.stdout || result.stderr) && renderCard("Logs", renderLogs(result)),
      ),
      h(
        ".stack",
        renderDetails(info, result),
        (children.jobs.length > 0 || children.cursor) &&
          renderCard(
            ["Children", childrenLink],
            children.jobs.length
              ? renderChildList(children.jobs)
              : renderMutedText("They are older. Choose See all to find them."),
          ),
      ),
    ),
  ];
}

function renderDetails(info, { usage, exit_code: exitCode }) {
  const renderOptionalLink = (id) => id && renderJobLink(id);
  const flowerTaskUrl = getFlowerUrl(encodePath`/task/${info.job_id}`);
  const flowerWorkerUrl = info.worker && getFlowerUrl(encodePath`/worker/${info.worker}`);
  const usageLines = Object.entries(usage).map(([name, amount]) => {
    const [, label, unit] = /^(.*?)(?:_(s|mb))?$/.exec(name);
    return h("p", `${label} `, unit === "s" ? formatDuration(amount) : `${formatNumber(amount)} ${unit ? "MB" : ""}`);
  });
  return renderCard(
    ["Details", flowerTaskUrl && renderExternalLink(flowerTaskUrl, "Flower")],
    renderProperties([
      ["Skill", [info.kind === "approval" ? info.skill : renderSkillLink(info.skill), " ", h("small", info.version)]],
      ["Question", info.question],
      ["Domain", info.domain],
      ["Project", info.project],
      ["Step", info.step],
      ["Part of", renderOptionalLink(info.parent_id)],
      ["Accepted", formatDateTime(info.created_at)],
      [isFinal(info.status) ? "Ended" : "Changed", renderTime(info.changed_at)],
      ["Due", info.due_at && formatDateTime(info.due_at)],
      ["Elapsed", formatElapsed(info)],
      ["Attempts", info.attempts],
      ["Priority", String(info.priority)],
      ["Worker", flowerWorkerUrl ? renderExternalLink(flowerWorkerUrl, info.worker) : info.worker],
      ["Usage", usageLines],
      ["Exit code", exitCode != null && String(exitCode)],
      ["Decided by", info.decided_by],
      ["Schedule", info.schedule],
      ["Webhook", info.webhook_status],
      ["Retry of", renderOptionalLink(info.retry_of)],
      ["Retried as", renderOptionalLink(info.retried_as)],
      ["Replay of", renderOptionalLink(info.replay_of)],
    ]),
  );
}
