// Time series charts. Lines use a stretched 100 x 100 viewBox; labels are outside it, positioned in percent.
import { h } from "../lib/dom.js";
import { formatCompact, formatNumber, formatTime, sumValues } from "../lib/format.js";

const STRETCH_TO_FIT = { viewBox: "0 0 100 100", preserveAspectRatio: "none" };
const SPARKLINE_POINTS = 24;
const cursorPositions = new Map(); // By chart label, in percent of the chart width.

/** Returns a round number that is at least `maximum` and whose half is also round. */
function roundAxisMaximum(maximum) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(maximum, 1)));
  return unit * [1, 1.6, 2, 3, 4, 6, 8, 10].find((factor) => factor * unit >= maximum);
}

function renderSeries(xs, values, axisMaximum, tone) {
  const line = values
    .map((value, index) => `${xs[index].toFixed(2)},${(100 - (100 * value) / axisMaximum).toFixed(2)}`)
    .join(" ");
  return h(
    "g",
    { class: tone },
    h("polygon.area", { points: `0,100 ${line} 100,100` }),
    h("polyline.line", { points: line }),
  );
}

/** Each of `series` is {name, tone, values}, with one value for each of `times`. */
export function renderChart(label, times, series) {
  if (times.length < 2) return h(".chart.blank", "The chart begins once there are a few readings.");
  const timestamps = times.map(Date.parse);
  const span = timestamps.at(-1) - timestamps[0];
  const xs = timestamps.map((timestamp) => (100 * (timestamp - timestamps[0])) / span);
  const axisMaximum = roundAxisMaximum(Math.max(...series.flatMap((line) => line.values)));
  const findNearestIndex = (x) =>
    xs.reduce((best, candidate, index) => (Math.abs(candidate - x) < Math.abs(xs[best] - x) ? index : best), 0);
  const cursorIndex = cursorPositions.has(label) ? findNearestIndex(cursorPositions.get(label)) : null;
  const clearCursor = () => cursorPositions.delete(label);
  const events = {
    onpointermove({ clientX, currentTarget }) {
      const { left, width } = currentTarget.getBoundingClientRect();
      cursorPositions.set(label, (100 * (clientX - left)) / width);
    },
    onkeydown({ key }) {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (step) cursorPositions.set(label, xs[(cursorIndex ?? xs.length) + step] ?? xs[cursorIndex ?? 0]);
    },
    onpointerleave: clearCursor,
    onblur: clearCursor,
  };
  const getPositionY = (value) => `${100 - (100 * value) / axisMaximum}%`;
  const latest = series.map(({ name, values }) => `${name} ${formatNumber(values.at(-1))}`).join(", ");
  return h(
    ".chart",
    h(
      ".plot",
      { tabindex: 0, role: "group", "aria-label": `${label}. Latest: ${latest}`, ...events },
      h(
        "svg",
        { "aria-hidden": true },
        [0, axisMaximum / 2, axisMaximum].map((value) => [
          h("line.grid", { x1: 0, x2: "100%", y1: getPositionY(value), y2: getPositionY(value) }),
          h("text", { x: -8, y: getPositionY(value), dy: 4, "text-anchor": "end" }, formatCompact(value)),
        ]),
        ["start", "middle", "end"].map((anchor, index) =>
          h(
            "text",
            { x: `${50 * index}%`, y: "100%", dy: 18, "text-anchor": anchor },
            formatTime(timestamps[0] + (span * index) / 2),
          ),
        ),
        h(
          "svg",
          STRETCH_TO_FIT,
          series.map(({ values, tone }) => renderSeries(xs, values, axisMaximum, tone)),
        ),
        cursorIndex !== null && [
          h("line.cursor", { x1: `${xs[cursorIndex]}%`, x2: `${xs[cursorIndex]}%`, y1: 0, y2: "100%" }),
          series.map(({ values, tone }) =>
            h("circle", { class: tone, cx: `${xs[cursorIndex]}%`, cy: getPositionY(values[cursorIndex]), r: 4 }),
          ),
        ],
      ),
      cursorIndex !== null &&
        h(
          ".tip",
          { role: "status", class: xs[cursorIndex] > 50 ? "left" : "right", vars: { x: `${xs[cursorIndex]}%` } },
          h("strong", formatTime(times[cursorIndex])),
          series.map(({ name, tone, values }) =>
            h("span", h("span.dot", { class: tone }), name, h("b", formatNumber(values[cursorIndex]))),
          ),
        ),
    ),
  );
}

export function renderLegend(series) {
  return series.map(({ name, tone }) => h("span.legend", h("span.dot", { class: tone }), name));
}

/** Averages adjacent `values` down to at most SPARKLINE_POINTS, because a small chart of every value is unreadable. */
function downsampleValues(values) {
  const groupSize = Math.ceil(values.length / SPARKLINE_POINTS);
  const means = [];
  for (let end = values.length; end >= groupSize && end > 0; end -= groupSize) {
    means.unshift(sumValues(values.slice(end - groupSize, end)) / groupSize);
  }
  return means;
}

export function renderSparkline(readings, tone) {
  const values = downsampleValues(readings);
  const xs = values.map((_, index) => (100 * index) / (values.length - 1));
  return h(
    "svg.spark",
    { ...STRETCH_TO_FIT, "aria-hidden": true },
    values.length > 1 && renderSeries(xs, values, Math.max(...values, 1), values.some(Boolean) ? tone : "idle"),
  );
}

export function renderMeter(fraction, tone) {
  return h("span.meter", { class: tone, vars: { share: `${Math.min(fraction || 0, 1) * 100}%` } });
}
