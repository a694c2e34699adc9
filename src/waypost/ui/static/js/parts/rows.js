// A scrolling list that draws only the rows in sight, so that its length costs nothing.

import { h, useLayoutEffect, useRef, useState } from "../lib/dom.js";

const ROW_HEIGHT = 32; // As in run.css.
const SPARE_ROWS = 15;

/** A hook: a ref for an element, and a function for its `onscroll`. The component is drawn again when it moves or resizes. */
export function useViewport() {
  const element = useRef();
  const [, setSight] = useState();
  const look = () =>
    element.current &&
    setSight(["scrollLeft", "scrollTop", "offsetWidth", "offsetHeight"].map((name) => element.current[name]).join());
  useLayoutEffect(() => {
    const observer = new ResizeObserver(look);
    observer.observe(element.current);
    look();
    return () => observer.disconnect();
  }, []);
  return [element, look];
}

/** The row at the index `chosen` is brought into sight whenever that changes. */
export function VirtualRows({ label, items, draw, chosen }) {
  const [list, look] = useViewport();
  useLayoutEffect(() => {
    const { scrollTop, clientHeight } = list.current;
    const top = chosen * ROW_HEIGHT;
    if (chosen >= 0 && (top < scrollTop || top + ROW_HEIGHT > scrollTop + clientHeight)) {
      list.current.scrollTop = top - clientHeight / 2;
    }
    look();
  }, [chosen]);

  const { scrollTop = 0, clientHeight = 0 } = list.current ?? {};
  const first = Math.max(0, Math.floor(scrollTop / ROW_HEIGHT) - SPARE_ROWS);
  const size = Math.ceil(clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS;
  const style = { height: `${items.length * ROW_HEIGHT}px`, paddingTop: `${first * ROW_HEIGHT}px` };
  return h(
    ".virtual",
    { ref: list, onscroll: look, role: "group", "aria-label": label },
    h("div", { style }, items.slice(first, first + size).map(draw)),
  );
}
