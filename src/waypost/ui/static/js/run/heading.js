// What a run is, what can be done to it, and what is wrong with it.

import { h, useState } from "../lib/dom.js";
import { cost, duration, isFinished, isUsed, shortId, tokens } from "../lib/format.js";
import { here, runLink } from "../lib/route.js";
import { inThisTab } from "../lib/storage.js";
import { badge, noWorker, toRun, when } from "../parts/common.js";
import { icon } from "../parts/icons.js";
import { CancelDialog, RetryDialog } from "./dialogs.js";
import { comparisonLink, kinship } from "./family.js";
import { ForkDialog } from "./fork.js";

export function Heading(page) {
  const { run, head, past, about } = page;
  const idle = head.stranded && !past && (head.status === "running" || run.due_at_ms != null);
  return h(
    ".stack",
    h("header.run-head", title(page), h(Actions, page)),
    run.ending && ending(run),
    idle && noWorker(about),
  );
}

function ending({ undoing, ending: { status, summary: clause, path, call } }) {
  const summary = `The run ${status === "failed" ? "failed" : "was cancelled"}${undoing ? ", and is undoing its work" : ""}: ${clause}`;
  return h(
    status === "failed" ? "p.notice.failed" : "p.notice",
    summary.length > 400 ? `${summary.slice(0, 400)}… ` : `${summary} `,
    path && h("a", { href: here({ step: path, call }) }, call == null ? `See ${path}` : "See the call"),
  );
}

function title({ id, run, past }) {
  const source = run.forked_from_run_id;
  const at = run.forked_from_checkpoint_id?.match(/@(\d+)$/)?.[1];
  const notes = [
    h("code", { title: id }, shortId(id)),
    source && [`${kinship(run)} of `, toRun(source, { at })],
    run.parent_run_id && ["child of ", toRun(run.parent_run_id)],
    run.tenant && `tenant ${run.tenant}`,
    run.priority && `priority ${run.priority}`,
    run.created_at_ms && [run.queued ? "queued " : "started ", when(run.created_at_ms)],
    run.created_at_ms && isFinished(run.status) && `took ${duration(run.moment.at_ms - run.created_at_ms)}`,
    isUsed(run.usage) && tokens(run.usage),
    isUsed(run.usage) && cost(run.usage),
  ];
  return h(
    "div",
    h(
      ".title",
      h(
        "a.quiet.back",
        { href: inThisTab.get("list") ?? "#/runs", "aria-label": "Back to the list", title: "Back to the list" },
        icon("left"),
      ),
      h("h1", run.workflow_name),
      badge(run.interrupted ? "interrupted" : run.queued ? "queued" : run.status),
      run.undoing && badge("undoing"),
      past && h("span.muted", `at checkpoint ${run.moment.sequence}`),
    ),
    h(
      "p.notes",
      notes.filter(Boolean).map((note) => h("span", note)),
    ),
  );
}

function Actions(page) {
  const { id, run, head, family, about, past } = page;
  const [open, setOpen] = useState();
  const button = (symbol, label, View) =>
    h("button", { type: "button", onclick: () => setOpen({ View }) }, icon(symbol), label);
  const link = (symbol, label, href) => h("a.button", { href }, icon(symbol), label);
  const steers = !about.read_only && !past; // Their dialogs tell of the run as it is shown.
  const wasUndone = run.undos.some((undo) => undo.undo_path); // Then only a fork can do its work again.
  const retry = family.offspring.find((each) => kinship(each) === "retry");
  return [
    h(
      ".buttons",
      run.forked_from_run_id && link("compare", "Compare", comparisonLink(run.forked_from_run_id, id)),
      !about.read_only && button("fork", past ? "Fork from here" : "Fork", ForkDialog),
      retry
        ? link("retry", "Open its retry", runLink(retry.run_id))
        : steers && head.status === "failed" && !wasUndone && button("retry", "Retry", RetryDialog),
      steers && !isFinished(head.status) && button("cancelled", run.undoing ? "Stop undoing" : "Cancel", CancelDialog),
    ),
    open && h(open.View, { ...page, close: () => setOpen(null) }),
  ];
}
