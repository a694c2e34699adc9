"""The trials whose figures are published."""

from collections.abc import Collection
from typing import NamedTuple

from benchmarks.harness import DISK, FLOOR, MEMORY

REPEATS, SECONDS = 5, 1

SQLITE, POSTGRES, BOTH = ["sqlite"], ["postgres"], ["sqlite", "postgres"]


class Choice(NamedTuple):
    sizes: Collection[int] = ()  # By default the workload's first,
    stores: Collection[str] = ()  # and its first store.
    without: Collection[str] = ()  # Contestants.
    slow: Collection[str] = ()  # Contestants that enter only at the workload's first size.
    shows: Collection[str] = ()  # Disk and memory are on the page only where they say something.
    repeats: int = REPEATS


CHOICES = {
    "chain": Choice([100, 1_000], BOTH, shows=[DISK]),
    "plain-chain": Choice([1_000], BOTH, without=["langgraph"]),  # DBOS is the quicker peer here.
    "typed-chain": Choice([1_000]),
    # Without deltas, LangGraph writes a gigabyte here, and takes seconds for the large state.
    "conversation": Choice([1_000], without=["langgraph"], shows=[DISK]),
    "large-state": Choice(stores=BOTH, without=["langgraph"]),
    "fan-out": Choice(stores=BOTH),
    "concurrent": Choice(stores=BOTH, shows=[MEMORY]),
    "hops-3": Choice(stores=BOTH, without=[FLOOR], shows=[DISK]),
    "hops-50": Choice(stores=BOTH, without=[FLOOR, "langgraph", "waypost-choose"], shows=[DISK]),
    "calls": Choice([100, 1_000], BOTH),
    "gather": Choice(stores=BOTH),
    "continue": Choice([1_000, 10_000], BOTH, slow=["langgraph"]),
    "tool-loop": Choice(stores=BOTH, shows=[DISK]),
    "children": Choice([1_000], BOTH),
    "queued": Choice(stores=BOTH),
    "enqueue": Choice(stores=POSTGRES),
    "answer": Choice(stores=POSTGRES),
    "takeover": Choice(stores=POSTGRES, repeats=1),
    "backlog": Choice([100_000], POSTGRES, repeats=1),
    "mixed": Choice(stores=POSTGRES),
    "requests": Choice(stores=POSTGRES),
    "tokens": Choice(stores=POSTGRES),
    "overtake": Choice([1_000, 100_000], POSTGRES),
    "overtake-limit": Choice(stores=POSTGRES),
    "shares": Choice([1_000], POSTGRES),
    **{f"tool-calls-{library}": Choice(repeats=2) for library in ("pydantic-ai", "openai-agents", "langchain")},
    **{name: Choice(without=["waypost-encrypted"]) for name in ("prose", "prose-thread")},
    "old-thread": Choice([100, 5_000], BOTH),
    "old-loop": Choice([200, 20_000], BOTH),
    "old-cycle": Choice([200, 20_000]),
    "old-function": Choice([100, 2_000], BOTH),
    "many-gates": Choice([200, 10_000], BOTH),
    "checkpoints": Choice([400, 4_000]),
    "prune": Choice(stores=BOTH, without=["waypost-idle"]),
    "framework-passed": Choice(shows=[DISK]),
    "inspect-runs": Choice([100_000], repeats=1),
    "inspect-chain": Choice([10_000], repeats=1),
    "inspect-calls": Choice([10_000], repeats=1),
}

# These add little to the page. They are published only when they are named.
LEFT_OUT = {
    *("whole-list", "out-of-phase", "for-each", "framework-state", "inspect-map"),
    *("chat-openai-agents", "chat-langchain"),
}


def choice_for(trial):
    return CHOICES.get(trial.workload, Choice())


def is_chosen(trial):
    choice, workload = choice_for(trial), trial.definition
    return (
        trial.size in (choice.sizes or workload.sizes[:1])
        and trial.store in (choice.stores or workload.stores[:1])
        and trial.contestant not in choice.without
        and (trial.contestant not in choice.slow or trial.size == workload.sizes[0])
    )
