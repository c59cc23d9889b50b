// Renders a job's result: data or error, logs and files. Callers must pass only masked results.
import { downloadFile, encodePath } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { formatBytes, formatNumber, truncateText } from "../lib/format.js";
import { renderMeter } from "./chart.js";
import { renderBadge, renderCallout, renderCommand, renderJobLink, renderTable } from "./common.js";
import { runAction } from "./dialog.js";
import { renderIcon } from "./icons.js";
import { formatValue, renderJson, renderSection, renderText } from "./value-viewer.js";

const SHAPE_NAMES = ["input", "actual", "expected"];

export function renderFailure({ code, message, retryable, details }) {
  // A skill can put any value in `details`.
  const { traceback, ...otherDetails } = details ?? {};
  const shapes = SHAPE_NAMES.every((name) => otherDetails.shapes?.[name] instanceof Object) && otherDetails.shapes;
  if (shapes) delete otherDetails.shapes;
  return h(
    ".stack",
    renderCallout(
      code === "CANCELLED" ? "cancelled" : "error",
      [code, " ", retryable && renderBadge("retryable")],
      h("p.lines", truncateText(String(message ?? ""), 4000)),
      typeof otherDetails.job_id === "string" && h("p", "It failed in job ", renderJobLink(otherDetails.job_id), "."),
    ),
    shapes && renderShapes(shapes),
    traceback && renderSection("Traceback", renderText([traceback].flat().map(formatValue).join("\n"))),
    Object.keys(otherDetails).length > 0 && h("details", h("summary", "Details"), renderJson(otherDetails, "details")),
  );
}

/** Renders the type at each path of the input, the actual output and the expected output, and marks mismatches. */
export function renderShapes(shapes) {
  const [input, actual, expected] = SHAPE_NAMES.map((name) => new Map(Object.entries(shapes[name])));
  const hasMismatch = (fieldPath) => {
    const [actualType, expectedType] = [actual.get(fieldPath), expected.get(fieldPath)].map((type) =>
      typeof type === "string" ? type : "",
    );
    if (!actualType || !expectedType) return !expectedType.endsWith("?");
    const allowed = expectedType.replace("?", "").replace("number", "number|integer").split("|");
    return !allowed.includes("any") && actualType.split("|").some((type) => !allowed.includes(type));
  };
  const outputPaths = [...new Set([...expected.keys(), ...actual.keys()])];
  const renderColumn = (title, types, paths, isMarked) =>
    renderSection(
      title,
      h(
        ".outline",
        paths
          .slice(0, 200)
          .map((fieldPath) =>
            h(
              "div",
              { class: isMarked(fieldPath) && "differs" },
              h("span", fieldPath),
              h("b", formatType(types.get(fieldPath))),
            ),
          ),
      ),
    );
  return h(
    ".shapes",
    renderColumn("Input", input, [...input.keys()], () => false),
    renderColumn("Actual output", actual, outputPaths, hasMismatch),
    renderColumn("Expected output", expected, outputPaths, hasMismatch),
  );
}

const formatType = (type) => (typeof type === "string" ? truncateText(type, 80) : "absent");

export function renderLogs({ stdout, stderr }) {
  return Object.entries({ stdout, stderr }).map(
    ([name, log]) => log && renderSection(name, renderText(log, `${name}.txt`)),
  );
}

/** `collection` is the API path segment: "files" for output files, "given" for input files. */
export function renderFiles(jobId, collection, entries) {
  return h(
    "ul.files",
    entries.map(({ name, size }) =>
      h(
        "li",
        h(
          "button",
          { onclick: () => runAction(() => downloadFile(encodePath`jobs/${jobId}/${collection}/${name}`, name)) },
          renderIcon("download"),
          h("span", name),
          size != null && h("small", formatBytes(size)),
        ),
      ),
    ),
  );
}

export function renderProgress({ done, total, message }) {
  const amount = [done, total]
    .filter((count) => count != null)
    .map(formatNumber)
    .join(" of ");
  return h(
    ".progress",
    total > 0 && renderMeter(done / total, "running"),
    h("p.muted", [amount, message].filter(Boolean).join(" · ")),
  );
}

export function renderBlockers(blockers) {
  return blockers.map(({ problem, fix }) =>
    renderCallout("waiting", problem, fix.startsWith("skillq ") ? renderCommand(fix) : h("p", fix)),
  );
}

/** Renders the data or error of `result`, its progress and its output files. */
export function renderJobResult(result) {
  return [
    result.error && renderFailure(result.error),
    result.status === "success" && renderJson(result.data, "result"),
    result.progress && renderProgress(result.progress),
    result.files.length > 0 && renderSection("Files made", renderFiles(result.job_id, "files", result.files)),
  ];
}

export function renderComparison({ before, after, differences, shapes }) {
  if (!differences.length)
    return renderCallout("success", `${after.version} gives the same result as ${before.version} did.`);
  const renderCell = (value, tone) => h("code", { class: tone }, truncateText(JSON.stringify(value), 500));
  const rows = differences.map((count, index) => [
    index,
    h("code", count.path),
    renderCell(count.before, "was"),
    renderCell(count.after, "is"),
  ]);
  return [
    renderTable(["Differs at", `Was, on ${before.version}`, `Is, on ${after.version}`], rows),
    shapes && renderShapes(shapes),
  ];
}

export const mayBeBlocked = ({ status, kind }) => status === "queued" || (status === "running" && kind === "workflow");
