"""What a pass through a step does for its calls that have an undo: it sees them through, and disowns the unwanted."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from msgspec.structs import replace

from waypost.history.calls import Records
from waypost.history.paths import made_within
from waypost.history.records import Mark, Record
from waypost.history.undos import Undo

_IN_DOUBT = "_waypost_in_doubt"


class Shielded(Protocol):
    """A call with an undo, from its start until its attempts are over."""

    is_left: bool  # Its caller has let go of it.
    over: "asyncio.Future[None]"

    def cut_off(self) -> None: ...


class Shield:
    """Calls with an undo outlive whoever made them. So it is the pass as a whole that waits for them."""

    def __init__(self) -> None:
        self.calls: dict[str, Shielded] = {}
        self.covers_step = False  # The step has an undo itself, and so runs to its end.
        self.orphans: dict[str, Undo] = {}  # A dead owner had begun them, and this pass has not taken them up.
        self.adopt: Callable[[], asyncio.Task[None]] | None = None  # Starts finishing the `unwanted_orphans`.
        self._adopting: asyncio.Task[None] | None = None
        self.is_halted = False  # The step has been cancelled, and lasts only for these calls.
        self.is_remote = False  # The step runs on an engine, from where it cannot be halted.
        self.objection: str | None = None  # Why the step may make no such call.
        self.tasks: dict[str, Any] = {}  # By name, the tasks with an undo that its step has been seen to call.
        self.on_over: Callable[[], None] | None = None

    @property
    def has_left_calls(self) -> bool:
        return self._is_adopting or any(call.is_left for call in self.calls.values())

    @property
    def _is_adopting(self) -> bool:
        return self._adopting is not None and not self._adopting.done()

    def unwanted_orphans(self) -> list[Undo]:
        """The code will not ask for one that it has given up, nor for any once the step has been cancelled."""
        return [undo for undo in self.orphans.values() if undo.due or self.is_halted]

    async def outlast(self, within: str = "") -> None:
        """Wait for those that were left to finish, in one call or in all the step."""
        if self._adopting:
            await asyncio.shield(self._adopting)
        while left := [
            call.over for name, call in self.calls.items() if call.is_left and (not within or made_within(name, within))
        ]:
            await asyncio.wait(left)

    async def finish_orphans(self) -> None:
        self._start_adopting()
        await self.outlast()

    def _start_adopting(self) -> None:
        if self.adopt and not self._is_adopting and self.unwanted_orphans():
            self._adopting = self.adopt()
            self._adopting.add_done_callback(lambda _: self.on_over and self.on_over())

    def release(self, name: str, call: Shielded) -> None:
        if self.calls.get(name) is call:
            del self.calls[name]
            call.over.set_result(None)
            if self.on_over:
                self.on_over()

    def disowning(self, name: str, record: Record | None, made_in: Callable[[str], Records]) -> list[Mark]:
        """The marks that have a call undone, or else the calls inside it. It has failed, or nobody has its result."""
        if record is None:
            return []
        if name in self.orphans:
            self.orphans[name] = replace(self.orphans[name], due=True)
            self._start_adopting()
        marks = []
        will_finish = (name in self.calls or name in self.orphans) if record.open else not record.failure
        if not (record.has_undo and will_finish):
            marks = [mark for inner, each in made_in(name).items() for mark in self.disowning(inner, each, made_in)]
        return [*marks, Mark(name, undone=True)] if marks or record.has_undo else []

    def cut_off(self) -> None:
        self.on_over = self.adopt = None
        if self._adopting:
            self._adopting.cancel()
        for call in list(self.calls.values()):
            call.cut_off()


@contextlib.contextmanager
def storing_result() -> Iterator[None]:
    """The work is done by now. If its result cannot be stored, it fails, yet may need undoing."""
    try:
        yield
    except Exception as error:
        vars(error)[_IN_DOUBT] = True
        raise


def has_lost_result(error: BaseException) -> bool:
    """It is true once, for the work itself, and not for what fails with it."""
    return bool(vars(error).pop(_IN_DOUBT, False))
