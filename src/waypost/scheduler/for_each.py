"""The work of a step with `for_each`. It fixes its list, and each item then goes the way of a step."""

from waypost.errors import ValidationError
from waypost.history.paths import indexed
from waypost.history.records import PENDING, Node
from waypost.history.run import Run
from waypost.history.values import JsonValue
from waypost.scheduler.board import Board
from waypost.scheduler.endings import Endings
from waypost.scheduler.jobs import Completed
from waypost.scheduler.tree import Capacity, Fan, Place


class ForEach:
    def __init__(self, board: Board, endings: Endings) -> None:
        self._board, self._run = board, board.run
        self._endings = endings

    def work(self, place: Place, node: Node) -> None:
        run = self._run
        if node.status == "pending" and not self._start(place, node):
            return
        if node.status != "suspended":
            self._board.timeouts.track(place, run.nodes[place.path])
        fan = place.body if isinstance(place.body, Fan) else self._open_fan(place)
        if fan.places or fan.unopened:
            return
        if fan.refused:
            self._endings.cancel(place)
        else:
            paths = (indexed(place.path, index) for index in range(len(run.items[place.path])))
            self._endings.complete(place, Completed([_result_of_item(run, path) for path in paths]))

    def _start(self, place: Place, node: Node) -> bool:
        """Return False if it has failed instead."""
        key = place.vertex.step.for_each or ""
        has_list, items = place.path in self._run.items, self._run.space(place.scope.space).get(key)
        if not has_list and type(items) is not list:
            problem = f"Step {place.path!r} needs a list in state[{key!r}] for its for_each."
            self._endings.fail_invalid(place, ValidationError(problem))
            return False
        change = self._board.starting(place, node)
        if not has_list:
            change.fix_items, change.detail = key, {"items": len(items or ())}
        self._board.ledger.add(change)
        return True

    def _open_fan(self, place: Place) -> Fan:
        fan = place.body = Fan(place, Capacity(place.vertex.step.max_concurrency))
        fan.capacity.fan = fan
        nodes = self._run.nodes
        for index in range(len(self._run.items[place.path])):
            node = nodes.get(indexed(place.path, index), PENDING)
            if node.status == "pending" and not node.attempt:
                fan.unopened.append(index)
            elif node.status != "completed" or node.waits:
                fan.failures += node.status == "failed"
                self._board.agenda.append(fan.open_item(index))
        self._board.slots.offer(fan.capacity)
        return fan


def _result_of_item(run: Run, path: str) -> JsonValue:
    if path in run.outputs or not (failure := run.nodes[path].failure):
        return run.outputs.get(path)
    return {"error": failure.message, "step": path}
