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

export const isObject = (value) => value?.[ORDER] !== undefined || value?.constructor === Object;

export const entries = (object) => (object[ORDER] ?? Object.keys(object)).map((key) => [key, object[key]]);

export function fromEntries(pairs) {
  const members = new Map(pairs);
  const object = Object.create(null);
  for (const [key, value] of members) object[key] = value;
  object[ORDER] = [...members.keys()];
  return object;
}

export function parse(text) {
  JSON.parse(text); // It explains what is malformed, so the rest can trust the text.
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
