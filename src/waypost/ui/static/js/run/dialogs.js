// Forking, retrying and cancelling. Each asks first.

import { get, post, runPath } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { stringify } from "../lib/json.js";
import { runLink } from "../lib/route.js";
import { actionForm } from "../parts/common.js";
import { json, labelled } from "../parts/fields.js";

function open(title, explanation, fields, button, submit) {
  const back = h("button", { type: "button", onclick: () => dialog.close() }, "Close");
  const form = actionForm(() => submit().then(() => dialog.close()), fields, [button, back]);
  const onclose = () => dialog.remove();
  const dialog = h("dialog.card", { "aria-label": title, onclose }, h("h2", title), h("p.muted", explanation), form);
  document.querySelector("main").append(dialog);
  dialog.showModal();
}

/** Says so, and returns true, if the code that the run began with is not at hand. */
function lacksCode({ run, about }, title) {
  if (about.loaded_digests.includes(run.definition_digest)) return false;
  const advice = [
    `This needs the code of ${run.workflow_name}, as it was defined when the run began, and that is not loaded. `,
    "Start the inspector as ",
    h("code", "waypost ui FILE.py"),
  ];
  open(title, advice);
  return true;
}

async function begin(path, body) {
  location.assign(runLink((await post(path, body)).run_id));
}

export async function forkDialog(context) {
  const { id, at } = context;
  const title = `Fork from checkpoint ${at}`;
  if (lacksCode(context, title)) return;
  const report = await get(runPath(id, "checkpoint"), { at }).catch((error) => open(title, error.message));
  if (!report) return;
  const editor = h("textarea.code.editor", { spellcheck: "false" }, stringify(report.state, "  "));
  open(
    title,
    "A new run starts with this state. Steps that had completed stay done, the others run afresh, and gates ask again.",
    labelled("State", editor),
    h("button.primary", "Start the fork"),
    async () => begin(runPath(id, "fork"), { at, state: json(editor.value, "The state") }),
  );
}

export function retryDialog(context) {
  if (lacksCode(context, "Retry this run")) return;
  open(
    "Retry this run",
    "A new run goes on from the failure. Finished steps, recorded effects and approvals are kept.",
    null,
    h("button.primary", "Start the retry"),
    () => begin(runPath(context.id, "retry")),
  );
}

export function cancelDialog({ id, refresh }) {
  const reason = h("textarea", { rows: 1 });
  open(
    "Cancel this run",
    "Its running steps are stopped and its questions withdrawn. This cannot be undone.",
    labelled(["Reason", h("i", " optional")], reason),
    h("button.danger", "Cancel the run"),
    () => post(runPath(id, "cancel"), { reason: reason.value || null }).then(refresh),
  );
}
