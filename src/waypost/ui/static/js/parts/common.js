// Small pieces that every page uses.

import { h, setText } from "../lib/dom.js";
import { ago, date, statusName } from "../lib/format.js";
import { icon } from "./icons.js";
import { folded } from "./value.js";

export const badge = (status) => h("span.badge", { "data-status": status }, icon(status), statusName(status));

export const when = (ms) => h("time", { title: date(ms), "data-ms": ms }, ago(ms));

export function updateTimes() {
  for (const time of document.querySelectorAll("time")) setText(time, ago(Number(time.dataset.ms)));
}

export const empty = (symbol, title, ...advice) => h(".empty", icon(symbol), h("h2", title), h("p", advice));

export const section = (title, ...content) => h("section", h("h3", title), content);

export const facts = (pairs) =>
  h("dl.facts", pairs.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))));

export function failureView({ type = "Exception", message, traceback }, open) {
  const trace = () => h("pre.traceback", { tabindex: 0 }, traceback);
  return h(".failure", h("p", h("strong", `${type}: `), message), traceback && (open ? trace() : folded("Traceback", trace)));
}

export const noWorker = () =>
  h(
    "p.notice.suspended",
    h("strong", "No worker is there to continue this run. "),
    "It goes on once one starts: ",
    h("code", "waypost worker FILE.py"),
    " or ",
    h("code", "waypost ui FILE.py"),
  );

/** A form whose controls rest while `submit(button)` runs, and which shows what that throws in its `alert`. */
export function actionForm(submit, fields, buttons) {
  const alert = h("p.notice.failed", { role: "alert", hidden: true });
  let busy = false;

  async function onsubmit(event) {
    event.preventDefault();
    if (busy) return;
    form.ariaBusy = busy = alert.hidden = true;
    try {
      await submit(event.submitter);
    } catch (error) {
      setText(alert, error.message);
      alert.hidden = false;
    }
    form.ariaBusy = busy = false;
  }

  // By the second click of a double one, another question's button may lie under the pointer.
  const onclick = (event) => event.detail > 1 && event.preventDefault();
  const form = h("form", { onsubmit }, fields, alert, h(".buttons", { onclick }, buttons));
  return form;
}
