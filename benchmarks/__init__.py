"""Waypost beside its peers. `scripts/bench --help` tells how to run it, and `suites` how to add to it."""
