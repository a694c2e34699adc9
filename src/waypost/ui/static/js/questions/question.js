// One question: what is asked, and the form that answers it or how it ended. It knows of no route and no API, so any
// page can show it.

import { readJson } from "../forms/controls.js";
import { Field, bound, labelled, optional, tick } from "../forms/fields.js";
import { fieldTree } from "../forms/model.js";
import { h, useEffect, useLayoutEffect, useRef, useState } from "../lib/dom.js";
import { member, stringify } from "../lib/json.js";
import { inThisBrowser, inThisTab } from "../lib/storage.js";
import { ActionForm } from "../parts/actions.js";
import { when } from "../parts/common.js";
import { valueBlock } from "../parts/value.js";
import { decisionLine } from "./decision.js";

// A button's label, and what it sends. Without a `value`, that comes from the fields.
const REJECT = { label: "Reject", approved: false, value: null };
const CHOICES = {
  approval: [{ label: "Approve", approved: true }],
  value: [{ label: "Send the answer", approved: true }],
  boolean: [
    { label: "Yes", approved: true, value: true },
    { label: "No", approved: true, value: false },
  ],
};
// Where a refusal does something else than reject, the buttons say so. By the question's kind.
const OWN_WORDS = { changed: ["Go on with the new code", "Cancel the run"], undo: ["Undo it", "Leave it as it is"] };

function choicesFor(kind, wants, corrected) {
  const [yes, no = REJECT.label] = OWN_WORDS[kind] ?? (corrected ? ["Approve with changes"] : []);
  return [...(yes ? [{ label: yes, approved: true }] : CHOICES[wants]), { ...REJECT, label: no }];
}

/**
 * `send(answer)` posts an answer; without it there is no form. `user` is the name that the server will record, if it
 * knows one. With a `decision` the question is closed, and `children` follow that. `late` says that an answer which
 * was sent from elsewhere on the page did not count.
 */
export function Question({ question, decision, send, user, late, children }) {
  const { interrupt_id, payload, subjects, metadata } = question;
  const isChange = metadata.kind === "changed";
  const [refusedId, setRefusedId] = useState();
  const ending = useRef();
  const openHeight = useRef(0);
  const hadFocus = useRef(false);

  // A closed question keeps its height, or the next one's buttons would slide under the pointer.
  if (ending.current?.querySelector("form")) {
    openHeight.current = ending.current.getBoundingClientRect().height;
    hadFocus.current = ending.current.contains(document.activeElement);
  }
  useLayoutEffect(() => {
    if (decision && hadFocus.current) ending.current.focus({ preventScroll: true });
    if (decision) inThisTab.set(`answer:${interrupt_id}`, null);
  }, [Boolean(decision)]);

  function attempt(answer) {
    setRefusedId(null);
    return send(answer).catch((error) => {
      if (error.problems) error.message = "Not approved. See the marked fields.";
      else if (error.status === 422) setRefusedId(interrupt_id);
      throw error;
    });
  }

  return h(
    ".question",
    h("h2", isChange ? "The code has changed under this run" : question.title),
    metadata.deadline_ms != null &&
      h(
        "p.deadline",
        decision || metadata.deadline_ms < Date.now() ? "Its deadline: " : "Expires ",
        when(metadata.deadline_ms),
      ),
    isChange ? changeView(payload) : payload != null && valueBlock(payload, 6),
    subjects.map(({ label, value }) => h(".subject", h("h3", label), valueBlock(value, 6))),
    h(
      ".ending",
      {
        ref: ending,
        tabindex: -1,
        class: decision && "closed",
        style: { height: decision && openHeight.current ? `${openHeight.current}px` : "" },
      },
      decision && h("div", { role: "status" }, decisionLine(decision)),
      decision &&
        (late || refusedId === interrupt_id) &&
        h("p.notice.failed", { role: "alert" }, "Your answer came too late, and did not count."),
      decision?.value != null && valueBlock(decision.value, 1),
      decision ? children : send && h(AnswerForm, { key: interrupt_id, question, send: attempt, user }),
    ),
  );
}

function changeView({ recorded, asked }) {
  const line = ({ kind, name, arguments: given, status }) =>
    h("li", h("span.muted", `${kind} `), h("strong", name), h("code", `(${given})`), status && h("span.tag", status));
  return [
    h(".subject", h("h3", "On record, and passed over"), h("ul.listed.value", recorded.map(line))),
    h(".subject", h("h3", "The code now asks for"), h("ul.listed.value", asked.map(line))),
    h("p.muted", "Nothing was called. With the old code back, the run goes on by itself."),
  ];
}

/** The name is one for every form in this browser. */
export function Signature({ user, reason, setReason }) {
  const [name, setName] = inThisBrowser.use("name", "");
  return h(
    ".pair",
    labelled(optional("Reason"), h("textarea", { rows: 1, ...bound(reason, setReason) })),
    user
      ? h("p.signed.muted", `As ${user}`)
      : labelled(optional("Your name"), h("input", { autocomplete: "name", ...bound(name, setName) })),
  );
}

export const signed = (reason) => ({ reason: reason || null, by: inThisBrowser.get("name")?.trim() || null });

function AnswerForm({ question: { interrupt_id, wants, form, metadata }, send, user }) {
  const [draft, setDraft] = inThisTab.use(`answer:${interrupt_id}`, { fields: {}, reason: "" });
  const [problems, setProblems] = useState(form?.problems ?? []);
  const [tries, setTries] = useState(0);
  const fields = useRef();
  const update = (changes) => setDraft({ ...draft, ...changes });
  const treeOf = (typed) => fieldTree(form.schema, member(form, "preset"), typed);
  const tree = form?.schema && treeOf(draft.fields);
  const corrected =
    form?.corrects && (form.problems.length > 0 || stringify(tree.read([])) !== stringify(treeOf({}).read([])));
  const choices = choicesFor(metadata.kind, wants, corrected);
  useEffect(() => void (tries && fields.current?.querySelector("[aria-invalid=true]")?.focus()), [tries]);

  function read() {
    if (!tree) return wants !== "value" || !draft.text ? null : draft.isJson ? readJson(draft.text) : draft.text;
    if (form.corrects && !corrected) return null;
    const found = [];
    const value = tree.read(found);
    if (found.length) throw Object.assign(new Error("Nothing was sent. See the marked fields."), { problems: found });
    return value;
  }

  async function submit(button) {
    try {
      const { approved, value = read() } = choices[button.value];
      await send({ interrupt_id, approved, value, ...signed(draft.reason) });
    } catch (error) {
      setProblems(error.problems ?? []);
      setTries(tries + 1);
      throw error;
    }
  }

  function change(field, value) {
    update({ fields: { ...draft.fields, [field.id]: value } });
    if (field.kind === "list") setProblems([]); // They name rows by number.
  }

  const buttons = [
    h("button", { disabled: true, hidden: true }), // As the form's default, it keeps Enter in a field from approving.
    choices.map(({ label, approved }, index) =>
      h(!approved ? "button.danger" : index ? "button" : "button.primary", { value: index }, label),
    ),
  ];
  return h(
    ActionForm,
    { submit, buttons },
    form?.problems.length > 0 &&
      !tries &&
      h(
        "p.notice.failed",
        { role: "alert" },
        h("strong", "Not approved. "),
        "The step did not accept this answer. See the marked fields.",
      ),
    tree &&
      h(
        "div",
        { ref: fields },
        form.corrects && h("h3.lead", "Change the arguments"),
        h(Field, { field: tree, problems, change }),
      ),
    !tree &&
      wants === "value" &&
      h(
        ".fields",
        labelled("Answer", h("textarea", { rows: 1, ...bound(draft.text ?? "", (text) => update({ text })) })),
        tick("Read it as JSON", Boolean(draft.isJson), (isJson) => update({ isJson })),
      ),
    h(Signature, { user, reason: draft.reason, setReason: (reason) => update({ reason }) }),
  );
}
