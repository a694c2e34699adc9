"""What a thread's failed and cancelled turns add to its conversations.

Such a turn leaves no state to its thread, and may have been stopped by a client that has none of the code. So it is
the next turn that, as it joins the thread, reads the messages out of that run, and closes them. So it does
with the tool calls of an agent whose failure or refusal was handled, in a turn that then completed.
"""

import importlib
from collections.abc import Collection, Iterator

from waypost.definition import template
from waypost.definition.agents import library_of
from waypost.definition.plan import Plan
from waypost.definition.steps import WorkflowStep
from waypost.errors import ValidationError, WorkflowConflictError
from waypost.history import paths
from waypost.history.run import Run
from waypost.history.undos import each_undo
from waypost.history.values import JsonObject, JsonValue
from waypost.stores.recent import Heritage
from waypost.stores.runs import Journal

_STOPPED = "[This turn was stopped before it was finished.]"
_UNDONE = "[This turn was stopped before it was finished, and those of its calls that have an undo were taken back.]"
_PARTLY_UNDONE = "[Of this turn's work, only the following was taken back: {}.]"


async def histories_after_stops(journal: Journal, run: Run, plan: Plan, left: Heritage | None) -> JsonObject:
    """By key, the histories that the run starts from in place of the inherited ones."""
    steps = dict(_steps_with_history(plan))
    if not steps:
        return {}
    stopped: list[Run] = []
    for run_id in await journal.stopped_turns(run.header):
        stopped.insert(0, await journal.load(run_id))
        if stopped[0].joined_thread:  # Then it began with what the earlier ones had added.
            break
    else:
        if left and left.has_leftovers:
            stopped.insert(0, await journal.load(left.run_id))
    histories = {}
    for key in {step.history_key for step in steps.values() if step.history_key} - run.state.keys():
        own = {path: step for path, step in steps.items() if step.history_key == key}
        history = left.state.get(key, []) if left else []
        for turn in stopped:
            history = turn.state.get(key, history)
            if isinstance(history, list):
                history = [*history, *_unsaved(turn, key, own)]
        if stopped and history and isinstance(history, list):
            histories[key] = history
    return histories


async def check_is_last_turn(journal: Journal, failed: Run, plan: Plan) -> None:
    """A retry goes on from the failed turn's own history, which has nothing of any later turn."""
    stopped = await journal.stopped_turns(failed.header) if any(_steps_with_history(plan)) else []
    if stopped and stopped[0] != failed.run_id:
        raise WorkflowConflictError(
            f"Thread {failed.header.thread_id!r} has moved on with run {stopped[0]}, whose messages a retry of "
            f"{failed.run_id} would lose. Start a new run on the thread.",
            run_id=stopped[0],
        )


def _steps_with_history(plan: Plan, prefix: str = "") -> Iterator[tuple[str, WorkflowStep]]:
    """An item has a state of its own, which no turn inherits."""
    for name, vertex in plan.vertices.items():
        if vertex.step.history_key:
            yield prefix + name, vertex.step
        elif vertex.plan and not vertex.step.for_each:
            yield from _steps_with_history(vertex.plan, paths.prefix_of(prefix + name))


def _unsaved(turn: Run, key: str, steps: dict[str, WorkflowStep]) -> list[JsonValue]:
    """The messages of the steps that had begun and not completed. If none had even begun, the user's."""
    begun = {path: node for path, node in turn.nodes.items() if node.attempt and paths.static(path) in steps}
    messages: list[JsonValue] = []
    for path, node in begun.items():
        if node.status != "completed" and (path in turn.views or path in turn.records):
            step = steps[paths.static(path)]
            given = _input_of(turn, path, step)
            said = _messages(step, given, turn, path)
            # A completed turn has dealt with the user's message in its own way, so only tool calls are news.
            if turn.status != "completed" or len(said) > len(_messages(step, given, turn, "")):
                messages += said
    if turn.status != "completed" and not messages and not any(node.status == "completed" for node in begun.values()):
        messages = _messages(next(iter(steps.values())), turn.header.prompt, turn, "")
    # Some providers refuse a user's message that follows another, or a tool's result.
    closing = _undone(turn, begun) or (_STOPPED if messages else None)
    return [*messages, {"role": "assistant", "content": closing}] if closing else []


def _undone(turn: Run, begun: Collection[str]) -> str | None:
    """What the model must know of the undos of these steps, and of the workflows around them."""
    holders = {holder for path in begun for holder in (path, *paths.around(path))}
    work = [(path, undo) for path, _, undo in each_undo(turn.undos) if path in holders]
    undone = [undo.describe(path) for path, undo in work if undo.state == "undone"]
    if not undone:
        return None
    is_whole = len(undone) == len(work) and turn.status != "completed"
    return _UNDONE if is_whole else _PARTLY_UNDONE.format(", ".join(undone))


def _messages(step: WorkflowStep, given: JsonValue, turn: Run, path: str) -> list[JsonValue]:
    if library := library_of(step.agent):
        stopped_turn = importlib.import_module(library.integration).stopped_turn
        try:
            return list(stopped_turn(given, turn.records.get(path, {})))
        except LookupError:  # The step was another library's agent then. That must not stop the thread for good.
            return list(stopped_turn(given, {}))
    return [] if given is None else [{"role": "user", "content": given}]


def _input_of(turn: Run, path: str, step: WorkflowStep) -> JsonValue:
    if step.input_template is not None:
        try:
            return template.render(step.input_template, turn.views.get(path, turn.state))
        except ValidationError:  # That may be why it failed, or the template has been edited since.
            return turn.header.prompt
    outer = (turn.nodes[each].input for each in reversed(list(paths.around(path))) if each in turn.nodes)
    return next((each for each in (step.prompt, *outer) if each is not None), turn.header.prompt)
