// The questions on a page. Each keeps its place until the page is left, closed or not, and new ones come at the end.
// Otherwise a colleague's answer would slide the next question under a pointer that is about to click.

export class Board {
  /** Each has the `key` that it was drawn with, a `run_id`, an `interrupt`, and once that is closed a `decision`. */
  cards = [];

  /** A card's `decision` is set by its page. One whose answer was not accepted takes the question that is asked anew. */
  update(open, mostOpen = Infinity) {
    for (const card of this.cards) {
      if (card.decision?.asked_again) Object.assign(card, { interrupt: card.decision.asked_again, decision: null });
    }
    const shown = new Set(this.cards.map(idOf));
    const room = mostOpen - this.cards.filter((card) => !card.decision).length;
    const fresh = open.filter((entry) => !shown.has(idOf(entry))).slice(0, Math.max(0, room));
    this.cards.push(...fresh.map((entry) => ({ ...entry, key: idOf(entry) })));
    return this.cards.map((card) => ({ ...card }));
  }
}

export const idOf = ({ run_id, interrupt }) => `${run_id} ${interrupt.interrupt_id}`;
