// The panel for one step, lap or item.

import { h, useMemo } from "../lib/dom.js";
import { cost, duration, figure, isUsed, statusName } from "../lib/format.js";
import { here, runLink } from "../lib/route.js";
import { badge, facts, failureView, section, some } from "../parts/common.js";
import { icon } from "../parts/icons.js";
import { valueBlock } from "../parts/value.js";
import { callsSection } from "./calls.js";
import { conversationSection } from "./conversation.js";
import { PanelHeading, spansSection } from "./panel.js";
import { undosSection } from "./undos.js";
import { decisionsSection, questionSections, waitsSection } from "./waiting.js";

export function Step(page) {
  const { run, report } = page;
  const { path, node, spans, conversations } = report;
  const parts = useMemo(() => partsOf(path, run.progress), [path, run]);
  const retried = node.attempt > 1;
  const failure = node.failure ?? (run.ending?.path === path && run.failure);
  return [
    h(Summary, { ...page, isLap: !node.status && parts.length > 0 }),
    questionSections(page),
    waitsSection(page),
    undosSection(run.undos.filter((undo) => undo.path === path || undo.undo_path === path)),
    failure &&
      section(
        "Error",
        !node.failure && h("p", "A condition failed, and not the step itself."),
        failureView(failure, true),
      ),
    parts.length > 0 &&
      section(path in run.progress.visits ? "Visits" : "Inside", h(".parts", some(parts, 60, partLink))),
    way(report),
    report.input != null && section("Input", valueBlock(report.input)),
    node.status === "completed" && !path.includes("//undo") && section("Output", valueBlock(report.output)),
    conversations.map((each) => conversationSection(each, conversations.length > 1, retried)),
    callsSection("Calls", report.calls),
    decisionsSection(page),
    spansSection(spans),
    node.metadata && section("Metadata", valueBlock(node.metadata)),
    node.key && trail(report, run),
  ];
}

function Summary({ run, report: { path, node, usage, worked_ms }, isLap }) {
  const undo = run.undos.find((each) => each.undo_path === path);
  const outer = undo?.path ?? path.replace(/(\/[^/[]*|\[\d+\])$/, "");
  const gated = ["before", "after"].some((phase) => run.progress.gates[`${phase}:${path}`] === "open");
  const figures = [
    node.from && node.to && ["Took", duration(node.to - node.from)],
    node.to && node.to - node.from > worked_ms + 1000 && ["Worked", duration(worked_ms)],
    node.attempt > 1 && ["Attempts", String(node.attempt)],
    isUsed(usage) && ["Tokens in", figure(usage.input_tokens)],
    isUsed(usage) && ["Tokens out", figure(usage.output_tokens)],
    isUsed(usage) && ["Cost", cost(usage)],
  ].filter(Boolean);
  return h(
    "section.summary",
    h(
      PanelHeading,
      {
        name: undo ? `Undo of ${undo.what}` : path,
        up: outer && outer !== path ? [outer, here({ step: outer })] : null,
      },
      !isLap && badge(run.progress.steps[path] ?? (gated ? "suspended" : "pending")),
    ),
    figures.length > 0 && facts(figures),
    node.handled && h("p.muted", "Its failure counts as handled."),
    node.status === "skipped" && !node.attempt && h("p.muted", "No edge that leads here was taken."),
  );
}

/** `[path, label, status]` of each lap, item or step directly inside. Those with a failure in them come first. */
function partsOf(path, { steps, laps, failed }) {
  const troubled = new Set(failed[path]);
  const lap = (_, index) => [
    `${path}[${index + 1}]`,
    `Lap ${index + 1}`,
    troubled.has(`${path}[${index + 1}]`) ? "failed" : null,
  ];
  const parts =
    path in laps
      ? Array.from({ length: laps[path] }, lap)
      : Object.keys(steps)
          .filter((other) => other.startsWith(path) && /^(\/[^/[]+|\[\d+\])$/.test(other.slice(path.length)))
          .map((other) => [other, other.slice(path.length).replace("/", ""), steps[other]]);
  return parts.sort(([a], [b]) => troubled.has(b) - troubled.has(a));
}

const partLink = ([path, label, status]) =>
  h(
    "a.badge",
    { key: path, href: here({ step: path }), "data-status": status ?? "pending", title: status && statusName(status) },
    status && icon(status),
    label,
  );

/** How the run came to a visit of a step on a cycle, and where it went from there. */
function way({ came_from, led_to }) {
  const links = (paths) =>
    h(
      "span.parts",
      paths.map((path) => h("a", { href: here({ step: path }) }, path)),
    );
  const lines = [
    came_from.length > 0 && ["Came from", links(came_from)],
    led_to.length > 0 && ["Led to", links(led_to)],
  ];
  return lines.some(Boolean) && section("In the cycle", facts(lines));
}

function trail({ path, node, spans, finish }, run) {
  const checkpoint = ({ sequence }) => h("a", { href: here({ at: sequence, step: null }) }, `Checkpoint ${sequence}`);
  const start = spans.find((span) => span.attempt);
  const source = !start && node.attempt && run.forked_from_run_id;
  return section(
    "History",
    facts([
      source && ["Ran in", h("a", { href: runLink(source, { step: path }) }, "the source run")],
      start && ["State it saw", checkpoint(start)],
      finish && [
        "What it wrote",
        h(
          "span.keys",
          checkpoint(finish),
          finish.keys?.map((key) => h("code.tag", key)),
        ),
      ],
      node.reply?.agent_name && ["Agent", node.reply.agent_name],
      ["Idempotency key", h("code", node.key)],
    ]),
  );
}
