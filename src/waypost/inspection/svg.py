"""A definition as an SVG picture."""

import html
from collections.abc import Iterator, Mapping

from waypost.definition.shape import Shape
from waypost.history.paths import is_indexed, static
from waypost.inspection.diagram import GATE_GAP, Box, Line, layout
from waypost.inspection.labels import columns, note, shortened
from waypost.inspection.layers import Point

# The outline and the fill of a box.
_COLOURS = {
    "running": ("#2563eb", "#eff6ff"),
    "completed": ("#15803d", "#f0fdf4"),
    "failed": ("#dc2626", "#fef2f2"),
    "suspended": ("#b45309", "#fffbeb"),
    "cancelled": ("#6b7280", "#e5e7eb"),
    "skipped": ("#d1d5db", "#f9fafb"),
}
_PLAIN = ("#9ca3af", "#ffffff")


def to_svg(shape: Shape, statuses: Mapping[str, str] | None = None) -> str:
    """`statuses` colours the steps, by their paths in a run. Of a step's laps or items, the last one given shows."""
    diagram = layout(shape)
    shown = {static(path): status for path, status in (statuses or {}).items() if not is_indexed(path)}
    size = f'width="{diagram.width}" height="{diagram.height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {diagram.width} {diagram.height}" '
            'font-family="system-ui, sans-serif" font-size="13" text-anchor="middle">',
            f"<title>{html.escape(shortened(shape.name))}</title>",
            '<marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="5" markerHeight="5" orient="auto">'
            '<path d="M0 0L8 4L0 8z" fill="#6b7280"/></marker>',
            f'<rect {size} fill="#ffffff"/>',
            *(part for box in diagram.boxes for part in _svg_box(box, shown.get(box.path, ""))),
            *(part for line in diagram.lines for part in _svg_line(line)),
            "</svg>\n",
        ]
    )


def _svg_box(box: Box, status: str) -> Iterator[str]:
    middle, gate = box.x + box.width / 2, box.kind in ("before", "after")
    stroke, fill = _COLOURS["suspended"] if gate else _COLOURS.get(status, _PLAIN)
    yield (
        f'<rect x="{box.x}" y="{box.y}" width="{box.width}" height="{box.height}" rx="{12 if gate else 8}" '
        f'stroke="{stroke}" fill="{"none" if box.kind == "group" else fill}"/>'
    )
    if gate:
        top = box.y + box.height if box.kind == "before" else box.y - GATE_GAP
        yield f'<path d="M{middle:g} {top}v{GATE_GAP}" stroke="#6b7280" stroke-width="1.5"/>'
        yield _svg_text(box.label, (middle, box.y + 16), small=True)
        return
    remark = ", ".join(filter(None, [note(box.each, box.loop), status]))
    yield _svg_text(box.label, (middle, box.y + (20 if remark else 27)))
    if remark:
        yield _svg_text(remark, (middle, box.y + 36), small=True)


def _svg_line(line: Line) -> Iterator[str]:
    dashes = ' stroke-dasharray="5 4"' if line.dashed else ""
    yield f'<path d="{line.curve}" fill="none" stroke="#6b7280" stroke-width="1.5" marker-end="url(#arrow)"{dashes}/>'
    if line.label and line.label_at:
        (x, y), width = line.label_at, columns(line.label) * 6.5 + 8
        yield f'<rect x="{x - width / 2:g}" y="{y - 8}" width="{width:g}" height="16" fill="#ffffff"/>'
        yield _svg_text(line.label, (x, y + 4), small=True)


def _svg_text(text: str, at: Point, *, small: bool = False) -> str:
    style = 'font-size="11" fill="#4b5563"' if small else 'font-weight="600" fill="#111827"'
    return f'<text x="{at[0]:.0f}" y="{at[1]:.0f}" {style}>{html.escape(text)}</text>'
