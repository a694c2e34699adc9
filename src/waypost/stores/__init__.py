"""Where runs are kept. The SQL is written once; each database supplies transactions to run it in."""
