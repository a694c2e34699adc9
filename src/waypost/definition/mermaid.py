"""A definition as a Mermaid flowchart."""

import re
from collections.abc import Iterator

from waypost.definition.shape import Shape


def to_mermaid(shape: Shape) -> str:
    return "\n".join(["flowchart TD", *_lines(shape, "s", "    ")]) + "\n"


def _lines(shape: Shape, prefix: str, indent: str) -> Iterator[str]:
    entries, exits = {}, {}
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
    for edge in shape.edges:
        label = edge.name or ("on error" if edge.on_error else "if" if edge.conditional else "")
        arrow = "-.->" if edge.on_error or edge.conditional else "-->"
        yield f"{indent}{exits[edge.source]} {arrow}{f'|{_quoted(label)}|' if label else ''} {entries[edge.target]}"
    if shape.loop:
        yield f'{indent}{exits[shape.steps[-1].name]} -.->|"again"| {entries[shape.steps[0].name]}'


def _quoted(text: str) -> str:
    """Entity codes keep a name from being read as Mermaid, Markdown or HTML."""
    return '"' + re.sub(r"[^\w .,()-]", lambda found: f"#{ord(found[0])};", text) + '"'
