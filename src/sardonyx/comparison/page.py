"""A report as one HTML file that needs nothing else. Every text from a model is escaped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from string import Template

from sardonyx.comparison.report import Report, Row

_WIDTH, _HEIGHT, _LEFT, _MARGIN = 1100, 280, 70, 24
#: Next to a mask of -3e38 any error is tiny. Such points lie on the lowest line, and do not squeeze the others.
_SMALLEST_POWER = -10
_HEADINGS = ("#", "Value", "Node", "Operator", "Type", "Absolute", "Relative", "Cosine", "Bad elements", "Status")


def render(report: Report, title: str) -> str:
    verdict, *reasons = report.summary()
    return Template(files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        title=_text(title),
        outcome="agree" if report.agree else "differ",
        verdict=_text(verdict),
        reasons="".join(f"<li>{_text(line)}</li>" for line in reasons),
        outputs=_table(report.outputs, "output"),
        plot=_plot(report.values),
        values=_table(report.values, "value"),
    )


def _text(text: str) -> str:
    return escape("".join(each if each.isprintable() else ascii(each)[1:-1] for each in text))


def _table(rows: Sequence[Row], kind: str) -> str:
    if not rows:
        return "<p>There are none that both sides computed.</p>"
    head = "".join(f'<th scope="col"><button>{heading}</button></th>' for heading in _HEADINGS)
    body = "\n".join(_row(index, row, kind) for index, row in enumerate(rows))
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table></div>'


def _row(index: int, row: Row, kind: str) -> str:
    def number(value: float, text: str) -> str:
        return f'<td data-number="{min(value, 1e308)}">{text}</td>'

    difference = row.difference
    cells = [
        number(index, str(index)),
        *(f'<td class="name">{_text(each)}</td>' for each in (row.name, row.node)),
        *(f"<td>{_text(each)}</td>" for each in (row.op_type, row.type)),
        *(number(each, f"{each:.2g}") for each in (difference.absolute, difference.relative, difference.cosine)),
        number(difference.bad, str(difference.bad)),
        f'<td class="status" title="{_text(str(difference))}">{row.status}</td>',
    ]
    return f'<tr id="{kind}-{index}" class="{row.status}">{"".join(cells)}</tr>'


def _plot(rows: Sequence[Row]) -> str:
    """Relative error by position in the graph, on a logarithmic scale with lines of its own for 0 and infinity."""
    errors = [_plotted(row) for row in rows]
    powers = [math.log10(error) for error in errors if 0 < error < math.inf]
    high = math.floor(max(powers, default=-7)) + 1
    low = max(math.floor(min(powers, default=-8)), min(high - 4, _SMALLEST_POWER))
    step = math.ceil((high - low) / 8)
    ticks = {low - step: "0", **{power: f"1e{power}" for power in range(low, high + step, step)}}
    if math.inf in errors:
        ticks[max(ticks) + step] = "NaN, inf"
    bottom, top = min(ticks), max(ticks)

    def x(index: int) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _MARGIN) * (index + 0.5) / len(rows), 1)

    def y(power: float) -> float:
        return round(_MARGIN / 2 + (_HEIGHT - 2 * _MARGIN) * (top - min(power, top)) / (top - bottom), 1)

    parts = [
        f'<line x1="{_LEFT}" x2="{_WIDTH - _MARGIN}" y1="{y(power)}" y2="{y(power)}"/>'
        f'<text x="{_LEFT - 8}" y="{y(power) + 4}" text-anchor="end">{label}</text>'
        for power, label in ticks.items()
    ]
    for index in range(0, len(rows), 10 ** int(math.log10(max(len(rows) / 2, 1)))):
        parts.append(f'<text x="{x(index)}" y="{_HEIGHT - 12}" text-anchor="middle">{index}</text>')
    for index in sorted(range(len(rows)), key=lambda index: rows[index].status == "fault"):  # Faults lie on top.
        row, error = rows[index], errors[index]
        parts.append(
            f'<a href="#value-{index}" tabindex="-1"><circle class="{row.status}" cx="{x(index)}" '
            f'cy="{y(max(math.log10(error), low) if error else bottom)}" r="{6 if row.status == "fault" else 3}">'
            f"<title>{_text(f'{row.name} ({row.op_type}): {error:.2g}')}</title></circle></a>"
        )
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error along the graph">{"".join(parts)}</svg>'


def _plotted(row: Row) -> float:
    """The errors leave out elements that are not finite, but a NaN on one side only must not look like agreement."""
    return math.inf if row.non_finite[0] != row.non_finite[1] else row.difference.relative
