"""Holding a call's caller to the questions inside that call. `scheduler/gates.py` does the same between steps.

A call with a question runs again from its top, and may then end before it gets back to that question. Its caller must
not take that for an approval.
"""

from waypost.calls.frame import Frame
from waypost.calls.journal import Journal
from waypost.calls.waits import refusal_error
from waypost.history.calls import Ask, is_uncaught_refusal
from waypost.history.paths import made_within, record_kind, record_label
from waypost.history.records import Wait


def raise_unmet_refusal(journal: Journal, call: str) -> None:
    """The caller gets it in place of the call's outcome. The record keeps that, so finished work is still undone."""
    for name, record in journal.made_in(call).items():
        if record.open and not record.abandoned:
            raise_unmet_refusal(journal, name)
        elif record.start and is_uncaught_refusal(record):  # Format 1 has no `start`, and does not say what was caught.
            raise refusal_error(journal, f"The wait {record_label(name)!r}", record)


def passed_over_questions(frame: Frame) -> list[Ask]:
    """The open questions that a call's function has ended without reaching. Its outcome must wait for them.

    Each is asked as it was. The reason given here shows only in a retry, which does not have its source's questions.
    """
    unanswered = {
        name: record
        for name, record in frame.journal.waits_in(frame.name)
        if record_kind(name) == "ask" and record.open and not (record.abandoned or record.optional)
    }
    if not unanswered:
        return []
    passed = frame.sequencer.playback.unclaimed
    reason = "The call {!r} ended before its question {!r} was answered. Go on?"
    return [
        Ask(
            Wait("question", name, record.hash),
            reason=reason.format(record_label(frame.name), record_label(name)),
            metadata={"name": record_label(name), "approval": True},
        )
        for name, record in unanswered.items()
        if any(name == each or made_within(name, each) for each in passed)
    ]
