// Answering the selected approvals at once.

import { h, useState } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { Dialog } from "../parts/actions.js";
import { valueView } from "../parts/value.js";
import { Signature, signed } from "./question.js";

/** The dialog lists them as they were when it opened, and answers only those. */
export function Several({ pickable, chosen, pick, answerAll, user }) {
  const [asked, setAsked] = useState();
  const [reason, setReason] = useState("");
  const all = chosen.length > 0 && chosen.length === pickable.length;
  const button = (selector, verb, approved) =>
    h(
      selector,
      { type: "button", disabled: !chosen.length, onclick: () => setAsked({ verb, approved, cards: chosen }) },
      `${verb} selected`,
    );
  const line = ({ key, workflow_name, interrupt }) =>
    h(
      "li",
      { key },
      h("strong", interrupt.title),
      h("span.muted", ` ${workflow_name} · ${interrupt.node_name}`),
      h("div", valueView(interrupt.payload ?? interrupt.subjects[0]?.value, 1)),
    );
  return h(
    ".card.several",
    h(
      "label.check",
      h("input", {
        type: "checkbox",
        "aria-label": "Select all on this page",
        checked: all,
        onchange: () => pick(pickable, !all),
      }),
      chosen.length ? `${chosen.length} selected` : "Select all",
    ),
    button("button", "Approve", true),
    button("button.danger", "Reject", false),
    asked &&
      h(
        Dialog,
        {
          title: `${asked.verb} ${count(asked.cards.length, "question")}`,
          button: h(asked.approved ? "button.primary" : "button.danger", `${asked.verb} ${asked.cards.length}`),
          submit: () =>
            answerAll(asked.cards, { approved: asked.approved, ...signed(reason) }).then(() => setReason("")),
          close: () => setAsked(null),
        },
        h("ul.listed", asked.cards.map(line)),
        h(Signature, { user, reason, setReason }),
      ),
  );
}
