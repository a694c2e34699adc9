"""A worker's retention rule."""

import asyncio
import logging
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from waypost import clock
from waypost.definition.steps import as_names
from waypost.errors import ValidationError, WorkflowStoreError
from waypost.history.checkpoint import FINISHED
from waypost.history.values import check_count, check_name
from waypost.stores.removal import Remover
from waypost.stores.retention import Selection
from waypost.stores.store import Store

logger = logging.getLogger("waypost.worker")


@dataclass(frozen=True, slots=True)
class Retention:
    """Which finished runs a worker deletes, as `prune` does. Without a `workflow`, of those that it serves."""

    older_than_ms: int
    status: str | Sequence[str] | None = None
    workflow: str | None = None
    threads: bool = False
    every_ms: int = 3_600_000

    def __post_init__(self) -> None:
        check_count(self.older_than_ms, "older_than_ms", least=0)
        check_count(self.every_ms, "every_ms")
        if self.workflow is not None:
            check_name(self.workflow, "workflow")
        for status in () if self.status is None else as_names(self.status, "status"):
            if status not in FINISHED:
                finished = ", ".join(sorted(FINISHED))
                raise ValidationError(f"A retention rule deletes only finished runs ({finished}); got {status!r}.")


def checked_rules(given: Iterable[Retention] | Retention) -> list[Retention]:
    rules = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(rule, Retention) for rule in rules):
        raise ValidationError("retention takes one or more Retention(older_than_ms=...).")
    return rules


async def keep_pruning(store: Store, rule: Retention, served: Iterable[str]) -> None:
    """From the start, so that a worker which is restarted often prunes too. Several may do it at once."""
    remover, workflows = (
        Remover(store.database, store.namespace),
        [rule.workflow] if rule.workflow else sorted({*served}),
    )
    statuses = tuple(FINISHED) if rule.status is None else as_names(rule.status, "status")
    is_erased = False  # An earlier process may have died in the middle of a deletion.
    while True:
        try:
            for workflow in workflows:
                selection = Selection(clock.now_ms() - rule.older_than_ms, statuses, workflow, rule.threads)
                if run_ids := (await remover.remove_matching(selection)).run_ids:
                    logger.info("Pruned %d of the runs of %s.", len(run_ids), workflow)
                    is_erased = False
            if not is_erased:
                await remover.finish()
            is_erased = True
        except WorkflowStoreError as error:
            logger.warning("Old runs could not be pruned, which will be tried again: %s", error)
            is_erased = False
        await asyncio.sleep(rule.every_ms / 1000 * random.uniform(0.9, 1))  # Workers that began together drift apart.
