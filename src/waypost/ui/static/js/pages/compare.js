import { get, getPlain, lastOf, runPath } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { cost, count, isFinished, isUsed, tokens } from "../lib/format.js";
import { runLink } from "../lib/route.js";
import { badge, empty, some, toRun } from "../parts/common.js";
import { sideOf } from "../parts/difference.js";

export function comparePage() {
  const compare = lastOf(([left, right]) => get("comparison", { left: left.run_id, right: right.run_id }));

  async function load(parameters) {
    const ids = [parameters.get("left"), parameters.get("right")];
    const found =
      ids.every(Boolean) && (await compare(await Promise.all(ids.map((id) => getPlain(runPath(id, "head"))))));
    return { View: Compare, title: "Compare", found };
  }

  return load;
}

const Compare = ({ found }) =>
  h(
    ".page",
    h("h1", "Compare"),
    found ? comparison(found) : empty("compare", "Nothing to compare", "Open a fork, and press Compare."),
  );

const row = (selector, name, left, right) => h(selector, h("code", name), h(".left", left), h(".right", right));

const differenceRow = (each) => row(".versus", each.path, sideOf(each, 0), sideOf(each, 1));

function comparison({ left, right, state, steps, steps_alike }) {
  const stepRows = (pair) =>
    h(
      ".step-pair",
      { key: pair.path },
      row(".versus", pair.path, status(left, pair.path, pair.left), status(right, pair.path, pair.right)),
      some(pair.differences, 10, differenceRow),
    );
  return h(
    ".card.comparison",
    h("header.versus", h("span"), side(left, right), side(right, left)),
    h("h2", "State", h("span.muted", state.length ? count(state.length, "difference") : "the same in both")),
    some(state, 50, differenceRow),
    h("h2", "Steps", h("span.muted", `${steps.length} different, ${steps_alike} the same`)),
    some(steps, 50, stepRows),
  );
}

function side(run, other) {
  const role = run.forked_from_run_id === other.run_id ? "Fork" : other.forked_from_run_id === run.run_id && "Source";
  return h(
    "div",
    h("strong", role || run.workflow_name),
    toRun(run.run_id),
    badge(run.status),
    isUsed(run.usage) && h("span.muted", `${tokens(run.usage)} · ${cost(run.usage)}`),
  );
}

const status = (run, step, reached) =>
  reached === "pending" && isFinished(run.status)
    ? h("span.muted", "never ran")
    : h("a", { href: runLink(run.run_id, { step }) }, badge(reached));
