"""Leases, on any database."""

import secrets
from collections.abc import Mapping

from waypost.history.values import check_count, check_name
from waypost.stores.database import OnDatabase, Transaction, ever_true
from waypost.stores.protocols import WorkflowExecutionLease

_COLUMNS = "run_id, owner_id, token, fencing_token, taken_at_ms, renewed_at_ms, expires_at_ms"
_NOW = "COALESCE(CAST($4 AS BIGINT), now_ms())"

# Whether the lease row `l` can be taken. It is also true where an outer join found no row.
IS_FREE = "(l.token IS NULL OR l.expires_at_ms <= now_ms() OR owner_is_gone(l.owner_id))"


def new_token() -> str:
    return secrets.token_hex(16)


async def acquire(
    tx: Transaction, namespace: str, run_id: str, owner_id: str, token: str, ttl_ms: int, now_ms: int | None = None
) -> WorkflowExecutionLease | None:
    rows = await tx.rows(
        f"""INSERT INTO waypost_leases AS l VALUES ($1, $2, $5, $3, 1, {_NOW}, {_NOW}, {_NOW} + $6)
            ON CONFLICT (namespace, run_id) DO UPDATE SET
                owner_id = $5, token = $3,
                fencing_token = l.fencing_token + CASE WHEN l.token = $3 THEN 0 ELSE 1 END,
                taken_at_ms = excluded.taken_at_ms, renewed_at_ms = excluded.renewed_at_ms,
                expires_at_ms = excluded.expires_at_ms
            WHERE l.token IS NULL OR l.token = $3 OR l.expires_at_ms <= {_NOW} OR owner_is_gone(l.owner_id)
            RETURNING {_COLUMNS}""",
        *(namespace, run_id, token, now_ms, owner_id, ttl_ms),
    )
    return WorkflowExecutionLease(*rows[0]) if rows else None


async def is_owned(tx: Transaction, namespace: str, run_id: str) -> bool:
    sql = f"SELECT 1 FROM waypost_leases l WHERE namespace = $1 AND run_id = $2 AND NOT {IS_FREE}"
    return bool(await tx.rows(sql, namespace, run_id))


class SqlLeaseManager(OnDatabase):
    async def acquire(
        self, run_id: str, *, owner_id: str, ttl_ms: int, now_ms: int | None = None
    ) -> WorkflowExecutionLease | None:
        check_name(run_id, "run_id")
        check_name(owner_id, "owner_id")
        check_count(ttl_ms, "ttl_ms")
        token = new_token()
        return await self.database.write(
            lambda tx: acquire(tx, self.namespace, run_id, owner_id, token, ttl_ms, now_ms)
        )

    async def renew(
        self, run_id: str, *, token: str, ttl_ms: int, now_ms: int | None = None
    ) -> WorkflowExecutionLease | None:
        check_count(ttl_ms, "ttl_ms")
        sql = f"""UPDATE waypost_leases SET renewed_at_ms = {_NOW}, expires_at_ms = {_NOW} + $5
                  WHERE namespace = $1 AND run_id = $2 AND token = $3 AND expires_at_ms > {_NOW}
                  RETURNING {_COLUMNS}"""
        key = self._key(run_id, token)
        rows = await self.database.write(lambda tx: tx.rows(sql, *key, now_ms, ttl_ms))
        return WorkflowExecutionLease(*rows[0]) if rows else None

    async def release(self, run_id: str, *, token: str) -> bool:
        key = self._key(run_id, token)

        async def release(tx: Transaction) -> bool:
            await tx.notify()
            sql = "UPDATE waypost_leases SET token = NULL WHERE namespace = $1 AND run_id = $2 AND token = $3"
            return bool(await tx.execute(sql, *key))

        return await self.database.write(ever_true(release))

    async def get(self, run_id: str) -> WorkflowExecutionLease | None:
        """The lease, expired or not, unless it was released."""
        check_name(run_id, "run_id")
        sql = f"SELECT {_COLUMNS} FROM waypost_leases WHERE namespace = $1 AND run_id = $2 AND token IS NOT NULL"
        rows = await self.database.read(lambda tx: tx.rows(sql, self.namespace, run_id))
        return WorkflowExecutionLease(*rows[0]) if rows else None

    async def validate(self, run_id: str, *, token: str, fencing_token: int, now_ms: int | None = None) -> bool:
        sql = f"""SELECT 1 FROM waypost_leases WHERE namespace = $1 AND run_id = $2 AND token = $3
                  AND expires_at_ms > {_NOW} AND fencing_token = $5"""
        key = self._key(run_id, token)
        return bool(await self.database.read(lambda tx: tx.rows(sql, *key, now_ms, fencing_token)))

    async def renew_together(self, ttl_ms_by_lease: Mapping[WorkflowExecutionLease, int]) -> set[str]:
        """Return the tokens that still hold. One that expired, but that nobody took over, holds again."""

        async def renew(tx: Transaction) -> set[str]:
            held: set[str] = set()
            for ttl_ms in set(ttl_ms_by_lease.values()):
                leases = [lease for lease, each in ttl_ms_by_lease.items() if each == ttl_ms]
                rows = await tx.rows(
                    """UPDATE waypost_leases SET renewed_at_ms = now_ms(), expires_at_ms = now_ms() + $4
                       WHERE namespace = $1 AND run_id IN (
                           SELECT run_id FROM waypost_leases WHERE namespace = $1 AND run_id = ANY($2)
                           AND token = ANY($3) ORDER BY run_id FOR UPDATE)
                       RETURNING token""",
                    self.namespace,
                    tx.array(lease.run_id for lease in leases),
                    tx.array(lease.token for lease in leases),
                    ttl_ms,
                )
                held.update(row[0] for row in rows)
            return held

        return await self.database.write(renew)

    def _key(self, run_id: str, token: str) -> tuple[str, str, str]:
        return self.namespace, check_name(run_id, "run_id"), check_name(token, "token")
