// The panel for one step, lap or item.

import { get, runPath } from "../lib/api.js";
import { h, some } from "../lib/dom.js";
import { cost, duration, figure, isUsed, statusName } from "../lib/format.js";
import { stringify } from "../lib/json.js";
import { here, runLink } from "../lib/route.js";
import { badge, facts, failureView, section } from "../parts/common.js";
import { icon } from "../parts/icons.js";
import { valueBlock } from "../parts/value.js";
import { callsSection } from "./calls.js";
import { questionSections, valueSection } from "./overview.js";

export async function stepSections(context) {
  const { id, run, at, step: path } = context;
  const step = await get(runPath(id, "step"), { path, at });
  const { node, spans, effects, answers } = step;
  const parts = partsOf(path, run.progress);
  const attempts = spans.filter((span) => span.attempt && !["suspended", "running"].includes(span.status));
  const waits = (node.waits ?? []).filter((wait) => !wait.interrupt_id);
  const keyed = (value, build) => [[path, here({}), stringify(value)], build];
  return [
    keyed([node, step.usage, parts.length], () => summary(step, context, parts)),
    ...questionSections(step.interrupts, context),
    waits.length > 0 && keyed(waits, () => section("Waiting for", waits.map(waitLine))),
    node.failure && keyed(node.failure, () => section("Error", failureView(node.failure, true))),
    parts.length > 0 && keyed(parts, () => section("Inside", h(".parts", some(parts, 60, partLink)))),
    step.input != null && valueSection("Input", step.input),
    node.status === "completed" && valueSection("Output", step.output),
    effects.length > 0 && callsSection(path, effects),
    answers.length > 0 && keyed(answers, () => section("Answers", answers.map(answerView))),
    node.attempt > 1 && keyed(attempts, () => section("Attempts", some(attempts, 20, attemptView))),
    node.metadata && valueSection("Metadata", node.metadata),
    node.key && keyed(["trail", spans.length, step.finish], () => trail(step, context)),
  ];
}

function summary({ path, node, usage }, { run }, parts) {
  const outer = path.replace(/(\/[^/[]*|\[\d+\])$/, "");
  const close = { href: here({ step: null }), "aria-label": "Close the step", "aria-keyshortcuts": "Escape" };
  const isLap = !node.status && parts.length > 0;
  const gated = ["before", "after"].some((phase) => run.progress.gates[`${phase}:${path}`] === "suspended");
  const figures = [
    node.from && node.to && ["Took", duration(node.to - node.from)],
    node.attempt > 1 && ["Attempts", String(node.attempt)],
    isUsed(usage) && ["Tokens in", figure(usage.input_tokens)],
    isUsed(usage) && ["Tokens out", figure(usage.output_tokens)],
    isUsed(usage) && ["Cost", cost(usage)],
  ].filter(Boolean);
  return h(
    "section.summary",
    h(
      "header",
      outer && outer !== path ? h("a.quiet", { href: here({ step: outer }), "aria-label": `Up to ${outer}` }, icon("left")) : null,
      h("h2", path),
      !isLap && badge(node.status ?? (gated ? "suspended" : "pending")),
      h("a.quiet", close, icon("close")),
    ),
    figures.length > 0 && facts(figures),
    node.handled && h("p.muted", "Its failure counts as handled."),
    node.status === "skipped" && !node.attempt && h("p.muted", "No edge that leads here was taken."),
  );
}

/** `[path, label, status]` of each lap, item or step directly inside. */
function partsOf(path, { steps, laps }) {
  if (path in laps) return Array.from({ length: laps[path] }, (_, i) => [`${path}[${i + 1}]`, `Lap ${i + 1}`, null]);
  return Object.keys(steps)
    .filter((other) => other.startsWith(path) && /^(\/[^/[]+|\[\d+\])$/.test(other.slice(path.length)))
    .map((other) => [other, other.slice(path.length).replace("/", ""), steps[other]])
    .sort((a, b) => (b[2] === "failed") - (a[2] === "failed"));
}

function partLink([path, label, status]) {
  const attributes = { href: here({ step: path }), "data-status": status ?? "pending", "data-id": path };
  return h("a.badge", { ...attributes, title: status && statusName(status) }, status && icon(status), label);
}

function waitLine({ kind, name, signal, due_at_ms: due }) {
  const what = kind === "signal" ? ["The signal ", h("code", signal)] : h("code", name.replace(/#\d+$/, ""));
  return h("p", what, due != null && ` until ${new Date(due).toLocaleString()}`);
}

const attemptView = ({ attempt, status, start_ms, end_ms, failure }) =>
  h(
    ".entry",
    h("header", h("strong", `Attempt ${attempt}`), badge(status), h("span.muted", duration(end_ms - start_ms))),
    failure && failureView(failure),
  );

function answerView({ approved = true, expired, by, reason, value }) {
  const verdict = expired ? "Expired" : approved ? "Approved" : "Rejected";
  return h(".entry", h("p", h("strong", verdict), by && ` by ${by}`, reason && `: ${reason}`), value != null && valueBlock(value));
}

function trail({ path, node, spans, finish }, { run }) {
  const checkpoint = ({ sequence }) => h("a", { href: here({ at: sequence, step: null }) }, `Checkpoint ${sequence}`);
  const start = spans.find((span) => span.attempt);
  const source = !start && node.attempt && run.forked_from_run_id;
  return section(
    "History",
    facts([
      source && ["Ran in", h("a", { href: runLink(source, { step: path }) }, "the source run")],
      start && ["State it saw", checkpoint(start)],
      finish && ["What it wrote", [checkpoint(finish), finish.keys?.map((key) => h("code.tag", key))]],
      node.reply?.agent_name && ["Agent", node.reply.agent_name],
      ["Idempotency key", h("code", node.key)],
    ]),
  );
}
