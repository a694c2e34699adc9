// The boxes and lines of a graph, each as a `[key, build]` pair.

import { h, svg } from "../lib/dom.js";
import { count, duration, sentence, statusName } from "../lib/format.js";
import { here } from "../lib/route.js";
import { icon } from "../parts/icons.js";

const GATE_NAMES = { pending: "approval", suspended: "approval", completed: "approved", cancelled: "rejected" };

const frame = (box) => ({ left: `${box.x}px`, top: `${box.y}px`, width: `${box.width}px`, height: `${box.height}px` });

export function boxShape(box, { progress, where, selected, folded }) {
  const path = where.pathOf(box.path);
  const href = here({ step: path });
  if (box.kind === "before" || box.kind === "after") {
    const status = progress.gates[`${box.kind}:${path}`] ?? "pending";
    const label = `${GATE_NAMES[status]} ${box.kind} ${path}`;
    const attributes = { href, style: frame(box), "data-status": status, "data-id": label, "aria-label": label };
    return [[box, href, status], () => h(`a.gate.${box.kind}`, attributes, icon(status), GATE_NAMES[status])];
  }

  const status = progress.steps[path] ?? "pending";
  const pagers = box.kind === "group" ? where.scope(box.path).pagers : [];
  const note = noteOf(box, path, status, progress, where);
  const chosen = path === selected || (box.kind !== "group" && selected?.startsWith(`${path}[`));
  const build = () =>
    h(
      `.box.${box.kind}${box.each ? ".many" : ""}${chosen ? ".chosen" : ""}`,
      { style: frame(box), "data-status": status, "data-path": path },
      h(
        "a",
        { href, title: path, "data-id": path, "aria-label": `${path}, ${statusName(status)}` },
        icon(status),
        h("strong", box.label),
        !pagers.some(isPaged) && h("small", note),
      ),
      box.kind !== "step" && foldLink(box, folded),
      h(".pagers", pagers.filter(isPaged).map(pagerControl)),
    );
  return [[box, href, status, note, chosen, pagers], build];
}

export const isPaged = ({ first, last }) => last >= first;

function noteOf(box, path, status, progress, where) {
  const notes = [];
  if (box.each) {
    const items = where.itemsOf(path);
    const having = (wanted) => items.filter((each) => each === wanted).length;
    if (!items.length) return `for each of ${box.each}`;
    notes.push(`${having("completed")} of ${items.length}`, having("failed") && `${having("failed")} failed`);
  } else if (box.loop) {
    notes.push(path in progress.laps ? count(progress.laps[path], "lap") : "loop");
  }
  const took = progress.durations_ms[path];
  notes.push(status === "completed" && took != null ? duration(took) : statusName(status));
  notes.push(path in progress.attempts && `try ${progress.attempts[path]}`);
  return notes.filter(Boolean).slice(0, 2).join(" · ");
}

function foldLink({ path, kind }, folded) {
  const open = kind === "group";
  const href = here({ folded: open ? [...folded, path] : folded.filter((other) => other !== path) });
  const label = `${open ? "Fold" : "Unfold"} ${path}`;
  return h("a.fold", { href, title: label, "aria-label": label, "data-id": `fold ${path}` }, icon(open ? "minus" : "plus"));
}

export function pagerControl({ noun, path, first, last, index }) {
  function arrow(symbol, word, target) {
    const href = target >= first && target <= last && here({ step: `${path}[${target}]` });
    return h("a", { href, "aria-label": href && `${word} ${noun}`, "data-id": `${word} ${path}` }, icon(symbol));
  }
  const label = noun === "lap" ? `${sentence(noun)} ${index} of ${last}` : `Item [${index}] of ${last + 1}`;
  return h(".pager", arrow("left", "Previous", index - 1), label, arrow("right", "Next", index + 1));
}

function fateOf(line, { progress, where }) {
  const { prefix, pagers } = where.scope(line.scope ?? "");
  const taken = line.id ? progress.edges[prefix + line.id] : pagers.at(-1)?.last > 1 || undefined;
  return taken === undefined ? "open" : taken ? "taken" : "skipped";
}

export function lineShape(line, context) {
  const fate = fateOf(line, context);
  const attributes = { d: line.curve, "data-edge": line.id, "data-fate": fate, "marker-end": `url(#arrow-${fate})` };
  return [[line, fate], () => svg(line.dashed ? "path.line.dashed" : "path.line", attributes)];
}

export function labelShape(line, context) {
  const fate = fateOf(line, context);
  const style = { left: `${line.label_at[0]}px`, top: `${line.label_at[1]}px` };
  return [[line, fate], () => h("span.edge-label", { style, "data-fate": fate }, line.label)];
}

export function arrowheads() {
  const size = { viewBox: "0 0 8 8", markerWidth: 7, markerHeight: 7, markerUnits: "userSpaceOnUse" };
  const marker = (fate) =>
    svg(
      "marker",
      { id: `arrow-${fate}`, "data-fate": fate, refX: 7.5, refY: 4, orient: "auto", ...size },
      svg("path", { d: "M0 0L8 4L0 8z" }),
    );
  return svg("defs", ["open", "taken", "skipped"].map(marker));
}
