"""The matrix product of a mixture of experts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sardonyx.errors import RunError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.building import indices_along
from sardonyx.ops.checks import agreed_shape, check_inputs
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register


@register
class GroupedMatMul(Operator):
    """It has no decomposition: the standard's gathers a whole matrix for every row, where BLAS needs none."""

    transB: int

    def reference(self, x: Array, weights: Array, groups: Array, bias: Array | None = None) -> Array:
        check_inputs(self, x, weights, groups, bias)
        if (outside := groups[(groups < 0) | (groups >= len(weights))]).size:
            raise RunError(f"group index {outside[0]} is out of range for {len(weights)} groups")
        wide, weights = dtypes.widen(x), weights.mT if self.transB else weights
        result = np.empty((*groups.shape, weights.shape[2]), wide.dtype)
        for group in np.unique(groups):
            rows, slots = np.nonzero(groups == group)
            product = wide[rows] @ dtypes.widen(weights[group])
            result[rows, slots] = product if bias is None else product + dtypes.widen(bias[group])
        return result.astype(x.dtype, copy=False)

    def infer(
        self, x: TensorType, weights: TensorType, groups: TensorType, bias: TensorType | None = None
    ) -> TensorType:
        rows, inner = agreed_shape(x, self.unknown_shape(2), "input")
        rows, slots = agreed_shape(groups, (rows, self.unknown()), "group_indices")
        count, columns = self.unknown_shape(2)
        if self.transB:
            count, columns, _ = agreed_shape(weights, (count, columns, inner), "weights")
        else:
            count, _, columns = agreed_shape(weights, (count, inner, columns), "weights")
        if bias is not None:
            _, columns = agreed_shape(bias, (count, columns), "bias")
        return TensorType(x.dtype or weights.dtype, (rows, slots, columns))

    def gradient(
        self, b: Builder, back: Backward, x: Value, weights: Value, groups: Value, bias: Value | None = None
    ) -> tuple[Value | None, ...]:
        every_group = indices_along(b, weights, 0)
        is_chosen = b.Equal(b.Unsqueeze(b.cast(groups, INT64), [2]), every_group)
        by_group = b.Einsum(b.cast(is_chosen, x.dtype), back.grad, equation="msg,msn->mgn")
        stack = "gnk" if self.transB else "gkn"
        to_x = b.Einsum(by_group, weights, equation=f"mgn,{stack}->mk")
        to_weights = b.Einsum(by_group, x, equation=f"mgn,mk->{stack}")
        return (to_x, to_weights) if bias is None else (to_x, to_weights, None, b.ReduceSum(by_group, [0], keepdims=0))

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 2 * outputs[0].size * inputs[0].dims[1]
