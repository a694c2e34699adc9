"""Doing what the scheduler asks: running a step, here or on an engine, and asking a condition."""
