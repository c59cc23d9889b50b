// Renders a workflow as an SVG graph. For a run, each step shows its status and links to its job.
import { h } from "../lib/dom.js";
import { formatNumber, truncateText } from "../lib/format.js";
import { buildLink } from "../lib/router.js";
import { computeLayout } from "./graph-layout.js";

const CORNER_RADIUS = 7;
const STATUS_ICON_PATHS = {
  success: "M-3.5 0l2.5 2.5 4.5-5",
  error: "M-3-3l6 6M3-3l-6 6",
  cancelled: "M-3.5 0h7",
  skipped: "M-3.5 0h7",
  waiting: "M-2-3v6M2-3v6",
  running: "M0-4a4 4 0 1 1-4 4",
};

/** `run` is {id, steps, status}. Omit it to render `definition` alone. */
export function renderGraph(definition, run) {
  const { width, height, boxes, arrows } = computeLayout(definition);
  const steps = new Map(run?.steps.map((step) => [step.id, step]));
  const isReached = ({ node }) => !run || steps.has(node.id) || (node.kind === "end" && run.status === "success");
  const renderBox = (box) =>
    box.node.kind === "end" ? renderEndNode(box) : renderStep(box, steps.get(box.node.id), run);
  return h(
    ".graph",
    h(
      "svg",
      {
        viewBox: `0 0 ${width} ${height}`,
        vars: { width: `${width}px` },
        role: "group",
        "aria-label": "The workflow's steps",
      },
      boxes.filter((box) => box.blocks.length).map((box) => renderGroup(box, steps.get(box.node.id))),
      arrows.map((arrow) => renderArrow(arrow, isReached(arrow.from) && isReached(arrow.to))),
      boxes.filter((box) => !box.blocks.length).map(renderBox),
    ),
  );
}

const formatTranslation = ({ x, y }) => `translate(${x} ${y})`;

function renderEndNode(box) {
  return h(
    "g.end",
    { transform: formatTranslation(box) },
    h("rect", { width: box.width, height: box.height, rx: 12 }),
    h("text", { x: box.width / 2, y: 16 }, "end"),
  );
}

function renderGroup(box, state) {
  const { id, kind, condition } = box.node;
  const details = [kind === "parallel" && "in parallel", condition && `if ${condition}`, state?.code];
  return h(
    "g.group",
    { transform: formatTranslation(box), class: state?.status },
    h("rect", { width: box.width, height: box.height, rx: 12 }),
    h(
      "text",
      { x: 14, y: 21 },
      truncateText([id, ...details].filter(Boolean).join(" · "), Math.floor(box.width / 7.5)),
    ),
  );
}

function renderStep(box, state, run) {
  const { node, width, height } = box;
  const action = { approve: "a person approves", if: `if ${node.condition}` }[node.kind] ?? node.skills.join(" or ");
  const itemProgress = state?.total == null ? "each" : `${formatNumber(state.done)}/${formatNumber(state.total)}`;
  const note = [
    node.for_each && itemProgress,
    state?.visits > 1 && `×${state.visits}`,
    node.condition && node.kind !== "if" && !node.for_each && "if",
  ]
    .filter(Boolean)
    .join(" ");
  const statusText = state?.status ?? (run && "not begun");
  const tooltipLines = [
    `${node.id}: ${statusText || action}`,
    state?.code,
    node.description,
    node.condition && `if ${node.condition}`,
    state?.decided_by && `decided by ${state.decided_by}`,
  ].filter(Boolean);
  const href = getStepLink(node, state, run);
  return h(
    href ? "a" : "g",
    { href, role: href ? null : "img", "aria-label": tooltipLines.join(", ") },
    h(
      "g.step",
      { transform: formatTranslation(box), class: state?.status ?? (run && "unreached") },
      h("title", tooltipLines.join("\n")),
      node.for_each && h("rect", { x: 4, y: -4, width, height, rx: 9 }),
      h("rect", { width, height, rx: node.kind === "if" ? height / 2 : 9 }),
      h(
        "g.mark",
        { transform: "translate(22 27)" },
        h("circle", { r: state ? 9 : 4 }),
        state && h("path", { d: STATUS_ICON_PATHS[state.status] }),
      ),
      h("text.name", { x: 40, y: 23 }, truncateText(node.id, 20 - note.length)),
      h(
        "text.step-action",
        { x: 40, y: 40 },
        truncateText(state?.code ?? (statusText === "skipped" ? statusText : action), 25),
      ),
      h("text.note", { x: width - 12, y: 23 }, note),
      state?.total > 0 && h("path.share", { d: `M10 ${height - 5}h${((width - 20) * state.done) / state.total}` }),
    ),
  );
}

function getStepLink(node, state, run) {
  if (!run) return node.skills.length ? buildLink(["catalog", node.skills[0].split("@")[0]]) : null;
  if (state?.total) return buildLink(["jobs"], { parent: run.id });
  return state?.job_id ? buildLink(["jobs", state.job_id]) : null;
}

function renderArrow({ points, label, labelAt: [x, y], isBack }, isReached) {
  return h(
    "g.arrow",
    { class: isBack ? "back" : isReached ? "reached" : null },
    h("path", { d: `${buildRoundedPath(points)}m-4-5l4 5 4-5` }),
    label && h("text", { x, y }, label),
  );
}

function buildRoundedPath(points) {
  const moveTowards = ([x, y], [toX, toY]) => {
    const fraction = Math.min(CORNER_RADIUS / (Math.hypot(toX - x, toY - y) || 1), 0.5);
    return [x + (toX - x) * fraction, y + (toY - y) * fraction];
  };
  const corners = points
    .slice(1, -1)
    .map((point, index) => `L${moveTowards(point, points[index])}Q${point} ${moveTowards(point, points[index + 2])}`);
  return `M${points[0]}${corners.join("")}L${points.at(-1)}`;
}
