// The calls and waits inside steps: as a tree, as a list in a step's panel, and one of them in full.

import { h, useMemo, useState } from "../lib/dom.js";
import { duration, isUsed, shortId, spending } from "../lib/format.js";
import { here } from "../lib/route.js";
import { badge, elided, empty, facts, failureView, section, some, toRun } from "../parts/common.js";
import { icon } from "../parts/icons.js";
import { VirtualRows } from "../parts/rows.js";
import { valueBlock } from "../parts/value.js";
import { ForkDialog } from "./fork.js";
import { PanelHeading, spansSection } from "./panel.js";
import { undoFinder, undosSection } from "./undos.js";

const WRITTEN_AS_CALLS = ["task", "workflow", "once"];

export const callLink = ({ path, index }) => here({ step: path, call: index });

const keyOf = (row) => `${row.path} ${row.index}`;

const written = ({ kind, name, arguments: given }) =>
  WRITTEN_AS_CALLS.includes(kind)
    ? [h("strong", name), h("code", `(${given})`)]
    : [h("span.muted", `${kind} `), h("strong", name), kind === "start" && h("code", `(${given})`)];

const remarks = ({ attempts, inherited, child_run_id: child }) => [
  child && h("code.tag", shortId(child)),
  attempts > 1 && h("span.tag", `${attempts} attempts`),
  inherited && h("span.tag", "kept"),
];

/** The rows that are not inside a folded one, with a heading wherever another step or generation begins. */
function outline(rows, folded) {
  const several = rows.some((row) => row.path !== rows[0].path);
  const shown = [];
  let hiddenBelow = Infinity;
  rows.forEach((row, at) => {
    const before = rows[at - 1];
    if (row.depth > hiddenBelow) return;
    hiddenBelow = folded.has(keyOf(row)) ? row.depth : Infinity;
    if (row.path !== before?.path ? several : row.generation !== before.generation) {
      shown.push({ heading: row.path === before?.path ? "Continued as new" : row.path, row });
    }
    shown.push({ row, holds: rows[at + 1]?.depth > row.depth });
  });
  return shown;
}

export function CallTree({ view: rows, step, call, run }) {
  const [folded, setFolded] = useState(new Set());
  const undoOf = useMemo(() => undoFinder(run), [run]);
  const shown = useMemo(() => outline(rows, folded), [rows, folded]);
  if (!rows.length) {
    return empty(
      "pending",
      "No call is on record",
      run.first_sequence
        ? "The run's history was compacted."
        : "Tasks, waits and agents' calls show here as they begin.",
    );
  }

  const isChosen = ({ heading, row }) => !heading && row.path === step && row.index === call;
  function fold(row) {
    const isFolded = folded.has(keyOf(row));
    const onclick = () =>
      setFolded(new Set(isFolded ? [...folded].filter((key) => key !== keyOf(row)) : [...folded, keyOf(row)]));
    return h(
      "button.quiet.folder",
      { type: "button", "aria-label": `Calls inside ${row.name}`, "aria-expanded": !isFolded, onclick },
      icon(isFolded ? "right" : "down"),
    );
  }
  function draw(item) {
    const { heading, row, holds } = item;
    if (heading) {
      return h(
        ".call-row.heading",
        { key: `heading ${keyOf(row)}` },
        h("a", { href: here({ step: row.path }) }, elided(heading)),
      );
    }
    return h(
      ".call-row",
      {
        key: keyOf(row),
        "aria-current": isChosen(item) || null,
        "data-status": row.status,
        style: { paddingLeft: `${8 + Math.min(row.depth, 8) * 18}px` },
      },
      holds ? fold(row) : h("span.folder"),
      h(
        "a",
        { href: callLink(row), title: row.status },
        icon(row.status),
        h("span.clipped.written", written(row)),
        remarks(row),
        undoOf(row.path, row.index) && h("span.tag.undone", undoOf(row.path, row.index)),
        h(
          "code.clipped.outcome-text",
          row.outcome
            ? `→ ${row.outcome}`
            : !["completed", "running"].includes(row.status) && row.status.replace("suspended", "waiting"),
        ),
        h("span.muted.figure", row.took_ms != null && duration(row.took_ms)),
      ),
    );
  }
  return h(VirtualRows, { label: "Calls", items: shown, draw, chosen: shown.findIndex(isChosen) });
}

export function callsSection(title, rows) {
  const entry = (row) =>
    h(
      "a.call-entry",
      {
        key: keyOf(row),
        href: callLink(row),
        "data-status": row.status,
        style: { marginLeft: `${Math.min(row.depth, 4) * 14}px` },
      },
      icon(row.status),
      h("span", written(row), remarks(row), row.outcome && h("code.outcome-text", ` → ${row.outcome}`)),
    );
  return rows.length > 0 && section(title, h("div", some(rows, 30, entry)));
}

export function CallPanel(page) {
  const { report, run, about } = page;
  const { row, result, failure, usage, by, reason, began, ended, outer } = report;
  const [forking, setForking] = useState();
  const forkButton = (word, from) =>
    h(
      "button",
      { type: "button", onclick: () => setForking({ from, heading: `Fork ${word} ${row.name}` }) },
      icon("fork"),
      `Fork ${word} it`,
    );
  const checkpoint = (at) => h("a", { href: here({ at, step: null }) }, `Checkpoint ${at}`);
  const figures = [
    ["Kind", row.kind],
    row.took_ms != null && ["Took", duration(row.took_ms)],
    row.attempts > 1 && ["Attempts", String(row.attempts)],
  ];
  return [
    h(
      "section.summary",
      h(
        PanelHeading,
        { name: row.name, up: outer ? [outer.name, callLink(outer)] : [row.path, here({ step: row.path })] },
        badge(row.status),
      ),
      facts(figures),
      isUsed(usage) && h("p.muted", spending(usage)),
      row.status === "abandoned" &&
        h("p.muted", "The code stopped waiting for it, as it does for the loser of a race."),
      row.inherited && h("p.muted", "It was made before this run's first checkpoint, and is replayed."),
      !about.read_only &&
        began != null &&
        h(".buttons", forkButton("before", began - 1), ended != null && forkButton("after", ended)),
      forking && h(ForkDialog, { ...page, ...forking, close: () => setForking(null) }),
    ),
    undosSection(run.undos.filter((undo) => undo.path === row.path && undo.call === row.index)),
    row.child_run_id && section("Child run", h("p", toRun(row.child_run_id))),
    row.arguments &&
      section(
        "Arguments",
        h(".value", h("code", row.arguments)),
        row.arguments.includes("…") && h("p.muted", "The store keeps only their beginning, and a digest."),
      ),
    failure && section("Error", failureView(failure, true)),
    (row.status === "completed" && row.kind !== "start") || result != null
      ? section("Result", valueBlock(result))
      : null,
    (by || reason) && section("Answered", h("p", by && `By ${by}`, by && reason && ": ", reason)),
    callsSection("Calls inside", report.inner),
    spansSection(report.spans),
    began != null &&
      section("History", facts([["Began", checkpoint(began)], ended != null && ["Ended", checkpoint(ended)]])),
  ];
}
