// An agent's run as it went: what it was told, what the model said, and each tool call with what came of it.

import { h } from "../lib/dom.js";
import { count, isUsed, sentence, spending } from "../lib/format.js";
import { failureView, folded, some } from "../parts/common.js";
import { valueBlock } from "../parts/value.js";
import { decisionLine } from "../questions/decision.js";

const OUTCOMES = {
  result: "Result",
  retry: "Sent back to the model",
  failed: "Failed",
  denied: "Not run",
  waiting: "Waits for a person",
};

export function conversationSection({ name, turns, usage }, several, retried) {
  const turn = ({ told, model, said, tools, failure, attempt, usage: used }) =>
    h(
      ".turn",
      told.map((part) => h(".entry", h("header", h("span.tag", part.kind)), valueBlock(part.content))),
      h(
        ".entry",
        h(
          "header",
          h("span.tag", "model"),
          h("strong", model),
          retried && h("span.muted", attempt ? `attempt ${attempt}` : "kept"),
          isUsed(used) && h("span.muted", spending(used)),
        ),
        failure && failureView(failure),
        said.map(({ kind, content }) =>
          kind === "text" ? valueBlock(content) : folded(sentence(kind), () => valueBlock(content)),
        ),
      ),
      tools.map(toolCall),
    );
  return h(
    "section.conversation",
    { key: name },
    h("h3", several ? `Conversation of ${name}` : "Conversation"),
    some(turns, 20, turn),
    isUsed(usage) && h("p.muted.sum", `${count(usage.requests, "request")} · ${spending(usage)}`),
  );
}

function toolCall({ name, arguments: asked, ran_with, decision, outcome, content, failure }) {
  const part = (label, view) => [h("small.muted", label), view];
  return h(
    ".entry.tool",
    h("header", h("span.tag", "tool"), h("strong", name)),
    ran_with == null
      ? valueBlock(asked)
      : [part("The model asked for", h("s", valueBlock(asked))), part("It ran with", valueBlock(ran_with))],
    decision && decisionLine(decision),
    failure
      ? failureView(failure)
      : outcome && part(OUTCOMES[outcome], (content != null || outcome === "result") && valueBlock(content)),
  );
}
