// Drawing the tree that model.js makes, with each problem beside its field.

import { newKey } from "../lib/api.js";
import { h, useId } from "../lib/dom.js";
import { stringify } from "../lib/json.js";

export const optional = (title) => [title, h("i", " optional")];

export const labelled = (name, control) => h("label.field", h("span", name), control);

/** The attributes that tie a box to a text. */
export const bound = (value, set) => ({ value, oninput: (event) => set(event.target.value) });

export const tick = (label, checked, set) =>
  h("label.check", h("input", { type: "checkbox", checked, onchange: (event) => set(event.target.checked) }), label);

const isWithin = (problem, field) => field.path.every((key, index) => String(problem.path[index]) === String(key));

/** `problems` are those within this field. It shows the ones that lie in none of its members. */
export function Field({ field, problems, change }) {
  const { kind, path, title, members = [] } = field;
  const own = problems.filter((problem) => !members.some((each) => isWithin(problem, each)));
  const notesId = useId();
  const notes = h(
    ".field-notes",
    { id: notesId },
    own.map((problem) => h("small.problem-text", worded(problem, field))),
    path.length + (kind !== "group") > 0 &&
      [field.description, field.control?.hint].filter(Boolean).map((hint) => h("small", hint)),
  );
  const inner = (each) =>
    h(Field, { key: each.id, field: each, problems: problems.filter((problem) => isWithin(problem, each)), change });
  const name = field.required ? title : optional(title);
  const set = (value) => change(field, value);

  if (kind === "single") {
    const attributes = { ...bound(field.text, set), "aria-invalid": own.length > 0, "aria-describedby": notesId };
    return h(".field", labelled(name, control(field.control, attributes)), notes);
  }
  if (kind === "ticks") {
    const boxes = field.options.map((option, index) =>
      tick(say(option), field.ticked[index], (on) => set(field.ticked.with(index, on))),
    );
    return h("fieldset", h("legend", name), boxes, notes);
  }
  if (kind === "list") {
    const button = (label, rows, more) =>
      h("button.more", { type: "button", onclick: () => set(rows()), ...more }, label);
    const row = (each, index) =>
      h(
        ".row",
        { key: each.id },
        inner(each),
        button("Remove", () => field.rows.toSpliced(index, 1), { "aria-label": `Remove ${each.title}` }),
      );
    return h(
      "fieldset",
      h("legend", name),
      members.map(row),
      notes,
      button(`Add to ${title}`, () => [...field.rows, newKey()]),
    );
  }
  if (!path.length && !field.optional) return h(".fields", members.map(inner), notes);
  return h(
    "fieldset",
    h("legend", field.optional ? tick(name, field.included, set) : title),
    members.map(inner),
    notes,
  );
}

/** A problem that lies deeper than any field, as in JSON text, says where. */
function worded({ path, message }, field) {
  const deeper = path.slice(field.path.length);
  return deeper.length ? `${deeper.join(" › ")}: ${message}` : message;
}

function control({ kind, options, attributes: own }, attributes) {
  if (kind === "input") return h("input", { ...own, ...attributes });
  if (kind !== "select") {
    return h(kind === "json" ? "textarea.code" : "textarea", { rows: kind === "json" ? 3 : 1, ...attributes });
  }
  return h(
    "select",
    attributes,
    h("option", { value: "" }, "Choose…"),
    options.map((value, index) => h("option", { value: String(index) }, say(value))),
  );
}

const say = (value) =>
  value === true ? "Yes" : value === false ? "No" : typeof value === "string" ? value : stringify(value);
