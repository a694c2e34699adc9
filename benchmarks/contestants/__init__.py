"""The core suite as each library would have it written: `connect`, and a function for each workload."""
