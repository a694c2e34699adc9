-- The conditions that keep Postgres's planner on the right index are on columns that are never NULL. SQLite sees that
-- they always hold, and then never uses such an index at all.
DROP INDEX waypost_awaits_run;
CREATE INDEX waypost_awaits_run ON waypost_awaits (namespace, run_id);
DROP INDEX waypost_awaits_child;
CREATE INDEX waypost_awaits_child ON waypost_awaits (namespace, child_id);
DROP INDEX waypost_labels_run;
CREATE INDEX waypost_labels_run ON waypost_labels (namespace, run_id, label);
DROP INDEX waypost_labels_label;
CREATE INDEX waypost_labels_label ON waypost_labels (namespace, label);
DROP INDEX waypost_spending_run;
CREATE INDEX waypost_spending_run ON waypost_spending (namespace, run_id);
DROP INDEX waypost_spending_time;
CREATE INDEX waypost_spending_time ON waypost_spending (namespace, at_ms);
DROP INDEX waypost_attachment_uses_digest;
CREATE INDEX waypost_attachment_uses_digest ON waypost_attachment_uses (namespace, digest);
DROP INDEX waypost_tickets_run;
CREATE INDEX waypost_tickets_run ON waypost_tickets (namespace, run_id);
