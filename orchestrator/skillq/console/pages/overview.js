// The overview page: queue depth and throughput of each domain, workers, and recent failures.

import { renderChart, renderLegend, renderMeter, renderSparkline } from "../components/chart.js";
import {
  renderBadge,
  renderCallout,
  renderCard,
  renderCommand,
  renderEmptyState,
  renderExternalLink,
  renderHeading,
  renderLinkTabs,
  renderMutedText,
  renderTable,
} from "../components/common.js";
import { renderFailureTable } from "../components/job-list.js";
import { encodePath, getJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { formatBytes, formatCount, formatDuration, formatNumber, formatPercent, sumValues } from "../lib/format.js";
import { buildCurrentLink, buildLink, getRoute } from "../lib/router.js";
import { getFlowerUrl, hasRight } from "../lib/session.js";

const SAMPLE_COUNT_BY_MINUTES = new Map([
  ["5", 60],
  ["10", 120],
  ["30", 360],
]);
const [MAX_DOMAINS, MAX_WORKERS, MAX_ALERTS] = [10, 8, 3];

const isUnserved = (domain) => domain.depth > 0 && !domain.workers;
const getPeriodMinutes = () =>
  SAMPLE_COUNT_BY_MINUTES.has(getRoute().query.minutes) ? getRoute().query.minutes : "10";
const formatRate = (perSecond) => formatNumber(+perSecond.toPrecision(3));

export function createOverviewPage() {
  const state = { filter: "", allDomains: false, allWorkers: false };
  return {
    title: "Overview",
    getPollIntervalMs: () => 2500,
    async load() {
      const [overview, failed] = await Promise.all([
        getJson("overview", { pulses: SAMPLE_COUNT_BY_MINUTES.get(getPeriodMinutes()) }),
        getJson("jobs", { status: "error", limit: 6 }),
      ]);
      return { ...overview, failed: failed.jobs };
    },
    render(overview) {
      const selectedDomain = overview.domains.find((domain) => domain.name === getRoute().query.domain);
      const periods = [...SAMPLE_COUNT_BY_MINUTES.keys()].map((minutes) => [
        `${minutes} min`,
        buildCurrentLink({ minutes: minutes }),
        minutes === getPeriodMinutes(),
      ]);
      const scope = selectedDomain && [
        "The domain ",
        renderBadge(selectedDomain.name, "running"),
        h("a", { href: buildLink([]) }, "Show all"),
      ];
      if (!overview.domains.length)
        return [renderHeading("Overview"), renderFirstSteps(), renderWorkers(overview, state)];
      return [
        renderHeading("Overview", scope, renderLinkTabs("nav.segments", "Period", periods)),
        renderAlerts(overview),
        renderTiles(selectedDomain ? [selectedDomain] : overview.domains, selectedDomain ? null : overview),
        renderCharts(selectedDomain ? [selectedDomain] : overview.domains, overview.times),
        renderDomains(overview.domains, state),
        h(".columns", renderWorkers(overview, state), renderFailures(overview.failed)),
      ];
    },
  };
}

function renderFirstSteps() {
  return h(
    ".card",
    renderEmptyState(
      "overview",
      "Nothing is published yet",
      "Publish some skills, and their domains appear here.",
      renderCommand("skillq publish starters"),
    ),
  );
}

function renderAlerts({ domains, jobs, redis_bytes: usedBytes, redis_max_bytes: maxBytes }) {
  const unserved = domains.filter(isUnserved);
  const unlisted = unserved.slice(MAX_ALERTS);
  const renderWorkerCommand = (domains) =>
    renderCommand(`skillq worker ${domains.map(({ name }) => `--domain ${name}`).join(" ")}`);
  // A workflow is in no domain's queue, but it needs a worker to advance.
  const isStalled = !unserved.length && jobs.queued > 0 && domains.every((domain) => !domain.workers);
  return [
    unserved
      .slice(0, MAX_ALERTS)
      .map((domain) =>
        renderCallout(
          "error",
          `No worker serves ${domain.name}`,
          h("span", `${formatCount(domain.depth, "job")} waiting, the oldest for ${formatDuration(domain.oldest_s)}.`),
          renderWorkerCommand([domain]),
        ),
      ),
    unlisted.length > 0 &&
      renderCallout(
        "error",
        `${formatCount(unlisted.length, "more domain")} with jobs and no worker`,
        unlisted.length > MAX_ALERTS ? renderCommand("skillq worker") : renderWorkerCommand(unlisted),
      ),
    isStalled && renderCallout("error", "Jobs are queued, and no worker is running", renderCommand("skillq worker")),
    maxBytes > 0 &&
      usedBytes > 0.7 * maxBytes &&
      renderCallout(
        "waiting",
        `Redis has used ${formatPercent(usedBytes, maxBytes)} of its memory`,
        h("span", "New jobs are refused from 80%. Raise maxmemory, or purge finished jobs."),
      ),
  ];
}

function renderTiles(domains, overview) {
  const sumMetric = (name) => sumValues(domains.map((domain) => domain[name]));
  const [successRate, errorRate] = [sumMetric("success_per_s"), sumMetric("error_per_s")];
  const oldest = Math.max(...domains.map((domain) => domain.oldest_s));
  const renderTile = (name, value, caption) =>
    h(".tile.card", h("span", name), h("strong", value), h("small", caption));
  const liveWorkers = overview && hasRight("admin") ? overview.workers.filter((worker) => !worker.problem) : null;
  const slots = liveWorkers
    ? sumValues(liveWorkers.map((worker) => worker.slots))
    : domains.length === 1 && domains[0].slots;
  return h(
    ".tiles",
    renderTile(
      "Queued",
      formatNumber(sumMetric("depth")),
      sumMetric("depth") ? `oldest ${formatDuration(oldest)}` : "nothing waits",
    ),
    renderTile(
      "Running",
      formatNumber(sumMetric("running")),
      slots === false ? "now" : `on ${formatCount(slots, "slot")}`,
    ),
    renderTile("Throughput", [formatRate(successRate + errorRate), h("small", " jobs/s")], "over the last minute"),
    renderTile("Failing", formatPercent(errorRate, successRate + errorRate), "over the last minute"),
  );
}

function renderCharts(domains, times) {
  const sumSeries = (name) => times.map((_, index) => sumValues(domains.map((domain) => domain.series[name][index])));
  const finished = [
    { name: "succeeded", tone: "success", values: sumSeries("success_per_s") },
    { name: "failed", tone: "error", values: sumSeries("error_per_s") },
  ];
  const queued = [{ name: "queued", tone: "queued", values: sumSeries("depth") }];
  return h(
    ".columns",
    renderCard(["Jobs per second", renderLegend(finished)], renderChart("Jobs per second", times, finished)),
    renderCard(["Queue depth", renderLegend(queued)], renderChart("Queue depth", times, queued)),
  );
}

function renderShowAllButton(count, limit, state, flag) {
  const toggleFlag = () => (state[flag] = !state[flag]);
  return count > limit && h("button.small", { onclick: toggleFlag }, state[flag] ? "Show fewer" : `Show all ${count}`);
}

function renderDomains(domains, state) {
  // Sort by coarse ranks, so that rows do not reorder on each refresh.
  const getRank = (domain) =>
    [isUnserved(domain), domain.oldest_s > 60, domain.series.success_per_s.some(Boolean), true].indexOf(true);
  const matchingDomains = domains
    .filter(({ name }) => name.includes(state.filter))
    .sort((a, b) => getRank(a) - getRank(b));
  const handleInput = ({ target }) => (state.filter = target.value.trim().toLowerCase());
  const filter = h("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter the domains",
    oninput: handleInput,
  });
  const columns = [
    "Domain",
    "Workers",
    ">Running",
    ">Oldest",
    ">Queued",
    "Queue depth",
    ">Jobs/s",
    "Throughput",
    ">Failed",
    ">Of all",
  ];
  return renderCard(
    ["Domains", domains.length > MAX_DOMAINS && filter],
    renderTable(columns, matchingDomains.slice(0, state.allDomains ? Infinity : MAX_DOMAINS).map(renderDomainRow)),
    !matchingDomains.length && renderMutedText("No domain has that in its name."),
    renderShowAllButton(matchingDomains.length, MAX_DOMAINS, state, "allDomains"),
  );
}

function renderDomainRow(domain) {
  const { name, series, depth, error } = domain;
  const renderJobCount = (status, count) =>
    count ? h("a", { href: buildLink(["jobs"], { domain: name, status }) }, formatNumber(count)) : h("span.muted", "0");
  return [
    name,
    h("a.strong", { href: buildCurrentLink({ domain: name }) }, name),
    domain.workers ? renderBadge(`${domain.workers} live`, "success") : renderBadge("no worker", depth && "error"),
    renderJobCount("running", domain.running),
    depth ? formatDuration(domain.oldest_s) : h("span.muted", "–"),
    renderJobCount("queued", depth),
    renderSparkline(series.depth, isUnserved(domain) ? "error" : "queued"),
    formatRate(domain.success_per_s + domain.error_per_s),
    renderSparkline(
      series.success_per_s.map((value, index) => value + series.error_per_s[index]),
      domain.error_per_s > domain.success_per_s ? "error" : "success",
    ),
    renderJobCount("error", error),
    h("span.muted", formatPercent(error, error + domain.success)),
  ];
}

function renderWorkers({ workers, redis_bytes: usedBytes }, state) {
  if (!hasRight("admin")) return null;
  return renderCard(
    ["Workers", h("small", `Redis holds ${formatBytes(usedBytes)}`)],
    workers.length
      ? h("ul.workers", workers.slice(0, state.allWorkers ? Infinity : MAX_WORKERS).map(renderWorker))
      : renderEmptyState("worker", "No worker is running", renderCommand("skillq worker")),
    renderShowAllButton(workers.length, MAX_WORKERS, state, "allWorkers"),
  );
}

function renderWorker({ name, host, domains, slots, running, jobs, problem }) {
  const busySlots = sumValues(Object.values(running));
  const flowerUrl = getFlowerUrl(encodePath`/worker/${name}`);
  return h(
    "li",
    { key: name },
    h(
      ".named",
      h("strong", { title: `On ${host}` }, flowerUrl ? renderExternalLink(flowerUrl, name) : name),
      h("small", domains.length > 6 ? formatCount(domains.length, "domain") : domains.join(", ")),
    ),
    h(".load", renderMeter(busySlots / slots, "running"), h("small", `${busySlots} of ${slots}`)),
    h(
      ".activity",
      problem && h("span.bad", problem),
      jobs.map((job) => h("a.badge.running", { href: buildLink(["jobs", job.job_id]) }, job.skill)),
      busySlots > jobs.length && h("small", `and ${busySlots - jobs.length} more`),
      !busySlots && !problem && renderBadge("idle"),
    ),
  );
}

function renderFailures(jobs) {
  return renderCard(
    ["Latest failures", h("a", { href: buildLink(["jobs"], { status: "error" }) }, "See all")],
    jobs.length ? renderFailureTable(jobs) : renderEmptyState("done", "Nothing has failed"),
  );
}
