"""Owning a run: its lease, its commits and the tasks that work for it."""
