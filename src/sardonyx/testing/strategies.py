"""Hypothesis strategies for the inputs of operators, and for devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from sardonyx.backends import NAMES
from sardonyx.ir.dtypes import Array, DType, is_float

try:
    from hypothesis import strategies
    from hypothesis.extra import numpy as arrays
except ImportError as error:
    raise ImportError("the strategies need an extra: pip install 'sardonyx[testing]'") from error

Shape: TypeAlias = tuple[int, ...]
Strategy = strategies.SearchStrategy

_DTYPES: dict[str, list[Any]] = {
    "float": [np.float32, np.float64],
    "narrow": [np.float16, ml_dtypes.bfloat16],
    "signed": [np.int64, np.int32, np.int16, np.int8],
    "unsigned": [np.uint8, np.uint16, np.uint32, np.uint64],
    "bool": [np.bool_],
}


def devices() -> Strategy[str]:
    """One of Sardonyx's devices."""
    return strategies.sampled_from(NAMES)


def device_lists() -> Strategy[list[str]]:
    """All devices, in any order: an argument for `assert_device_checks`."""
    return strategies.permutations(NAMES)


def dtypes(*kinds: str) -> Strategy[DType]:
    """Element types of some `kinds`: "float", "narrow" (16-bit floats), "signed", "unsigned", "bool"; or of all."""
    return strategies.sampled_from([np.dtype(each) for kind in kinds or _DTYPES for each in _DTYPES[kind]])


def shapes(min_dims: int = 1, max_dims: int = 4, min_side: int = 1, max_side: int = 5) -> Strategy[Shape]:
    return arrays.array_shapes(min_dims=min_dims, max_dims=max_dims, min_side=min_side, max_side=max_side)


def broadcastable_shapes(
    count: int, max_dims: int = 4, min_side: int = 1, max_side: int = 5
) -> Strategy[Sequence[Shape]]:
    """`count` shapes that broadcast together."""
    drawn = arrays.mutually_broadcastable_shapes(
        num_shapes=count, max_dims=max_dims, min_side=min_side, max_side=max_side
    )
    return drawn.map(lambda each: each.input_shapes)


def tensor(
    dtype: DTypeLike | Strategy[DType] = np.float32,
    shape: Shape | Strategy[Shape] | None = None,
    elements: Strategy[Any] | None = None,
) -> Strategy[Array]:
    """By default floats lie in [-1, 1], and integers in [-100, 100] as far as their type allows."""
    return tensors(1, dtype, shape, elements).map(lambda each: each[0])


def tensors(
    count: int,
    dtype: DTypeLike | Strategy[DType] = np.float32,
    shape: Shape | Strategy[Shape] | None = None,
    elements: Strategy[Any] | None = None,
) -> Strategy[list[Array]]:
    """`count` tensors of one type and one shape."""
    one_shape = shapes() if shape is None else _as_strategy(shape)
    return _tensors(dtype, one_shape.map(lambda each: [each] * count), elements)


def broadcastable_tensors(
    count: int, dtype: DTypeLike | Strategy[DType] = np.float32, elements: Strategy[Any] | None = None
) -> Strategy[list[Array]]:
    """`count` tensors of one type, whose shapes broadcast together."""
    return _tensors(dtype, broadcastable_shapes(count), elements)


@strategies.composite
def _tensors(
    draw: strategies.DrawFn, dtype: Any, each_shape: Strategy[Sequence[Shape]], elements: Strategy[Any] | None
) -> list[Array]:
    chosen = np.dtype(draw(_as_strategy(dtype)))
    if elements is None and is_float(chosen):
        elements = strategies.floats(-1, 1, width=32, allow_subnormal=False)
    elif elements is None and chosen.kind in "iu":
        elements = strategies.integers(-100 if chosen.kind == "i" else 0, 100)
    # Floats are drawn wide and then rounded: Hypothesis refuses an element that its array cannot hold exactly.
    drawn_as = np.dtype(np.float64) if is_float(chosen) else chosen
    return [draw(arrays.arrays(drawn_as, shape, elements=elements)).astype(chosen) for shape in draw(each_shape)]


def _as_strategy(value: Any) -> Strategy[Any]:
    return value if isinstance(value, Strategy) else strategies.just(value)
