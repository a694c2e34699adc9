"""What a step recorded, other than an agent's conversation."""

from msgspec import Struct

from waypost.history.paths import split_number
from waypost.history.records import WorkflowFailure
from waypost.history.usage import WorkflowUsage
from waypost.history.values import JsonValue
from waypost.inspection.conversations import is_in_conversation
from waypost.inspection.story import Story


class Call(Struct, omit_defaults=True):
    """An `attempt` of 0 means that it came with the run, as it does in a retry."""

    record: str
    kind: str
    name: str
    attempt: int
    result: JsonValue = None
    failure: WorkflowFailure | None = None
    refusal: str | None = None
    usage: WorkflowUsage | None = None


def calls_in(story: Story, path: str) -> list[Call]:
    calls = []
    for recorded in story.effects.get(path, ()):
        effect, record = recorded.effect, recorded.effect.record
        kind, _, name = split_number(effect.name)[0].partition(":")
        if kind != "ask" and not is_in_conversation(effect.name):
            calls.append(
                Call(
                    effect.name,
                    kind,
                    name,
                    recorded.attempt,
                    None if record.failure else record.value,
                    record.failure,
                    record.refusal,
                    effect.usage,
                )
            )
    return calls
