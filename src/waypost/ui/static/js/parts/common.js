// Small pieces that every page uses.

import { h, useState } from "../lib/dom.js";
import { ago, date, figure, shortId, statusName } from "../lib/format.js";
import { runLink } from "../lib/route.js";
import { icon } from "./icons.js";

const KEPT_ENDING = 8;

export const badge = (status) => h("span.badge", { "data-status": status }, icon(status), statusName(status));

export const when = (ms) => h("time", { title: date(ms) }, ago(ms));

export const exactly = (ms) => h("time", { title: ago(ms) }, date(ms));

export const toRun = (id, parameters) => h("a", { href: runLink(id, parameters) }, h("code", shortId(id)));

export const empty = (symbol, title, ...advice) => h(".empty", icon(symbol), h("h2", title), h("p", advice));

export const section = (title, ...content) => h("section", { key: title }, h("h3", title), ...content);

export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.filter(Boolean).map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value))),
  );

/** A name on one line. Names often share their beginning, so where room is short it is the middle that gives way. */
export function elided(name) {
  const letters = [...name];
  const ending = letters.splice(-KEPT_ENDING).join("");
  return h("span.elided", { title: name }, h("span.clipped", letters.join("")), h("span", ending));
}

/** A command as it must be typed to reach this store. */
export const command = (words, about) => h("code", [`waypost ${words}`, about.store_option].filter(Boolean).join(" "));

export const noWorker = (about) =>
  h(
    "p.notice.suspended",
    h("strong", "No worker is there to continue this run. "),
    "It goes on once one starts: ",
    command("worker FILE.py", about),
  );

/** The first `size` items, each drawn by `draw`, and a button for more. */
export function Some({ items, size, draw }) {
  const [shown, setShown] = useState(size);
  const onclick = () => setShown(shown + Math.min(shown * 3, 500));
  const left = items.length - shown;
  return [
    items.slice(0, shown).map(draw),
    left > 0 && h("button.more", { type: "button", onclick }, `Show more (${figure(left)} left)`),
  ];
}

export const some = (items, size, draw) => h(Some, { items, size, draw });

function Folded({ summary, draw }) {
  const [open, setOpen] = useState(false);
  return h("details", { ontoggle: (event) => setOpen(event.target.open) }, h("summary", summary), open && draw());
}

/** Its content is drawn only once it is asked for. */
export const folded = (summary, draw) => h(Folded, { summary, draw });

export function failureView({ type = "Exception", message, traceback }, open) {
  const trace = () => h("pre.traceback", { tabindex: 0 }, traceback);
  return h(
    ".failure",
    h("p", h("strong", `${type}: `), message),
    traceback && (open ? trace() : folded("Traceback", trace)),
  );
}
