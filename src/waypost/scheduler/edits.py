"""Editing the state of a run that has begun, and with it what the run has already taken from that state."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from waypost.history.patch import Edit, Patch, Put
from waypost.history.paths import indexed, is_indexed, parent, split_edge, with_indexes
from waypost.history.records import PENDING
from waypost.history.run import Run
from waypost.history.values import JsonObject, JsonValue, fingerprint, same


def alters(run: Run, updates: JsonObject) -> bool:
    return any(_changed_keys(state, updates) for state in (run.state, *run.private.values()))


def _changed_keys(state: JsonObject, updates: JsonObject) -> list[str]:
    return [key for key, value in updates.items() if key not in state or not same(state[key], value)]


def _reaching(run: Run, path: str, updates: JsonObject) -> JsonObject:
    """The updates that reach a step. Inside an item, `item` stays the one that it is."""
    has_own_item = path in run.generations and is_indexed(path) and parent(path) in run.items
    in_item = path in run.private or run.space_of(path) or has_own_item
    return {key: value for key, value in updates.items() if not (in_item and key == "item")}


def update_state(run: Run, updates: JsonObject) -> None:
    """Write to the state, and to the copies of it that unfinished steps have."""
    run.state |= updates
    for path, state in (*run.private.items(), *run.views.items()):
        state |= _reaching(run, path, updates)


def hide_from_edges(run: Run, edge_ids: Iterable[str], updates: JsonObject) -> None:
    """Have these edges' conditions see the state without the updates, which must not yet have been written."""
    for edge_id in edge_ids:
        holder = split_edge(edge_id)[0]
        state = run.space(holder if holder in run.private else run.space_of(holder))
        earlier = run.unedited.get(edge_id, Edit({}))  # From the fork that this one is a fork of.
        keys = [key for key in _changed_keys(state, updates) if key not in earlier.dropped]
        before: dict[str, Patch] = {key: Put(state[key]) for key in keys if key in state}
        added = tuple(key for key in keys if key not in state)
        run.unedited[edge_id] = Edit(before | earlier.members, earlier.dropped + added)


def with_edited_lists(source: Run, maps: Mapping[str, str], updates: JsonObject) -> Run:
    """The run with each unfinished `for_each` on its edited list. `maps` gives the state key of each one's list.

    What was done for an item follows it to its new position. What was done for a changed or removed one is dropped.
    """
    lists = {
        path: updates[key]
        for path, key in maps.items()
        if key in _reaching(source, path, updates) and not same(source.items[path], updates[key])
    }
    if not lists:
        return source
    moves: dict[str, int | None] = {}
    for path, items in lists.items():
        moves |= _new_positions(source, path, items if type(items) is list else [])

    def new_path(path: str) -> str | None:
        return with_indexes(path, moves)

    run = source.renamed(new_path)
    for path, items in lists.items():
        if (moved := new_path(path)) is not None:
            run.items[moved] = items if type(items) is list else []  # The step will say that it needs a list.
    return run


def _new_positions(run: Run, path: str, items: list[JsonValue]) -> dict[str, int | None]:
    """By each old item's path. Of equal items the finished ones are placed first, where they were if possible."""
    old = run.items[path]
    paths = [indexed(path, index) for index in range(len(old))]
    done = {index for index, each in enumerate(paths) if run.nodes.get(each, PENDING).done}
    positions = {index: index for index in done if index < len(items) and same(old[index], items[index])}
    unplaced: dict[str, deque[int]] = defaultdict(deque)
    for index in sorted(range(len(old)), key=lambda index: index not in done):
        if index not in positions:
            unplaced[fingerprint(old[index])].append(index)
    taken = set(positions)
    for position, item in enumerate(items):
        if position not in taken and (equal := unplaced.get(fingerprint(item))):
            positions[equal.popleft()] = position
    return {each: positions.get(index) for index, each in enumerate(paths)}
