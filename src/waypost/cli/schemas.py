"""A question's JSON Schema, read to help a person type the answer. The store checks the answer again."""

from dataclasses import dataclass
from typing import Self

from waypost.cli.terminal import brief
from waypost.history.checkpoint import WorkflowInterrupt
from waypost.history.values import JsonObject, JsonValue
from waypost.inspection.questions import is_boolean


@dataclass(frozen=True)
class Schema:
    """A schema, or a part of one."""

    root: JsonObject
    part: JsonValue
    required: bool = True

    @classmethod
    def of(cls, interrupt: WorkflowInterrupt) -> Self:
        return cls(interrupt.schema or {}, interrupt.schema or {})

    @classmethod
    def of_tool(cls, interrupt: WorkflowInterrupt) -> Self:
        """Of the arguments of the tool call that it asks to approve."""
        return cls(interrupt.tool_schema or {}, interrupt.tool_schema or {})

    @property
    def _rules(self) -> JsonObject:
        if not isinstance(self.part, dict):
            return {}
        referred = self.root.get("$defs", {}).get(self.part.get("$ref", "").removeprefix("#/$defs/"))
        return {**referred, **self.part} if isinstance(referred, dict) else self.part

    @property
    def description(self) -> str:
        return str(self._rules.get("description", ""))

    @property
    def is_boolean(self) -> bool:
        return is_boolean(self._rules)

    @property
    def fields(self) -> dict[str, "Schema"]:
        rules = self._rules
        required = rules.get("required", ())
        return {name: Schema(self.root, each, name in required) for name, each in rules.get("properties", {}).items()}

    def sketch(self, depth: int = 3) -> str:
        """Such as `{"city": string, "speed"?: "fast" | "slow"}`. Empty, if it says nothing of a value's kind."""
        rules = self._rules
        if not depth:
            return "…"
        if "enum" in rules or "const" in rules:
            return " | ".join(map(brief, rules.get("enum") or [rules.get("const")]))
        if fields := self.fields:
            named = (
                f"{brief(name)}{'' if each.required else '?'}: {each.sketch(depth - 1) or 'any'}"
                for name, each in fields.items()
            )
            return f"{{{', '.join(named)}}}"
        if options := rules.get("anyOf") or rules.get("oneOf"):
            return " | ".join(Schema(self.root, each).sketch(depth - 1) or "any" for each in options)
        if item := Schema(self.root, rules["items"]).sketch(depth - 1) if "items" in rules else "":
            return f"[{item}, …]"
        kind = rules.get("type", "")
        return kind if isinstance(kind, str) else " | ".join(kind)

    def fault(self, value: JsonValue) -> str | None:
        """Why the value does not fit."""
        import jsonschema  # Slow to import.
        import referencing

        # With an empty registry, a `$ref` fetches nothing.
        whole = jsonschema.validators.validator_for(self.root)(self.root, registry=referencing.Registry())
        error = jsonschema.exceptions.best_match(whole.evolve(schema=self.part).iter_errors(value))
        return error.message if error else None
