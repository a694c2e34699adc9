"""The SQLite store. `database` is the way in; docs/stores.md says what it withstands."""

import os

from waypost.stores.leases import SqlLeaseManager
from waypost.stores.sealing.keys import GivenKeys
from waypost.stores.sqlite.database import SQLiteDatabase
from waypost.stores.store import Store

__all__ = [
    "SQLiteDatabase",
    "SQLiteWorkflowCheckpointStore",
    "SQLiteWorkflowLeaseManager",
    "create_sqlite_workflow_checkpoint_store",
    "create_sqlite_workflow_lease_manager",
]


class SQLiteWorkflowCheckpointStore(Store):
    def __init__(self, path: str | os.PathLike[str], *, namespace: str = "default", key: GivenKeys = None) -> None:
        super().__init__(SQLiteDatabase(path), namespace, key)


class SQLiteWorkflowLeaseManager(SqlLeaseManager):
    def __init__(self, path: str | os.PathLike[str], *, namespace: str = "default") -> None:
        super().__init__(SQLiteDatabase(path), namespace)


create_sqlite_workflow_checkpoint_store = SQLiteWorkflowCheckpointStore
create_sqlite_workflow_lease_manager = SQLiteWorkflowLeaseManager
