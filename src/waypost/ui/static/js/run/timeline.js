// A row for each step, with a bar for each attempt and each wait.

import { getPlain, runPath } from "../lib/api.js";
import { h, reconcile } from "../lib/dom.js";
import { duration, statusName } from "../lib/format.js";
import { here } from "../lib/route.js";
import { empty } from "../parts/common.js";
import { icon } from "../parts/icons.js";
import { virtualRows } from "../parts/rows.js";
import { timeScale } from "./scale.js";

const percent = (share) => `${(share * 100).toFixed(2)}%`;

export function timelineView(id) {
  const axis = h("div");
  const list = virtualRows("Timeline");
  const element = h(".timeline", axis, list.element);
  let spans, lanes, loaded, context, revealed;

  function draw() {
    if (!spans.length) {
      const nothing = () => empty("pending", "No step has started", "Each attempt will show here as it begins.");
      return reconcile(axis, [["empty", nothing]]);
    }
    const scale = timeScale(spans, Date.now());
    const ticks = scale.ticks.map(({ share, ms }) => [percent(share), duration(ms)]);
    const tick = ([left, label]) => h("span", { style: { left } }, label);
    reconcile(axis, [[ticks, () => h(".lane.axis", h("span", "Step"), h(".track", ticks.map(tick)), h("span", "Worked"))]]);
    list.show(lanes, ([path, own]) => lane(path, own, scale, context));
  }

  async function show(latest) {
    context = latest;
    const { sequence } = latest.head;
    if (sequence !== loaded) {
      spans = await getPlain(runPath(id, "timeline"), { at: sequence });
      [lanes, loaded] = [nested([...Map.groupBy(spans, (span) => span.path)]), sequence];
    }
    draw();
    if (latest.step !== revealed) list.reveal(lanes.findIndex(([path]) => path === latest.step));
    revealed = latest.step;
  }

  return { element, show, tick: () => spans.some((span) => span.end_ms == null) && draw() };
}

/** In the order that they began, but each followed by its own items, laps and steps. */
function nested(lanes, depth = 1) {
  if (lanes.length < 2) return lanes;
  const groups = Map.groupBy(lanes, ([path]) => path.split(/(?=[/[])/, depth).join(""));
  return [...groups.values()].flatMap((group) => nested(group, depth + 1));
}

/** Where room is short, the outermost name gives way first: the row above shows it too. */
function laneName(path, status) {
  const [, outer, inner] = path.match(/^([^/[]*)(.*)$/s);
  const parts = inner ? [h("span.clipped.outer", outer), h("span.clipped", inner)] : h("span.clipped", outer);
  return h(inner ? "span.name.inner" : "span.name", { "data-status": status, title: path }, icon(status), parts);
}

function lane(path, spans, scale, { run, step, past }) {
  const length = (span) => (span.end_ms ?? scale.end) - span.start_ms;
  const bars = spans.map((span) => {
    const [from, to] = [scale.shareOf(span.start_ms), scale.shareOf(span.end_ms ?? scale.end)];
    const what = span.attempt ? `Attempt ${span.attempt}, ${statusName(span.status)}` : "Waiting for approval";
    const style = { left: percent(from), width: percent(to - from) };
    return { style, title: `${what}: ${duration(length(span))}`, "data-status": span.status };
  });
  const worked = spans.filter((span) => span.status !== "suspended");
  const total = worked.length ? duration(worked.reduce((sum, span) => sum + length(span), 0)) : "";
  const status = run.progress.steps[path] ?? "pending";
  const cursor = past && percent(scale.shareOf(run.moment.at_ms));
  const attributes = { href: here({ step: path }), "aria-current": path === step, "data-id": path };
  const gap = ([from, to]) => h("i.gap", { style: { left: percent(from), width: percent(to - from) } });
  const build = () =>
    h(
      "a.lane",
      attributes,
      laneName(path, status),
      h(".track", scale.gaps.map(gap), bars.map((bar) => h("i.bar", bar)), cursor && h("i.cursor", { style: { left: cursor } })),
      h("span.muted", total),
    );
  return [[attributes, bars, status, cursor, scale.gaps], build];
}
