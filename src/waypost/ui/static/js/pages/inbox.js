import { get, getPlain, post, runPath } from "../lib/api.js";
import { h, useRef, useState } from "../lib/dom.js";
import { count, figure, shortId } from "../lib/format.js";
import { here, runLink } from "../lib/route.js";
import { isRevisit } from "../lib/scrolling.js";
import { badge, empty, when } from "../parts/common.js";
import { pageStart, pager, searchBox, workflowChoice } from "../parts/lists.js";
import { Board, idOf } from "../questions/board.js";
import { Question } from "../questions/question.js";
import { Several } from "../questions/several.js";

const boards = new Map(); // By the URL's parameters, so that Back finds the cards where they were.

export function inboxPage() {
  let board, boardFor;

  async function load(parameters) {
    if (boardFor !== String(parameters)) {
      boardFor = String(parameters);
      board = (isRevisit() && boards.get(boardFor)) || new Board();
      boards.set(boardFor, board);
    }
    const filters = { workflow: parameters.get("workflow"), search: parameters.get("search")?.trim() };
    const page = await get("inbox", { ...filters, after: pageStart(parameters) });
    const open = new Set(page.items.map(idOf));
    const unsettled = board.cards.filter(
      (card) => !open.has(idOf(card)) && !(card.decision && card.head?.status !== "running"),
    );
    await Promise.all(
      [...Map.groupBy(unsettled, (card) => card.run_id)].map(([id, cards]) => learnOutcomes(id, cards)),
    );
    return {
      View: Inbox,
      title: "Inbox",
      page,
      cards: board.update(page.items),
      filtered: Object.values(filters).some(Boolean),
    };
  }

  return load;
}

async function learnOutcomes(id, cards) {
  try {
    const head = await getPlain(runPath(id, "head"));
    const stale = cards.filter((card) => card.head?.sequence !== head.sequence);
    const decisions = stale.length
      ? await get(runPath(id, "decisions"), { id: stale.map((card) => card.interrupt.interrupt_id) })
      : [];
    for (const card of stale) {
      card.decision = decisions.find((each) => each.interrupt_id === card.interrupt.interrupt_id);
    }
    for (const card of cards) card.head = head;
  } catch (error) {
    if (error.status !== 404) throw error;
    for (const card of cards) {
      Object.assign(card, {
        head: null,
        decision: card.decision ?? { verdict: "withdrawn", reason: "The run was deleted." },
      });
    }
  }
}

function Inbox({ page, cards, filtered, parameters, about, refresh }) {
  const [picked, setPicked] = useState(new Set());
  const [late, setLate] = useState(new Set());
  const sent = useRef(new Set());
  const send = (card, answer) => post(runPath(card.run_id, "answer"), answer);
  const pickable = about.read_only ? [] : cards.filter((card) => !card.decision && card.interrupt.wants === "approval");
  const chosen = pickable.filter((card) => picked.has(card.key));

  function pick(some, on) {
    const keys = new Set(picked);
    for (const { key } of some) keys[on ? "add" : "delete"](key);
    setPicked(keys);
  }

  async function answerAll(some, answer) {
    try {
      // After a network error the dialog is still open, and a second press sends only the rest.
      for (const card of some.filter((each) => !sent.current.has(idOf(each)))) {
        await send(card, { interrupt_id: card.interrupt.interrupt_id, ...answer }).catch((error) => {
          if (error.status !== 422) throw error;
          setLate((keys) => new Set([...keys, card.key]));
        });
        sent.current.add(idOf(card));
      }
    } finally {
      await refresh();
    }
  }

  const drawCard = (card) =>
    h(
      "article.card.ask",
      { key: card.key },
      cardHeader(
        card,
        page,
        pickable.includes(card) && {
          checked: picked.has(card.key),
          onchange: (event) => pick([card], event.target.checked),
        },
      ),
      h(
        Question,
        {
          question: card.interrupt,
          decision: card.decision,
          user: about.user,
          late: late.has(card.key),
          send: !about.read_only && ((answer) => send(card, answer).finally(refresh)),
        },
        card.head &&
          h(
            "p.outcome",
            "The run is",
            badge(card.head.status),
            h("a", { href: runLink(card.run_id) }, "Watch the run"),
          ),
        card.head?.stranded && card.head.status === "running" && h("p.muted", "No worker is there to continue it."),
      ),
    );

  return h(
    ".page.narrow",
    h(
      ".title",
      h("h1", "Inbox"),
      h(
        "p.muted.total",
        filtered
          ? `${figure(page.total)} of ${count(about.open_questions, "question")}`
          : `${count(page.total, "question")} waiting`,
      ),
    ),
    h(".filters", searchBox("Search the questions"), workflowChoice(about)),
    cards.length > 0 && !about.read_only && h(Several, { pickable, chosen, pick, answerAll, user: about.user }),
    h(
      ".stack",
      cards.map(drawCard),
      !page.items.length && cards.every((card) => card.decision) && h(".card", nothingHere(page.total, filtered)),
    ),
    pager(parameters, page.next, ["Oldest", "Older", "Newer"]),
  );
}

function cardHeader({ run_id: id, workflow_name: workflow, interrupt, decision }, page, picking) {
  return h(
    "header",
    h("input", {
      type: "checkbox",
      "aria-label": `Select ${interrupt.title}`,
      class: picking ? null : "unseen",
      checked: false,
      ...picking,
    }),
    h("strong", workflow),
    h("a", { href: runLink(id, { step: interrupt.node_name }) }, h("code", shortId(id)), " · ", interrupt.node_name),
    h(
      "span.aside.clipped",
      !decision && page.stranded_run_ids.includes(id) && "No worker is there · ",
      interrupt.created_at_ms != null && when(interrupt.created_at_ms),
    ),
  );
}

function nothingHere(total, filtered) {
  if (total) {
    return empty(
      "inbox",
      "This page is done",
      h("a", { href: here({ after: null }) }, `${count(total, "question")} on earlier pages`),
    );
  }
  if (filtered) return empty("search", "No questions match", h("a", { href: "#/inbox" }, "Clear the filters"));
  return empty("inbox", "Nothing is waiting for you", "When a run needs an approval or an answer, it asks here.");
}
