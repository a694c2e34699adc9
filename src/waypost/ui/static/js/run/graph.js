// The graph's scrolling, zoomable surface. The server lays it out; only what is in sight is built.

import { getPlain, runPath } from "../lib/api.js";
import { h, reconcile, svg } from "../lib/dom.js";
import { icon } from "../parts/icons.js";
import { places } from "./places.js";
import { arrowheads, boxShape, isPaged, labelShape, lineShape, pagerControl } from "./shapes.js";

const MARGIN = 1200; // Built beyond the edges, so that Tab finds the next step.
const MOST_LINES = 1000; // The lines of a very wide fan all pass through the same view.
const [LEAST_ZOOM, LEAST_FITTED_ZOOM, MOST_ZOOM] = [0.2, 0.7, 2];

export function graphView(id) {
  const [boxes, labels, lines, laps] = [h("div"), h("div"), svg("g"), h(".laps")];
  const sheet = h(".sheet", boxes, svg("svg", { "aria-hidden": true }, arrowheads(), lines), labels);
  const extent = h(".extent", sheet);
  const surface = h(".surface", { onscroll: draw }, extent);
  const zoomButton = (symbol, label, factor) =>
    h("button", { type: "button", "aria-label": label, onclick: () => zoomBy(factor) }, icon(symbol));
  const zooming = h(".zoom", zoomButton("plus", "Zoom in", 1.25), zoomButton("minus", "Zoom out", 0.8));
  const element = h(".graph", surface, laps, zooming);
  let diagram, loaded, context, chosenZoom, revealed;
  let zoom = 1;
  new ResizeObserver(draw).observe(surface);

  function zoomBy(factor) {
    const middle = sight();
    chosenZoom = Math.min(MOST_ZOOM, Math.max(LEAST_ZOOM, zoom * factor));
    draw();
    centre((middle.left + middle.right) / 2, (middle.top + middle.bottom) / 2);
  }

  function sight() {
    const [left, top] = [surface.scrollLeft - extent.offsetLeft, surface.scrollTop - extent.offsetTop];
    const [right, bottom] = [left + surface.clientWidth, top + surface.clientHeight];
    return { left: left / zoom, top: top / zoom, right: right / zoom, bottom: bottom / zoom };
  }

  function centre(x, y) {
    surface.scrollTo(x * zoom - surface.clientWidth / 2, y * zoom - surface.clientHeight / 2);
    draw();
  }

  function draw() {
    if (!context || !element.isConnected) return;
    const fitted = Math.min(1, (surface.offsetWidth - 16) / diagram.width, (surface.offsetHeight - 2) / diagram.height);
    const widthFitted = Math.min(1, Math.max(LEAST_FITTED_ZOOM, (surface.offsetWidth - 16) / diagram.width));
    zoom = chosenZoom ?? (fitted >= LEAST_FITTED_ZOOM ? fitted : widthFitted);
    Object.assign(extent.style, { width: `${diagram.width * zoom}px`, height: `${diagram.height * zoom}px` });
    sheet.style.scale = zoom;

    const seen = sight();
    const near = (left, top, right, bottom) =>
      right > seen.left - MARGIN && left < seen.right + MARGIN && bottom > seen.top - MARGIN && top < seen.bottom + MARGIN;
    const nearBoxes = diagram.boxes.filter((box) => near(box.x, box.y, box.x + box.width, box.y + box.height));
    let nearLines = diagram.lines.filter((line) => near(...line.bounds));
    if (nearLines.length > MOST_LINES) {
      const endsNear = ({ bounds: [left, top, right, bottom] }) => near(left, top, left, bottom) || near(right, top, right, bottom);
      nearLines = nearLines.filter(endsNear).slice(0, MOST_LINES);
    }
    reconcile(boxes, nearBoxes.map((box) => boxShape(box, context)));
    reconcile(lines, nearLines.map((line) => lineShape(line, context)));
    reconcile(labels, nearLines.filter((line) => line.label).map((line) => labelShape(line, context)));
  }

  /** Bring the selected step into sight; at first, failing that, one that needs attention, or the top. */
  function reveal() {
    const { where, progress, selected } = context;
    const find = (test) => diagram.boxes.find((box) => box.kind !== "group" && test(where.pathOf(box.path), box));
    const needsAttention = (path, { kind }) =>
      ["failed", "suspended", "running"].includes(progress.gates[`${kind}:${path}`] ?? progress.steps[path]);
    const first = revealed === undefined;
    const box = (selected && find((path) => path === selected)) || (first && (find(needsAttention) ?? diagram.boxes[0]));
    const seen = sight();
    const hidden = box && (box.x < seen.left || box.x + box.width > seen.right || box.y < seen.top || box.y + box.height > seen.bottom);
    if (hidden) centre(box.x + box.width / 2, box.y);
    revealed = selected;
  }

  async function show({ run, step, parameters }) {
    const [digest, folded] = [run.definition_digest, parameters.getAll("folded")];
    const wanted = JSON.stringify([digest, folded]);
    if (wanted !== loaded) [diagram, loaded] = [await getPlain(runPath(id, "diagram"), { digest, folded }), wanted];
    context = { progress: run.progress, where: places(diagram.boxes, run.progress, step), selected: step, folded };
    const pagers = context.where.scope("").pagers.filter(isPaged);
    reconcile(laps, pagers.map((pager) => [[pager, String(parameters)], () => pagerControl(pager)]));
    draw();
    if (step !== revealed) reveal();
  }

  return { element, show };
}
