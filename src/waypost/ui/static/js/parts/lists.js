// The filters and the pager of a list. Both keep their state in the URL.

import { h, useLayoutEffect, useRef } from "../lib/dom.js";
import { current, filterBy, here } from "../lib/route.js";
import { icon } from "./icons.js";

/** While it has the focus, what is typed is ahead of the URL, and must not be overwritten from there. */
export function Filter({ name, ...attributes }) {
  const input = useRef();
  useLayoutEffect(() => {
    if (input.current !== document.activeElement) input.current.value = current().parameters.get(name) ?? "";
  });
  return h("input", { ref: input, oninput: (event) => filterBy({ [name]: event.target.value }), ...attributes });
}

export const searchBox = (label) =>
  h(
    "label.search",
    icon("search"),
    h(Filter, { name: "search", type: "search", placeholder: label, "aria-label": label, "aria-keyshortcuts": "/" }),
  );

/** `options` are `[value, label]` pairs. */
export const choice = (name, label, options) =>
  h(
    "select",
    {
      "aria-label": label,
      value: current().parameters.get(name) ?? "",
      oninput: (event) => filterBy({ [name]: event.target.value }),
    },
    options.map(([value, text]) => h("option", { key: value, value }, text)),
  );

export function workflowChoice(about) {
  const names = new Set([...about.workflows, current().parameters.get("workflow")].filter(Boolean));
  return choice("workflow", "Workflow", [["", "All workflows"], ...[...names].map((name) => [name, name])]);
}

/** The URL has an `after` for each page before this one, so that there is a way back to each. */
export const pageStart = (parameters) => parameters.getAll("after").at(-1);

export function pager(parameters, next, [first, back, on]) {
  const trail = parameters.getAll("after");
  const link = (label, after) => h("a.button", { key: label, href: here({ after }) }, label);
  return h(
    "nav.buttons",
    { "aria-label": "Pages" },
    trail.length > 1 && link(first, null),
    trail.length > 0 && link(back, trail.slice(0, -1)),
    next != null && link(on, [...trail, next]),
  );
}
