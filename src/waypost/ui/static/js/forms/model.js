// From a JSON Schema and what has been typed, to a tree of fields that can be drawn and read.
//
// The `draft` holds only what the person has touched, by each field's `id`; the rest comes from the `preset` or the
// schema's defaults. A field's `read(problems)` gives its value, or undefined to leave it out, and adds to `problems`
// what it cannot read. The server checks the whole schema, so whatever has no field of its own is typed as JSON.

import { spelled } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { entries, fromEntries, isObject, member } from "../lib/json.js";
import { controlOf } from "./controls.js";

const MAX_DEPTH = 6; // A schema may refer to itself.

export function fieldTree(root, preset, draft) {
  /** `path` leads to the value in the answer. `id` differs in a list, whose rows keep theirs when another is removed. */
  function field(given, place, initial) {
    const schema = simplified(given, root);
    const items = schema.type === "array" && isObject(schema.items) ? simplified(schema.items, root) : null;
    const first = initial === undefined ? schema.default : initial;
    const common = { ...place, description: schema.description, required: place.required && !schema.nullable };
    // Left out, a cleared field would get its default back.
    const whenEmpty =
      !place.required && (first ?? schema.default) == null ? { value: first } : schema.nullable && { value: null };
    const deep = place.path.length >= MAX_DEPTH;
    if (schema.type === "object" && schema.properties && !deep) return group(schema, common, first, whenEmpty);
    if (items?.enum) return ticks(items.enum, common, first, whenEmpty);
    if (items?.type && (items.type !== "string" || items.format) && !deep) {
      return list(schema, common, first, whenEmpty);
    }
    return single(controlOf(schema, items), common, first, whenEmpty);
  }

  function group(schema, common, first, whenEmpty) {
    const optional = Boolean(whenEmpty);
    const included = !optional || (draft[common.id] ?? first != null);
    const inner = ([key, property]) => {
      const place = {
        id: `${common.id}/${key}`,
        path: [...common.path, key],
        title: property.title ?? sentence(key),
        required: schema.required?.includes(key),
      };
      return field(property, place, member(first, key));
    };
    const members = included ? entries(schema.properties).map(inner) : [];
    const unnamed =
      isObject(first) && schema.additionalProperties !== false
        ? entries(first).filter(([key]) => !member(schema.properties, key))
        : [];
    function read(problems) {
      if (!included) return whenEmpty.value;
      const values = members.map((each) => [each.path.at(-1), each.read(problems)]);
      return fromEntries([...values.filter(([, value]) => value !== undefined), ...unnamed]);
    }
    return { ...common, kind: "group", optional, included, members, read };
  }

  function list(schema, common, first, whenEmpty) {
    const given = Array.isArray(first) ? first : [];
    const rows = draft[common.id] ?? [...given.keys()];
    const members = rows.map((row, index) => {
      const place = {
        id: `${common.id}/${row}`,
        path: [...common.path, index],
        title: `${common.title} ${index + 1}`,
        required: true,
      };
      return field(schema.items, place, member(given, row));
    });
    const read = (problems) =>
      !rows.length && whenEmpty ? whenEmpty.value : members.map((each) => each.read(problems) ?? null);
    return { ...common, kind: "list", rows, members, read };
  }

  function ticks(options, common, first, whenEmpty) {
    const ticked = draft[common.id] ?? options.map((option) => Array.isArray(first) && first.includes(option));
    const chosen = options.filter((_, index) => ticked[index]);
    return {
      ...common,
      kind: "ticks",
      options,
      ticked,
      read: () => (!chosen.length && whenEmpty ? whenEmpty.value : chosen),
    };
  }

  function single(control, common, first, whenEmpty) {
    const shown = first == null ? "" : spelled(control.show(first));
    const text = draft[common.id] ?? shown;
    function read(problems) {
      if (first != null && text === shown) return first; // What was not touched goes back exactly.
      if (text === "" && whenEmpty) return whenEmpty.value;
      try {
        if (text !== "") return control.read(text);
        if (control.blank === undefined || (common.required && control.blank === "")) {
          throw new Error("This must be filled in.");
        }
        return control.blank;
      } catch ({ message }) {
        problems.push({ path: common.path, message });
      }
    }
    return { ...common, kind: "single", control, text, read };
  }

  return field(root, { id: "", path: [], title: "Answer", required: true }, preset);
}

/** With its reference followed, and "this or null" reduced to "this". */
function simplified(given, root, hops = 0) {
  const { $ref, anyOf, allOf, ...schema } = given;
  const choices = anyOf?.filter((choice) => choice.type !== "null");
  if (hops < MAX_DEPTH && $ref?.startsWith("#")) {
    const target = $ref.split("/").slice(1).reduce(member, root);
    return simplified({ ...target, ...schema }, root, hops + 1);
  }
  if (allOf?.length === 1) return simplified({ ...allOf[0], ...schema }, root, hops);
  if (choices?.length === 1) return simplified({ ...choices[0], ...schema, nullable: anyOf.length > 1 }, root, hops);
  schema.nullable ||= [schema.type].flat().includes("null") || choices?.length < anyOf?.length;
  // This is how Pydantic describes a Decimal. Sent as text, it keeps every digit.
  if (choices?.map((choice) => choice.type).join() === "number,string") {
    return { ...schema, type: "string", format: "decimal" };
  }
  const types = [schema.type].flat().filter((type) => type !== "null");
  schema.type = types.length === 1 ? (types[0] ?? (schema.properties && "object")) : undefined;
  if ("const" in schema) schema.enum = [schema.const];
  return schema;
}
