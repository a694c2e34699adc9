"""Durable workflows for AI agents.

The public names are listed in `__init__.pyi`. Each is imported when it is first used, so that a program that only
reads runs does not load the scheduler, nor one that only runs them the worker.
"""

import lazy_loader

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "errors"]
