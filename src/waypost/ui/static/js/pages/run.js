// One run: its heading, one of its views, the slider through its checkpoints, and the panel beside them.

import { get, getPlain, lastOf, runPath } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { here } from "../lib/route.js";
import { Board } from "../questions/board.js";
import { Checkpoints } from "../run/checkpoints.js";
import { Graph } from "../run/graph.js";
import { Heading } from "../run/heading.js";
import { Overview } from "../run/overview.js";
import { Slider } from "../run/slider.js";
import { Step } from "../run/step.js";
import { Timeline } from "../run/timeline.js";

const MOST_OPEN_QUESTIONS = 10;

// Each view's component, its part of the API, and what that part depends on.
const VIEWS = new Map([
  ["graph", [Graph, "diagram", ({ run, parameters }) => ({ digest: run.definition_digest, folded: parameters.getAll("folded") })]],
  ["timeline", [Timeline, "timeline", ({ head }) => ({ at: head.sequence, stranded: head.stranded })]],
  ["checkpoints", [Checkpoints, "checkpoints", ({ head }) => ({ at: head.sequence })]],
]);

export function runPage(id) {
  const loadRun = lastOf(async (at, stranded) => {
    const run = await getPlain(runPath(id), { at, stranded });
    for (const table of Object.values(run.progress)) Object.setPrototypeOf(table, null); // Its keys are users' names.
    return run;
  });
  const loadView = lastOf((part, query) => getPlain(runPath(id, part), query));
  const loadPanel = lastOf((part, query) => get(runPath(id, part), query));
  const loadEdits = lastOf(() => get(runPath(id, "edits")));
  let board, boardFor;

  function cardsOf({ interrupts, decisions }, step) {
    if (boardFor !== step) [board, boardFor] = [new Board(), step];
    for (const card of board.cards) card.decision = decisions.find((each) => each.interrupt_id === card.interrupt.interrupt_id);
    return board.update(interrupts.map((interrupt) => ({ run_id: id, interrupt })), MOST_OPEN_QUESTIONS);
  }

  async function load(parameters) {
    const [head, family] = await Promise.all([getPlain(runPath(id, "head")), getPlain(runPath(id, "family"))]);
    const at = Number(parameters.get("at") ?? head.sequence); // All parts show the same moment of a moving run.
    const past = at < head.sequence;
    const step = parameters.get("step");
    const run = await loadRun(at, head.stranded && !past);
    const tab = VIEWS.has(parameters.get("tab")) ? parameters.get("tab") : "graph";
    const [, part, queryOf] = VIEWS.get(tab);
    const [view, report, edits] = await Promise.all([
      loadView(part, queryOf({ run, head, parameters })),
      step ? loadPanel("step", { path: step, at, stranded: head.stranded && !past }) : loadPanel("checkpoint", { at }),
      run.forked_from_run_id && !step && loadEdits(),
    ]);
    const cards = past ? report.interrupts.slice(0, MOST_OPEN_QUESTIONS).map((interrupt) => ({ key: interrupt.interrupt_id, interrupt })) : cardsOf(report, step);
    const title = step ? `${step} · ${run.workflow_name}` : run.workflow_name;
    return { title, id, head, family, run, at, past, step, tab, view, report, edits, cards };
  }

  return { load, View: Run };
}

function Run(page) {
  const tabLink = (name) =>
    h("a", { key: name, href: here({ tab: name === "graph" ? null : name }), "aria-current": name === page.tab ? "page" : null }, sentence(name));
  return h(
    ".run",
    h(Heading, page),
    h(
      ".run-body",
      h(".card.views", h("nav.tabs", { "aria-label": "Views" }, [...VIEWS.keys()].map(tabLink)), h(".stage", h(VIEWS.get(page.tab)[0], page)), h(Slider, page)),
      h("aside.card.panel", { key: page.step, "aria-label": "Details" }, h(page.step ? Step : Overview, page)),
    ),
  );
}
