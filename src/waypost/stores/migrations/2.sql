-- Format 2. Add to this file until a release freezes it; see "Changing the tables" in docs/architecture.md.

-- Release 0.1 checks a store's format only when it connects, and drops stored fields that it does not know. These new
-- names stop a 0.1 process that is still running: it can no longer read or write a log, delete a run, take a lease, or
-- announce itself. It can still renew and release a lease that it has, so its step in flight does not run twice at once.
ALTER TABLE waypost_entries RENAME COLUMN previous TO previous_sequence;
ALTER TABLE waypost_snapshots RENAME COLUMN data TO changes;
ALTER TABLE waypost_leases RENAME COLUMN acquired_at_ms TO taken_at_ms;
ALTER TABLE waypost_workers RENAME COLUMN expires_at_ms TO alive_until_ms;

-- The id of a failed run's retry. It stays when the retry is deleted.
ALTER TABLE waypost_runs ADD COLUMN retried_as TEXT;
UPDATE waypost_runs SET retried_as = retry.run_id
FROM (SELECT namespace, run_id, forked_from FROM waypost_runs WHERE idempotency_key = 'waypost-retry:' || forked_from) retry
WHERE waypost_runs.namespace = retry.namespace AND waypost_runs.run_id = retry.forked_from;

-- Child runs; see family.py.
ALTER TABLE waypost_runs ADD COLUMN parent_id TEXT;
ALTER TABLE waypost_runs ADD COLUMN tie TEXT;
CREATE INDEX waypost_runs_parent ON waypost_runs (namespace, parent_id, status, position) WHERE parent_id IS NOT NULL;

-- The children whose end is to wake a suspended run.
CREATE TABLE waypost_awaits (
    namespace TEXT NOT NULL,
    run_id TEXT NOT NULL,
    child_id TEXT NOT NULL
);
CREATE INDEX waypost_awaits_run ON waypost_awaits (namespace, run_id) WHERE run_id IS NOT NULL;
CREATE INDEX waypost_awaits_child ON waypost_awaits (namespace, child_id) WHERE child_id IS NOT NULL;

-- From a run to its retry and its forks.
CREATE INDEX waypost_runs_fork ON waypost_runs (namespace, forked_from, status, position) WHERE forked_from IS NOT NULL;
