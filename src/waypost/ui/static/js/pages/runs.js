import { getPlain } from "../lib/api.js";
import { h, reconcile } from "../lib/dom.js";
import { duration, isFinished, sentence, shortId, statusName } from "../lib/format.js";
import { adjust, here, runLink } from "../lib/route.js";
import { badge, empty, when } from "../parts/common.js";
import { icon } from "../parts/icons.js";

const STATUSES = ["running", "suspended", "completed", "failed", "cancelled"];
const HOURS = { 1: "Last hour", 24: "Last 24 hours", 168: "Last 7 days", 720: "Last 30 days" };
const COLUMNS = ["Workflow", "Status", "Run", "Key", "Started", "Took"];

const option = (value, label) => h("option", { value }, label);

export function runsPage() {
  const select = (label, ...options) => h("select", { "aria-label": label }, options);
  const filters = {
    search: h("input", {
      type: "search",
      placeholder: "Search by id or key",
      "aria-label": "Search by id or key",
      "aria-keyshortcuts": "/",
    }),
    workflow: select("Workflow"),
    status: select("Status", option("", "Any status"), STATUSES.map((each) => option(each, sentence(statusName(each))))),
    hours: select("Started", option("", "Any time"), Object.entries(HOURS).map((pair) => option(...pair))),
  };
  for (const [name, control] of Object.entries(filters)) {
    control.addEventListener("input", () => adjust({ [name]: control.value, after: null }));
  }
  const rows = h("tbody");
  const table = h("table.runs", { hidden: true }, h("thead", h("tr", COLUMNS.map((name) => h("th", name)))), rows);
  const nothing = h("div");
  const pager = h("nav.buttons", { "aria-label": "Pages" });
  const { search, ...selects } = filters;
  const element = h(
    ".page",
    h("h1", "Runs"),
    h(".filters", h("label.search", icon("search"), search), Object.values(selects)),
    h(".card", table, nothing),
    pager,
  );

  async function update(parameters, about) {
    const { search: text, workflow, status, hours, after } = Object.fromEntries(parameters);
    const names = ["", ...new Set([...about.workflows, workflow].filter(Boolean))];
    reconcile(filters.workflow, names.map((name) => [name, () => option(name, name || "All workflows")]));
    for (const [name, control] of Object.entries(filters)) {
      if (control !== document.activeElement) control.value = parameters.get(name) ?? "";
    }

    const since_ms = hours && Date.now() - hours * 3_600_000;
    const { runs, next } = await getPlain("runs", { search: text?.trim(), workflow, status, since_ms, after });
    table.hidden = !runs.length;
    reconcile(rows, runs.map((run) => [[run.run_id, run.status], () => row(run)]));
    reconcile(nothing, [!runs.length && [about.workflows.length > 0, about.workflows.length ? noMatch : noRuns]]);
    const link = (label, href) => [href, () => h("a.button", { href, "data-id": label }, label)];
    reconcile(pager, [after && link("Newest", here({ after: null })), next && link("Older", here({ after: next }))]);
    return "Runs";
  }

  return { element, update };
}

function row(run) {
  const retry = run.idempotency_key?.startsWith("waypost-retry:");
  return h(
    "tr",
    h("td", h("a", { href: runLink(run.run_id), "data-id": run.run_id }, run.workflow_name)),
    h("td", badge(run.status)),
    h("td", h("code", shortId(run.run_id)), run.forked_from_run_id && h("span.tag", retry ? "retry" : "fork")),
    h("td", retry ? null : run.idempotency_key),
    h("td", when(run.created_at_ms)),
    h("td", isFinished(run.status) && duration(run.updated_at_ms - run.created_at_ms)),
  );
}

const noMatch = () => empty("search", "No runs match", h("a", { href: "#/runs" }, "Clear the filters"));

const noRuns = () =>
  empty("graph", "No runs yet", "Start one with ", h("code", "waypost run FILE.py"), ", and it will appear here.");
