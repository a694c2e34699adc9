-- What Postgres has beside the shared schema.
CREATE TABLE waypost_format (version INTEGER NOT NULL);

-- Without statistics for a namespace, the planner takes any index that starts with it to be as good as the unique
-- one, and then reads every run to find one. A condition keeps each of these for the queries that name its column.
DROP INDEX waypost_runs_status, waypost_runs_name;
CREATE INDEX waypost_runs_status ON waypost_runs (namespace, status, position) WHERE status IS NOT NULL;
CREATE INDEX waypost_runs_name ON waypost_runs (namespace, workflow_name, status, position)
    WHERE workflow_name IS NOT NULL;

-- Nothing finds a run by its position alone, and the planner would walk all of that index to list a rare status.
ALTER TABLE waypost_runs DROP CONSTRAINT waypost_runs_pkey, ADD PRIMARY KEY USING INDEX waypost_runs_id;

-- An entry that fits a page stays in its row, which spares a second table's rows and index. Any column that is left
-- out here would be moved to that table in its place.
ALTER TABLE waypost_entries ALTER data SET STORAGE MAIN, ALTER namespace SET STORAGE MAIN,
    ALTER run_id SET STORAGE MAIN, ALTER checkpoint_id SET STORAGE MAIN;

-- The common cases of `journal.write_commit`, in one round trip. If it returns false, it has written nothing.
-- A function keeps its plans even behind a connection pooler, and its settings keep those plans on the indexes.
CREATE FUNCTION waypost_commit(
    _namespace TEXT, _run_id TEXT, _previous BIGINT, _sequence BIGINT, _checksum BIGINT, _data BYTEA,
    _updated_at_ms BIGINT, _token TEXT,
    -- If more of the run's head changes:
    _status TEXT = NULL, _due_at_ms BIGINT = NULL, _digest TEXT = NULL, _releases BOOLEAN = NULL, _wakes BOOLEAN = NULL,
    -- If the run is new:
    _workflow_name TEXT = NULL, _created_at_ms BIGINT = NULL, _idempotency_key TEXT = NULL, _owner_id TEXT = NULL,
    _ttl_ms BIGINT = NULL, _shape BYTEA = NULL
) RETURNS BOOLEAN LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET lock_timeout = '500ms' AS $$
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    IF _previous < 0 THEN
        INSERT INTO waypost_runs (namespace, run_id, workflow_name, digest, status, sequence, created_at_ms,
            updated_at_ms, due_at_ms, idempotency_key)
        VALUES (_namespace, _run_id, _workflow_name, _digest, _status, _sequence, _created_at_ms,
            _updated_at_ms, _due_at_ms, _idempotency_key) ON CONFLICT DO NOTHING;
        IF FOUND AND _token IS NOT NULL THEN
            INSERT INTO waypost_leases
            VALUES (_namespace, _run_id, _owner_id, _token, 1, now_ms(), now_ms(), now_ms() + _ttl_ms);
        END IF;
    ELSE
        UPDATE waypost_runs SET sequence = _sequence, updated_at_ms = _updated_at_ms,
            status = COALESCE(_status, status), digest = COALESCE(_digest, digest),
            due_at_ms = CASE WHEN _status IS NULL THEN due_at_ms ELSE _due_at_ms END
        WHERE namespace = _namespace AND run_id = _run_id AND sequence = _previous AND (
            _token IS NULL OR EXISTS (
                SELECT FROM waypost_leases
                WHERE namespace = _namespace AND run_id = _run_id AND token = _token FOR SHARE));
    END IF;
    IF NOT FOUND THEN
        RETURN FALSE;
    END IF;
    INSERT INTO waypost_entries (namespace, run_id, previous, sequence, checksum, data)
    VALUES (_namespace, _run_id, _previous, _sequence, _checksum, _data);
    IF _releases THEN
        UPDATE waypost_leases SET token = NULL WHERE namespace = _namespace AND run_id = _run_id;
    END IF;
    IF _shape IS NOT NULL THEN
        INSERT INTO waypost_definitions VALUES (_namespace, _digest, _shape) ON CONFLICT DO NOTHING;
    END IF;
    IF _wakes THEN
        NOTIFY waypost_work;
    END IF;
    RETURN TRUE;
END $$;
