// The workers, the queue, the limits and the schedules.

import { getPlain, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, duration, figure } from "../lib/format.js";
import { query } from "../lib/route.js";
import { ActionForm } from "../parts/actions.js";
import { command, exactly, toRun, when } from "../parts/common.js";

const MOST_ROWS = 100;
const OUTCOMES = { overlapped: "skipped, as the last run was unfinished" };

export const fleetPage = () => async () => ({ View: Fleet, title: "Fleet", ...(await getPlain("fleet")) });

function Fleet(page) {
  const { workers, backlogs, limits, schedules, about } = page;
  const longest = backlogs.toSorted((a, b) => b.ready - a.ready || b.stranded - a.stranded);
  const noWorker = ["No worker is alive. Start one with ", command("worker FILE.py", about), "."];
  return h(
    ".page.fleet",
    h(".title", h("h1", "Fleet")),
    table("Workers", ["Host", "Process", "Runs", "Started", "Serves"], workers.map(workerRow), noWorker),
    table(
      "Unfinished runs",
      ["Workflow", "Tenant", "Running", "Ready", "Oldest wait", "Waiting", "Stranded"],
      longest.map(backlogRow),
      "Every run has finished.",
    ),
    limits.length > 0 &&
      table(
        "Limits",
        ["Limit", "Tenant", "Requests a minute", "Tokens a minute", "At once", "Waiting"],
        limits.map(limitRow),
      ),
    schedules.length > 0 &&
      table(
        "Schedules",
        ["Schedule", "Workflow", "When", "Last tick", "Next tick", "Actions"],
        schedules.map((each) => scheduleRow(each, page)),
      ),
  );
}

/** Each row is its key, and then its cells. */
function table(title, columns, rows, otherwise) {
  const draw = ([key, ...cells]) =>
    h(
      "tr",
      { key },
      cells.map((cell) => h("td", cell)),
    );
  const grid = h(
    "table",
    h(
      "thead",
      h(
        "tr",
        columns.map((name) => h("th", name)),
      ),
    ),
    h("tbody", rows.slice(0, MOST_ROWS).map(draw)),
  );
  return h(
    "section",
    { key: title, "aria-label": title },
    h("h2", title),
    h(".card", { tabindex: 0 }, rows.length ? grid : h("p.muted", otherwise)),
    rows.length > MOST_ROWS && h("p.muted", `And ${count(rows.length - MOST_ROWS, "more row")}.`),
  );
}

const workerRow = ({ worker_id, host, pid, running, concurrency, started_at_ms, workflows, schedules }) => [
  worker_id,
  host,
  String(pid),
  gauge(running, concurrency),
  when(started_at_ms),
  [
    ...workflows.map(({ name, version }) => `${name} (version ${version})`),
    ...schedules.map((name) => `schedule ${name}`),
  ].join(", "),
];

const backlogRow = ({ workflow_name: workflow, tenant, running, ready, oldest_wait_ms, waiting, stranded }) => [
  JSON.stringify([workflow, tenant]),
  h("a", { href: `#/runs${query({ workflow, tenant })}` }, workflow),
  tenant,
  figure(running),
  figure(ready),
  ready > 0 && duration(oldest_wait_ms),
  figure(waiting),
  stranded > 0 && h("strong.alarm", { title: "No live worker has their definition" }, figure(stranded)),
];

const limitRow = ({ limit, tenant, requests, tokens, running, waiting, paused_until_ms }) => [
  JSON.stringify([limit.name, tenant]),
  [limit.name, paused_until_ms && h("span.alarm", " paused by a 429 until ", exactly(paused_until_ms))],
  tenant,
  gauge(requests, limit.requests_per_minute),
  gauge(tokens, limit.tokens_per_minute),
  gauge(running, limit.concurrency),
  figure(waiting),
];

const gauge = (used, most) =>
  most &&
  h("span.gauge", h("meter", { value: used, max: most, "aria-hidden": true }), `${figure(used)} of ${figure(most)}`);

function scheduleRow(
  { name, workflow_name, cron, timezone, paused, served, last_tick: last, next_tick_ms },
  { about, refresh },
) {
  const submit = (button) => post("schedules", { name, action: button.value }).finally(refresh);
  const buttons = [
    h("button", { value: paused ? "resume" : "pause" }, paused ? "Resume" : "Pause"),
    h("button", { value: "trigger" }, "Run now"),
  ];
  return [
    name,
    name,
    workflow_name,
    [h("code", cron), ` ${timezone}`],
    last && [when(last.at_ms), `, ${OUTCOMES[last.outcome] ?? last.outcome} `, last.run_id && toRun(last.run_id)],
    [paused ? "Paused" : next_tick_ms && exactly(next_tick_ms), !served && h("span.alarm", " No worker has it.")],
    !about.read_only && h(ActionForm, { submit, buttons }),
  ];
}
