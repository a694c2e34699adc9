// The graph's scrolling, zoomable surface. The server lays it out; only what is in sight is drawn.

import { h, useLayoutEffect, useMemo, useRef, useState } from "../lib/dom.js";
import { icon } from "../parts/icons.js";
import { useViewport } from "../parts/rows.js";
import { URGENT, places } from "./places.js";
import { arrowheads, boxShape, isPaged, labelShape, lineShape, pagerControl } from "./shapes.js";
import { begunUndos } from "./undos.js";

const MARGIN = 1200; // Drawn beyond the edges, so that Tab finds the next step.
const MOST_LINES = 1000; // The lines of a very wide fan all pass through the same view.
const [LEAST_ZOOM, LEAST_FITTED_ZOOM, MOST_ZOOM] = [0.2, 0.7, 2];

export function Graph({ view: diagram, run, step: selected, parameters }) {
  const { progress } = run;
  const undos = useMemo(() => begunUndos(run), [run]);
  const [surface, look] = useViewport();
  const [chosen, choose] = useState(); // A zoom, and the point that was in the middle before it.
  const opened = useRef(false);
  const where = useMemo(() => places(diagram.boxes, progress, selected), [diagram, progress, selected]);
  const zoom = chosen?.zoom ?? fittedZoom(diagram, surface.current);

  function sight() {
    const { scrollLeft = 0, scrollTop = 0, clientWidth = 0, clientHeight = 0, firstChild } = surface.current ?? {};
    const [left, top] = [scrollLeft - (firstChild?.offsetLeft ?? 0), scrollTop - (firstChild?.offsetTop ?? 0)];
    return {
      left: left / zoom,
      top: top / zoom,
      right: (left + clientWidth) / zoom,
      bottom: (top + clientHeight) / zoom,
    };
  }

  function centre(x, y) {
    surface.current.scrollTo(x * zoom - surface.current.clientWidth / 2, y * zoom - surface.current.clientHeight / 2);
    look();
  }

  function zoomBy(factor) {
    const { left, top, right, bottom } = sight();
    choose({
      zoom: Math.min(MOST_ZOOM, Math.max(LEAST_ZOOM, zoom * factor)),
      middle: [(left + right) / 2, (top + bottom) / 2],
    });
  }

  /** Bring the selected step into sight; at first, failing that, one that needs attention, or the top. */
  function reveal() {
    const find = (test) => diagram.boxes.find((box) => box.kind !== "group" && test(where.pathOf(box.path), box));
    const needsAttention = (path, { kind }) =>
      progress.gates[`${kind}:${path}`] === "open" || URGENT.includes(progress.steps[path]);
    const box =
      (selected && find((path) => path === selected)) ||
      (!opened.current && (find(needsAttention) ?? diagram.boxes[0]));
    const seen = sight();
    const hidden =
      box &&
      (box.x < seen.left || box.x + box.width > seen.right || box.y < seen.top || box.y + box.height > seen.bottom);
    if (hidden) centre(box.x + box.width / 2, box.y);
    opened.current = true;
  }

  const measured = Boolean(surface.current);
  useLayoutEffect(() => void (measured && reveal()), [selected, measured]);
  useLayoutEffect(() => void (chosen && centre(...chosen.middle)), [chosen]);

  const { boxes, lines } = inSight(diagram, sight());
  const context = { progress, undos, where, selected, folded: parameters.getAll("folded") };
  const zoomButton = (symbol, label, factor) =>
    h("button", { type: "button", "aria-label": label, onclick: () => zoomBy(factor) }, icon(symbol));
  return h(
    ".graph",
    h(
      ".surface",
      { ref: surface, onscroll: look },
      h(
        ".extent",
        { style: { width: `${diagram.width * zoom}px`, height: `${diagram.height * zoom}px` } },
        h(
          ".sheet",
          { style: { scale: String(zoom) } },
          h(
            "div",
            boxes.map((box) => boxShape(box, context)),
          ),
          h(
            "svg",
            { "aria-hidden": true },
            arrowheads(),
            lines.map((line) => lineShape(line, context)),
          ),
          h(
            "div",
            lines.filter((line) => line.label_at).map((line) => labelShape(line, context)),
          ),
        ),
      ),
    ),
    h(".laps", where.scope("").pagers.filter(isPaged).map(pagerControl)),
    h(".zoom", zoomButton("plus", "Zoom in", 1.25), zoomButton("minus", "Zoom out", 0.8)),
  );
}

/** The whole graph if that stays readable, else its width. */
function fittedZoom(diagram, surface) {
  if (!surface) return 1;
  const byWidth = Math.min(1, (surface.offsetWidth - 16) / diagram.width);
  const whole = Math.min(byWidth, (surface.offsetHeight - 2) / diagram.height);
  return whole >= LEAST_FITTED_ZOOM ? whole : Math.max(LEAST_FITTED_ZOOM, byWidth);
}

function inSight(diagram, seen) {
  const near = (left, top, right, bottom) =>
    right > seen.left - MARGIN &&
    left < seen.right + MARGIN &&
    bottom > seen.top - MARGIN &&
    top < seen.bottom + MARGIN;
  const endsNear = ({ bounds: [left, top, right, bottom] }) =>
    near(left, top, left, bottom) || near(right, top, right, bottom);
  const lines = diagram.lines.filter((line) => near(...line.bounds));
  return {
    boxes: diagram.boxes.filter((box) => near(box.x, box.y, box.x + box.width, box.y + box.height)),
    lines: lines.length > MOST_LINES ? lines.filter(endsNear).slice(0, MOST_LINES) : lines,
  };
}
