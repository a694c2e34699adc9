// An open interrupt: what is being asked, and the form that answers it.

import { post, runPath } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { actionForm, when } from "./common.js";
import { freeField, labelled, schemaField } from "./fields.js";
import { valueBlock } from "./value.js";

const NAME = "waypost-name";

export function questionTitle({ reason, node_name: step, phase, metadata }) {
  if (reason) return reason;
  if ((metadata.kind ?? "gate") !== "gate") return `Step ${step} asks: ${metadata.name ?? "go on?"}`;
  return phase === "before" ? `Run step ${step}?` : `Accept the result of step ${step}?`;
}

/** Without `onAnswer` there is no form. */
export function question(runId, interrupt, about, onAnswer) {
  const { payload, metadata } = interrupt;
  return h(
    ".question",
    h("h2", questionTitle(interrupt)),
    metadata.deadline_ms != null && h("p.deadline", "Expires ", when(metadata.deadline_ms)),
    payload != null && valueBlock(payload, 6),
    onAnswer && !about.read_only && answerForm(runId, interrupt, about, onAnswer),
  );
}

function answerForm(runId, { interrupt_id, metadata }, about, onAnswer) {
  const plain = metadata.approval ?? ["gate", "crashes"].includes(metadata.kind ?? "gate");
  const answer = metadata.schema ? schemaField(metadata.schema) : plain ? null : freeField();
  const reason = h("textarea", { rows: 1 });
  const name = h("input", { value: localStorage.getItem(NAME), autocomplete: "name" });

  async function submit(button) {
    const approved = button.value === "approve";
    const value = approved ? answer?.read() : null;
    localStorage.setItem(NAME, name.value);
    const body = { interrupt_id, approved, value, reason: reason.value || null, by: name.value || null };
    onAnswer(approved, await post(runPath(runId, "answer"), body));
  }

  const optional = (title) => [title, h("i", " optional")];
  return actionForm(
    submit,
    [answer?.element, h(".pair", labelled(optional("Reason"), reason), !about.user && labelled(optional("Your name"), name))],
    [
      h("button", { disabled: true, hidden: true }), // As the form's default, it keeps Enter in a field from approving.
      h("button.primary", { value: "approve" }, answer && !plain ? "Approve and send" : "Approve"),
      h("button.danger", { value: "reject", formnovalidate: true }, "Reject"),
    ],
  );
}
