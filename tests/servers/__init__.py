"""Real servers for the tests and benchmarks, each on loopback and in a temporary folder."""
