// Every checkpoint of a run, to pick one from.

import { h } from "../lib/dom.js";
import { duration, sentence } from "../lib/format.js";
import { here } from "../lib/route.js";
import { VirtualRows } from "../parts/rows.js";

const SHOWN_KEYS = 5; // The panel has them all.
const CALL_PHRASES = new Map([
  ["call-start", "Called"],
  ["effect", "Finished"],
  ["wait-start", "Began to wait in"],
  ["call-marked", "Noted more of"],
  ["interrupt", "Asked"],
  ["resume", "Answered"],
  ["timer", "Time was up for"],
  ["signal-received", "Took the signal"],
]);
const PHRASES = new Map([
  ["start", "Run started"],
  ["fork", "Run forked"],
  ["retry", "Run retried"],
  ["claimed", "Run picked up"],
  ["recovered", "Run recovered"],
  ["released", "Run handed back"],
  ["suspended", "Run waits"],
  ["cancelled", "Run cancelled"],
  ["step-start", "Started"],
  ["step-retry", "Will retry"],
  ["step-skipped", "Skipped"],
  ["step-cancelled", "Cancelled"],
  ["step-suspended", "Paused"],
  ["edge-decisions", "Decided the way to"],
  ["effect", "Recorded a call in"],
  ["interrupt", "Asked at"],
  ["resume", "Answered at"],
  ["loop-lap", "Began a lap of"],
  ["signal", "A signal came"],
  ["signal-received", "Took a signal in"],
  ["timer", "Time was up in"],
  ["undoing", "Run began to undo its work"],
  ["undo-marked", "Settled what to undo of"],
  ["continued-as-new", "Started over:"],
  ["upgrade", "Run upgraded"],
]);

export function describe({ type, path, status, call, targets }) {
  if (targets) return [h("strong", path), " led to ", targets.join(", ") || "nothing"];
  const kind = type.replace(/^workflow-/, "");
  if (call && CALL_PHRASES.has(kind)) {
    return [status === "failed" ? "Failed:" : CALL_PHRASES.get(kind), " ", h("strong", call)];
  }
  const ending = kind === "finish" ? `Run ${status}` : kind === "step-finish" && sentence(status ?? "finished");
  const phrase = kind === "loop-lap" && !path ? "Began a lap" : (PHRASES.get(kind) ?? sentence(kind));
  return [ending || phrase, path && [" ", h("strong", path)]];
}

export function Checkpoints({ view: moments, at }) {
  function draw(moment) {
    const { sequence, status, keys = [] } = moment;
    return h(
      "a.moment",
      { key: sequence, href: here({ at: sequence, step: null }), "aria-current": sequence === at || null },
      h("span.muted", String(sequence)),
      h("i.dot", { "data-status": status ?? "pending" }),
      h(
        "span.told",
        { title: [moment.path, moment.call, ...keys].filter(Boolean).join(", ") },
        h(
          "span.clipped",
          describe(moment),
          keys.slice(0, SHOWN_KEYS).map((key) => h("code.tag", key)),
        ),
        keys.length > SHOWN_KEYS && h("span.tag", `${keys.length} keys`),
      ),
      h("span.muted", `+${duration(moment.at_ms - moments[0].at_ms)}`),
    );
  }
  return h(VirtualRows, {
    label: "Checkpoints",
    items: moments,
    draw,
    chosen: moments.findIndex((moment) => moment.sequence === at),
  });
}
