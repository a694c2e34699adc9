// The panel when no step is selected: questions, what happens next, what the checkpoint changed, and the state.

import { h } from "../lib/dom.js";
import { date } from "../lib/format.js";
import { entries, fromEntries } from "../lib/json.js";
import { facts, failureView, section } from "../parts/common.js";
import { differenceList } from "../parts/difference.js";
import { valueBlock } from "../parts/value.js";
import { describe } from "./checkpoints.js";
import { childrenSection, kinship, offspringSection, ownKey } from "./family.js";
import { begunUndos, undosSection } from "./undos.js";
import { decisionsSection, questionSections, waitsSection } from "./waiting.js";

export function Overview(page) {
  const { id, run, report, family, edits, parameters } = page;
  const travelling = parameters.has("at") || page.tab === "checkpoints";
  const details = [
    ["Id", h("code", id)],
    ownKey(run) && ["Key", run.idempotency_key],
    run.thread_id && ["Thread", run.thread_id],
    run.created_at_ms && ["Started", date(run.created_at_ms)],
  ];
  return [
    travelling && changes(report),
    questionSections(page),
    waitsSection(page),
    undosSection(begunUndos(run)),
    run.ending?.status === "failed" && section("Error", failureView(run.failure, true)),
    edits && kinship(run) === "fork" && section("Edited in this fork", editsView(edits)),
    decisionsSection(page),
    childrenSection(id, family),
    offspringSection(id, family.offspring),
    report.prompt != null && section("Prompt", valueBlock(report.prompt)),
    section("State", valueBlock(report.state)),
    entries(report.metadata).length > 0 && section("Metadata", valueBlock(report.metadata)),
    section("Run", facts(details)),
  ];
}

function editsView({ changes: found }) {
  if (!found) return h("p.muted", "That is no longer known, since the history of this run or its source is gone.");
  return found.length ? differenceList(found) : h("p.muted", "Nothing: it began with the state of its source.");
}

function changes({ moment, detail, space, changes: found }) {
  const told = entries(detail ?? {}).filter(([key, value]) => value != null && key !== "interrupt_id");
  return section(
    `Checkpoint ${moment.sequence}`,
    h("p", describe(moment), h("span.muted", ` · ${date(moment.at_ms)}`)),
    moment.keys &&
      h(
        "p.keys",
        "Wrote",
        moment.keys.map((key) => h("code.tag", key)),
      ),
    told.length > 0 && valueBlock(fromEntries(told)),
    space && found.length ? h("p.muted", `In the state of item ${space}:`) : null,
    found.length ? differenceList(found) : h("p.muted", "It left the state as it was."),
  );
}
