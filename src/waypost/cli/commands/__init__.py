"""The commands, a few to a module, so that each imports only what it needs."""
