// One run: its heading, one of three views, the slider through its checkpoints, and the panel beside them.

import { getPlain, runPath } from "../lib/api.js";
import { h, reconcile } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { here } from "../lib/route.js";
import { checkpointsView } from "../run/checkpoints.js";
import { graphView } from "../run/graph.js";
import { heading } from "../run/heading.js";
import { overviewSections } from "../run/overview.js";
import { slider } from "../run/slider.js";
import { stepSections } from "../run/step.js";
import { timelineView } from "../run/timeline.js";

export function runPage(id, refresh) {
  const views = new Map([
    ["graph", graphView(id)],
    ["timeline", timelineView(id)],
    ["checkpoints", checkpointsView(id)],
  ]);
  const top = h(".stack");
  const tabs = h("nav.tabs", { "aria-label": "Views" });
  const stage = h(".stage");
  const travel = slider();
  const panel = h("aside.card.panel", { "aria-label": "Details" });
  const body = h(".run-body", h(".card.views", tabs, stage, travel.element), panel);
  const element = h(".run", { hidden: true }, top, body);
  let run, shown, shownStep;

  async function update(parameters, about) {
    const head = await getPlain(runPath(id, "head"));
    const at = parameters.get("at") ?? String(head.sequence); // All parts show the same moment of a moving run.
    const step = parameters.get("step");
    const tab = views.has(parameters.get("tab")) ? parameters.get("tab") : "graph";
    if (String(run?.moment.sequence) !== at) {
      run = await getPlain(runPath(id), { at });
      for (const table of Object.values(run.progress)) Object.setPrototypeOf(table, null); // Its keys are users' names.
    }
    const past = run.moment.sequence < head.sequence;
    const context = { id, run, head, about, step, past, at: run.moment.sequence, parameters, refresh };

    element.hidden = false;
    reconcile(top, heading(context));
    reconcile(tabs, [...views.keys()].map((name) => tabLink(name, name === tab)));
    reconcile(stage, [[tab, () => views.get(tab).element]]);
    travel.show(context);
    const showing = `${head.sequence} ${context.at} ${parameters}`;
    if (showing !== shown) {
      await Promise.all([views.get(tab).show(context), showPanel(context)]);
      shown = showing;
    } else {
      views.get(tab).tick?.();
    }
    return step ? `${step} · ${run.workflow_name}` : run.workflow_name;
  }

  async function showPanel(context) {
    reconcile(panel, await (context.step ? stepSections(context) : overviewSections(context)));
    if (context.step === shownStep) return;
    shownStep = context.step;
    panel.scrollTop = 0;
    if (context.step) panel.firstChild.scrollIntoView({ block: "nearest" }); // On a phone it lies below the graph.
  }

  return { element, update };
}

function tabLink(name, chosen) {
  const href = here({ tab: name === "graph" ? null : name });
  return [[href, chosen], () => h("a", { href, "aria-current": chosen && "page", "data-id": name }, sentence(name))];
}
