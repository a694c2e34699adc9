"""Waypost with other libraries. Each module needs its extra, and is imported only by those who use it."""
