// Line icons. Each is one SVG path on a 24 x 24 grid.
import { h } from "../lib/dom.js";

const CIRCLE_PATH = "M12 3a9 9 0 1 0 0 18a9 9 0 0 0 0-18";
const ICON_PATHS = {
  overview: "M3 12h4l3-8 4 16 3-8h4",
  catalog: "M4 4h6v6H4zM14 4h6v6h-6zM4 14h6v6H4zM14 14h6v6h-6z",
  jobs: "M9 6h11M9 12h11M9 18h11M4 6h1M4 12h1M4 18h1",
  approvals: "M3 13l3-8h12l3 8v6H3zM3 13h5l1 3h6l1-3h5",
  outside: "M14 4h6v6M20 4l-9 9M18 14v6H4V6h6",
  dark: "M20 14.5A8.5 8.5 0 0 1 9.5 4A8.5 8.5 0 1 0 20 14.5",
  light: "M12 8a4 4 0 1 0 0 8a4 4 0 0 0 0-8M12 2v2M12 20v2M2 12h2M20 12h2M5 5l1 1M18 18l1 1M5 19l1-1M18 6l1-1",
  leave: "M10 4H4v16h6M9 12h12M17 8l4 4-4 4",
  search: "M11 4a7 7 0 1 0 0 14a7 7 0 0 0 0-14M16 16l5 5",
  warning: "M12 3L2 20h20zM12 10v4M12 17v.1",
  info: `${CIRCLE_PATH}M12 11v5M12 8v.1`,
  done: `${CIRCLE_PATH}M8 12l3 3 5-6`,
  worker: "M4 4h16v7H4zM4 13h16v7H4zM8 7.5h.1M8 16.5h.1",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  download: "M12 4v11M7 11l5 5 5-5M4 20h16",
  play: "M7 4l13 8-13 8z",
  pause: "M8 5v14M16 5v14",
  previous: "M15 5l-7 7 7 7",
  next: "M9 5l7 7-7 7",
  first: "M18 5l-7 7 7 7M6 5v14",
  last: "M6 5l7 7-7 7M18 5v14",
};

export function renderIcon(name) {
  return h("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": true }, h("path", { d: ICON_PATHS[name] }));
}
