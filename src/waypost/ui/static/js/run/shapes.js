// The boxes and lines of a graph.

import { h } from "../lib/dom.js";
import { count, duration, sentence, statusName } from "../lib/format.js";
import { here } from "../lib/route.js";
import { icon } from "../parts/icons.js";
import { toneOf } from "./undos.js";

// A gate's standing, as its word and the status whose colour it takes.
const GATES = {
  pending: ["approval", "pending"],
  open: ["approval", "suspended"],
  approved: ["approved", "completed"],
  rejected: ["rejected", "failed"],
  expired: ["expired", "cancelled"],
};

const frame = (box) => ({ left: `${box.x}px`, top: `${box.y}px`, width: `${box.width}px`, height: `${box.height}px` });

export function boxShape(box, { progress, undos, where, selected, folded }) {
  const path = where.pathOf(box.path);
  const [key, href, style] = [`${box.kind} ${box.path}`, here({ step: path }), frame(box)];
  if (box.kind === "before" || box.kind === "after") {
    const [word, status] = GATES[progress.gates[`${box.kind}:${path}`] ?? "pending"];
    return h(
      `a.gate.${box.kind}`,
      { key, href, style, "data-status": status, "aria-label": `${word} ${box.kind} ${path}` },
      icon(status),
      word,
    );
  }

  const undo = undos.find((each) => each.path === path && each.call === undefined)?.standing;
  const status = undo ? toneOf(undo) : (progress.steps[path] ?? "pending");
  const pagers = box.kind === "group" ? where.scope(box.path).pagers.filter(isPaged) : [];
  const chosen = path === selected || (box.kind !== "group" && selected?.startsWith(`${path}[`));
  const step = where.stepOf(box.path);
  const isInside = (each) =>
    each.path === step ? each.call !== undefined : each.path.startsWith(`${step}[`) || each.path.startsWith(`${step}/`);
  const undoneInside = undos.filter((each) => each.standing === "undone" && isInside(each)).length;
  const [failed, visits] = [progress.failed[step]?.length, box.cyclic && progress.visits[step]];
  return h(
    `.box.${box.kind}${box.each ? ".many" : ""}${chosen ? ".chosen" : ""}`,
    { key, style, "data-status": status, "data-path": path },
    h(
      "a",
      { href, title: path, "aria-label": `${path}, ${undo ?? statusName(status)}` },
      icon(status),
      h("strong", box.label),
      !pagers.length && h("small", undo ?? noteOf(box, path, status, progress, where)),
    ),
    failed > 0 && h("span.corner", { "data-status": "failed" }, `${failed} failed`),
    undoneInside > 0 && h("span.corner.left", { "data-status": "undone" }, `${undoneInside} undone`),
    visits > 0 &&
      h(
        "a.visits",
        { href: here({ step }), title: count(visits, "visit"), "aria-label": `${count(visits, "visit")} of ${step}` },
        `×${visits}`,
      ),
    box.kind !== "step" && foldLink(box, folded),
    h(".pagers", pagers.map(pagerControl)),
  );
}

export const isPaged = ({ first, last }) => last >= first;

function noteOf(box, path, status, progress, where) {
  const notes = [box.entry && "start"];
  if (box.each) {
    const items = where.itemsOf(path);
    if (!items.length) return `for each of ${box.each}`;
    notes.push(`${items.filter((each) => each === "completed").length} of ${items.length}`);
  } else if (box.loop) {
    notes.push(path in progress.laps ? count(progress.laps[path], "lap") : "loop");
  }
  if (box.cyclic && status === "pending" && !path.endsWith("]")) return "not visited";
  const took = progress.durations_ms[path];
  notes.push(status === "completed" && took != null ? duration(took) : (progress.waits[path] ?? statusName(status)));
  notes.push(path in progress.attempts && `try ${progress.attempts[path]}`);
  return notes
    .filter(Boolean)
    .slice(0, box.entry ? 3 : 2)
    .join(" · ");
}

function foldLink({ path, kind }, folded) {
  const open = kind === "group";
  const href = here({ folded: open ? [...folded, path] : folded.filter((other) => other !== path) });
  const label = `${open ? "Fold" : "Unfold"} ${path}`;
  return h("a.fold", { href, title: label, "aria-label": label }, icon(open ? "minus" : "plus"));
}

export function pagerControl({ noun, path, first, last, index, failed }) {
  function arrow(symbol, word, target) {
    const href = target >= first && target <= last ? here({ step: `${path}[${target}]` }) : null;
    return h("a", { href, "aria-label": href && `${word} ${noun}` }, icon(symbol));
  }
  const label = noun === "lap" ? `${sentence(noun)} ${index} of ${last}` : `Item [${index}] of ${last + 1}`;
  const failure =
    !path && failed.length > 0 && h("a.failed-lap", { href: here({ step: failed[0] }) }, `${failed.length} failed`);
  return h(
    ".pager",
    { key: noun },
    arrow("left", "Previous", index - 1),
    label,
    arrow("right", "Next", index + 1),
    failure,
  );
}

const timesTaken = (line, { progress, where }) =>
  line.hop && progress.hops[where.scope(line.scope ?? "").prefix + line.hop];

function fateOf(line, context) {
  const { prefix, pagers } = context.where.scope(line.scope ?? "");
  const taken =
    timesTaken(line, context) ||
    (line.id ? context.progress.edges[prefix + line.id] : pagers.at(-1)?.last > 1 || undefined);
  return taken === undefined ? "open" : taken ? "taken" : "skipped";
}

const keyOf = (line) => `${line.scope ?? ""}/${line.id}`;

export function lineShape(line, context) {
  const fate = fateOf(line, context);
  const attributes = {
    key: keyOf(line),
    d: line.curve,
    "data-edge": line.id,
    "data-fate": fate,
    "marker-end": `url(#arrow-${fate})`,
  };
  return h(line.dashed ? "path.line.dashed" : "path.line", attributes);
}

export function labelShape(line, context) {
  const style = { left: `${line.label_at[0]}px`, top: `${line.label_at[1]}px` };
  const times = timesTaken(line, context);
  const text = [line.label, times && `×${times}`].filter(Boolean).join(" ");
  return (
    text &&
    h("span.edge-label", { key: keyOf(line), style, "data-edge": line.id, "data-fate": fateOf(line, context) }, text)
  );
}

export function arrowheads() {
  const size = { viewBox: "0 0 8 8", markerWidth: 7, markerHeight: 7, markerUnits: "userSpaceOnUse" };
  const marker = (fate) =>
    h(
      "marker",
      { id: `arrow-${fate}`, "data-fate": fate, refX: 7.5, refY: 4, orient: "auto", ...size },
      h("path", { d: "M0 0L8 4L0 8z" }),
    );
  return h("defs", ["open", "taken", "skipped"].map(marker));
}
