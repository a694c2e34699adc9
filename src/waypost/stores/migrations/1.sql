-- Format 1, which release 0.1 wrote. Never change it.

-- A run's head: enough to list it, claim it and guard its next commit. All else is in its entries.
CREATE TABLE waypost_runs (
    position BIGSERIAL PRIMARY KEY,
    namespace TEXT NOT NULL,
    run_id TEXT NOT NULL,
    workflow_name TEXT NOT NULL,
    digest TEXT NOT NULL,
    status TEXT NOT NULL,
    sequence BIGINT NOT NULL,
    created_at_ms BIGINT NOT NULL,
    updated_at_ms BIGINT NOT NULL,
    due_at_ms BIGINT,      -- from when a worker may claim it
    idempotency_key TEXT,
    thread_id TEXT,
    inherits TEXT,         -- the run whose last state it starts from, and does not store again
    forked_from TEXT
);
CREATE UNIQUE INDEX waypost_runs_id ON waypost_runs (namespace, run_id);
CREATE UNIQUE INDEX waypost_runs_key ON waypost_runs (namespace, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX waypost_runs_status ON waypost_runs (namespace, status, position);
CREATE INDEX waypost_runs_name ON waypost_runs (namespace, workflow_name, status, position);
CREATE INDEX waypost_runs_due ON waypost_runs (namespace, digest, due_at_ms) WHERE due_at_ms IS NOT NULL;
CREATE INDEX waypost_runs_thread ON waypost_runs (namespace, thread_id, status, position) WHERE thread_id IS NOT NULL;
CREATE INDEX waypost_runs_heir ON waypost_runs (namespace, inherits) WHERE inherits IS NOT NULL;

-- One row a commit: a JSON array of the changes after `previous`, up to `sequence`.
CREATE TABLE waypost_entries (
    position BIGSERIAL PRIMARY KEY,
    namespace TEXT NOT NULL,
    run_id TEXT NOT NULL,
    previous BIGINT NOT NULL,
    sequence BIGINT NOT NULL,
    checkpoint_id TEXT,    -- of a checkpoint written from outside; Waypost's own are `run_id@sequence`
    checksum BIGINT NOT NULL,
    data BYTEA NOT NULL
);
CREATE UNIQUE INDEX waypost_entries_run ON waypost_entries (namespace, run_id, sequence);
CREATE UNIQUE INDEX waypost_entries_id ON waypost_entries (namespace, checkpoint_id) WHERE checkpoint_id IS NOT NULL;

-- A shortcut past the entries up to `sequence`.
CREATE TABLE waypost_snapshots (
    namespace TEXT NOT NULL,
    run_id TEXT NOT NULL,
    sequence BIGINT NOT NULL,
    checksum BIGINT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (namespace, run_id)
);

-- A released lease keeps its row, with no token, so that the fencing token never repeats.
CREATE TABLE waypost_leases (
    namespace TEXT NOT NULL,
    run_id TEXT NOT NULL,
    owner_id TEXT NOT NULL,
    token TEXT,
    fencing_token BIGINT NOT NULL,
    acquired_at_ms BIGINT NOT NULL,
    renewed_at_ms BIGINT NOT NULL,
    expires_at_ms BIGINT NOT NULL,
    PRIMARY KEY (namespace, run_id)
);

-- The inbox: a copy of every open interrupt.
CREATE TABLE waypost_interrupts (
    position BIGSERIAL PRIMARY KEY,
    namespace TEXT NOT NULL,
    run_id TEXT NOT NULL,
    interrupt_id TEXT NOT NULL,
    data BYTEA NOT NULL
);
CREATE UNIQUE INDEX waypost_interrupts_id ON waypost_interrupts (namespace, run_id, interrupt_id);
CREATE INDEX waypost_interrupts_age ON waypost_interrupts (namespace, position);

CREATE TABLE waypost_definitions (
    namespace TEXT NOT NULL,
    digest TEXT NOT NULL,
    shape BYTEA NOT NULL,
    PRIMARY KEY (namespace, digest)
);

-- Which definitions have a live worker.
CREATE TABLE waypost_workers (
    namespace TEXT NOT NULL,
    digest TEXT NOT NULL,
    worker_id TEXT NOT NULL,
    owner_id TEXT NOT NULL,
    expires_at_ms BIGINT NOT NULL,
    PRIMARY KEY (namespace, digest, worker_id)
);

-- Tokens and progress on their way from a worker to followers. They are kept for a minute.
CREATE TABLE waypost_emissions (
    position BIGSERIAL PRIMARY KEY,
    namespace TEXT NOT NULL,
    run_id TEXT NOT NULL,
    at_ms BIGINT NOT NULL,
    data BYTEA NOT NULL
);
CREATE INDEX waypost_emissions_run ON waypost_emissions (namespace, run_id, position);
