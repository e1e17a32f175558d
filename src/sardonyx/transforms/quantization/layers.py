"""Conv, MatMul and Gemm of quantized operands, as an exact integer sum that is scaled afterwards."""

from __future__ import annotations

import math
from typing import NamedTuple

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT32
from sardonyx.ir.types import static
from sardonyx.ops.building import along
from sardonyx.ops.operator import Operator

#: With a larger K, a sum of products of 8-bit differences could overflow int32. Such a layer stays in float32.
MAX_K = 2**31 // 255**2


class Quantized(NamedTuple):
    """A float32 tensor that is (codes - zero) * scale, where the codes are bytes."""

    codes: Value
    #: Scalars, or with an `axis`, vectors along it. The scalar zero point of a tensor may serve a whole axis.
    scale: Value
    zero: Value
    axis: int | None = None

    def centred(self, b: Builder) -> Value:
        """codes - zero as float32, for a tensor without an `axis`."""
        return b.cast(self.codes, FLOAT32) - b.cast(self.zero, FLOAT32)

    def transposed(self, b: Builder, perm: list[int]) -> Quantized:
        axis = None if self.axis is None else perm.index(self.axis)
        return self._replace(codes=b.Transpose(self.codes, perm=perm), axis=axis)


class ScaledSums(NamedTuple):
    """A float32 tensor that is sums * scale + bias, where the sums are int32."""

    sums: Value
    scale: Value
    bias: Value | None

    def times(self, b: Builder, factor: float) -> Value:
        """The tensor times `factor`, which is folded into the scale and the bias."""
        scale, bias = (each if each is None or factor == 1 else each * factor for each in (self.scale, self.bias))
        assert scale is not None
        scaled = b.cast(self.sums, FLOAT32) * scale
        return scaled if bias is None else scaled + bias


def weight_axes(operator: Operator, weights: Value) -> tuple[int, int]:
    """The axis of a layer's weights that has the output channels, and the length K of each sum."""
    shape = tuple(map(static, weights.dims))
    if operator.op_type == "Conv":
        return 0, math.prod(shape[1:])
    return (0, shape[-1]) if operator.attributes.get("transB") else (len(shape) - 1, shape[-2])


def integer_layer(b: Builder, operator: Operator, x: Quantized, w: Quantized, bias: Value | None) -> ScaledSums | None:
    """None unless all the terms of a sum have the same scale, and the sum fits in int32."""
    if x.axis is not None or w.codes.rank < 2:
        return None
    channels, k = weight_axes(operator, w.codes)
    if w.axis not in (None, channels) or not 0 < k <= MAX_K:
        return None
    attributes, scale = operator.attributes, x.scale * w.scale
    if operator.op_type == "Conv":
        spatial = w.codes.rank - 2
        if bias is not None and bias.dims != w.codes.dims[:1]:
            return None
        sums = b.ConvInteger(x.codes, w.codes, x.zero, w.zero, **attributes)
        scale = scale if w.axis is None else along(b, scale, spatial)
        return ScaledSums(sums, scale, None if bias is None else along(b, bias, spatial))
    if operator.op_type == "MatMul":
        return ScaledSums(b.MatMulInteger(x.codes, w.codes, x.zero, w.zero), scale, None)
    # Gemm takes only matrices. Transposes that name both axes still refuse any other A.
    x = x.transposed(b, [1, 0] if attributes["transA"] else [0, 1])
    w = w.transposed(b, [1, 0]) if attributes["transB"] else w
    if bias is not None and bias.dims not in ((), (1,), w.codes.dims[1:], (1, w.codes.dims[1])):
        return None
    bias = None if bias is None or attributes["beta"] == 0 else bias * attributes["beta"]
    return ScaledSums(b.MatMulInteger(x.codes, w.codes, x.zero, w.zero), scale * attributes["alpha"], bias)
