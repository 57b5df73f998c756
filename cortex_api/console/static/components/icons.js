// Stroke icons, as SVG paths in a 20 x 20 view box.

import { svg } from "../dom.js";

const CIRCLE_PATH = "M10 3a7 7 0 1 0 0 14 7 7 0 0 0 0-14";
const ICON_PATHS = {
  overview: "M4 16v-5M8 16V4M12 16V8M16 16v-3",
  sessions: "M7.5 3h5v4h-5zM3 13h5v4H3zM12 13h5v4h-5zM10 7v3M5.5 13v-3h9v3",
  chat: "M3 4h14v9.5H9.5L6 16.5v-3H3z",
  inbox: "M3 11l2-7h10l2 7v5H3zM3 11h4l1 2h4l1-2h4",
  batches: "M3 4h14v12H3zM3 8h14M3 12h14M8 4v12",
  schedules: `${CIRCLE_PATH}M10 6v4l2.5 2`,
  theme: "M16.5 11.5A6.7 6.7 0 1 1 8.5 3.5a5.8 5.8 0 0 0 8 8",
  logout: "M8 4H4v12h4M8.5 10H17M14 7l3 3-3 3",
  close: "M5.5 5.5l9 9M14.5 5.5l-9 9",
  plus: "M10 4.5v11M4.5 10h11",
  file: "M5 3h6.5L15 6.5V17H5zM11 3v4h4",
  check: "M4.5 10.5l3.5 3.5 7.5-8",
  spinner: "M10 4a6 6 0 1 1-6 6",
  idle: "M10 6a4 4 0 1 0 0 8 4 4 0 0 0 0-8",
  pause: "M7.5 5.5v9M12.5 5.5v9",
  alert: "M10 4.5v7M10 15v.2",
  dash: "M5.5 10h9",
  retry: "M15.5 10A5.5 5.5 0 1 1 13.5 5.8M14 3v3.3h-3.3",
};

export const renderIcon = (name) =>
  svg(
    `svg.icon.icon-${name}`,
    { viewBox: "0 0 20 20", "aria-hidden": true },
    svg("path", { d: ICON_PATHS[name] }),
  );
