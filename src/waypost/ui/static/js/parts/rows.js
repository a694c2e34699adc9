// A scrolling list that builds only the rows in sight, so that its length costs nothing.

import { h, reconcile } from "../lib/dom.js";

const ROW_HEIGHT = 32; // As in run.css.
const SPARE_ROWS = 15;

export function virtualRows(label) {
  const body = h("div");
  const element = h(".virtual", { onscroll: draw, role: "group", "aria-label": label }, body);
  let items = [];
  let describe;
  new ResizeObserver(draw).observe(element);

  function draw() {
    const first = Math.max(0, Math.floor(element.scrollTop / ROW_HEIGHT) - SPARE_ROWS);
    const size = Math.ceil(element.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS;
    body.style.height = `${items.length * ROW_HEIGHT}px`;
    body.style.paddingTop = `${first * ROW_HEIGHT}px`;
    reconcile(body, items.slice(first, first + size).map((item) => describe(item)));
  }

  return {
    element,
    /** `row(item)` gives a `[key, build]` pair. */
    show(all, row) {
      [items, describe] = [all, row];
      draw();
    },
    reveal(index) {
      const top = index * ROW_HEIGHT;
      if (index >= 0 && (top < element.scrollTop || top + ROW_HEIGHT > element.scrollTop + element.clientHeight)) {
        element.scrollTop = top - element.clientHeight / 2;
      }
    },
  };
}
