// What a step recorded, other than an agent's conversation.

import { h } from "../lib/dom.js";
import { isUsed, spending } from "../lib/format.js";
import { failureView, section, some } from "../parts/common.js";
import { valueBlock } from "../parts/value.js";

export const attemptNote = (attempt) => h("span.muted", attempt ? `attempt ${attempt}` : "kept");

export function callsSection(calls, retried) {
  const entry = ({ kind, name, attempt, usage, failure, refusal, result }) =>
    h(
      ".entry",
      h("header", h("span.tag", kind), h("strong", name), retried && attemptNote(attempt), isUsed(usage) && h("span.muted", spending(usage))),
      failure ? failureView(failure) : refusal ? h("p", refusal) : result != null && valueBlock(result),
    );
  return calls.length > 0 && section("Calls", some(calls, 30, entry));
}
