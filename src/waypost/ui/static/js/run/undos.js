// The work that has an undo, and how each piece stands.

import { h } from "../lib/dom.js";
import { here } from "../lib/route.js";
import { section, some } from "../parts/common.js";
import { icon } from "../parts/icons.js";

// The status whose colour and icon each standing takes.
const TONES = {
  "finishes first": "running",
  "being undone": "running",
  "in doubt": "suspended",
  "undo failed": "failed",
  undone: "undone",
  "left as it is": "skipped",
};

export const toneOf = (standing) => TONES[standing] ?? "pending";

/** Those that are more than a possibility. */
export const begunUndos = (run) => run.undos.filter((undo) => undo.standing !== "can be undone");

/** From a step's path, or its path and a call's index, to how its undo stands. */
export function undoFinder(run) {
  const standings = new Map(begunUndos(run).map(({ path, call, standing }) => [`${call} ${path}`, standing]));
  return (path, call) => standings.get(`${call} ${path}`);
}

export function undosSection(undos) {
  const line = ({ path, what, standing, call, undo_path }) =>
    h(
      "p.undo",
      h("a", { href: here({ step: path, call }) }, what),
      h(
        undo_path ? "a.badge" : "span.badge",
        { href: undo_path && here({ step: undo_path }), "data-status": toneOf(standing) },
        icon(toneOf(standing)),
        standing,
      ),
    );
  return undos.length > 0 && section("Undo", some(undos, 10, line));
}
