"""Moving runs between stores as JSON Lines."""

from waypost.stores.transfer.exporting import export_runs
from waypost.stores.transfer.importing import Imported, import_runs

__all__ = ["Imported", "export_runs", "import_runs"]
