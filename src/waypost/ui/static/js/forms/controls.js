// How a single value is typed. A control has a `kind`, `show(value)` for its first text, and `read(text)`, which
// throws a sentence if the text is no such value.

import { Exact, parse, stringify } from "../lib/json.js";

const asItIs = { show: String, read: (text) => text };
const input = (type, more) => ({ kind: "input", attributes: { type }, ...asItIs, ...more });

const TEXT_FORMATS = new Map([
  ["email", input("email")],
  ["uri", input("url")],
  ["date", input("date")],
  ["time", input("time", { read: withSeconds })],
  [
    "date-time",
    input("datetime-local", {
      show: localTime,
      read: withOffset,
      hint: `In your time zone, ${Intl.DateTimeFormat().resolvedOptions().timeZone}.`,
    }),
  ],
  ["date-time-local", input("datetime-local", { read: withSeconds })],
  ["decimal", { kind: "input", attributes: { inputmode: "decimal" }, show: String, read: digits }],
]);

export function controlOf(schema, items) {
  const options = schema.enum ?? (schema.type === "boolean" && [true, false]);
  if (options) {
    const show = (value) =>
      String(options.findIndex((option) => stringify(option) === stringify(value))).replace("-1", "");
    return { kind: "select", options, show, read: (index) => options[index] };
  }
  if (schema.type === "integer" || schema.type === "number") {
    // A browser's own number box would round, and would report a typing mistake as no input at all.
    return {
      kind: "input",
      attributes: { inputmode: "decimal" },
      show: String,
      read: (text) => new Exact(digits(text)),
    };
  }
  if (schema.type === "string") return TEXT_FORMATS.get(schema.format) ?? { kind: "text", blank: "", ...asItIs };
  if (items?.type === "string" && !items.format) {
    return {
      kind: "text",
      blank: [],
      hint: "One a line.",
      show: (lines) => [lines].flat().join("\n"),
      read: (text) => text.split("\n").filter(Boolean),
    };
  }
  return { kind: "json", hint: "As JSON.", show: (value) => stringify(value, "  "), read: readJson };
}

export function readJson(text) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`This is not JSON: ${error.message}`);
  }
}

/** People write `007` and `.5`, which JSON does not take. */
function digits(text) {
  const [, sign, whole, rest] = text.trim().match(/^([-+]?)(?=\.?\d)(\d*)((?:\.\d+)?(?:e[-+]?\d+)?)$/i) ?? [];
  if (whole === undefined) throw new Error("This must be a number, such as 12 or 12.50.");
  return `${sign === "-" ? sign : ""}${BigInt(whole)}${rest}`;
}

function withSeconds(text) {
  return /(^|T)\d\d:\d\d$/.test(text) ? `${text}:00` : text;
}

function localTime(value) {
  const time = new Date(value);
  return isNaN(time) ? "" : new Date(time - time.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

function withOffset(text) {
  const minutes = -new Date(text).getTimezoneOffset();
  const two = (number) => String(Math.floor(number)).padStart(2, "0");
  return `${withSeconds(text)}${minutes < 0 ? "-" : "+"}${two(Math.abs(minutes) / 60)}:${two(Math.abs(minutes) % 60)}`;
}
