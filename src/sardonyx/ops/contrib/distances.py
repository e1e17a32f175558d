"""Distances between all pairs of rows, as skl2onnx writes them for neighbours and Gaussian processes."""

from __future__ import annotations

import numpy as np

from sardonyx.errors import ModelError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT64, Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_inputs
from sardonyx.ops.composite import Sizes
from sardonyx.ops.contrib.base import Contrib
from sardonyx.ops.registry import register

#: How many differences the reference holds at a time.
_BLOCK = 1 << 18


@register
class CDist(Contrib):
    """It sums squared differences. Expanding the square into a matrix product would cancel for nearby points."""

    input_names = ("A", "B")
    output_names = ("C",)
    metric: str = "sqeuclidean"

    def validate(self) -> None:
        super().validate()
        self.choice("metric", ("sqeuclidean", "euclidean"))

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        given = {each.dtype for each in (left, right) if each.dtype is not None}
        if len(given) > 1 or not all(map(dtypes.is_float, given)):
            raise ModelError(f"A and B must hold floats of one type, but are {left} and {right}")
        sizes = Sizes(self)
        sizes.match("A", left, "rows of A", "features")
        sizes.match("B", right, "rows of B", "features")
        return left.with_shape(sizes.shape("rows of A", "rows of B"))

    def reference(self, left: Array, right: Array) -> Array:
        check_inputs(self, left, right)
        blocks = np.array_split(left.astype(FLOAT64), min(len(left) * right.size // _BLOCK, len(left)) + 1)
        squares = np.concatenate([np.square(block[:, None] - right).sum(axis=-1) for block in blocks])
        return np.asarray(np.sqrt(squares) if self.metric == "euclidean" else squares, left.dtype)

    def build(self, b: Builder, left: Value, right: Value) -> Value:
        differences = b.Unsqueeze(left, [1]) - right
        return b.op("ReduceL2" if self.metric == "euclidean" else "ReduceSumSquare", differences, [2], keepdims=0)
