import { get, getPlain, runPath } from "../lib/api.js";
import { h, reconcile } from "../lib/dom.js";
import { isFinished, shortId } from "../lib/format.js";
import { here, runLink } from "../lib/route.js";
import { badge, empty, noWorker, when } from "../parts/common.js";
import { question } from "../parts/question.js";

export function inboxPage(refresh) {
  const list = h(".stack");
  const pager = h("nav.buttons", { "aria-label": "Pages" });
  const element = h(".page.narrow", h("h1", "Inbox"), list, pager);
  // Cards keep their places while the page is open, so that no other question slides under a pointer.
  let cards = new Map();
  let position;

  async function update(parameters, about) {
    const after = parameters.get("after");
    const { items, stranded_run_ids, next } = await get("inbox", { after, workflow: parameters.get("workflow") });
    if (position !== String(parameters)) [position, cards] = [String(parameters), new Map()];
    const open = new Map(items.map((item) => [`${item.run_id} ${item.interrupt.interrupt_id}`, item]));
    for (const [key, item] of open) if (!cards.has(key)) cards.set(key, card(item, about, refresh));
    await Promise.all([...cards].map(([key, each]) => each.update(open.has(key), stranded_run_ids)));

    const shown = [...cards].map(([key, each]) => [[position, key], () => each.element]);
    reconcile(list, [...shown, !open.size && ["empty", nothingOpen]]);
    const link = (label, href) => [href, () => h("a.button", { href, "data-id": label }, label)];
    reconcile(pager, [after && link("Oldest", here({ after: null })), next && link("Newer", here({ after: next }))]);
    return "Inbox";
  }

  return { element, update };
}

function card({ run_id: id, workflow_name: workflow, interrupt }, about, refresh) {
  const body = h(".stack", { tabindex: -1 });
  const origin = h(
    "header",
    h("strong", workflow),
    h("a", { href: runLink(id, { step: interrupt.node_name }) }, h("code", shortId(id)), " · ", interrupt.node_name),
    interrupt.created_at_ms != null && when(interrupt.created_at_ms),
  );
  let verdict, head;

  function onAnswer(given, latest) {
    [verdict, head] = [given, latest];
    drawClosed();
    body.focus({ preventScroll: true });
    refresh();
  }

  function drawClosed() {
    const outcome = () =>
      h(
        "p.outcome",
        { role: "status" },
        h("strong", verdict ?? "This question is no longer open."),
        head && ["The run is", badge(head.status), h("a", { href: runLink(id), "data-id": "watch" }, "Watch the run")],
      );
    reconcile(body, [
      ["title", () => h("h2.muted", interrupt.title)],
      [[verdict, head?.status], outcome],
      head?.stranded && head.status === "running" && ["stranded", noWorker],
    ]);
  }

  async function update(isOpen, stranded) {
    if (isOpen && !verdict) {
      const form = () => question(id, interrupt, about, onAnswer);
      return reconcile(body, [["question", form], stranded.includes(id) && ["stranded", noWorker]]);
    }
    if (!isFinished(head?.status)) head = await getPlain(runPath(id, "head")).catch(() => null); // It may be deleted.
    drawClosed();
  }

  return { element: h("article.card.ask", origin, body), update };
}

const nothingOpen = () =>
  h(".card", empty("inbox", "Nothing is waiting for you", "When a run needs an approval or an answer, it asks here."));
