// JSON without loss. `JSON.parse` would round big integers, turn 1.0 into 1 and sort keys that look like numbers.

const ORDER = Symbol("order");

/** A number that JavaScript would not write back as it came. */
export class Exact {
  constructor(text) {
    this.text = text;
  }
  toString() {
    return this.text;
  }
}

export const isObject = (value) =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !(value instanceof Exact);

/** A user's key may be `constructor`, which every plain object inherits. */
export const member = (value, key) => (value != null && Object.hasOwn(value, key) ? value[key] : undefined);

export const entries = (object) => (object[ORDER] ?? Object.keys(object)).map((key) => [key, object[key]]);

export function fromEntries(pairs) {
  const members = new Map(pairs);
  const object = Object.create(null);
  for (const [key, value] of members) object[key] = value;
  object[ORDER] = [...members.keys()];
  return object;
}

// A key that is a number, or a number that may not come back as it was. A match inside a string only costs time.
const AT_RISK = /"\d+"\s*:|(?:^|[\s,:[])(?:-0(?!\.)|-?\d+(?:\.\d*0(?!\d)|\.0{6}|(?:\.\d+)?[eE])|-?[\d.]{16})/;

export function parse(text) {
  const plain = JSON.parse(text); // It explains what is malformed, so the rest can trust the text.
  if (!AT_RISK.test(text)) return plain;
  const tokens = /"[^"\\]*(?:\\.[^"\\]*)*"|[[\]{}]|[^\s,:[\]{}]+/g;
  const next = () => tokens.exec(text)[0];

  function read(token) {
    const parts = [];
    if (token === "[") {
      while ((token = next()) !== "]") parts.push(read(token));
      return parts;
    }
    if (token === "{") {
      while ((token = next()) !== "}") parts.push([JSON.parse(token), read(next())]);
      return fromEntries(parts);
    }
    const value = JSON.parse(token);
    return typeof value === "number" && String(value) !== token ? new Exact(token) : value;
  }
  return read(next());
}

export function stringify(value, indent = "", margin = "") {
  if (value instanceof Exact) return value.text;
  const list = Array.isArray(value);
  if (!list && !isObject(value)) return JSON.stringify(value ?? null);
  const inner = margin + indent;
  const parts = list
    ? value.map((item) => stringify(item, indent, inner))
    : entries(value).map(([key, item]) => `${JSON.stringify(key)}:${indent && " "}${stringify(item, indent, inner)}`);
  const body = indent && parts.length ? `\n${inner}${parts.join(`,\n${inner}`)}\n${margin}` : parts.join(",");
  return list ? `[${body}]` : `{${body}}`;
}

/** The `[key, member]` pairs of a list or an object; none for any other value. */
export const membersOf = (value) =>
  Array.isArray(value) ? [...value.entries()] : isObject(value) ? entries(value) : [];

/** A copy with `replacement` at `path`. */
export function withMember(value, [key, ...rest], replacement) {
  if (key === undefined) return replacement;
  const inner = withMember(member(value, key), rest, replacement);
  return Array.isArray(value) ? value.with(key, inner) : fromEntries([...entries(value), [key, inner]]);
}

/** Whether its JSON text is about this many characters or fewer. It stops counting there. */
export function fitsIn(value, characters) {
  const unread = [value];
  while (unread.length && characters >= 0) {
    const next = unread.pop();
    const members = membersOf(next);
    characters -= typeof next === "string" ? next.length : 8;
    if (members.length > characters) return false;
    for (const [key, inner] of members) unread.push(String(key), inner);
  }
  return characters >= 0;
}
