"""Checkpoint storage for Microsoft Agent Framework's workflows, in a Waypost store.

WorkflowBuilder(start_executor=first, checkpoint_storage=WaypostCheckpointStorage("checkpoints.db"))
"""

try:
    from waypost.integrations.agent_framework.storage import CheckpointNotSaved, WaypostCheckpointStorage
except ModuleNotFoundError as missing:
    missing.add_note("Install it: pip install 'waypost[agent-framework]'")
    raise

__all__ = ["CheckpointNotSaved", "WaypostCheckpointStorage"]
