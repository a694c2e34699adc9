"""Telling when a retry could only replay the same failure.

Say an order is charged, `ship` fails, and the code refunds the order and raises. A retry replays the failure of
`ship`, since trying it again would ship a refunded order. So it would end just as before, and is not made.
"""

from collections.abc import Iterator

from waypost.calls.journal import Journal
from waypost.history.calls import followers, is_setback
from waypost.history.paths import record_label

_SOURCE = "_waypost_call"


def trace_to(error: BaseException, journal: Journal, record_name: str) -> None:
    """Note on an error which call gave it to the code."""
    vars(error)[_SOURCE] = journal.key, record_name


def dead_end(error: BaseException, journal: Journal, caller: str) -> str | None:
    """Why the function of the call `caller`, which raised `error`, has nothing left to try."""
    records = journal.made_in(caller)
    failed = {name: record for name, record in records.items() if is_setback(name, record) and not record.abandoned}
    if not failed:
        return None
    followed_by = followers(journal.made_within(caller) if caller else journal.records)
    reasons = {name: record.failure.dead_end if record.failure else None for name, record in failed.items()}
    reasons |= {name: _explained(journal, name, followed_by[name]) for name in failed if name in followed_by}
    if not all(reasons.values()):
        return None
    sources = (vars(cause).get(_SOURCE, (None, None)) for cause in _causes(error, set()))
    return next((reasons[name] for key, name in sources if key == journal.key and name in reasons), None)


def source_of(error: BaseException, journal: Journal, caller: str) -> str | None:
    """The call in `caller` that the error, or a cause of it, came from."""
    sources = (vars(cause).get(_SOURCE, (None, None)) for cause in _causes(error, set()))
    return next((name for key, name in sources if key == journal.key and name in journal.made_in(caller)), None)


def _explained(journal: Journal, failed: str, follower: str) -> str:
    def written(name: str) -> str:
        start = journal.records[name].start
        return f"{record_label(name)}({start.preview if start else ''})"

    return (
        f"The call {written(failed)} failed, and the code went on to {written(follower)}, so a retry would only replay "
        f"that failure. Start a new run, or try it all the same: retry_workflow(..., again=[{record_label(failed)!r}])."
    )


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """An error that merely happened while another was handled is no consequence of it, unless the handler raised it."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    yield error
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        yield from _causes(member, seen)
    yield from _causes(error.__cause__, seen)
    raised_at, handled = error.__traceback__, error.__context__
    while raised_at and raised_at.tb_next:
        raised_at = raised_at.tb_next
    if raised_at and handled and handled.__traceback__ and handled.__traceback__.tb_frame is raised_at.tb_frame:
        yield from _causes(handled, seen)
