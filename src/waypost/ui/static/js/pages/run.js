// Loading one run. What draws it is in run/, and is fetched while the server reads the run.

import { get, getPlain, lastOf, runPath } from "../lib/api.js";
import { Board } from "../questions/board.js";

const MOST_OPEN_QUESTIONS = 10;

// Each view's part of the API, and what that depends on.
const VIEWS = new Map([
  ["graph", ["diagram", ({ digest, parameters }) => ({ digest, folded: parameters.getAll("folded") })]],
  ["calls", ["calls", ({ at, stranded }) => ({ at, stranded })]],
  ["timeline", ["timeline", ({ head }) => ({ at: head.sequence, stranded: head.stranded })]],
  ["checkpoints", ["checkpoints", ({ head }) => ({ at: head.sequence })]],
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
    for (const card of board.cards) {
      card.decision = decisions.find((each) => each.interrupt_id === card.interrupt.interrupt_id);
    }
    return board.update(
      interrupts.map((interrupt) => ({ run_id: id, interrupt })),
      MOST_OPEN_QUESTIONS,
    );
  }

  async function load(parameters) {
    const [head, family] = await Promise.all([getPlain(runPath(id, "head")), getPlain(runPath(id, "family"))]);
    const at = Number(parameters.get("at") ?? head.sequence); // All parts show the same moment of a moving run.
    const past = at < head.sequence;
    const step = parameters.get("step");
    const stranded = head.stranded && !past;
    const call = step && parameters.has("call") ? Number(parameters.get("call")) : undefined;
    const tabs = [...VIEWS.keys()].filter((name) => name !== "graph" || !head.is_function); // Its graph is one box.
    const tab = tabs.includes(parameters.get("tab")) ? parameters.get("tab") : tabs[0];
    const [part, queryOf] = VIEWS.get(tab);
    const loadingRun = loadRun(at, stranded);
    const definition = past ? loadingRun : Promise.resolve(head); // Before an upgrade it had another.
    const [run, report, view, { Run }] = await Promise.all([
      loadingRun,
      step
        ? loadPanel(call === undefined ? "step" : "call", { path: step, index: call, at, stranded })
        : loadPanel("checkpoint", { at }),
      definition.then(({ definition_digest: digest }) =>
        loadView(part, queryOf({ digest, head, at, stranded, parameters })),
      ),
      import("../run/page.js"),
    ]);
    const edits = run.forked_from_run_id && !step && (await loadEdits());
    const cards =
      call !== undefined
        ? []
        : past
          ? report.interrupts
              .slice(0, MOST_OPEN_QUESTIONS)
              .map((interrupt) => ({ key: interrupt.interrupt_id, interrupt }))
          : cardsOf(report, step);
    const title = step ? `${step} · ${run.workflow_name}` : run.workflow_name;
    return { View: Run, title, id, head, family, run, at, past, step, call, tabs, tab, view, report, edits, cards };
  }

  return load;
}
