"""A commit's outcome reaches its caller once, whether the event loop waits for it in place or not."""

import asyncio
import threading

import pytest

from waypost.stores import replies
from waypost.stores.replies import CommitReplies, deliver


def answering(outcome):
    """It is through before the loop begins to wait."""

    def send(reply):
        thread = threading.Thread(target=deliver, args=([(reply, outcome)],))
        thread.start()
        thread.join()

    return send


async def test_only_a_run_that_commits_twice_in_a_row_is_waited_for_in_place():
    commits = CommitReplies()
    given = [commits.await_one(run_id, answering((number, None))) for number, run_id in enumerate("ababbb")]
    assert [reply.done() for reply in given] == [False, False, False, False, True, True]
    assert await asyncio.gather(*given) == [0, 1, 2, 3, 4, 5]


async def test_an_error_is_raised_either_way():
    commits = CommitReplies()
    for _ in range(2):
        with pytest.raises(OSError, match="full"):
            await commits.await_one("a", answering((None, OSError("full"))))


async def test_a_slow_store_seldom_holds_the_loop_and_its_late_outcomes_arrive():
    commits, sent = CommitReplies(), []
    given = [commits.await_one("a", sent.append) for _ in range(3000)]
    assert sum(type(reply) is not asyncio.Future for reply in sent) < 15
    await asyncio.to_thread(deliver, [(reply, (number, None)) for number, reply in enumerate(sent)])
    assert await asyncio.gather(*given) == list(range(3000))


async def test_no_outcome_is_lost_as_the_wait_in_place_ends(monkeypatch):
    monkeypatch.setattr(replies, "_LONGEST_REST", 0)
    commits, loop = CommitReplies(), asyncio.get_running_loop()
    for number in range(500):
        monkeypatch.setattr(replies, "_PATIENCE_SECONDS", number / 10**6)

        def send(reply, number=number):
            loop.run_in_executor(None, deliver, [(reply, (number, None))])

        assert await commits.await_one("a", send) == number
