"""A picture of the loss over the epochs, as SVG."""

from __future__ import annotations

import math
from pathlib import Path

from sardonyx.formats.atomic import write_file
from sardonyx.training.state import History

_WIDTH, _HEIGHT = 640, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 620, 40, 350


def write_curve(path: Path, history: History) -> None:
    epochs = len(history.loss)
    series = {"training": (history.loss, "#b5432e"), "validation": (history.validation_loss, "#1f4e79")}
    losses = [loss for values, _ in series.values() for loss in values if math.isfinite(loss)]
    levels = _round_steps(min([0, *losses]), max(losses, default=1))

    def x(epoch: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (epoch - 1) / max(epochs - 1, 1), 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (loss - levels[0]) / (levels[-1] - levels[0]), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" '
        f'height="{_HEIGHT}" font-family="sans-serif" font-size="13">',
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_LEFT - 8, _TOP - 18, "loss", "end"),
        _text((_LEFT + _RIGHT) / 2, _BOTTOM + 40, "epoch", "middle"),
    ]
    for level in levels:
        parts.append(f'<path d="M{_LEFT} {y(level)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 8, y(level) + 4, f"{level:.6g}", "end"))
    for epoch in _round_steps(0, max(epochs, 5)):
        if 1 <= epoch <= epochs:
            parts.append(_text(x(epoch), _BOTTOM + 20, f"{epoch:g}", "middle"))
    for index, (label, (values, colour)) in enumerate(series.items()):
        numbered = enumerate(values, epochs - len(values) + 1)
        if points := [(x(epoch), y(loss)) for epoch, loss in numbered if math.isfinite(loss)]:
            line = " ".join(f"{across},{down}" for across, down in points)
            parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
            parts.append(f'<circle cx="{points[-1][0]}" cy="{points[-1][1]}" r="3.5" fill="{colour}"/>')
            parts.append(_text(_RIGHT - 80 * index, _TOP - 18, label, "end", colour))
    write_file(path, "\n".join((*parts, "</svg>\n")).encode())


def _text(x: float, y: float, text: str, anchor: str, colour: str = "#333") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{text}</text>'


def _round_steps(low: float, high: float) -> list[float]:
    """About five round numbers, evenly spaced, that cover the range."""
    high = high if high > low else low + 1
    rough = (high - low) / 5
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * multiple for multiple in (1, 2, 5, 10) if unit * multiple >= rough)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
