"""A bar chart in SVG: a panel for each workload, each on a linear scale of its own."""

from html import escape

from benchmarks.report import number

PANEL_WIDTH, PANEL_HEIGHT, COLUMNS = 400, 140, 2
NAME_WIDTH, LONGEST_BAR, LINE = 100, 210, 22


def bars(times, ours):
    """`times` has milliseconds by title, and then by contestant."""
    width, height = COLUMNS * PANEL_WIDTH, -(-len(times) // COLUMNS) * PANEL_HEIGHT
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" rx="6" fill="white"/>',
    ]
    for index, (title, values) in enumerate(times.items()):
        row, column = divmod(index, COLUMNS)
        lines.append(f'<g transform="translate({column * PANEL_WIDTH} {row * PANEL_HEIGHT})">')
        lines += [f'<text x="20" y="28" font-weight="600">{escape(title)}</text>', *panel(values, ours), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def panel(values, ours):
    for place, (name, value) in enumerate(sorted(values.items(), key=lambda item: item[1])):
        y, length = 52 + place * LINE, max(1, round(LONGEST_BAR * value / max(values.values())))
        colour = "#0969da" if name == ours else "#afb8c1"
        yield (
            f'<text x="20" y="{y}">{escape(name)}</text>'
            f'<rect x="{NAME_WIDTH}" y="{y - 12}" width="{length}" height="15" fill="{colour}"/>'
            f'<text x="{NAME_WIDTH + length + 6}" y="{y}">{number(value)} ms</text>'
        )
