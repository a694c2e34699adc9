"""A definition as a Mermaid flowchart."""

import re
from collections.abc import Iterator

from waypost.definition.shape import Shape


def to_mermaid(shape: Shape) -> str:
    return "\n".join(["flowchart TD", *_lines(shape, "s", "    ")]) + "\n"


def _lines(shape: Shape, prefix: str, indent: str) -> Iterator[str]:
    entries, exits, gates = {}, {}, {}
    for number, step in enumerate(shape.steps):
        box = entries[step.name] = exits[step.name] = f"{prefix}{number}"
        label = _quoted(f"{step.name} (for each of {step.for_each})" if step.for_each else step.name)
        if step.workflow:
            yield f"{indent}subgraph {box}[{label}]"
            yield from _lines(step.workflow, f"{box}_", indent + "    ")
            yield f"{indent}end"
        else:
            yield f"{indent}{box}[[{label}]]" if step.for_each else f"{indent}{box}[{label}]"
        if step.gate_before:
            entries[step.name] = f"{box}before"
            yield f'{indent}{box}before{{{{"approval"}}}} --> {box}'
        if step.gate_after:
            exits[step.name] = f"{box}after"
            yield f'{indent}{box} --> {box}after{{{{"approval"}}}}'
        gates[step.name] = [each for each in (entries[step.name], exits[step.name]) if each != box]
        if step.entry:  # Edges lead to it, so nothing else shows that the graph begins here.
            yield f'{indent}{box}start(("start")) --> {entries[step.name]}'
    for edge in shape.edges:
        kind = "on error" if edge.on_error else "on reject" if edge.on_reject else "if" if edge.conditional else ""
        label, arrow = edge.name or kind, "-.->" if kind or edge.routed else "-->"
        starts = gates[edge.source] if edge.on_reject else []  # A refusal leads on from each of the step's gates.
        for start in starts or [exits[edge.source]]:
            yield f"{indent}{start} {arrow}{f'|{_quoted(label)}|' if label else ''} {entries[edge.target]}"
    if shape.loop:
        yield f'{indent}{exits[shape.steps[-1].name]} -.->|"again"| {entries[shape.steps[0].name]}'


def _quoted(text: str) -> str:
    """Entity codes keep a name from being read as Mermaid, Markdown or HTML."""
    return '"' + re.sub(r"[^\w .,()-]", lambda found: f"#{ord(found[0])};", text) + '"'
