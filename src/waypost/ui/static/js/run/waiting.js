// What a run or a step waits for: its questions, and all else with what happens next.

import { readJson } from "../forms/controls.js";
import { bound, labelled, optional } from "../forms/fields.js";
import { newKey, post, runPath } from "../lib/api.js";
import { h, useState } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { here, query } from "../lib/route.js";
import { ActionForm } from "../parts/actions.js";
import { exactly, section, some, toRun, when } from "../parts/common.js";
import { valueBlock } from "../parts/value.js";
import { decisionLine } from "../questions/decision.js";
import { Question } from "../questions/question.js";

export function questionSections({ id, cards, report, about, past, refresh }) {
  const send = !past && !about.read_only && ((answer) => post(runPath(id, "answer"), answer).finally(refresh));
  const left = report.open_questions - cards.filter((card) => !card.decision).length;
  return [
    cards.map(({ key, interrupt, decision }) =>
      h(
        decision ? "section.asking.closed" : "section.asking",
        { key },
        h(Question, { question: interrupt, decision, send, user: about.user }),
      ),
    ),
    left > 0 &&
      h("section", h("a", { href: `#/inbox${query({ search: id })}` }, `${count(left, "more question")} in the inbox`)),
  ];
}

export function decisionsSection({ report: { decisions }, step }) {
  const entry = (decision) =>
    h(
      ".entry",
      { key: decision.interrupt_id },
      h(
        "p.muted",
        decision.title,
        !step && decision.path && [" ", h("a", { href: here({ step: decision.path }) }, decision.path)],
      ),
      decisionLine(decision),
      decision.value != null && valueBlock(decision.value, 1),
    );
  return decisions.length > 0 && section("Answers", some(decisions.toReversed(), 10, entry));
}

export function waitsSection(page) {
  const { report, step, past, about } = page;
  const signals =
    past || about.read_only ? [] : [...new Set(report.awaited.map((each) => each.signal).filter(Boolean))];
  const entry = ({ path, what, at_ms, then, child }) =>
    h(
      ".entry",
      h(
        "p",
        !step && path && [h("a", { href: here({ step: path }) }, path), " "],
        path && !step ? "waits for " : "It waits for ",
        h("strong", what),
        child && [" ", toRun(child)],
        ".",
      ),
      h("p.muted", at_ms != null && ["At ", exactly(at_ms), " (", when(at_ms), ") "], then),
    );
  return (
    report.awaited.length > 0 &&
    section(
      "What happens next",
      some(report.awaited, 5, entry),
      signals.slice(0, 5).map((name) => h(SignalForm, { ...page, key: name, name })),
    )
  );
}

function SignalForm({ id, name, refresh }) {
  const [text, setText] = useState("");
  const [key, setKey] = useState(newKey);

  async function submit() {
    await post(runPath(id, "signal"), { name, value: text.trim() ? readJson(text) : null, idempotency_key: key });
    setKey(newKey());
    setText("");
    await refresh();
  }

  const box = h("textarea.code", {
    rows: 1,
    placeholder: 'JSON, such as "text" or {"paid": true}',
    ...bound(text, setText),
  });
  return h(ActionForm, { submit, buttons: h("button", `Send ${name}`) }, labelled(optional(`Value of ${name}`), box));
}
