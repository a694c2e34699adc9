// Describing the page to Preact. Strings only ever become text nodes, with their control characters spelled out.

import { createElement, options } from "../../vendor/preact.js";

export { Fragment, render } from "../../vendor/preact.js";
export { useEffect, useId, useLayoutEffect, useMemo, useReducer, useRef, useState } from "../../vendor/hooks.js";

const CONTROLS = /(?![\t\n\r])[\p{Control}\p{Bidi_Control}\u2028\u2029]/gu;
const SHOWN_ATTRIBUTES = ["title", "aria-label"];

/** Obeyed, they could make "4321" read as "1234". The spelling is JSON's, so JSON text keeps its meaning. */
export const spelled = (text) =>
  text.replace(CONTROLS, (found) => `\\u${found.charCodeAt().toString(16).padStart(4, "0")}`);

// Preact makes a node of every string, whichever component it came from, and shows it to this hook.
options.vnode = (node) => {
  if (typeof node.props === "string") node.props = spelled(node.props);
};

/** `h("a.button", { href, onclick }, "text", child)`, or `h(Component, { ... })`. The properties may be left out. */
export function h(what, ...children) {
  // Preact's own nodes are plain objects too, but have no constructor.
  const properties = children[0]?.constructor === Object ? { ...children.shift() } : {};
  if (typeof what !== "string") return createElement(what, properties, ...children);
  const [tag, ...classes] = what.split(".");
  properties.class = [...classes, properties.class].filter(Boolean).join(" ") || null;
  for (const name of SHOWN_ATTRIBUTES) {
    if (name in properties) properties[name] = properties[name] ? spelled(properties[name]) : null;
  }
  return createElement(tag || "div", properties, ...children);
}
