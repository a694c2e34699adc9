// The runs that a run came from and led to.

import { h } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { query } from "../lib/route.js";
import { badge, section, some, toRun, when } from "../parts/common.js";

export const kinship = (run) => (run.idempotency_key?.startsWith("waypost-retry:") ? "retry" : "fork");

/** The key that a person gave it, if any. */
export const ownKey = ({ idempotency_key: key }) => (/^waypost-(retry|fork):/.test(key) ? null : key);

export const comparisonLink = (left, right) => `#/compare${query({ left, right })}`;

export function offspringSection(id, offspring) {
  const line = (run) =>
    h(
      "p.relative",
      { key: run.run_id },
      h("span", sentence(kinship(run)), " ", toRun(run.run_id)),
      badge(run.queued ? "queued" : run.status),
      when(run.created_at_ms),
      h("a", { href: comparisonLink(id, run.run_id) }, "Compare"),
    );
  return offspring.length > 0 && section("Retries and forks", some(offspring, 10, line));
}

export function childrenSection(id, { children, has_more_children }) {
  const line = (run) =>
    h(
      "p.relative",
      { key: run.run_id },
      h("span", h("strong", run.workflow_name), " ", toRun(run.run_id)),
      badge(run.queued ? "queued" : run.status),
      when(run.created_at_ms),
    );
  const all = h(
    "p",
    h(
      "a",
      { href: `#/runs${query({ parent: id })}` },
      has_more_children ? "List all, with filters" : "List them, with filters",
    ),
  );
  return children.length > 0 && section("Children", some(children, 10, line), children.length > 10 && all);
}
