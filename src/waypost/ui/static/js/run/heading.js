// What a run is, what can be done to it, and what is wrong with it.

import { h } from "../lib/dom.js";
import { cost, duration, isFinished, isUsed, shortId, tokens } from "../lib/format.js";
import { here, query, runLink } from "../lib/route.js";
import { badge, noWorker, when } from "../parts/common.js";
import { icon } from "../parts/icons.js";
import { cancelDialog, forkDialog, retryDialog } from "./dialogs.js";

/** `[key, build]` pairs. */
export function heading(context) {
  const { run, head, past } = context;
  const culprit = run.failure && culpritOf(run.progress.steps);
  const href = culprit && here({ step: culprit });
  const idle = head.stranded && !past && (head.status === "running" || run.due_at_ms != null);
  return [
    [[context.at, head.status, past], () => h("header.run-head", title(context), actions(context))],
    run.failure && [["failure", href], () => failure(run, culprit, href)],
    idle && ["stranded", noWorker],
  ];
}

/** A step begins after whatever holds it, so the last that failed has no failed step inside it. */
const culpritOf = (steps) => Object.keys(steps).findLast((path) => steps[path] === "failed");

const failure = ({ status, failure: { type, message } }, culprit, href) =>
  h(
    status === "failed" ? "p.notice.failed" : "p.notice",
    h("strong", `${type}: `),
    message.length > 300 ? `${message.slice(0, 300)}… ` : `${message} `,
    culprit && h("a", { href }, `See ${culprit}`),
  );

function title({ id, run, past }) {
  const source = run.forked_from_run_id;
  const retry = run.idempotency_key?.startsWith("waypost-retry:");
  const at = run.forked_from_checkpoint_id?.match(/@(\d+)$/)?.[1];
  const notes = [
    h("code", { title: id }, shortId(id)),
    source && [retry ? "retry of " : "fork of ", h("a", { href: runLink(source, { at }) }, h("code", shortId(source)))],
    run.created_at_ms && ["started ", when(run.created_at_ms)],
    run.created_at_ms && isFinished(run.status) && `took ${duration(run.moment.at_ms - run.created_at_ms)}`,
    run.status === "suspended" && run.due_at_ms && ["due ", when(run.due_at_ms)],
    isUsed(run.usage) && tokens(run.usage),
    isUsed(run.usage) && cost(run.usage),
  ];
  const moment = past && h("span.muted", `at checkpoint ${run.moment.sequence}`);
  return h(
    "div",
    h(".title", h("h1", run.workflow_name), badge(run.status), moment),
    h("p.notes", notes.filter(Boolean).map((note) => h("span", note))),
  );
}

function actions(context) {
  const { id, run, head, about, past } = context;
  const button = (symbol, label, open) =>
    h("button", { type: "button", "data-id": symbol, onclick: () => open(context) }, icon(symbol), label);
  const comparison = `#/compare${query({ left: run.forked_from_run_id, right: id })}`;
  return h(
    ".buttons",
    run.forked_from_run_id && h("a.button", { href: comparison, "data-id": "compare" }, icon("compare"), "Compare"),
    !about.read_only && [
      button("fork", past ? "Fork from here" : "Fork", forkDialog),
      head.status === "failed" && button("retry", "Retry", retryDialog),
      !isFinished(head.status) && button("cancelled", "Cancel", cancelDialog),
    ],
  );
}
