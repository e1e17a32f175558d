"""Determinants."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import Array
from sardonyx.ir.routines.determinant import Determinant
from sardonyx.ir.types import TensorType
from sardonyx.ops.building import indices_along
from sardonyx.ops.checks import check_inputs, check_least_rank
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register


@register
class Det(Operator):
    def reference(self, x: Array) -> Array:
        check_inputs(self, x)
        return np.asarray(np.linalg.det(dtypes.widen(x))).astype(x.dtype, copy=False)

    def infer(self, x: TensorType) -> TensorType:
        check_least_rank(x.shape, 2, "the input")
        dims.agree(x.dims[-2], x.dims[-1], "the last two dimensions")
        return x.with_shape(x.dims[:-2])

    def lower(self, x: TensorType) -> Determinant | None:
        return Determinant() if dims.equal(*x.dims[-2:]) else None

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return inputs[0].size * inputs[0].dims[-1] * 2 // 3

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value:
        """The cofactors: that of (i, j) is the determinant with row i replaced by the unit vector j.

        This takes n * n determinants, but ONNX has no inverse, and it is also right for a singular matrix.
        """
        counted = indices_along(b, x, -1)
        identity = b.Equal(b.Unsqueeze(counted, [1]), counted)
        is_row_i, unit_j = b.Unsqueeze(identity, [1, 3]), b.Unsqueeze(b.cast(identity, x.dtype), [1])
        return b.Unsqueeze(back.grad, [-2, -1]) * b.Det(b.Where(is_row_i, unit_j, b.Unsqueeze(x, [-4, -3])))
