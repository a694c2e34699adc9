// Form fields from a JSON Schema. A field is `{ element, isEmpty, read }`; `read` gives undefined to leave it out.
// The server checks the answer against the whole schema, so whatever has no field of its own is typed as JSON.

import { h, spelled } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { Exact, entries, fromEntries, isObject, parse, stringify } from "../lib/json.js";

const MAX_DEPTH = 4; // A schema may refer to itself.
const INPUT_TYPES = new Map(Object.entries({ date: "date", email: "email", uri: "url" }));

export const labelled = (name, control, hint) => h("label.field", h("span", name), control, hint && h("small", hint));

/** `filled` is what the fields show at first. */
export function schemaField(root, filled) {
  function field(given, name, { required, depth, preset }) {
    const schema = simplified(given, root);
    const needed = required && !schema.nullable;
    const title = depth ? (given.title ?? sentence(name)) : name;
    const initial = preset === undefined ? schema.default : preset;
    const { element, isEmpty, read } =
      schema.type === "object" && schema.properties && depth < MAX_DEPTH
        ? group(schema, title, { required: needed, depth, preset: initial })
        : single(schema, title, needed, initial, root);
    // Left out, a cleared field would get its default back.
    const mayLeaveOut = !required && (initial ?? schema.default) == null;
    const readEmpty = () => (mayLeaveOut ? undefined : schema.nullable ? null : read());
    return { element, isEmpty, read: () => (isEmpty() ? readEmpty() : read()) };
  }

  function group(schema, title, { required, depth, preset }) {
    const members = entries(schema.properties).map(([key, member]) => {
      const needed = required && schema.required?.includes(key);
      return [key, field(member, key, { required: needed, depth: depth + 1, preset: preset?.[key] })];
    });
    const isEmpty = () => members.every(([, member]) => member.isEmpty());
    const read = () =>
      fromEntries(members.map(([key, member]) => [key, member.read()]).filter(([, value]) => value !== undefined));
    const fields = members.map(([, member]) => member.element);
    return { element: depth ? h("fieldset", h("legend", title), fields) : h(".fields", fields), isEmpty, read };
  }

  return field(root, "Answer", { required: true, depth: 0, preset: filled });
}

/** With its reference followed, and "this or null" reduced to "this". */
function simplified(given, root, hops = 0) {
  const { $ref, anyOf, ...schema } = given;
  const choices = anyOf?.filter((choice) => choice.type !== "null");
  if (hops < MAX_DEPTH && $ref?.startsWith("#/")) {
    const target = $ref.split("/").slice(1).reduce((part, key) => part?.[key], root);
    return simplified({ ...target, ...schema }, root, hops + 1);
  }
  if (choices?.length === 1) return simplified({ ...choices[0], ...schema, nullable: anyOf.length > 1 }, root, hops);
  const types = [schema.type].flat().filter((type) => type !== "null");
  schema.nullable ||= [schema.type].flat().includes("null") || choices?.length < anyOf?.length;
  schema.type = types.length === 1 ? (types[0] ?? (schema.properties && "object")) : undefined;
  if ("const" in schema) schema.enum = [schema.const];
  return schema;
}

function single(schema, title, required, initial, root) {
  const name = required ? title : [title, h("i", " optional")];
  const items = schema.type === "array" && isObject(schema.items) ? simplified(schema.items, root) : {};
  if (items.enum) return checkboxes(items.enum, name, initial);
  const [control, read, hint] = controlOf(schema, items, initial);
  control.required = required && items.type !== "string";
  const mayBeEmpty = control.matches("textarea:not(.code)"); // As "" or [].
  const isEmpty = () => control.value === "";
  const shown = control.value;
  function value() {
    if (isEmpty() && !mayBeEmpty) throw new Error(`${title} cannot be empty.`);
    return initial != null && control.value === shown ? initial : read(control.value, title); // It is shown spelled.
  }
  return { element: labelled(name, control, [schema.description, hint].filter(Boolean).join(" ") || null), isEmpty, read: value };
}

function controlOf(schema, items, initial) {
  const options = schema.enum ?? (schema.type === "boolean" && [true, false]);
  if (options) {
    const option = (value, index) =>
      h("option", { value: index, selected: initial != null && stringify(value) === stringify(initial) }, say(value));
    return [h("select", h("option", { value: "" }, "Choose…"), options.map(option)), (index) => options[index]];
  }
  if (schema.type === "integer" || schema.type === "number") {
    const step = schema.type === "integer" ? 1 : "any";
    return [h("input", { type: "number", step, min: schema.minimum, max: schema.maximum, value: initial }), number];
  }
  if (schema.type === "string") {
    const type = INPUT_TYPES.get(schema.format);
    return [type ? h("input", { type, value: spelled(String(initial ?? "")) }) : h("textarea", { rows: 1 }, initial), (text) => text];
  }
  if (items.type === "string") {
    return [h("textarea", { rows: 2 }, initial?.join("\n")), (text) => text.split("\n").filter(Boolean), "One a line."];
  }
  return [h("textarea.code", { rows: 3 }, initial == null ? null : stringify(initial, "  ")), json, "As JSON."];
}

const say = (value) => (value === true ? "Yes" : value === false ? "No" : value?.trim ? value : stringify(value));

/** A browser accepts `007` and `.5`, which JSON does not. */
const number = (text) => new Exact(text.replace(/^(-?)0+(?=\d)/, "$1").replace(/^(-?)\./, "$10."));

export function json(text, title) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`${title} is not JSON: ${error.message}`);
  }
}

function checkboxes(options, name, initial) {
  const boxes = options.map((value) => h("input", { type: "checkbox", checked: initial?.includes(value) }));
  const read = () => options.filter((_, index) => boxes[index].checked);
  const labels = boxes.map((box, index) => h("label.check", box, say(options[index])));
  return { element: h("fieldset", h("legend", name), labels), isEmpty: () => !read().length, read };
}

/** For a question without a schema. */
export function freeField() {
  const text = h("textarea", { rows: 1 });
  const isJson = h("input", { type: "checkbox" });
  return {
    element: h(".fields", labelled("Answer", text), h("label.check", isJson, "Read it as JSON")),
    read: () => (text.value === "" ? undefined : isJson.checked ? json(text.value, "The answer") : text.value),
  };
}
