"""The workflow behind `waypost demo`: release notes for a git repository, written once a person approves them."""

from waypost.demo.workflow import build

__all__ = ["build", "release_notes"]

release_notes = build()
