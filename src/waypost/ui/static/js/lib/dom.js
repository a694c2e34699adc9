// Building and updating the page. Strings only ever become text nodes, with their control characters spelled out.

const CONTROLS = /(?![\t\n\r])[\p{Control}\p{Bidi_Control}\u2028\u2029]/gu;
const SHOWN_ATTRIBUTES = ["title", "aria-label"];

/** Obeyed, they could make "4321" read as "1234". The spelling is JSON's, so JSON text keeps its meaning. */
export const spelled = (text) => text.replace(CONTROLS, (found) => `\\u${found.charCodeAt().toString(16).padStart(4, "0")}`);

/** An unchanged text is left alone, so that it stays selected, and is not read out again. */
export function setText(element, text) {
  if (element.textContent !== spelled(text)) element.textContent = spelled(text);
}

/** `h("a.button", { href, onclick }, "text", child)`. Children and attributes that are null or false are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return furnish(document.createElement(tag || "div"), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

function furnish(element, classes, rest) {
  element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (SHOWN_ATTRIBUTES.includes(name)) element.setAttribute(name, spelled(String(value)));
    else element.setAttribute(name, value === true ? (name.startsWith("aria-") ? "true" : "") : value);
  }
  for (const child of rest.flat(Infinity)) {
    if (child != null && child !== false) element.append(typeof child === "string" ? spelled(child) : child);
  }
  return element;
}

const keys = new WeakMap();

/**
 * Make `parent` hold these `[key, build]` pairs. A child whose key is unchanged stays as it is, with whatever
 * was typed into it or unfolded in it. Focus passes to the successor of a replaced element, by `data-id`.
 */
export function reconcile(parent, wanted) {
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  const old = new Map([...parent.children].map((child) => [keys.get(child), child]));
  const children = wanted.filter(Boolean).map(([key, build]) => {
    const text = JSON.stringify(key);
    const child = old.get(text) ?? build();
    old.delete(text);
    keys.set(child, text);
    return child;
  });
  for (const child of old.values()) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
  if (focused?.dataset.id && !focused.isConnected) {
    parent.querySelector(`[data-id="${CSS.escape(focused.dataset.id)}"]`)?.focus({ preventScroll: true });
  }
}

/** The first `size` items, and a button that adds more. */
export function some(items, size, build, from = 0) {
  const left = items.length - from - size;
  const shown = items.slice(from, from + size).map((item, index) => build(item, from + index));
  const onclick = (event) => event.target.replaceWith(...some(items, Math.min(size * 4, 2000), build, from + size));
  return left > 0 ? [...shown, h("button.more", { type: "button", onclick }, `Show more (${left} left)`)] : shown;
}
