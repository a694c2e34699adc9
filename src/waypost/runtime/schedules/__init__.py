"""Runs that start at the ticks of a cron line."""
