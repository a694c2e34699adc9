"""A limit on what all the runs of a store may do at once, or in a minute."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from waypost.errors import ValidationError
from waypost.history.format import StoredRun
from waypost.history.paths import made_in
from waypost.history.records import Wait
from waypost.history.values import check_count, check_name, fingerprint


@dataclass(frozen=True, slots=True)
class Limit:
    """It holds across every process on the store, by its name."""

    name: str
    _: KW_ONLY
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None
    per_tenant: bool = False  # Each tenant has all of it.
    tokens_per_request: int | None = None  # What a request reserves, in place of Waypost's estimate.

    def __post_init__(self) -> None:
        check_name(self.name, "A limit's name")
        for what in ("requests_per_minute", "tokens_per_minute", "concurrency", "tokens_per_request"):
            if (number := getattr(self, what)) is not None:
                check_count(number, f"The {what} of limit {self.name!r}")
        if not isinstance(self.per_tenant, bool):
            raise ValidationError(f"The per_tenant of limit {self.name!r} is True or False; got {self.per_tenant!r}.")
        if not (self.requests_per_minute or self.tokens_per_minute or self.concurrency):
            raise ValidationError(f"Limit {self.name!r} needs requests_per_minute, tokens_per_minute or concurrency.")
        self.reserve(0)

    def reserve(self, estimate: int) -> int:
        """The tokens that a request takes until its usage is known."""
        if self.tokens_per_minute is None:
            return 0
        tokens = self.tokens_per_request or estimate
        if tokens > self.tokens_per_minute:
            raise ValidationError(
                f"A request of about {tokens:,} tokens can never fit limit {self.name!r}, which allows "
                f"{self.tokens_per_minute:,} a minute. Shorten it, lower max_tokens, or raise the limit. "
                "If the estimate is wrong, give the limit a tokens_per_request."
            )
        return tokens


Limits: TypeAlias = Limit | Sequence[Limit] | None


def as_limits(given: Limits, what: str) -> tuple[Limit, ...]:
    listed = () if given is None else given if isinstance(given, list | tuple) else (given,)
    found: dict[str, Limit] = {}
    for limit in listed:
        if not isinstance(limit, Limit):
            raise ValidationError(f"The limit of {what} must be a Limit(name, ...), or a list of them; got {limit!r}.")
        if found.setdefault(limit.name, limit) != limit:
            raise ValidationError(f"Two different limits of {what} are named {limit.name!r}. Rename one.")
    return tuple(found.values())


def ticket_id(run_id: str, path: str, holder: str) -> str:
    """A call finds its ticket again after any crash or replay, and no fork shares it."""
    return fingerprint([run_id, path, holder])[:32]


def waits_at_limits(run: StoredRun) -> dict[str, tuple[str, Wait]]:
    """By ticket, the path and the wait of each call that stands in line."""
    return {
        ticket_id(run.header.run_id, path, made_in(wait.name)): (path, wait)
        for path, node in run.nodes.items()
        for wait in node.waits
        if wait.limits and is_in_line(run, path, wait)
    }


def is_in_line(run: StoredRun, path: str, wait: Wait) -> bool:
    record = run.records.get(path, {}).get(wait.name)
    return wait in run.nodes[path].waits and (record is None or record.open or record.hash != wait.hash)
