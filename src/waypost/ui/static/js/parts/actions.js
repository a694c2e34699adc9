// Forms that change something, and the dialogs that hold some of them.

import { h, useLayoutEffect, useRef, useState } from "../lib/dom.js";

/** Its controls rest while `submit(button)` runs, and what that throws is shown above its `buttons`. */
export function ActionForm({ submit, buttons, children }) {
  const [{ busy, error }, setProgress] = useState({});

  async function onsubmit(event) {
    event.preventDefault();
    if (busy) return;
    setProgress({ busy: true });
    try {
      await submit(event.submitter);
      setProgress({});
    } catch (error) {
      setProgress({ error });
    }
  }

  // By the second click of a double one, another button may lie under the pointer.
  const onclick = (event) => event.detail > 1 && event.preventDefault();
  return h(
    "form",
    { onsubmit, novalidate: true, "aria-busy": Boolean(busy) },
    children,
    error && h("p.notice.failed", { role: "alert" }, error.message),
    h(".buttons", { onclick }, buttons),
  );
}

/** Without a `button` it can only be read. */
export function Dialog({ title, button, submit, close, children }) {
  const dialog = useRef();
  useLayoutEffect(() => dialog.current.showModal(), []);
  const shut = () => dialog.current?.close();
  const buttons = [button, h("button", { type: "button", onclick: shut }, "Close")];
  return h(
    "dialog.card",
    { ref: dialog, "aria-label": title, onclose: close },
    h("h2", title),
    h(ActionForm, { submit: (pressed) => submit(pressed).then(shut), buttons }, children),
  );
}
