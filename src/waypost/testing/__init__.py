"""Helpers for testing workflows and stores. Only the contract suites and the fixtures need pytest."""

import importlib
from typing import TYPE_CHECKING, Any

from waypost.testing.clock import SkippingClock
from waypost.testing.crashes import crash_at_every_commit, note_effect
from waypost.testing.steps import StepContext, step_context

if TYPE_CHECKING:
    from waypost.testing.contract import CheckpointStorageContract as CheckpointStorageContract
    from waypost.testing.contract import CheckpointStoreContract as CheckpointStoreContract
    from waypost.testing.contract import LeaseManagerContract as LeaseManagerContract

__all__ = ["SkippingClock", "StepContext", "crash_at_every_commit", "note_effect", "step_context"]


def __getattr__(name: str) -> Any:
    if name in ("CheckpointStorageContract", "CheckpointStoreContract", "LeaseManagerContract"):
        return getattr(importlib.import_module("waypost.testing.contract"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
