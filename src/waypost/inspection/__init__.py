"""Laying runs out for people to read. The command line and the inspector share it, and it does no I/O."""
