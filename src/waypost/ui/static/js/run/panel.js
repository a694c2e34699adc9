// What the panels of a step and of a call have in common.

import { h, useLayoutEffect, useRef } from "../lib/dom.js";
import { duration } from "../lib/format.js";
import { here } from "../lib/route.js";
import { failureView, section, some } from "../parts/common.js";
import { icon } from "../parts/icons.js";

/** It takes the focus, and gives it back to whatever opened it. `up` is the name and link of what holds it. */
export function PanelHeading({ name, up, children }) {
  const heading = useRef();
  useLayoutEffect(() => {
    const opener = document.activeElement;
    heading.current.focus({ preventScroll: true });
    if (heading.current.getBoundingClientRect().top > innerHeight / 2) heading.current.scrollIntoView(); // On a phone it lies below the graph.
    return () => opener.closest(".stage") && opener.focus({ preventScroll: true });
  }, []);
  return h(
    "header",
    up && h("a.quiet", { href: up[1], "aria-label": `Up to ${up[0]}` }, icon("left")),
    h("h2", { ref: heading, tabindex: -1 }, name),
    children,
    h(
      "a.quiet",
      { href: here({ step: null }), "aria-label": "Close the step", "aria-keyshortcuts": "Escape" },
      icon("close"),
    ),
  );
}

export const spansSection = (spans) => spans.length > 1 && section("Attempts and waits", some(spans, 20, spanView));

const spanView = ({ kind, status, label, start_ms, end_ms, failure }) =>
  h(
    ".entry.span",
    h(
      "header",
      h("i.bar", { "data-kind": kind, "data-status": status }),
      h("span", label),
      h("span.muted", end_ms == null ? "until now" : duration(end_ms - start_ms)),
    ),
    failure && failureView(failure),
  );
