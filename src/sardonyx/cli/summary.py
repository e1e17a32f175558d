"""A value in a few words."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from sardonyx.ir import dtypes
from sardonyx.ir.types import type_of

_SHOWN = 6


class Summary(NamedTuple):
    """The statistics are those of the finite elements; `values` counts the others."""

    type: str
    min: str = ""
    mean: str = ""
    max: str = ""
    values: str = ""


def summarise(value: Any) -> Summary:
    if value is None:
        return Summary("empty optional")
    described = str(type_of(value))
    if not isinstance(value, np.ndarray):
        return Summary(described, values=f"length {len(value)}")
    head = " ".join(map(_spell, value.flat[:_SHOWN].tolist())) + " ..." * (value.size > _SHOWN)
    if value.dtype.kind in "cO":
        return Summary(described, values=head)
    numbers = dtypes.widen(value) if dtypes.is_float(value.dtype) else value
    counts = {"NaN": np.isnan(numbers).sum(), "infinite": np.isinf(numbers).sum()}
    head += "".join(f" ({count} {kind})" for kind, count in counts.items() if count)
    finite = numbers[np.isfinite(numbers)]
    if not finite.size:
        return Summary(described, values=head)
    least, mean, most = finite.min().item(), float(finite.mean(dtype=np.float64)), finite.max().item()
    return Summary(described, _spell(least), _spell(mean), _spell(most), head)


def _spell(element: Any) -> str:
    return f"{element:.6g}" if isinstance(element, float | complex) else f"{element!r:.40}"
