"""What happens next in a run. Nothing here does I/O, reads a clock or uses asyncio. Begin at `scheduler.py`."""
