import { h } from "../lib/dom.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5 6.25 6.25 0 0 0 0-12.5";

const PATHS = {
  pending: RING,
  queued: `${RING}M8 4.5V8l2.3 1.5`,
  running: "M8 1.75A6.25 6.25 0 1 0 14.25 8",
  completed: `${RING}M5.4 8.2l1.8 1.8 3.4-3.8`,
  failed: `${RING}M5.9 5.9l4.2 4.2m0-4.2l-4.2 4.2`,
  suspended: `${RING}M6.5 5.8v4.4m3-4.4v4.4`,
  cancelled: `${RING}M3.7 12.3l8.6-8.6`,
  skipped: `${RING}M5.5 8h5`,
  interrupted: `${RING}M8 4.8v3.7m0 2.5v.2`,
  undone: "M5.5 2.5l-3 3 3 3M2.5 5.5H9a4 4 0 0 1 0 8H6",
  left: "M10 3.5L5.5 8l4.5 4.5",
  right: "M6 3.5L10.5 8 6 12.5",
  down: "M3.5 6L8 10.5 12.5 6",
  close: "M4 4l8 8m0-8l-8 8",
  plus: "M8 3.5v9M3.5 8h9",
  minus: "M3.5 8h9",
  fork: "M4.5 2v12M4.5 11c0-4 7-1.5 7-6.5V2M9.5 4l2-2 2 2",
  retry: "M2.5 8a5.5 5.5 0 1 0 1.8-4.1L2.5 5.5m0-3v3h3",
  compare: "M2 3h12v10H2zM8 3v10",
  theme: `${RING}v12.5M8 5l3-2.3M8 8.5l5.3-3.8M8 12l6.2-4.4`,
  graph: "M5.5 1.5h5v4h-5zM1.5 10.5h5v4h-5zM9.5 10.5h5v4h-5zM8 5.5V8M4 10.5V8h8v2.5",
  inbox: "M2 9l2-6h8l2 6v4H2zM2 9h3.5l1 2h3l1-2H14",
  lock: "M3.5 7h9v7h-9zM5.5 7V4.5a2.5 2.5 0 0 1 5 0V7",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9M10.3 10.3L14 14",
};

Object.assign(PATHS, {
  undoing: PATHS.undone,
  abandoned: PATHS.skipped,
  expired: PATHS.cancelled,
  rejected: PATHS.failed,
});

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": true, "data-icon": name }, h("path", { d: PATHS[name] }));
