// What a step recorded: an agent's model requests and tool calls, and the effects of `ctx.once`.

import { h, some } from "../lib/dom.js";
import { cost, figure, isUsed } from "../lib/format.js";
import { isObject, parse } from "../lib/json.js";
import { failureView, section } from "../parts/common.js";
import { folded, valueBlock } from "../parts/value.js";

// As integrations/pydantic_ai names its records: `agent#1/3/request#1` and `agent#1/3/find_order-5d41402abc4b#1`.
const REQUEST = /#\d+\/\d+\/request#\d+$/;
const TOOL = /#\d+\/\d+\/([^/]+)-[0-9a-f]{12}#\d+$/;

export function callsSection(path, recorded) {
  const retried = recorded.some(({ attempt }) => attempt > 1);
  const build = () => section("Calls", some(recorded, 30, (each) => call(each, retried)));
  return [["calls", path, recorded.length], build];
}

function call({ effect: { name, record, usage }, attempt }, retried) {
  const [kind, title, content] = describe(name, record.value);
  return h(
    ".entry",
    h(
      "header",
      h("span.tag", kind),
      h("strong", title),
      retried && h("span.muted", attempt ? `attempt ${attempt}` : "kept"),
      isUsed(usage) && h("span.muted", `${figure(usage.input_tokens)} in · ${figure(usage.output_tokens)} out · ${cost(usage)}`),
    ),
    record.failure ? failureView(record.failure) : record.refusal ? h("p", record.refusal) : content,
  );
}

function describe(name, value) {
  if (REQUEST.test(name)) {
    const response = value?.response ?? value; // One that was streamed is wrapped.
    const parts = Array.isArray(response?.parts) ? response.parts : [];
    return ["model", String(response?.model_name ?? "request"), parts.map(partView)];
  }
  const tool = name.match(TOOL)?.[1];
  const shown = tool && value?.kind === "tool_return" ? value.result : value;
  return [tool ? "tool" : "effect", tool ?? name.replace(/#1$/, ""), shown != null && valueBlock(shown)];
}

function partView(part) {
  if (part?.part_kind === "text") return valueBlock(part.content);
  if (part?.part_kind !== "tool-call") return folded(String(part?.part_kind), () => valueBlock(part?.content ?? part));
  return [h("p.muted", "Calls ", h("code", part.tool_name), " with"), valueBlock(argumentsOf(part))];
}

/** Some models send them as JSON text, which may be broken. */
function argumentsOf({ args }) {
  try {
    return isObject(args) ? args : parse(args);
  } catch {
    return args;
  }
}
