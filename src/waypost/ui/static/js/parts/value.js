// A stored JSON value, laid out for reading. Large parts are built only once they are asked for.

import { h, setText, some } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { entries, isObject, stringify } from "../lib/json.js";

const SHOWN_CHARACTERS = 1500;
const SHOWN_MEMBERS = 30;

/** What lies more than `depth` levels down starts folded. */
export function valueView(value, depth = 3) {
  if (typeof value === "string") return value ? text(value) : h("span.literal", '""');
  const members = Array.isArray(value) ? [...value.entries()] : isObject(value) ? entries(value) : [];
  if (!members.length) return h("span.literal", stringify(value));
  const build = () => table(value, depth) ?? list(value, members, depth);
  return depth > 0 ? build() : folded(count(members.length, Array.isArray(value) ? "item" : "key"), build);
}

export function folded(summary, build) {
  const details = h("details", h("summary", summary));
  details.addEventListener("toggle", () => details.append(build()), { once: true });
  return details;
}

function text(whole) {
  const view = h("span.text", whole.slice(0, SHOWN_CHARACTERS));
  if (whole.length > SHOWN_CHARACTERS) {
    const onclick = () => setText(view, whole);
    view.append("… ", h("button.more", { type: "button", onclick }, `Show all ${count(whole.length, "character")}`));
  }
  return view;
}

const isNested = (value) => (Array.isArray(value) ? value.length > 0 : isObject(value) && entries(value).length > 0);

function list(value, members, depth) {
  const row = ([key, member]) =>
    h(isNested(member) && !Array.isArray(value) ? ".member.nested" : ".member", [
      h("span.key", String(key)),
      h("div", valueView(member, depth - 1)),
    ]);
  return h(Array.isArray(value) ? ".members.items" : ".members", some(members, SHOWN_MEMBERS, row));
}

/** A list of small, flat objects that all have the same keys, such as an order's lines. */
function table(value, depth) {
  if (!Array.isArray(value) || value.length < 2 || value.length > SHOWN_MEMBERS || !value.every(isObject)) return null;
  const rows = value.map(entries);
  const columns = rows[0].map(([key]) => key);
  const fits = ([key, cell], index) => key === columns[index] && !isNested(cell) && stringify(cell).length < 60;
  if (!columns.length || columns.length > 5 || !rows.every((row) => row.length === columns.length && row.every(fits))) {
    return null;
  }
  const body = rows.map((row) => h("tr", row.map(([, cell]) => h("td", valueView(cell, depth)))));
  return h("table.rows", h("thead", h("tr", columns.map((key) => h("th", key)))), h("tbody", body));
}

/** The value in a frame, with a switch to its JSON text. */
export function valueBlock(value, depth) {
  const body = h("div", valueView(value, depth));
  if (!isNested(value)) return h(".value", body);
  function onclick({ target }) {
    const raw = target.ariaPressed !== "true";
    target.ariaPressed = raw;
    body.replaceChildren(raw ? h("pre", stringify(value, "  ")) : valueView(value, depth));
  }
  return h(".value", h("button.as-json", { type: "button", "aria-pressed": "false", onclick }, "JSON"), body);
}
