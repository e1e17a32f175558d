"""Checking an inferred type against the value that a run gave."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from sardonyx.ir import algebra
from sardonyx.ir.dims import Dim
from sardonyx.ir.types import UNKNOWN, MapType, OptionalType, SequenceType, ValueType


def describes(inferred: ValueType, value: Any, sizes: dict[str, int]) -> bool:
    """Whether nothing that `inferred` claims is contradicted by `value`. Fresh symbols are entered in `sizes`."""
    match inferred:
        case OptionalType(content):
            return value is None or describes(content, value, sizes)
        case SequenceType(item, items):
            if not (isinstance(value, list) and all(describes(item, each, dict(sizes)) for each in value)):
                return False
            pairs = zip(items or (), value, strict=False)
            return items is None or (len(items) == len(value) and all(describes(*pair, sizes) for pair in pairs))
        case MapType():
            return isinstance(value, dict)
    if inferred == UNKNOWN:
        return True
    return (
        isinstance(value, np.ndarray)
        and (inferred.dtype is None or inferred.dtype == value.dtype)
        and (inferred.shape is None or _evaluate_to(inferred.shape, value.shape, sizes))
        and (not inferred.is_symbolic or _evaluate_to(inferred.elements(), value.ravel().tolist(), sizes))
    )


def _evaluate_to(claimed: Iterable[Dim], actual: Iterable[int], sizes: dict[str, int]) -> bool:
    claimed, actual = list(claimed), list(actual)
    for dim, size in zip(claimed, actual, strict=False):
        if isinstance(dim, algebra.Expression) and isinstance(dim.atom, algebra.Symbol):
            sizes.setdefault(dim.atom.text, size)
        if all(symbol.text in sizes for symbol in algebra.symbols(dim)) and algebra.evaluate(dim, sizes) != size:
            return False
    return len(claimed) == len(actual)
