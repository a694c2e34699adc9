// Every checkpoint of a run, to pick one from.

import { getPlain, runPath } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { duration, sentence } from "../lib/format.js";
import { here } from "../lib/route.js";
import { virtualRows } from "../parts/rows.js";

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
  ["upgrade", "Run upgraded"],
]);

export function describe({ type, path, status }) {
  const kind = type.replace(/^workflow-/, "");
  const ending = kind === "finish" ? `Run ${status}` : kind === "step-finish" && sentence(status ?? "finished");
  const phrase = kind === "loop-lap" && !path ? "Began a lap" : (PHRASES.get(kind) ?? sentence(kind));
  return [ending || phrase, path && [" ", h("strong", path)]];
}

export function checkpointsView(id) {
  const list = virtualRows("Checkpoints");
  let moments, loaded, revealed;

  async function show({ head, at }) {
    const last = head.sequence;
    if (last !== loaded) [moments, loaded] = [await getPlain(runPath(id, "checkpoints"), { at: last }), last];
    list.show(moments, (moment) => {
      const { sequence, status, keys = [] } = moment;
      const href = here({ at: sequence, step: null });
      const attributes = { href, "aria-current": sequence === at, "data-id": String(sequence) };
      const build = () =>
        h(
          "a.moment",
          attributes,
          h("span.muted", String(sequence)),
          h("i.dot", { "data-status": status ?? "pending" }),
          h("span.clipped", describe(moment), keys.slice(0, 5).map((key) => h("code.tag", key))),
          h("span.muted", `+${duration(moment.at_ms - moments[0].at_ms)}`),
        );
      return [attributes, build];
    });
    if (at !== revealed) list.reveal(moments.findIndex((moment) => moment.sequence === at));
    revealed = at;
  }

  return { element: list.element, show };
}
