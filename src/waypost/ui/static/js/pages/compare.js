import { get, getPlain, runPath } from "../lib/api.js";
import { h, reconcile, some } from "../lib/dom.js";
import { cost, count, isFinished, isUsed, shortId, tokens } from "../lib/format.js";
import { runLink } from "../lib/route.js";
import { badge, empty } from "../parts/common.js";
import { valueView } from "../parts/value.js";

export function comparePage() {
  const body = h("div");
  const element = h(".page", h("h1", "Compare"), body);
  let shown;

  async function update(parameters) {
    const ids = [parameters.get("left"), parameters.get("right")];
    if (!ids.every(Boolean)) {
      reconcile(body, [["none", () => empty("compare", "Nothing to compare", "Open a fork, and press Compare.")]]);
      shown = null;
      return "Compare";
    }
    const heads = JSON.stringify(await Promise.all(ids.map((id) => getPlain(runPath(id, "head")))));
    if (heads !== shown) {
      const found = await get("comparison", { left: ids[0], right: ids[1] });
      reconcile(body, [[(shown = heads), () => comparison(found)]]);
    }
    return "Compare";
  }

  return { element, update };
}

const row = (name, left, right) => h(".versus", h("code", name), h(".left", left), h(".right", right));

function comparison({ left, right, state, steps, steps_alike }) {
  const absent = () => h("span.muted", "not there");
  const stateRow = ({ path, kind, before, after }) =>
    row(path, kind === "added" ? absent() : valueView(before, 2), kind === "removed" ? absent() : valueView(after, 2));
  const stepRow = (pair) => row(pair.path, outcome(left, pair.path, pair.left), outcome(right, pair.path, pair.right));
  return h(
    ".card.comparison",
    h("header.versus", h("span"), side(left, right), side(right, left)),
    h("h2", "State", h("span.muted", state.length ? count(state.length, "difference") : "the same in both")),
    some(state, 50, stateRow),
    h("h2", "Steps", h("span.muted", `${steps.length} different, ${steps_alike} the same`)),
    some(steps, 50, stepRow),
  );
}

function side(run, other) {
  const role = run.forked_from_run_id === other.run_id ? "Fork" : other.forked_from_run_id === run.run_id && "Source";
  return h(
    "div",
    h("strong", role || run.workflow_name),
    h("a", { href: runLink(run.run_id) }, h("code", shortId(run.run_id))),
    badge(run.status),
    isUsed(run.usage) && h("span.muted", `${tokens(run.usage)} · ${cost(run.usage)}`),
  );
}

const outcome = (run, step, { status, output, error }) => [
  status === "pending" && isFinished(run.status)
    ? h("span.muted", "never ran")
    : h("a", { href: runLink(run.run_id, { step }) }, badge(status)),
  error != null && h("div", valueView(error)),
  output != null && h("div", valueView(output, 2)),
];
