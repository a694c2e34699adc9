// One place where two values differ. Its sides are 0 for before, or left, and 1 for after, or right.

import { h } from "../lib/dom.js";
import { figure } from "../lib/format.js";
import { folded, some } from "./common.js";
import { valueBlock, valueView } from "./value.js";

const CONTEXT_CHARACTERS = 80;
const MARKED_CHARACTERS = 1500;

export const hasSide = ({ kind }, side) => kind !== (side ? "removed" : "added");

export function sideOf(difference, side) {
  const { path, path_before, kind, pieces } = difference;
  const value = side ? difference.after : difference.before;
  if (!hasSide(difference, side)) return h("span.muted", /\[\d+\]$/.test(path) ? "no such item" : "not there");
  if (kind === "reordered") {
    return h(
      "span.muted",
      `has its keys in the order ${value.slice(0, 20).join(", ")}${value.length > 20 ? ", …" : ""}`,
    );
  }
  return [
    !side && path_before && h("small.muted", "at ", h("code", path_before)),
    h("div", pieces ? marked(pieces, side, value) : valueView(value, 2, true)),
  ];
}

/** `pieces` are `[before, after]` pairs, equal where the texts agree. Long stretches of those are left out. */
function marked(pieces, side, whole) {
  function piece(pair) {
    const text = pair[side];
    return pair[0] === pair[1]
      ? abridged(text, CONTEXT_CHARACTERS)
      : text && h("mark", abridged(text, MARKED_CHARACTERS));
  }
  const cut = whole.length > 3 * CONTEXT_CHARACTERS;
  return [h("span.text", '"', some(pieces, 200, piece), '"'), cut && folded("The whole text", () => valueBlock(whole))];
}

const abridged = (text, kept) =>
  text.length <= 3 * kept
    ? text
    : [text.slice(0, kept), h("i.muted", ` … ${figure(text.length - 2 * kept)} characters … `), text.slice(-kept)];

export const differenceList = (differences) =>
  h(
    ".differences",
    some(differences, 30, (each) =>
      h(
        ".difference",
        h("header", h("code", each.path || "(the whole)"), h("span.muted", each.kind)),
        hasSide(each, 0) && h("del", sideOf(each, 0)),
        hasSide(each, 1) && h("ins", sideOf(each, 1)),
      ),
    ),
  );
