-- What Postgres has beside schema.sql.
CREATE TABLE waypost_format (version INTEGER NOT NULL);

-- The common cases of `journal.write_commit`, for many runs in one round trip. Each argument has an item for each
-- commit. It returns the numbers, from 1, of the commits that it refused, of which it has written nothing.
-- A function keeps its plans even behind a connection pooler, and its settings keep those plans on the indexes.
CREATE FUNCTION waypost_commit(
    TEXT[], TEXT[], BIGINT[], BIGINT[], BIGINT[], BYTEA[], BIGINT[], TEXT[], BIGINT[], TEXT[],
    TEXT[], BOOLEAN[], BOOLEAN[], TEXT[], BIGINT[], TEXT[], TEXT[], BIGINT[], BYTEA[]
) RETURNS BIGINT[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET lock_timeout = '500ms' AS $$
DECLARE
    c RECORD;
    refused BIGINT[] := '{}';
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    FOR c IN SELECT * FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19)
        WITH ORDINALITY AS commits (
            namespace, run_id, previous, sequence, checksum, data, updated_at_ms, status, due_at_ms, digest,
            token, releases, wakes, workflow_name, created_at_ms, idempotency_key, owner_id, ttl_ms, shape, number)
    LOOP
        IF c.previous < 0 THEN
            INSERT INTO waypost_runs (namespace, run_id, workflow_name, digest, status, sequence, created_at_ms,
                updated_at_ms, due_at_ms, idempotency_key)
            VALUES (c.namespace, c.run_id, c.workflow_name, c.digest, c.status, c.sequence, c.created_at_ms,
                c.updated_at_ms, c.due_at_ms, c.idempotency_key) ON CONFLICT DO NOTHING;
            IF FOUND AND c.token IS NOT NULL THEN
                INSERT INTO waypost_leases
                VALUES (c.namespace, c.run_id, c.owner_id, c.token, 1, now_ms(), now_ms(), now_ms() + c.ttl_ms);
            END IF;
        ELSE
            UPDATE waypost_runs SET sequence = c.sequence, updated_at_ms = c.updated_at_ms,
                status = COALESCE(c.status, status), digest = COALESCE(c.digest, digest),
                due_at_ms = CASE WHEN c.status IS NULL THEN due_at_ms ELSE c.due_at_ms END
            WHERE namespace = c.namespace AND run_id = c.run_id AND sequence = c.previous AND (
                c.token IS NULL OR EXISTS (
                    SELECT FROM waypost_leases
                    WHERE namespace = c.namespace AND run_id = c.run_id AND token = c.token FOR SHARE));
        END IF;
        IF NOT FOUND THEN
            refused := refused || c.number;
            CONTINUE;
        END IF;
        INSERT INTO waypost_entries (namespace, run_id, previous, sequence, checksum, data)
        VALUES (c.namespace, c.run_id, c.previous, c.sequence, c.checksum, c.data);
        IF c.releases THEN
            UPDATE waypost_leases SET token = NULL WHERE namespace = c.namespace AND run_id = c.run_id;
        END IF;
        IF c.shape IS NOT NULL THEN
            INSERT INTO waypost_definitions VALUES (c.namespace, c.digest, c.shape) ON CONFLICT DO NOTHING;
        END IF;
        IF c.wakes THEN
            NOTIFY waypost_work;
        END IF;
    END LOOP;
    RETURN refused;
END $$;
