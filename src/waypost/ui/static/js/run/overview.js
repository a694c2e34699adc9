// The panel when no step is selected: open questions, what the checkpoint changed, and the state.

import { get, runPath } from "../lib/api.js";
import { h, some } from "../lib/dom.js";
import { date } from "../lib/format.js";
import { entries, fromEntries, stringify } from "../lib/json.js";
import { facts, section } from "../parts/common.js";
import { question } from "../parts/question.js";
import { valueBlock, valueView } from "../parts/value.js";
import { describe } from "./checkpoints.js";

const MOST_QUESTIONS = 10;

/** A section that is built again only when its value changes. */
export const valueSection = (title, value) => [[title, stringify(value)], () => section(title, valueBlock(value))];

export function questionSections(interrupts, { id, about, past, refresh }) {
  const build = (interrupt) => h("section.asking", question(id, interrupt, about, !past && refresh));
  const shown = interrupts.slice(0, MOST_QUESTIONS).map((each) => [[each.interrupt_id, past], () => build(each)]);
  const more = () => h("section", h("a", { href: "#/inbox" }, "More questions are in the inbox"));
  return [...shown, interrupts.length > MOST_QUESTIONS && ["more", more]];
}

export async function overviewSections(context) {
  const { id, run, at, parameters } = context;
  const report = await get(runPath(id, "checkpoint"), { at });
  const travelling = parameters.has("at") || parameters.get("tab") === "checkpoints";
  const details = [
    ["Id", h("code", id)],
    run.idempotency_key && ["Key", run.idempotency_key],
    run.thread_id && ["Thread", run.thread_id],
    run.created_at_ms && ["Started", date(run.created_at_ms)],
  ];
  return [
    travelling && [["changes", at], () => changes(report)],
    ...questionSections(report.interrupts, context),
    report.prompt != null && valueSection("Prompt", report.prompt),
    valueSection("State", report.state),
    entries(report.metadata).length > 0 && valueSection("Metadata", report.metadata),
    ["details", () => section("Run", facts(details))],
  ];
}

function changes({ moment, detail, space, changes: found }) {
  const told = entries(detail ?? {}).filter(([key, value]) => value != null && key !== "interrupt_id");
  return section(
    `Checkpoint ${moment.sequence}`,
    h("p", describe(moment), h("span.muted", ` · ${date(moment.at_ms)}`)),
    told.length > 0 && valueBlock(fromEntries(told)),
    space && found.length ? h("p.muted", `In the state of item ${space}:`) : null,
    found.length ? h(".differences", some(found, 30, difference)) : h("p.muted", "It left the state as it was."),
  );
}

const difference = ({ path, kind, before, after }) =>
  h(
    ".difference",
    h("header", h("code", path || "(state)"), h("span.muted", kind)),
    kind !== "added" && h("del", valueView(before, 2)),
    kind !== "removed" && h("ins", valueView(after, 2)),
  );
