"""Creating and migrating a Postgres store's tables, and installing the function that commits."""

import logging
import re

import asyncpg

from waypost.errors import WorkflowStoreError
from waypost.stores import migrations
from waypost.stores.database import Transaction
from waypost.stores.migrations import FORMAT_VERSION, check_format
from waypost.stores.migrations.older import columns_by_table
from waypost.stores.postgres import commits
from waypost.stores.postgres.transaction import PostgresTransaction

COLLATION = 'COLLATE "C"'  # It orders text as SQLite and Python do, whatever the database's locale.

logger = logging.getLogger("waypost")

_COMMAND = "waypost migrate --store URL"

# Each role gets the rights on a new table that it has on the runs, so that a migration locks no worker out.
_GRANTS = """
    WITH rights AS (
        SELECT privilege_type,
            CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE CAST(CAST(grantee AS regrole) AS TEXT) END AS who
        FROM pg_class, aclexplode(COALESCE(relacl, acldefault('r', relowner)))
        WHERE oid = CAST('waypost_runs' AS regclass))
    SELECT format('GRANT %s ON %I TO %s', privilege_type, CAST($1 AS TEXT), who) FROM rights
    UNION ALL
    SELECT format('GRANT USAGE ON SEQUENCE %s TO %s', CAST(objid AS regclass), who)
    FROM rights, pg_depend JOIN pg_class ON pg_class.oid = objid AND relkind = 'S'
    WHERE privilege_type = 'INSERT' AND refobjid = to_regclass($1)"""


async def stored_format(tx: Transaction, label: str) -> int:
    [(version,)] = await tx.rows("SELECT max(version) FROM waypost_format")
    check_format(label, version)
    return int(version)


async def find_or_create(tx: Transaction, label: str, *, create: bool) -> int:
    """Return the store's format. Where the tables are there, this only reads."""
    if not await _exist(tx):
        if not create:
            raise WorkflowStoreError(
                f"There is no store at {label}. Check the URL and its table_prefix, or run a workflow first."
            )
        await tx.lock("set up")
        if not await _exist(tx):
            await _migrate(tx, after=0)
            await tx.execute(commits.CREATE_FUNCTION)
    return await stored_format(tx, label)


async def prepare_for_writing(tx: PostgresTransaction, label: str) -> bool:
    """Migrate an older store. Return whether this release's commit function can be called."""
    await tx.lock("set up")
    if (version := await stored_format(tx, label)) < FORMAT_VERSION:
        try:
            # Readers of an older format lock this table too, so that none sees the columns change under it.
            await tx.execute("LOCK TABLE waypost_format; SET LOCAL statement_timeout = 0")
            await _migrate(tx, after=version)
        except asyncpg.InsufficientPrivilegeError as error:
            raise WorkflowStoreError(
                f"The store {label} must be migrated from format {version} to {FORMAT_VERSION} before it is written, "
                f"and this role may not do that ({error}). Run once, as the tables' owner: {_COMMAND}"
            ) from error
        for table in columns_by_table(FORMAT_VERSION).keys() - columns_by_table(version).keys():
            for (grant,) in await tx.rows(_GRANTS, table.replace("waypost", tx.prefix, 1)):
                await tx.execute_verbatim(grant)  # A role's name may look like a table's.
    return await _install_function(tx, label)


async def _migrate(tx: Transaction, *, after: int) -> None:
    script = ";\n".join(migrations.statements("postgres", after=after))
    await tx.execute(re.sub(r"(?<!AS) TEXT\b", f" TEXT {COLLATION}", script))
    await tx.execute(f"DELETE FROM waypost_format; INSERT INTO waypost_format VALUES ({FORMAT_VERSION})")


async def _install_function(tx: Transaction, label: str) -> bool:
    sql = f"""SELECT has_function_privilege(oid, 'EXECUTE') FROM pg_proc
              WHERE proname = '{commits.FUNCTION}' AND pg_function_is_visible(oid)"""
    if not await tx.rows(sql) and await tx.rows("SELECT 1 WHERE has_schema_privilege(current_schema(), 'CREATE')"):
        await tx.execute(commits.CREATE_FUNCTION)
    usable = any(row[0] for row in await tx.rows(sql))
    if not usable:
        logger.warning(
            "Commits to %s are slower than they could be: this role may not create or call this release's function. "
            "Run once, as the tables' owner: %s",
            label,
            _COMMAND,
        )
    return usable


async def _exist(tx: Transaction) -> bool:
    # Not `to_regclass`, whose cache may not know of a table that was created while this waited for the lock.
    sql = "SELECT 1 FROM pg_class WHERE relname = 'waypost_format' AND pg_table_is_visible(oid)"
    return bool(await tx.rows(sql))
