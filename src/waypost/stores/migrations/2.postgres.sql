-- The function that commits is no longer part of the format: each release installs its own (postgres/commits.py).
DROP FUNCTION IF EXISTS waypost_commit;
