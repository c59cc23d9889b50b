// Job search, and the tables and lists that show jobs.
import { getJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { formatDuration, getSecondsBetween, isFinal } from "../lib/format.js";
import { buildLink } from "../lib/router.js";
import { renderJobLink, renderStatus, renderTable, renderTime } from "./common.js";
import { renderRetryButton } from "./job-actions.js";

/**
 * Returns {jobs, cursor, requestCount} with up to `limit` jobs that match `query`. The server limits the scan time of
 * each request, so this follows the cursor while `shouldContinue(search)` is true.
 */
export async function findJobs(query, limit, shouldContinue) {
  const search = { jobs: [], cursor: query.cursor, requestCount: 0 };
  do {
    const page = await getJson("jobs", { ...query, cursor: search.cursor, limit: limit - search.jobs.length });
    Object.assign(search, {
      jobs: [...search.jobs, ...page.jobs],
      cursor: page.cursor,
      requestCount: search.requestCount + 1,
    });
  } while (search.cursor && search.jobs.length < limit && shouldContinue(search));
  return search;
}

/** Formats the time from the creation of `job` to its end, or to now if it has not ended. */
export function formatElapsed(job) {
  return formatDuration(getSecondsBetween(job.created_at, isFinal(job.status) ? job.changed_at : Date.now()));
}

function renderJobStatus(job) {
  const detail = job.needs_approval ? "needs approval" : job.code !== "CANCELLED" && job.code;
  return [renderStatus(job.status), " ", h("small.mono", detail)];
}

function renderJobName(job, subtitle) {
  return [h("a.strong", { href: buildLink(["jobs", job.job_id]) }, job.skill), " ", h("small", subtitle)];
}

export function renderJobTable(jobs) {
  return renderTable(
    ["Skill", "Status", "Job", "Domain", "Project", ">Elapsed", ">Changed", ">"],
    jobs.map((job) => [
      job.job_id,
      renderJobName(job, job.step ?? job.version),
      renderJobStatus(job),
      renderJobLink(job.job_id),
      job.domain,
      job.project,
      formatElapsed(job),
      renderTime(job.changed_at),
      renderRetryButton(job, "button.small"),
    ]),
  );
}

export function renderChildList(jobs) {
  return h(
    "ul.children",
    jobs.map((job) =>
      h(
        "li",
        { key: job.job_id },
        h("a.strong", { href: buildLink(["jobs", job.job_id]) }, job.step ?? job.skill),
        renderStatus(job.status),
        h("small", job.kind === "approval" ? "approval" : job.skill, job.code && ` · ${job.code}`),
        h("small", formatElapsed(job)),
      ),
    ),
  );
}

export function renderFailureTable(jobs) {
  return renderTable(
    ["Skill", "Code", ">Failed"],
    jobs.map((job) => [job.job_id, renderJobName(job), h("small.mono.bad", job.code), renderTime(job.changed_at)]),
  );
}
