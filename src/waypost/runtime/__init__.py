"""Running workflows: executing steps, committing changes, keeping leases."""
