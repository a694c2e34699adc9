"""What happens next in a run, decided from the plan and the run alone. No I/O, no clock, no asyncio."""
