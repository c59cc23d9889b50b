// The trace page: steps through the events of one request, one frame at a time.

import {
  renderBadge,
  renderBreadcrumbs,
  renderCallout,
  renderCard,
  renderHeading,
  renderIconButton,
  renderJobLink,
} from "../components/common.js";
import { renderFailure } from "../components/job-result.js";
import { renderJson, renderSection, renderText } from "../components/value-viewer.js";
import { encodePath, getJson, saveFile } from "../lib/api.js";
import { h, scheduleRender } from "../lib/dom.js";
import { formatCount, formatDuration, formatTime, getSecondsBetween, isFinal, truncateText } from "../lib/format.js";
import { buildCurrentLink, buildLink, getRoute } from "../lib/router.js";

const FRAME_INTERVAL_MS = 900;
const URL_UPDATE_DELAY_MS = 150;
const MAX_LISTED_FRAMES = 300;
const TONES = new Map(
  Object.entries({
    success: "success",
    approve: "success",
    answer: "success",
    error: "error",
    attempt: "error",
    reject: "error",
    asked: "waiting",
    started: "running",
    call: "running",
    decision: "queued",
    choice: "queued",
  }),
);

const getFrameTitle = (frame) => (frame.step ? `${frame.step}: ${frame.skill}` : frame.skill || "agent");

/** Returns whether a job in the trace was accepted and has not ended. */
function hasUnfinishedJobs({ frames }) {
  const finishedJobIds = new Set(frames.filter(({ kind }) => isFinal(kind)).map((frame) => frame.job_id));
  return frames.some((frame) => frame.kind === "accepted" && !finishedJobIds.has(frame.job_id));
}

export function createTracePage(id) {
  let frames = [];
  let timer = null;
  let pendingFrame = null; // Not yet in the URL: browsers rate-limit history.replaceState.
  const clampIndex = (index) => Math.min(Math.max(index, 0), frames.length - 1);
  const getFrameIndex = () => clampIndex(pendingFrame?.n ?? (parseInt(getRoute().query.frame, 10) || 1) - 1);

  function showFrame(index) {
    const updateUrl = () => {
      // Bypass the router, because changing the frame needs no reload.
      history.replaceState(null, "", buildCurrentLink({ frame: clampIndex(index) + 1 }));
      pendingFrame = null;
    };
    clearTimeout(pendingFrame?.timer);
    pendingFrame = { n: index, timer: setTimeout(updateUrl, URL_UPDATE_DELAY_MS) };
    scheduleRender();
    queueMicrotask(scrollToActiveFrame);
  }
  function pausePlayback() {
    clearInterval(timer);
    timer = null;
  }
  function seekFrame(index) {
    pausePlayback();
    showFrame(index);
  }
  function togglePlayback() {
    if (timer) return pausePlayback();
    if (getFrameIndex() === frames.length - 1) showFrame(0);
    timer = setInterval(
      () => (getFrameIndex() + 2 >= frames.length ? seekFrame : showFrame)(getFrameIndex() + 1),
      FRAME_INTERVAL_MS,
    );
  }
  function handleKey(event) {
    const targetIndex = {
      ArrowLeft: getFrameIndex() - 1,
      ArrowRight: getFrameIndex() + 1,
      Home: 0,
      End: frames.length,
    }[event.key];
    if (targetIndex === undefined || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey || !frames.length)
      return;
    event.preventDefault();
    seekFrame(targetIndex);
  }
  addEventListener("keydown", handleKey);

  return {
    title: `Trace ${id.slice(0, 8)}`,
    load: () => getJson(encodePath`traces/${id}`),
    getPollIntervalMs: (trace) => hasUnfinishedJobs(trace) && 2000,
    stop() {
      pausePlayback();
      clearTimeout(pendingFrame?.timer);
      removeEventListener("keydown", handleKey);
    },
    render(trace) {
      frames = trace.frames;
      const activeIndex = getFrameIndex();
      const getOffset = (frame) => getSecondsBetween(frames[0].at, frame.at);
      const exportTrace = () => saveFile(JSON.stringify(trace, null, 2), `trace-${trace.id}.json`);
      const jobBreadcrumbs = frames.some((frame) => frame.job_id === id)
        ? [[`Job ${id.slice(0, 8)}`, buildLink(["jobs", id])]]
        : [];
      return [
        renderBreadcrumbs(["Jobs", buildLink(["jobs"])], ...jobBreadcrumbs),
        renderHeading(
          "Trace",
          `${formatCount(frames.length, "frame")} over ${formatDuration(frames.length && getOffset(frames.at(-1)))}`,
          h("button", { onclick: exportTrace }, "Export JSON"),
        ),
        trace.jobs_left_out > 0 &&
          renderCallout(
            "waiting",
            `${formatCount(trace.jobs_left_out, "job")} omitted: over the trace size limit, or expired.`,
          ),
        frames.length > 0 && [
          h(
            ".player.card",
            h(
              ".actions",
              renderIconButton("first", "First frame", () => seekFrame(0)),
              renderIconButton("previous", "Previous frame", () => seekFrame(activeIndex - 1)),
              renderIconButton(timer ? "pause" : "play", timer ? "Pause" : "Play", togglePlayback, {
                class: "primary",
              }),
              renderIconButton("next", "Next frame", () => seekFrame(activeIndex + 1)),
              renderIconButton("last", "Last frame", () => seekFrame(frames.length)),
            ),
            renderTimeline(frames, activeIndex, seekFrame),
            h("span.frame-position", { role: "status" }, `Frame ${activeIndex + 1} of ${frames.length}`),
          ),
          h(
            ".columns.narrow",
            renderFrameList(frames, activeIndex, seekFrame, getOffset),
            renderFrameDetails(frames[activeIndex], getOffset(frames[activeIndex])),
          ),
        ],
      ];
    },
  };
}

/** Scrolls the frame list to the active frame without scrolling the page. */
function scrollToActiveFrame() {
  const row = document.querySelector(".frames [aria-current]");
  const list = row?.closest(".frames");
  if (!row) return;
  if (list.contains(document.activeElement)) row.focus({ preventScroll: true });
  list.scrollTop = Math.min(
    row.offsetTop,
    Math.max(list.scrollTop, row.offsetTop + row.offsetHeight - list.clientHeight),
  );
}

function renderTimeline(frames, activeIndex, seekFrame) {
  const ticks = frames.map((frame, index) =>
    h("rect", {
      class: `${TONES.get(frame.kind) ?? ""} ${index > activeIndex ? "ahead" : ""}`,
      x: index + 0.08,
      width: 0.84,
      height: 1,
    }),
  );
  return h(
    ".timeline",
    h("svg", { viewBox: `0 0 ${frames.length} 1`, preserveAspectRatio: "none", "aria-hidden": true }, ticks),
    h("input", {
      type: "range",
      min: 1,
      max: frames.length,
      value: String(activeIndex + 1),
      "aria-label": "Frame",
      vars: { frames: frames.length },
      oninput: ({ target }) => seekFrame(target.value - 1),
    }),
  );
}

function renderFrameList(frames, activeIndex, seekFrame, getOffset) {
  const firstIndex = Math.floor(activeIndex / MAX_LISTED_FRAMES) * MAX_LISTED_FRAMES;
  const renderRow = (frame, index) =>
    h(
      "li",
      { key: index, vars: { depth: Math.min(frame.depth, 6) } },
      h(
        "button",
        {
          "aria-current": index === activeIndex ? "step" : null,
          tabindex: index === activeIndex ? 0 : -1,
          onclick: () => seekFrame(index),
        },
        h("span.dot", { class: TONES.get(frame.kind) }),
        h("strong", frame.kind),
        h("span.who", truncateText(getFrameTitle(frame), 200)),
        h("small", `+${formatDuration(getOffset(frame))}`),
      ),
    );
  return h(
    "ol.frames.card",
    { "aria-label": "Frames", afterMount: scrollToActiveFrame },
    frames
      .slice(firstIndex, firstIndex + MAX_LISTED_FRAMES)
      .map((frame, index) => renderRow(frame, firstIndex + index)),
  );
}

function renderFrameDetails(frame, offsetSeconds) {
  const { error, ...otherDetails } = frame.details;
  const isFailure = typeof error?.code === "string";
  const detailEntries = Object.entries(isFailure ? otherDetails : frame.details);
  return renderCard(
    [truncateText(getFrameTitle(frame), 200), frame.job_id && renderJobLink(frame.job_id)],
    h(
      ".about",
      renderBadge(frame.kind, TONES.get(frame.kind)),
      h("span", `${formatTime(frame.at)} · +${formatDuration(offsetSeconds)}`),
    ),
    isFailure ? renderFailure(error) : h("p.lead.lines", frame.summary),
    detailEntries.map(([name, value]) =>
      renderSection(name, typeof value === "string" ? renderText(value) : renderJson(value, "frame")),
    ),
  );
}
