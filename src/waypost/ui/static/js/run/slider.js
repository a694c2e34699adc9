// Time travel: the slider that moves the whole page to a checkpoint.

import { h, reconcile } from "../lib/dom.js";
import { adjust, current } from "../lib/route.js";
import { icon } from "../parts/icons.js";
import { describe } from "./checkpoints.js";

export function slider() {
  const range = h("input", { type: "range", "aria-label": "Checkpoint", oninput: () => go(0) });
  const arrow = (symbol, label, key, by) =>
    h("button.quiet", { "aria-label": label, title: `${label} ( ${key} )`, "aria-keyshortcuts": key, onclick: () => go(by) }, icon(symbol));
  const caption = h(".caption");
  const latest = h("button", { onclick: () => adjust({ at: null }) }, "Latest");
  const [back, on] = [arrow("left", "Previous checkpoint", "[", -1), arrow("right", "Next checkpoint", "]", 1)];
  const element = h("footer.slider", caption, back, range, on, latest);

  /** At its end it follows the run. */
  function go(by) {
    range.valueAsNumber += by;
    adjust({ at: range.value === range.max ? null : range.value });
  }

  function show({ run, head, at, past }) {
    const last = Math.max(at, head.sequence);
    // The URL may be ahead of what has loaded, while the slider is being dragged.
    Object.assign(range, { min: run.first_sequence, max: last, value: current().parameters.get("at") ?? last });
    latest.disabled = !current().parameters.has("at");
    element.classList.toggle("past", past);
    const build = () => h("span", h("span.muted", `Checkpoint ${at} of ${last}`), h("span.clipped", describe(run.moment)));
    reconcile(caption, [[[at, last], build]]);
  }

  return { element, show };
}
