from tests.workers.conftest import client, clock, memory

__all__ = ["client", "clock", "memory"]
