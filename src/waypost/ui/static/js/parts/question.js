// An open interrupt: what is being asked, and the form that answers it.

import { post, runPath } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { actionForm, when } from "./common.js";
import { freeField, labelled, schemaField } from "./fields.js";
import { valueBlock } from "./value.js";

const NAME = "waypost-name";

/** Without `onAnswer` there is no form. */
export function question(runId, interrupt, about, onAnswer) {
  const { payload, metadata } = interrupt;
  return h(
    ".question",
    h("h2", interrupt.title),
    metadata.deadline_ms != null && h("p.deadline", "Expires ", when(metadata.deadline_ms)),
    payload != null && valueBlock(payload, 6),
    onAnswer && !about.read_only && answerForm(runId, interrupt, about, onAnswer),
  );
}

// A button's label, and what it sends. Without a `value`, that comes from the fields.
const REJECT = { label: "Reject", approved: false, value: null, verdict: "Rejected." };
const CHOICES = {
  approval: [{ label: "Approve", approved: true, verdict: "Approved." }],
  value: [{ label: "Approve and send", approved: true, verdict: "Approved." }],
  boolean: [
    { label: "Yes", approved: true, value: true, verdict: "Answered yes." },
    { label: "No", approved: true, value: false, verdict: "Answered no." },
  ],
};

function fieldFor(wants, schema) {
  if (wants === "boolean") return null;
  return schema ? schemaField(schema) : wants === "value" ? freeField() : null;
}

/** A tool call's arguments, closed until someone wants to correct them. Closed, it approves the call as it is. */
function correctionField(schema, { arguments: given }) {
  const fields = schemaField(schema, given);
  const shown = h("div");
  const element = h("details", h("summary", "Correct the arguments"), shown);
  // Fields that are only hidden would still keep the form from being sent while one of them is invalid.
  element.addEventListener("toggle", () => shown.replaceChildren(...(element.open ? [fields.element] : [])));
  return { element, read: () => (element.open ? fields.read() : undefined) };
}

function answerForm(runId, { interrupt_id, wants, metadata, payload }, about, onAnswer) {
  const canCorrect = Object.keys(metadata.tool_schema?.properties ?? {}).length > 0;
  const answer = canCorrect ? correctionField(metadata.tool_schema, payload) : fieldFor(wants, metadata.schema);
  const choices = [...CHOICES[wants], REJECT];
  const reason = h("textarea", { rows: 1 });
  const name = h("input", { value: localStorage.getItem(NAME), autocomplete: "name" });

  async function submit(button) {
    const { approved, verdict, value = answer?.read() } = choices[button.value];
    localStorage.setItem(NAME, name.value);
    const body = { interrupt_id, approved, value, reason: reason.value || null, by: name.value || null };
    onAnswer(verdict, await post(runPath(runId, "answer"), body));
  }

  const optional = (title) => [title, h("i", " optional")];
  return actionForm(
    submit,
    [answer?.element, h(".pair", labelled(optional("Reason"), reason), !about.user && labelled(optional("Your name"), name))],
    [
      h("button", { disabled: true, hidden: true }), // As the form's default, it keeps Enter in a field from approving.
      choices.map(({ label, approved }, index) =>
        h(!approved ? "button.danger" : index ? "button" : "button.primary", { value: index, formnovalidate: !approved }, label),
      ),
    ],
  );
}
