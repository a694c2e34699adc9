"""The open questions of all runs: a page of them, with what each can be judged by, and a search through them."""

from collections.abc import AsyncIterator, Iterator, Sequence

import msgspec
from msgspec import Struct

from waypost.errors import WorkflowRunNotFoundError, WorkflowStoreError
from waypost.history.run import Run
from waypost.history.values import JsonValue, as_text
from waypost.inspection.questions import Question, Subject
from waypost.inspection.subjects import lacks_subject, subjects_of
from waypost.runtime.client import WorkflowClient
from waypost.stores.listing import InboxItem

_SEARCHED_AT_ONCE = 2000
_MOST_REMEMBERED = 20_000
_LONGEST_SUBJECT = 10_000  # Characters. The run's page has the whole.


class InboxEntry(Struct):
    run_id: str
    workflow_name: str
    definition_digest: str
    interrupt: Question


class InboxPage(Struct):
    """`total` counts the questions that match, on all pages."""

    items: list[InboxEntry]
    total: int
    stranded_run_ids: list[str]
    next: int | None


class Inbox:
    def __init__(self, client: WorkflowClient) -> None:
        self._client = client
        # Finding a gate's subjects takes a load of its run, which each poll must not repeat.
        self._subjects: dict[tuple[str, str], list[Subject]] = {}

    async def page(self, workflow: str | None, search: str | None, after: int | None, limit: int) -> InboxPage:
        client = self._client
        first = await client.inbox(workflow=workflow, after=after, limit=limit)
        if search:
            words = search.casefold().split()
            found = [(place, entry) async for place, entry in self._all(workflow) if _matches(entry, words)]
            later = [(place, entry) for place, entry in found if place > (after or 0)]
            entries, total = [entry for _, entry in later[:limit]], len(found)
            following = later[limit - 1][0] if len(later) > limit else None
        else:
            entries, total = await self._entries(first), await client.count_questions(workflow=workflow)
            following = first.next
        served = {each for each in {entry.definition_digest for entry in entries} if await client.is_served(each)}
        unserved = dict.fromkeys(entry.run_id for entry in entries if entry.definition_digest not in served)
        return InboxPage(entries, total, [each for each in unserved if await self._is_stranded(each)], following)

    async def _is_stranded(self, run_id: str) -> bool:
        try:
            return await self._client.is_stranded(run_id)
        except WorkflowRunNotFoundError:  # It was deleted a moment ago.
            return False

    async def _all(self, workflow: str | None) -> AsyncIterator[tuple[int, InboxEntry]]:
        after: int | None = 0
        while after is not None:
            page = await self._client.inbox(workflow=workflow, after=after, limit=_SEARCHED_AT_ONCE)
            for item, entry in zip(page, await self._entries(page), strict=True):
                yield item.position, entry
            after = page.next

    async def _entries(self, items: Sequence[InboxItem]) -> list[InboxEntry]:
        runs: dict[str, Run | None] = {}
        entries = []
        for item in items:
            key = item.run_id, item.interrupt.interrupt_id
            if lacks_subject(item.interrupt) and key not in self._subjects:
                if item.run_id not in runs:
                    runs = {item.run_id: await self._load(item.run_id)}
                    shape = await self._client.shape(item.definition_digest)
                run = runs[item.run_id]
                self._subjects[key] = list(map(_abridged, subjects_of(item.interrupt, run, shape))) if run else []
                if len(self._subjects) > _MOST_REMEMBERED:
                    del self._subjects[next(iter(self._subjects))]
            question = Question.of(item.interrupt, self._subjects.get(key, ()))
            entries.append(InboxEntry(item.run_id, item.workflow_name, item.definition_digest, question))
        return entries

    async def _load(self, run_id: str) -> Run | None:
        """One damaged or deleted run must not spoil the list."""
        try:
            return await self._client.store.journal.load(run_id)
        except (WorkflowRunNotFoundError, WorkflowStoreError):
            return None


def _abridged(subject: Subject) -> Subject:
    text = subject.value if isinstance(subject.value, str) else msgspec.json.encode(subject.value).decode()
    if len(text) <= _LONGEST_SUBJECT:
        return subject
    return Subject(f"{subject.label}: its beginning only. Open the run for the whole", text[:_LONGEST_SUBJECT])


def _matches(entry: InboxEntry, words: list[str]) -> bool:
    """Only what a card shows is searched, so a number never matches a time or the middle of an id."""
    question = entry.interrupt
    shown = [entry.workflow_name, question.node_name, question.title, question.payload]
    text = "\n".join(_texts([*shown, *(each.value for each in question.subjects)])).casefold()
    return all(word in text or entry.run_id.casefold().startswith(word) for word in words)


def _texts(value: JsonValue) -> Iterator[str]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _texts(member)
    elif value is not None:
        yield as_text(value)
