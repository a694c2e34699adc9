-- The function that commits is no longer part of the format: each release installs its own (postgres/commits.py).
DROP FUNCTION IF EXISTS waypost_commit;

-- Nothing finds an entry by its position alone, and that index was a tenth of a small step's bytes.
ALTER TABLE waypost_entries DROP CONSTRAINT waypost_entries_pkey, ADD PRIMARY KEY USING INDEX waypost_entries_run;
