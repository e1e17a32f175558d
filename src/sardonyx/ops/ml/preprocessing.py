"""Arithmetic on numeric features."""

from __future__ import annotations

import math

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT32, FLOAT64, Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.ml.base import MLOperator, check_rows
from sardonyx.ops.registry import register

#: The `p` of LpNormalization for each norm. MAX divides by the largest element, whatever its sign.
_NORMS = {"MAX": None, "L1": 1, "L2": 2}


def _as_float(b: Builder, x: Value) -> Value:
    return x if dtypes.is_float(x.dtype) else b.cast(x, FLOAT64)


def _per_feature(table: Array, x: TensorType) -> Array:
    """`table` in a shape that broadcasts to `x`: it has one entry, or one for each feature."""
    if len(table) == 1:
        return table.reshape(())
    if x.shape is not None:
        dims.agree(x.dims[-1] if x.dims else 1, len(table), "the input's and the attribute's numbers of features")
    return table


@register
class Scaler(MLOperator):
    def tables(self, x: TensorType) -> list[Array]:
        given = ((self.table("offset"), 0), (self.table("scale"), 1))
        return [_per_feature(table, x) if len(table) else np.array(neutral) for table, neutral in given]

    def infer(self, x: TensorType) -> TensorType:
        self.tables(x)
        return x.with_dtype(FLOAT32)

    def decompose(self, b: Builder, x: Value) -> Value:
        x = _as_float(b, x)
        offset, scale = (b.like(table, x) for table in self.tables(x.tensor))
        return b.cast((x - offset) * scale, FLOAT32)


@register
class Normalizer(MLOperator):
    def validate(self) -> None:
        self.p = _NORMS[self.choice("norm", _NORMS)]

    def infer(self, x: TensorType) -> TensorType:
        check_rows("the features", x)
        return x.with_dtype(FLOAT32)

    def decompose(self, b: Builder, x: Value) -> Value:
        self.infer(x.tensor)
        x = _as_float(b, x)
        if self.p is not None:
            return b.cast(b.LpNormalization(x, p=self.p), FLOAT32)
        norm = b.ReduceMax(x, [-1])
        return b.cast(x / b.Where(b.Equal(norm, 0.0), 1.0, norm), FLOAT32)


@register
class Binarizer(MLOperator):
    threshold: float

    def infer(self, x: TensorType) -> TensorType:
        return x.plain()

    def decompose(self, b: Builder, x: Value) -> Value:
        if dtypes.is_float(x.dtype):
            return b.cast(x > self.threshold, x.dtype)
        limits = np.iinfo(x.dtype)  # Integers are compared as integers, since floats would round the large ones.
        if limits.min <= self.threshold <= limits.max:
            return b.cast(x > math.floor(self.threshold), x.dtype)
        return b.full_like(x, self.threshold < limits.min)


@register
class Imputer(MLOperator):
    replaced_value_float: float
    replaced_value_int64: int

    def substitutes(self, x: TensorType) -> Array:
        name = "imputed_value_floats" if dtypes.is_float(x.element) else "imputed_value_int64s"
        return _per_feature(self.required_table(name), x)

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype is not None:
            self.substitutes(x)
        return x.plain()

    def decompose(self, b: Builder, x: Value) -> Value:
        replaced = self.replaced_value_float if dtypes.is_float(x.dtype) else self.replaced_value_int64
        is_missing = b.IsNaN(x) if math.isnan(replaced) else b.Equal(x, b.like(replaced, x))
        return b.Where(is_missing, b.like(self.substitutes(x.tensor), x), x)


@register
class ArrayFeatureExtractor(MLOperator):
    """A vector counts as one row, so the result is at least a matrix."""

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        if x.rank == 0:
            raise ShapeError("the features cannot be a scalar")
        return x.with_shape((*(x.dims[:-1] or (1,)), self.unknown() if indices.shape is None else indices.size))

    def decompose(self, b: Builder, x: Value, indices: Value) -> Value:
        self.infer(x.tensor, indices.tensor)
        flat = b.Reshape(indices, b.Unsqueeze(b.Size(indices), [0]), allowzero=1)
        return b.Gather(b.Unsqueeze(x, [0]) if x.rank == 1 else x, flat, axis=-1)


@register
class FeatureVectorizer(MLOperator):
    """Each input is cut, or filled with zeros, to its entry in `inputdimensions`."""

    inputdimensions: tuple[int, ...] | None

    def validate(self) -> None:
        widths = self.inputdimensions
        if widths and (len(widths) != len(self.node.inputs) or min(widths) < 0):
            raise ModelError(f"inputdimensions {list(widths)} does not fit {len(self.node.inputs)} inputs")

    def decompose(self, b: Builder, *inputs: Value) -> Value:
        parts = [b.cast(b.Flatten(x, axis=int(x.rank > 1)), FLOAT32) for x in inputs]
        for index, width in enumerate(self.inputdimensions or ()):
            if parts[index].dims[1] != width:
                parts[index] = b.Pad(parts[index], [0, 0, 0, width - b.size(parts[index], 1)])
        return b.Concat(*parts, axis=1)
