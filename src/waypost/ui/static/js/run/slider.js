// Time travel: the slider that moves the whole page to a checkpoint.

import { h } from "../lib/dom.js";
import { adjust, current } from "../lib/route.js";
import { icon } from "../parts/icons.js";
import { describe } from "./checkpoints.js";

export function Slider({ run, head, at, past }) {
  const last = Math.max(at, head.sequence);
  // The URL may be ahead of what has loaded, while the slider is being dragged.
  const wanted = () => Number(current().parameters.get("at") ?? last);
  const go = (sequence) => adjust({ call: null, at: sequence >= last ? null : Math.max(run.first_sequence, sequence) }); // At its end it follows the run.
  const arrow = (symbol, label, key, by) =>
    h(
      "button.quiet",
      { "aria-label": label, title: `${label} ( ${key} )`, "aria-keyshortcuts": key, onclick: () => go(wanted() + by) },
      icon(symbol),
    );
  return h(
    past ? "footer.slider.past" : "footer.slider",
    h(".caption", h("span.muted", `Checkpoint ${at} of ${last}`), h("span.clipped", describe(run.moment))),
    arrow("left", "Previous checkpoint", "[", -1),
    h("input", {
      type: "range",
      "aria-label": "Checkpoint",
      min: run.first_sequence,
      max: last,
      value: wanted(),
      oninput: (event) => go(event.target.valueAsNumber),
    }),
    arrow("right", "Next checkpoint", "]", 1),
    h("button", { disabled: !current().parameters.has("at"), onclick: () => adjust({ at: null }) }, "Latest"),
  );
}
