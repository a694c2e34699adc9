-- The common cases of `journal.write_commit`, as rows inserted into a view. If one is refused, none is stored.
-- The names in braces are filled in from `CommitRow`.
CREATE TEMP VIEW waypost_commits AS SELECT {columns};

CREATE TEMP TRIGGER waypost_create INSTEAD OF INSERT ON waypost_commits WHEN new.previous < 0 BEGIN
    SELECT RAISE(ABORT, 'refused')
    WHERE new.key_id IS NOT (SELECT key_id FROM waypost_keys WHERE namespace = new.namespace);
    SELECT RAISE(ABORT, 'refused') WHERE new.tie = 'attached' AND NOT EXISTS (
        SELECT 1 FROM waypost_runs
        WHERE namespace = new.namespace AND run_id = new.parent_id AND status || '' IN ('running', 'suspended'));
    INSERT INTO waypost_runs ({run_columns}) VALUES ({run_values});
    INSERT INTO waypost_leases
    SELECT new.namespace, new.run_id, new.owner_id, iif(new.releases, NULL, new.token), 1,
        new.now_ms, new.now_ms, new.now_ms + new.ttl_ms
    WHERE new.token IS NOT NULL;
    INSERT OR IGNORE INTO waypost_definitions SELECT new.namespace, new.digest, new.shape WHERE new.shape IS NOT NULL;
    INSERT INTO waypost_labels SELECT new.namespace, new.run_id, value FROM json_each(new.labels);
    INSERT OR IGNORE INTO waypost_notices (namespace, run_id, interrupt_id, workflow_name, kind, due_at_ms)
    SELECT namespace, new.run_id, '', workflow_name, kind, new.updated_at_ms FROM waypost_hooks
    WHERE new.status IN ('completed', 'failed', 'cancelled') AND namespace = new.namespace AND kind = 'finish'
    AND workflow_name = new.workflow_name AND until_ms > new.now_ms;
    INSERT INTO waypost_entries (namespace, run_id, previous_sequence, sequence, checksum, data)
    VALUES (new.namespace, new.run_id, new.previous, new.sequence, new.checksum, new.data);
END;

CREATE TEMP TRIGGER waypost_advance INSTEAD OF INSERT ON waypost_commits WHEN new.previous >= 0 BEGIN
    SELECT RAISE(ABORT, 'refused')
    WHERE new.key_id IS NOT (SELECT key_id FROM waypost_keys WHERE namespace = new.namespace);
    UPDATE waypost_runs SET sequence = new.sequence, updated_at_ms = new.updated_at_ms
    WHERE namespace = new.namespace AND run_id = new.run_id AND sequence = new.previous AND (
        new.token IS NULL OR EXISTS (
            SELECT 1 FROM waypost_leases WHERE namespace = new.namespace AND run_id = new.run_id AND token = new.token));
    SELECT RAISE(ABORT, 'refused') WHERE NOT changes();
    UPDATE waypost_leases SET token = NULL WHERE new.releases AND namespace = new.namespace AND run_id = new.run_id;
    INSERT INTO waypost_entries (namespace, run_id, previous_sequence, sequence, checksum, data)
    VALUES (new.namespace, new.run_id, new.previous, new.sequence, new.checksum, new.data);
END;

-- What few commits need is apart, so that the others open none of these tables. The triggers may fire in any order.
CREATE TEMP TRIGGER waypost_move INSTEAD OF INSERT ON waypost_commits
WHEN new.previous >= 0 AND new.status IS NOT NULL BEGIN
    SELECT RAISE(ABORT, 'refused') WHERE new.status = 'completed' AND EXISTS (
        SELECT 1 FROM waypost_awaits WHERE namespace = new.namespace AND child_id = new.run_id);
    UPDATE waypost_runs SET status = new.status, due_at_ms = new.due_at_ms, digest = new.digest
    WHERE namespace = new.namespace AND run_id = new.run_id;
    INSERT OR IGNORE INTO waypost_notices (namespace, run_id, interrupt_id, workflow_name, kind, due_at_ms)
    SELECT namespace, new.run_id, '', workflow_name, kind, new.updated_at_ms FROM waypost_hooks
    WHERE new.status IN ('completed', 'failed', 'cancelled') AND namespace = new.namespace AND kind = 'finish'
    AND workflow_name = (SELECT workflow_name FROM waypost_runs WHERE namespace = new.namespace AND run_id = new.run_id)
    AND until_ms > new.now_ms;
END;

CREATE TEMP TRIGGER waypost_spend INSTEAD OF INSERT ON waypost_commits
WHEN new.previous >= 0 AND new.requests IS NOT NULL BEGIN
    INSERT INTO waypost_spending VALUES
    (new.namespace, new.run_id, new.updated_at_ms, new.requests, new.input_tokens, new.output_tokens, new.cost_usd);
END;
