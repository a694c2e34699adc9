-- The common cases of `journal.write_commit`, in one round trip. If it returns false, it has written nothing.
-- A function keeps its plans even behind a connection pooler, and its settings keep those plans on the indexes.
-- The names in braces are filled in from `CommitRow`, whose field `x` is the parameter `_x`.
({parameters}) RETURNS BOOLEAN LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET lock_timeout = '500ms' AS $$
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    IF _key_id IS DISTINCT FROM (  -- See sealing/keyring.py for the lock.
        SELECT key_id FROM waypost_keys
        WHERE namespace = _namespace AND NOT EXISTS (SELECT FROM waypost_keys WHERE FALSE FOR SHARE)
    ) THEN
        RETURN FALSE;
    END IF;
    IF _tie = 'attached' THEN  -- Its parent must not have ended.
        PERFORM FROM waypost_runs
        WHERE namespace = _namespace AND run_id = _parent_id AND status || '' IN ('running', 'suspended') FOR SHARE;
        IF NOT FOUND THEN
            RETURN FALSE;
        END IF;
    ELSIF _status = 'completed' THEN  -- No suspended run may be waiting for it. See family.py for the lock.
        PERFORM FROM waypost_runs WHERE namespace = _namespace AND run_id = _run_id FOR UPDATE;
        IF EXISTS (SELECT FROM waypost_awaits WHERE namespace = _namespace AND child_id = _run_id) THEN
            RETURN FALSE;
        END IF;
    END IF;
    IF _previous < 0 THEN
        INSERT INTO waypost_runs ({run_columns}) VALUES ({run_values}) ON CONFLICT DO NOTHING;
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
    INSERT INTO waypost_entries (namespace, run_id, previous_sequence, sequence, checksum, data)
    VALUES (_namespace, _run_id, _previous, _sequence, _checksum, _data);
    IF _labels IS NOT NULL THEN
        INSERT INTO waypost_labels
        SELECT _namespace, _run_id, CAST(value AS BIGINT) FROM json_array_elements_text(CAST(_labels AS JSON));
    END IF;
    IF _requests IS NOT NULL THEN
        INSERT INTO waypost_spending
        VALUES (_namespace, _run_id, _updated_at_ms, _requests, _input_tokens, _output_tokens, _cost_usd);
    END IF;
    IF _releases THEN
        UPDATE waypost_leases SET token = NULL WHERE namespace = _namespace AND run_id = _run_id;
    END IF;
    IF _shape IS NOT NULL THEN
        INSERT INTO waypost_definitions VALUES (_namespace, _digest, _shape) ON CONFLICT DO NOTHING;
    END IF;
    IF _status IN ('completed', 'failed', 'cancelled') THEN
        INSERT INTO waypost_notices (namespace, run_id, interrupt_id, workflow_name, kind, due_at_ms)
        SELECT namespace, _run_id, '', workflow_name, kind, _updated_at_ms FROM waypost_hooks
        WHERE namespace = _namespace AND kind = 'finish' AND until_ms > now_ms()
        AND workflow_name = (SELECT workflow_name FROM waypost_runs WHERE namespace = _namespace AND run_id = _run_id)
        ON CONFLICT DO NOTHING;
        _wakes = _wakes OR FOUND;
    END IF;
    IF _wakes THEN
        NOTIFY waypost_work;
    END IF;
    RETURN TRUE;
END $$;
