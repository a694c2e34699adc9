"""Keeping a remote step's `step_idempotency_key` through retries and upgrades.

That key is derived from the digest, the run's id and the step's path in its request. A retry changes the second, and
an upgrade the other two. So before either, each unfinished step notes what they were, and its requests keep those.
"""

from msgspec.structs import replace

from waypost.history.records import Origin
from waypost.history.run import Run


def with_origins(run: Run) -> Run:
    """A copy to retry or upgrade, which shares its other tables with `run`."""
    if run.backend is None:  # No step has been sent anywhere.
        return run
    digest = run.header.definition_digest
    begun = (path for path, node in run.nodes.items() if node.key and node.status != "completed")
    return replace(run, origins={path: Origin(digest, run.run_id, path) for path in begun} | run.origins)
