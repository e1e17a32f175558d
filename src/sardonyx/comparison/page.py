"""A report as one HTML file that needs nothing else. Every text from a model is escaped."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from html import escape
from importlib.resources import files
from string import Template

from sardonyx.comparison.layers import QuantizedLayer, percent
from sardonyx.comparison.report import Report, Row

_WIDTH, _HEIGHT, _LEFT, _MARGIN = 1100, 280, 70, 24
#: Next to a mask of -3e38 any error is tiny. Such points lie on the lowest line, and do not squeeze the others.
_SMALLEST_POWER = -10
_LEGEND = (
    "Impact is how far the outputs move when only this layer is quantized. Own error is how far its result moves. "
    "Range error is what rounding the exact result to its calibrated range would cost: where that is most of the own "
    "error, the range is the cause, and otherwise the weights or the rounding of the inputs."
)


def render(report: Report, title: str) -> str:
    verdict, *reasons = report.summary()
    return Template(files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        title=_text(title),
        outcome="agree" if report.agree else "differ",
        verdict=_text(verdict),
        reasons="".join(f"<li>{_text(line)}</li>" for line in reasons),
        outputs=_value_table(report.outputs, "output"),
        layers=_ranking(report),
        plot=_plot(report.values),
        values=_value_table(report.values, "value"),
    )


def _text(text: str) -> str:
    return escape("".join(each if each.isprintable() else ascii(each)[1:-1] for each in text))


def _ranking(report: Report) -> str:
    if not report.layers:
        return ""
    largest = max((layer.impact for layer in report.layers if layer.impact < math.inf), default=0) or 1
    anchors = {row.name: f"value-{index}" for index, row in enumerate(report.values)}

    def cells(rank: int, layer: QuantizedLayer) -> dict[str, str]:
        bar = f'<span class="bar" style="width: {min(layer.impact / largest, 1):.1%}"></span>'
        return {
            "#": _number(rank, str(rank)),
            "Layer": f'<td class="name"><a href="#{anchors[layer.values[0]]}">{_text(layer.name)}</a></td>',
            "Operators": f"<td>{_text(layer.operators)}</td>",
            "Impact": _number(layer.impact, f'<span class="track">{bar}</span><b>{percent(layer.impact)}</b>'),
            **({"On output": _name(layer.output)} if len(layer.impacts) > 1 else {}),
            "Own error": _number(layer.error, percent(layer.error)),
            "Range error": _number(layer.range_error or 0, percent(layer.range_error)),
        }

    rows = [
        (f'class="{"fault" if rank == 1 and report.fault else "differs"}"', cells(rank, layer))
        for rank, layer in enumerate(report.layers, 1)
    ]
    return f'<h2>Where quantization hurts</h2><p class="note">{_LEGEND}</p><div class="ranking">{_table(rows)}</div>'


def _value_table(rows: Sequence[Row], kind: str) -> str:
    if not rows:
        return "<p>There are none that both sides computed.</p>"
    return _table([(f'id="{kind}-{index}" class="{row.status}"', _cells(index, row)) for index, row in enumerate(rows)])


def _cells(index: int, row: Row) -> dict[str, str]:
    difference = row.difference
    errors = {"Absolute": difference.absolute, "Relative": difference.relative, "Cosine": difference.cosine}
    return {
        "#": _number(index, str(index)),
        "Value": _name(row.name),
        **({} if row.counterpart is None else {"Counterpart": _name(row.counterpart)}),
        "Node": _name(row.node),
        "Operator": f"<td>{_text(row.op_type)}</td>",
        "Type": f"<td>{_text(row.type)}</td>",
        **{heading: _number(error, f"{error:.2g}") for heading, error in errors.items()},
        "Bad elements": _number(difference.bad, str(difference.bad)),
        "Status": f'<td class="status" title="{_text(str(difference))}">{row.status}</td>',
    }


def _table(rows: Sequence[tuple[str, Mapping[str, str]]]) -> str:
    """Each row is its attributes, and its cells by heading."""
    head = "".join(
        f'<th scope="col"{" data-number" * cell.startswith("<td data-number")}><button>{heading}</button></th>'
        for heading, cell in rows[0][1].items()
    )
    body = "\n".join(f"<tr {attributes}>{''.join(cells.values())}</tr>" for attributes, cells in rows)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table></div>'


def _name(name: str) -> str:
    return f'<td class="name">{_text(name)}</td>'


def _number(value: float, html: str) -> str:
    return f'<td data-number="{min(value, 1e308)}">{html}</td>'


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
