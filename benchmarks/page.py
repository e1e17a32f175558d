"""Results as Markdown tables and an SVG chart."""

import math
import statistics
from html import escape
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
START, END = "<!-- results: start -->", "<!-- results: end -->"

_LINE, _LABELS, _AXIS, _DOUBLING, _MOST_DOUBLINGS = 18, 230, 500, 52, 4


def markdown(table):
    cells = [row.cells() for row in table.rows]
    engines = [engine for row in table.rows for engine in row.figures]
    columns = list(dict.fromkeys(("workload", *engines, *(column for row in cells for column in row))))
    grid = [columns, *([row.get(column, "") for column in columns] for row in cells)]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    grid.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in grid]
    ratios = [row.ratio for row in table.rows]
    if len(ratios) > 2 and all(ratios) and all(row.unit == "seconds" for row in table.rows):
        lines += ["", f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x."]
    return "\n".join((f"### {table.title}", "", *lines, "", f"`{table.command}` on {table.hardware}.", ""))


def chart(tables):
    """A bar for each ratio, on a logarithmic axis, so that a loss looks as large as the same win."""
    shapes, y = [_text(_AXIS, 20, "← the best peer is ahead · Sardonyx is ahead →", "middle")], 44
    for name, table in tables.items():
        shapes.append(_text(10, y, name, weight="bold"))
        y += _LINE
        for row in table.rows:
            shapes += [_text(_LABELS, y, row.workload, "end"), *_bar(row.ratio, y)]
            y += _LINE
    return "\n".join(
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 780 {y}" font-family="sans-serif" font-size="12">',
            '<title>Sardonyx against the best peer</title><rect width="100%" height="100%" fill="white"/>',
            *shapes,
            f'<path d="M{_AXIS} 30V{y - 10}" stroke="#555"/></svg>\n',
        )
    )


def rewrite(tables, page=PAGE):
    """Replace what stands between the markers of `page`, and the chart beside it."""
    before, rest = page.read_text(encoding="utf-8").split(START)
    image = page.with_suffix(".svg")
    image.write_text(chart(tables), encoding="utf-8")
    versions = "; ".join(dict.fromkeys(table.versions for table in tables.values()))
    parts = (f"![Ratios to the best peer]({image.name})\n", *map(markdown, tables.values()), f"Versions: {versions}.")
    page.write_text("\n".join((before + START, *parts, END + rest.split(END)[1])), encoding="utf-8")


def _bar(ratio, y):
    if not ratio:
        return [_text(_AXIS + 6, y, "no result")]
    length = _DOUBLING * max(-_MOST_DOUBLINGS, min(math.log2(ratio), _MOST_DOUBLINGS))
    color, gap, anchor = ("#2b7bba", 6, "start") if ratio >= 1 else ("#c8502d", -6, "end")
    return [
        f'<path d="M{_AXIS} {y - 4}h{length:.0f}" stroke="{color}" stroke-width="12"/>',
        _text(round(_AXIS + length + gap), y, f"{ratio:.2f}x", anchor),
    ]


def _text(x, y, words, anchor="start", weight="normal"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-weight="{weight}">{escape(words)}</text>'
