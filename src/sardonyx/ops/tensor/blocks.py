"""Operators that trade an image's channels for height and width, and back."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sardonyx.errors import ModelError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_rank
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register


class _Steps(NamedTuple):
    """Reshape to `split`, transpose by `order`, reshape to `merged`."""

    split: Sequence[Any]
    order: Sequence[int]
    merged: Sequence[Any]


class _BlockMove(Operator):
    blocksize: int
    mode: str = "DCR"

    def validate(self) -> None:
        self.choice("mode", ("DCR", "CRD"))
        if self.blocksize < 1:
            raise ModelError(f"blocksize must be positive, but is {self.blocksize}")

    def steps(self, sizes: Sequence[Any], divide: Callable[[Any, int], Any]) -> _Steps:
        """The steps for an input whose `sizes` are numbers, expressions or values of a graph."""
        raise NotImplementedError

    def checked_steps(self, shape: Shape) -> _Steps:
        check_rank(shape, 4, "the input")
        return self.steps(shape, _divide_exactly)

    def reference(self, data: Array) -> Array:
        split, order, merged = self.checked_steps(data.shape)
        return data.reshape(split).transpose(order).reshape(merged)

    def infer(self, data: TensorType) -> TensorType:
        return data.with_shape(self.unknown_shape(4) if data.shape is None else self.checked_steps(data.shape).merged)

    def decompose(self, b: Builder, data: Value) -> Value:
        split, order, merged = self.steps([b.size(data, axis) for axis in range(4)], operator.truediv)
        return b.Reshape(b.Transpose(b.Reshape(data, split, allowzero=1), perm=order), merged, allowzero=1)


def _divide_exactly(size: Dim, divisor: int) -> Dim:
    if dims.equal(size % divisor, 0) is False:
        raise dims.DimensionClash(f"size {size} must be a multiple of {divisor}", size)
    return size // divisor


@register
class DepthToSpace(_BlockMove):
    def steps(self, sizes: Sequence[Any], divide: Callable[[Any, int], Any]) -> _Steps:
        batch, channels, height, width = sizes
        block = self.blocksize
        depth = divide(channels, block * block)
        merged = batch, depth, height * block, width * block
        if self.mode == "DCR":
            return _Steps((batch, block, block, depth, height, width), (0, 3, 4, 1, 5, 2), merged)
        return _Steps((batch, depth, block, block, height, width), (0, 1, 4, 2, 5, 3), merged)


@register
class SpaceToDepth(_BlockMove):
    def steps(self, sizes: Sequence[Any], divide: Callable[[Any, int], Any]) -> _Steps:
        batch, channels, height, width = sizes
        block = self.blocksize
        rows, columns = divide(height, block), divide(width, block)
        order = (0, 3, 5, 1, 2, 4) if self.mode == "DCR" else (0, 1, 3, 5, 2, 4)
        return _Steps(
            (batch, channels, rows, block, columns, block), order, (batch, channels * block * block, rows, columns)
        )
