// A row for each step, with a bar for each stretch of work, each wait, each backoff and each crash.

import { h, useMemo } from "../lib/dom.js";
import { duration } from "../lib/format.js";
import { here } from "../lib/route.js";
import { elided, empty } from "../parts/common.js";
import { icon } from "../parts/icons.js";
import { VirtualRows } from "../parts/rows.js";
import { timeScale } from "./scale.js";

const LEGEND = [
  ["work", "completed", "Work"],
  ["work", "failed", "Failed attempt"],
  ["wait", null, "Wait"],
  ["backoff", null, "Backoff"],
  ["outage", null, "No process"],
  ["holds", null, "Holds others"],
];
const MOST_BARS = 300;
const LABELLED_SHARE = 0.12;

const percent = (share) => `${(share * 100).toFixed(2)}%`;

export function Timeline({ view, run, step, call, past }) {
  const { lanes } = view;
  const spans = useMemo(() => lanes.flatMap((each) => each.spans), [view]);
  // The server's clock, which wrote the spans, and not the browser's.
  const loadedAt = useMemo(() => performance.now(), [view]);
  const elapsed = useMemo(() => spans.some((span) => span.end_ms == null), [view]) ? performance.now() - loadedAt : 0;
  const scale = useMemo(() => timeScale(spans, view.now_ms + elapsed), [view, elapsed]);
  if (!lanes.length) return empty("pending", "No step has started", "Each attempt will show here as it begins.");

  const cursor = past && h("i.cursor", { style: { left: percent(scale.shareOf(run.moment.at_ms)) } });
  const gaps = () =>
    scale.gaps.map(([from, to]) => h("i.gap", { style: { left: percent(from), width: percent(to - from) } }));
  const isChosen = (lane) => lane.path === step && lane.call === call;
  const draw = (lane) =>
    h(
      "a.lane",
      {
        key: `${lane.path} ${lane.call}`,
        href: here({ step: lane.path, call: lane.call }),
        "aria-current": isChosen(lane) || null,
        "data-path": lane.call == null ? lane.path : null,
      },
      h(
        "span.name",
        { "data-status": lane.status, style: { paddingLeft: `${Math.min(lane.depth, 6) * 12}px` } },
        icon(lane.status),
        lane.call == null ? elided(lane.name) : h("span.clipped", { title: lane.name }, lane.name),
      ),
      h(
        ".track",
        gaps(),
        lane.spans.slice(-MOST_BARS).map((span) => bar(span, scale)),
        cursor,
      ),
      h("span.muted.figure", lane.worked_ms != null && duration(lane.worked_ms + (lane.working ? elapsed : 0))),
      h("span.muted.figure", waited(lane.spans, scale)),
    );
  const tick = ({ share, ms }) => h("span", { style: { left: percent(share) } }, duration(ms));
  const key = ([kind, status, name]) => h("span", h("i.bar", { "data-kind": kind, "data-status": status }), name);
  return h(
    ".timeline",
    h(
      ".lane.axis",
      h("span", "Step"),
      h(".track", scale.ticks.map(tick)),
      h("span.figure", "Worked"),
      h("span.figure", "Waited"),
    ),
    h(VirtualRows, { label: "Timeline", items: lanes, draw, chosen: lanes.findIndex(isChosen) }),
    h(".legend", LEGEND.map(key), scale.gaps.length > 0 && h("span", h("i.gap"), "Drawn short")),
  );
}

function waited(spans, scale) {
  const idle = spans.filter((span) => span.kind !== "work" && span.kind !== "holds");
  return idle.length > 0 && duration(idle.reduce((sum, span) => sum + (span.end_ms ?? scale.end) - span.start_ms, 0));
}

function bar({ kind, status, label, start_ms, end_ms }, scale) {
  const end = end_ms ?? Math.max(scale.end, start_ms);
  const [from, to] = [scale.shareOf(start_ms), scale.shareOf(end)];
  const length = duration(end - start_ms);
  const attributes = {
    style: { left: percent(from), width: percent(to - from) },
    title: `${label}: ${length}`,
    "data-kind": kind,
    "data-status": status,
  };
  const labelled = kind !== "holds" && kind !== "work" && to - from > LABELLED_SHARE;
  return h("i.bar", attributes, labelled && h("b", `${length} · ${label}`));
}
