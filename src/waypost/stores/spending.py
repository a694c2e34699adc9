"""What runs have consumed, summed without reading any of them."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass

from waypost.history.usage import WorkflowUsage
from waypost.stores.database import Transaction

_DAY_MS = 86_400_000
GROUPS = {"workflow": "r.workflow_name", "tenant": "r.tenant", "day": f"s.at_ms / {_DAY_MS}"}


@dataclass(frozen=True, slots=True)
class Spending:
    """One group's sum. What it was not grouped by is None, as is the tenant of runs that have none."""

    workflow: str | None
    tenant: str | None
    day: datetime.date | None  # In UTC.
    usage: WorkflowUsage
    known_cost_usd: float  # Also where `usage.cost_usd` is None because some price is unknown.


async def summed(
    tx: Transaction,
    namespace: str,
    by: Sequence[str],
    *,
    workflow: str | None,
    tenant: str | None,
    since_ms: int,
    until_ms: int | None,
) -> list[Spending]:
    columns = ", ".join(column if name in by else "NULL" for name, column in GROUPS.items())
    grouped = ", ".join(column for name, column in GROUPS.items() if name in by)
    sql = f"""SELECT {columns}, SUM(requests), SUM(input_tokens), SUM(output_tokens), SUM(cost_usd),
                  COUNT(*) - COUNT(cost_usd)
              FROM waypost_spending s CROSS JOIN waypost_runs r
              WHERE s.namespace = $1 AND s.at_ms >= $2 AND s.at_ms < $3
              AND r.namespace = s.namespace AND r.run_id = s.run_id
              AND r.workflow_name = COALESCE($4, r.workflow_name) AND r.tenant = COALESCE($5, r.tenant)
              {f"GROUP BY {grouped} ORDER BY {grouped}" if by else ""}"""
    found, until_ms = [], 2**62 if until_ms is None else until_ms
    for name, whose, day, *counts, cost, unpriced in await tx.rows(
        sql, namespace, since_ms, until_ms, workflow, tenant
    ):
        requests, input_tokens, output_tokens = (int(count or 0) for count in counts)
        usage = WorkflowUsage(requests, input_tokens, output_tokens, None if unpriced else cost or 0.0)
        date = None if day is None else datetime.date(1970, 1, 1) + datetime.timedelta(days=day)
        found.append(Spending(name, whose or None, date, usage, cost or 0.0))
    return found
