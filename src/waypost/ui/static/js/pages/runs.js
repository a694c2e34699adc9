import { getPlain } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { duration, isFinished, sentence, shortId, statusName } from "../lib/format.js";
import { runLink } from "../lib/route.js";
import { inThisTab } from "../lib/storage.js";
import { badge, command, empty, exactly, toRun } from "../parts/common.js";
import { Filter, choice, pageStart, pager, searchBox, workflowChoice } from "../parts/lists.js";
import { kinship, ownKey } from "../run/family.js";

const STATUSES = ["queued", "running", "suspended", "completed", "failed", "cancelled"].map((each) => [
  each,
  sentence(statusName(each)),
]);
const HOURS = Object.entries({ 1: "Last hour", 24: "Last 24 hours", 168: "Last 7 days", 720: "Last 30 days" });
const COLUMNS = ["Workflow", "Status", "Run", "Key", "Started", "Took"];

/** Midnight in the reader's zone, `later` days after a day such as `2027-01-31`. */
function midnight(day, later = 0) {
  const time = new Date(`${day}T00:00`);
  return Math.max(0, time.setDate(time.getDate() + later)) || null;
}

async function load(parameters) {
  const { search, workflow, status, tenant, parent, hours, from, to } = Object.fromEntries(parameters);
  const since_ms = Math.max(hours ? Date.now() - hours * 3_600_000 : 0, midnight(from)) || null;
  const filters = { search: search?.trim(), workflow, status, tenant, parent, since_ms, until_ms: midnight(to, 1) };
  inThisTab.set("list", `#/runs?${parameters}`);
  return { View: Runs, title: "Runs", ...(await getPlain("runs", { ...filters, after: pageStart(parameters) })) };
}

export const runsPage = () => load;

function Runs({ runs, next, parameters, about }) {
  const day = (name, label) => h("label.day", label, h(Filter, { name, type: "date" }));
  return h(
    ".page",
    h(
      ".title",
      h("h1", "Runs"),
      parameters.has("parent") && h("p.muted", "that are children of ", toRun(parameters.get("parent"))),
      parameters.has("tenant") && h("p.muted", `of the tenant ${parameters.get("tenant")}`),
    ),
    h(
      ".filters",
      searchBox("Search by id or key"),
      workflowChoice(about),
      choice("status", "Status", [["", "Any status"], ...STATUSES]),
      choice("hours", "Started", [["", "Any time"], ...HOURS]),
      day("from", "From"),
      day("to", "To"),
    ),
    h(
      ".card",
      runs.length
        ? h(
            "table.runs",
            h(
              "thead",
              h(
                "tr",
                COLUMNS.map((name) => h("th", name)),
              ),
            ),
            h("tbody", runs.map(row)),
          )
        : nothing(about),
    ),
    pager(parameters, next, ["Newest", "Newer", "Older"]),
  );
}

const row = (run) =>
  h(
    "tr",
    { key: run.run_id },
    h("td", h("a", { href: runLink(run.run_id) }, run.workflow_name)),
    h("td", badge(run.queued ? "queued" : run.status)),
    h(
      "td",
      h("code", shortId(run.run_id)),
      run.forked_from_run_id && h("span.tag", kinship(run)),
      run.parent_run_id && h("span.tag", "child"),
      run.tenant && h("span.tag", run.tenant),
    ),
    h("td", ownKey(run)),
    h("td", exactly(run.created_at_ms)),
    h("td", isFinished(run.status) && duration(run.updated_at_ms - run.created_at_ms)),
  );

const nothing = (about) =>
  about.workflows.length
    ? empty("search", "No runs match", h("a", { href: "#/runs" }, "Clear the filters"))
    : empty("graph", "No runs yet", "Start one with ", command("run FILE.py", about), ", and it will appear here.");
