from dataclasses import dataclass

from waypost import Context, WorkflowStep, task


@dataclass
class Receipt:
    cents: int


@task
async def charge(cents: int, *, card: str) -> Receipt:
    return Receipt(cents)


async def refund(receipt: Receipt, cents: int, *, card: str) -> None: ...


def plain_refund(receipt: Receipt | None, cents: int, *, card: str) -> bool:
    return True


async def wrong_result(receipt: str, cents: int, *, card: str) -> None: ...


async def too_few(receipt: Receipt, cents: int) -> None: ...


def release(ctx: Context, output: str) -> None: ...


def without_output(ctx: Context) -> None: ...


def main() -> None:
    charge.undo(refund)
    kept: bool = charge.undo(plain_refund)(Receipt(1), 1, card="visa")
    print(kept)
    charge.undo(wrong_result)  # wrong
    charge.undo(too_few)  # wrong
    WorkflowStep("reserve", print, undo=release)
    WorkflowStep("reserve", print, undo=without_output)  # wrong
