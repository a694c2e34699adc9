// A stored JSON value, laid out for reading. Of a large one only a part is drawn; the whole can be copied or downloaded.

import { h, useMemo, useState } from "../lib/dom.js";
import { count, figure } from "../lib/format.js";
import { entries, fitsIn, isObject, membersOf, stringify } from "../lib/json.js";
import { Attachment, isAttachment } from "./attachment.js";
import { folded, some } from "./common.js";

const FIRST_CHARACTERS = 1500;
const MORE_CHARACTERS = 20_000;
const SHOWN_MEMBERS = 30;
const OPEN_CHARACTERS = 30_000; // A value beyond this starts with its larger members folded.

/**
 * What lies more than `depth` levels down starts folded. With `quoted`, a text has quotation marks, as it needs
 * wherever it may be taken for another value.
 */
export const valueView = (value, depth = 3, quoted = false) => h(Value, { value, depth, quoted });

function Value({ value, depth, quoted }) {
  // Given the node that it drew last time, Preact passes over all that is inside.
  return useMemo(() => {
    if (typeof value === "string") return h(Text, { whole: value, quoted: quoted || readsAsAnother(value) });
    if (isAttachment(value)) return h(Attachment, { value });
    const members = membersOf(value);
    if (!members.length) return h("span.literal", stringify(value));
    const draw = () => table(value, quoted) ?? list(value, members, depth, quoted);
    return depth > 0 ? draw() : folded(count(members.length, Array.isArray(value) ? "item" : "key"), draw);
  }, [value, depth, quoted]);
}

const readsAsAnother = (text) => text.length < 40 && /^\s*(|true|false|null|-?[\d.]+|\[\]|\{\})\s*$/.test(text);

function Text({ whole, quoted, code }) {
  const [length, setLength] = useState(code ? MORE_CHARACTERS : FIRST_CHARACTERS);
  const left = whole.length - length;
  const onclick = () => setLength(length + MORE_CHARACTERS);
  const more =
    left > MORE_CHARACTERS
      ? `Show more (${figure(left)} characters left)`
      : `Show all ${count(whole.length, "character")}`;
  const mark = quoted ? '"' : "";
  return h(
    code ? "pre" : "span.text",
    mark + whole.slice(0, length),
    left > 0 ? ["… ", h("button.more", { type: "button", onclick }, more)] : mark,
  );
}

export const isNested = (value) => membersOf(value).length > 0;

function list(value, members, depth, quoted) {
  const large = !fitsIn(value, OPEN_CHARACTERS);
  const row = ([key, member]) =>
    h(
      isNested(member) && !Array.isArray(value) ? ".member.nested" : ".member",
      { key },
      h("span.key", String(key)),
      h("div", valueView(member, large && !fitsIn(member, OPEN_CHARACTERS / SHOWN_MEMBERS) ? 0 : depth - 1, quoted)),
    );
  return h(Array.isArray(value) ? ".members.items" : ".members", some(members, SHOWN_MEMBERS, row));
}

/** A list of small, flat objects that all have the same keys, such as an order's lines. */
function table(value, quoted) {
  if (
    !Array.isArray(value) ||
    value.length < 2 ||
    value.length > SHOWN_MEMBERS ||
    !value.every(isObject) ||
    value.some(isAttachment)
  ) {
    return null;
  }
  const rows = value.map(entries);
  const columns = rows[0].map(([key]) => key);
  const fits = ([key, cell], index) => key === columns[index] && !isNested(cell) && fitsIn(cell, 60);
  if (!columns.length || columns.length > 5 || !rows.every((row) => row.length === columns.length && row.every(fits))) {
    return null;
  }
  const body = rows.map((row) =>
    h(
      "tr",
      row.map(([, cell]) => h("td", valueView(cell, 1, quoted))),
    ),
  );
  return h(
    "table.rows",
    h(
      "thead",
      h(
        "tr",
        columns.map((key) => h("th", key)),
      ),
    ),
    h("tbody", body),
  );
}

const asText = (value) => (typeof value === "string" ? value : stringify(value, "  "));

export function download(value) {
  const isText = typeof value === "string";
  const href = URL.createObjectURL(new Blob([asText(value)], { type: isText ? "text/plain" : "application/json" }));
  Object.assign(document.createElement("a"), { href, download: isText ? "value.txt" : "value.json" }).click();
  URL.revokeObjectURL(href);
}

/** The value in a frame, with its tools. */
export const valueBlock = (value, depth = 3) => h(ValueBlock, { value, depth });

function ValueBlock({ value, depth }) {
  const [raw, setRaw] = useState(false);
  const [copied, setCopied] = useState();
  const [nested, long] = useMemo(() => [isNested(value), !fitsIn(value, FIRST_CHARACTERS)], [value]);
  const json = useMemo(() => raw && stringify(value, "  "), [raw, value]);
  const copy = () => navigator.clipboard.writeText(asText(value)).then(() => setCopied(value));
  const tool = (label, attributes) => h("button", { type: "button", ...attributes }, label);
  return h(
    ".value",
    (nested || long) &&
      h(
        ".tools",
        nested && tool("JSON", { "aria-pressed": raw, onclick: () => setRaw(!raw) }),
        // A page that is served over plain HTTP from another machine has no clipboard.
        (long || raw) && navigator.clipboard && tool(copied === value ? "Copied" : "Copy", { onclick: copy }),
        (long || raw) && tool("Download", { onclick: () => download(value) }),
      ),
    h("div", raw ? h(Text, { whole: json, code: true }) : valueView(value, depth)),
  );
}
