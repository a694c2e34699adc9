-- What Postgres has in format 1 beside the shared tables. Never change it.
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
