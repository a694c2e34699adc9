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

-- 1 if the snapshot lacks spent laps or visits, and so serves only to continue its run.
ALTER TABLE waypost_snapshots ADD COLUMN has_shed BIGINT NOT NULL DEFAULT 0;

-- The key of each namespace that is encrypted; see sealing/keyring.py.
CREATE TABLE waypost_keys (
    namespace TEXT PRIMARY KEY,
    key_id TEXT NOT NULL,
    state BYTEA NOT NULL
);

-- Runs that are deleted, but too large for one transaction: some of their rows are still to go. See removal.py.
CREATE TABLE waypost_remains (
    namespace TEXT NOT NULL,
    run_id TEXT NOT NULL,
    PRIMARY KEY (namespace, run_id)
);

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

-- The queue; see queue.py. A run without a tenant has the empty one.
ALTER TABLE waypost_runs ADD COLUMN priority BIGINT NOT NULL DEFAULT 0;
ALTER TABLE waypost_runs ADD COLUMN tenant TEXT NOT NULL DEFAULT '';
ALTER TABLE waypost_runs ADD COLUMN woken_for_ms BIGINT NOT NULL DEFAULT -1;
DROP INDEX waypost_runs_due;
CREATE INDEX waypost_runs_ready ON waypost_runs (namespace, digest, priority DESC, tenant, due_at_ms)
    WHERE due_at_ms IS NOT NULL AND (status = 'running' OR due_at_ms = woken_for_ms);
CREATE INDEX waypost_runs_asleep ON waypost_runs (namespace, digest, due_at_ms)
    WHERE due_at_ms IS NOT NULL AND status || '' = 'suspended' AND due_at_ms <> woken_for_ms;
CREATE INDEX waypost_runs_tenant ON waypost_runs (namespace, tenant, status, position) WHERE tenant <> '';

-- The tenant that had the last turn.
CREATE TABLE waypost_turns (
    namespace TEXT NOT NULL,
    queue TEXT NOT NULL,
    priority BIGINT NOT NULL,
    tenant TEXT NOT NULL,
    at_ms BIGINT NOT NULL,
    PRIMARY KEY (namespace, queue, priority)
);

-- A hash of each entry of a run's metadata; see labels.py.
CREATE TABLE waypost_labels (
    namespace TEXT NOT NULL,
    run_id TEXT NOT NULL,
    label BIGINT NOT NULL
);
CREATE INDEX waypost_labels_run ON waypost_labels (namespace, run_id, label) WHERE run_id IS NOT NULL;
CREATE INDEX waypost_labels_label ON waypost_labels (namespace, label) WHERE label IS NOT NULL;

-- One row for each commit that reports usage.
CREATE TABLE waypost_spending (
    namespace TEXT NOT NULL,
    run_id TEXT NOT NULL,
    at_ms BIGINT NOT NULL,
    requests BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    cost_usd FLOAT8
);
CREATE INDEX waypost_spending_run ON waypost_spending (namespace, run_id) WHERE run_id IS NOT NULL;
CREATE INDEX waypost_spending_time ON waypost_spending (namespace, at_ms) WHERE at_ms IS NOT NULL;

-- How much of each older run those two tables have yet to take in; see backfill.py.
CREATE TABLE waypost_unindexed (
    namespace TEXT NOT NULL,
    run_id TEXT NOT NULL,
    sequence BIGINT NOT NULL,
    PRIMARY KEY (namespace, run_id)
);
INSERT INTO waypost_unindexed SELECT namespace, run_id, sequence FROM waypost_runs;

-- The bytes of attachments, by their SHA-256, and the runs that refer to them; see attachments.py.
CREATE TABLE waypost_attachment_chunks (
    namespace TEXT NOT NULL,
    digest TEXT NOT NULL,
    number BIGINT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (namespace, digest, number)
);
CREATE TABLE waypost_attachment_uses (
    namespace TEXT NOT NULL,
    run_id TEXT NOT NULL,
    digest TEXT NOT NULL,
    PRIMARY KEY (namespace, run_id, digest)
);
CREATE INDEX waypost_attachment_uses_digest ON waypost_attachment_uses (namespace, digest) WHERE digest IS NOT NULL;

-- Schedules; see schedules.py.
CREATE TABLE waypost_schedules (
    namespace TEXT NOT NULL,
    name TEXT NOT NULL,
    workflow_name TEXT NOT NULL,
    cron TEXT NOT NULL,
    timezone TEXT NOT NULL,
    reached_ms BIGINT NOT NULL,
    paused BIGINT NOT NULL DEFAULT 0,
    triggered_at_ms BIGINT,
    last_run TEXT,
    recorded BIGINT NOT NULL DEFAULT 0,    -- the number of its latest row of waypost_ticks
    revision BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (namespace, name)
);
CREATE TABLE waypost_ticks (
    namespace TEXT NOT NULL,
    name TEXT NOT NULL,
    number BIGINT NOT NULL,
    at_ms BIGINT NOT NULL,
    outcome TEXT NOT NULL,
    run TEXT,
    count BIGINT NOT NULL,
    PRIMARY KEY (namespace, name, number)
);

-- What a worker says of itself, as JSON, in a row of its own with the empty digest.
ALTER TABLE waypost_workers ADD COLUMN about TEXT;

-- The workflows for which a worker has a hook, and what those hooks are to be told; see notices.py.
CREATE TABLE waypost_hooks (
    namespace TEXT NOT NULL,
    workflow_name TEXT NOT NULL,
    kind TEXT NOT NULL,
    until_ms BIGINT NOT NULL,
    PRIMARY KEY (namespace, workflow_name, kind)
);
CREATE TABLE waypost_notices (
    namespace TEXT NOT NULL,
    run_id TEXT NOT NULL,
    interrupt_id TEXT NOT NULL,
    workflow_name TEXT NOT NULL,
    kind TEXT NOT NULL,
    due_at_ms BIGINT,      -- NULL once it is told
    attempts BIGINT NOT NULL DEFAULT 0,
    owner_id TEXT,
    held_until_ms BIGINT,
    PRIMARY KEY (namespace, run_id, interrupt_id)
);
CREATE INDEX waypost_notices_due ON waypost_notices (namespace, workflow_name, kind, due_at_ms) WHERE due_at_ms IS NOT NULL;

-- The keys that sign links to questions. The current one has no `until_ms`.
CREATE TABLE waypost_link_keys (
    namespace TEXT NOT NULL,
    signing_key BYTEA NOT NULL,
    until_ms BIGINT
);

-- Limits; see the package of that name.
CREATE TABLE waypost_meters (
    namespace TEXT NOT NULL,
    name TEXT NOT NULL,    -- a JSON pair of the limit's name and the tenant
    at_ms BIGINT NOT NULL,
    data TEXT NOT NULL,
    PRIMARY KEY (namespace, name)
);
CREATE TABLE waypost_tickets (
    namespace TEXT NOT NULL,
    id TEXT NOT NULL,
    run_id TEXT NOT NULL,
    line TEXT NOT NULL,
    priority BIGINT NOT NULL,
    tenant TEXT NOT NULL,
    turn BIGINT NOT NULL,
    asked_at_ms BIGINT NOT NULL,
    state TEXT NOT NULL,
    lease_token TEXT,
    data TEXT NOT NULL,
    PRIMARY KEY (namespace, id)
);
CREATE INDEX waypost_tickets_line ON waypost_tickets (namespace, line, priority DESC, turn, asked_at_ms DESC)
    WHERE state = 'waiting';
CREATE INDEX waypost_tickets_tenant ON waypost_tickets (namespace, line, priority, tenant, turn)
    WHERE state = 'waiting' AND tenant IS NOT NULL;
CREATE INDEX waypost_tickets_admitted ON waypost_tickets (namespace) WHERE state <> 'waiting';
CREATE INDEX waypost_tickets_run ON waypost_tickets (namespace, run_id) WHERE run_id IS NOT NULL;
CREATE TABLE waypost_desks (
    namespace TEXT PRIMARY KEY,
    again_at_ms BIGINT     -- when someone who waits may have room
);

-- So that a worker with other code can find the runs whose code has changed.
ALTER TABLE waypost_interrupts ADD COLUMN kind TEXT;
CREATE INDEX waypost_interrupts_changed ON waypost_interrupts (namespace) WHERE kind = 'changed';
