"""Matching calls to records, and what a retry or a fork makes of them, with plain values."""

import pytest

from waypost import ValidationError, WorkflowFailure
from waypost.calls.playback import Playback
from waypost.history import calls
from waypost.history.paths import made_in, record_kind, record_label
from waypost.history.records import Record, Start


def done(digest="", order=1, follows=()):
    return Record(digest, "value", start=Start(follows=follows), order=order)


def failed(digest="", order=1):
    return Record(digest, failure=WorkflowFailure("down"), per_attempt=True, start=Start(), order=order)


def test_a_call_is_its_name_its_arguments_and_how_many_equal_calls_came_before():
    playback = Playback({"task:roll#1": done("x"), "task:roll#2": done("y", 2), "task:roll#3": done("x", 3)})
    names = [playback.claim("task:roll", digest)[0] for digest in "yxxx"]
    assert (names, playback.unreached) == (["task:roll#2", "task:roll#1", "task:roll#3", "task:roll#4"], {})


def test_turns_follow_the_first_passes_order():
    playback = Playback({"task:slow#1": done(order=2), "task:fast#1": done(order=1)})
    assert playback.turn == "task:fast#1"
    playback.end_turn()
    assert (playback.turn, playback.next_order()) == ("task:slow#1", 3)


def test_records_of_format_1_need_not_be_reached_and_refuse_other_arguments():
    playback = Playback({"once:pay#2": Record("x", "paid")})
    assert (playback.unreached, playback.turn, playback.claim("once:pay", "y")) == ({}, None, ("once:pay#1", None))
    with pytest.raises(ValidationError, match="'pay' before with other arguments"):
        playback.claim("once:pay", "z")


def test_a_retry_reopens_a_failure_unless_a_lasting_call_followed_it():
    records = {"task:ship#1": failed(), "task:refund#1": done(order=2, follows=("task:ship#1",)), "task:x#1": failed()}
    assert [each.open for each in calls.for_next_attempt(records).values()] == [False, False, True]
    overridden = calls.for_next_attempt(records, again={"task:ship#1"})
    assert (overridden["task:ship#1"].is_redo, overridden["task:refund#1"].optional) == (True, True)


def test_a_fork_keeps_results_and_asks_questions_again():
    forked = calls.for_fork({"task:charge#1": done(), "ask:ok#1": done(order=2)})
    assert [(each.open, each.optional, each.value) for each in forked.values()] == [
        (False, True, "value"),
        (True, True, None),
    ]


def test_a_records_name_tells_its_place_kind_and_label():
    name = "workflow:order#1/once:agent#1/2/pay:now#3"
    assert (made_in(name), record_kind(name), record_label(name)) == ("workflow:order#1", "once", "agent#1/2/pay:now")
