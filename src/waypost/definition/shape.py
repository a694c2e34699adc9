"""A definition without its code: what the digest covers, and what tools draw."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from waypost.history.paths import edge_name
from waypost.history.values import JsonObject, as_text


class StepShape(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    output_key: str | None = None
    metadata_key: str | None = None
    history_key: str | None = None
    for_each: str | None = None
    executor_ref: str | None = None
    definition_revision: str | None = None
    gate_before: bool = False
    gate_after: bool = False
    workflow: "Shape | None" = None
    cyclic: bool = False  # It lies on a cycle, so its nodes are those of its visits.
    entry: bool = False  # It is on a cycle, and an entrypoint too.
    orchestrates: bool = False  # It is a workflow function.
    undo: bool = False


class EdgeShape(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    source: str
    target: str
    name: str | None = None
    on_error: bool = False
    definition_revision: str | None = None
    conditional: bool = False  # For drawing. Like all code, it is no part of the digest.
    on_reject: bool = False
    routed: bool = False  # It is an arm of its source's route.
    closes: bool = False  # It closes a cycle. Without such edges, the graph is acyclic.

    @property
    def id(self) -> str:
        return self.name or edge_name(self.source, self.target, on_reject=self.on_reject)


class Shape(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    version: str
    steps: tuple[StepShape, ...]
    edges: tuple[EdgeShape, ...] = ()
    loop: bool = False
    reducers: tuple[str, ...] = ()

    def facts(self, prefix: str = "") -> Iterator[tuple[str, JsonObject]]:
        """Each part that a stored run depends on, by a label that a person would know it by."""
        label = f"the workflow in step {prefix[:-1]!r}" if prefix else "the workflow"
        yield (label, {"name": self.name, "version": self.version, "loop": self.loop, "reducers": self.reducers})
        for step in self.steps:
            settings = msgspec.to_builtins(msgspec.structs.replace(step, workflow=None))
            yield f"step {prefix + step.name!r}", settings
            if step.workflow:
                yield from step.workflow.facts(f"{prefix}{step.name}/")
        for edge in self.edges:
            settings = msgspec.to_builtins(msgspec.structs.replace(edge, conditional=False))
            yield f"edge {prefix + edge.id!r}", settings


def differences(old: Shape, new: Shape) -> list[str]:
    """How `new` differs from `old`, a phrase each."""
    before, after = dict(old.facts()), dict(new.facts())
    found = [f"{label} was removed" for label in before if label not in after]
    found += [f"{label} was added" for label in after if label not in before]
    for label, settings in after.items():
        was = before.get(label, settings)
        found += [
            f"{label} changed its {key} from {as_text(was.get(key))} to {as_text(settings.get(key))}"
            for key in was | settings
            if was.get(key) != settings.get(key)
        ]
    return found
