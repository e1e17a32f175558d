"""Trading accuracy for speed: the float32 Conv, MatMul and Gemm nodes with constant weights get narrower operands."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from sardonyx.ir.builder import Value
from sardonyx.ir.dtypes import FLOAT32
from sardonyx.ir.graph import Graph
from sardonyx.ir.narrow import BFLOAT16, INT8, UINT8
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry
from sardonyx.transforms.quantization.layers import Quantized, integer_layer, weight_axes
from sardonyx.transforms.rewriter import Rewriter

#: Shorter sums, as in a depthwise convolution or in a network's first, gain nothing and lose the most accuracy.
_MIN_K = 32
#: Keeps the scale of a channel or a row of zeros positive, and its reciprocal finite.
_MIN_SCALE = 1e-37


def round_weights_to_bfloat16(graph: Graph, registry: Registry) -> Graph:
    return _Bfloat16Weights(graph, registry).run()


def quantize_dynamically(graph: Graph, registry: Registry) -> Graph:
    """Weights become int8 with a scale for each output channel. Activations become uint8 in each run.

    Each row of a matrix gets its own scale and zero point. The images of a convolution share theirs.
    """
    return _DynamicQuantizer(graph, registry).run()


class _LayerRewriter(Rewriter):
    @abstractmethod
    def layer(self, operator: Operator, x: Value, w: Value, bias: Value | None = None) -> Value | None: ...

    def rewrite(self, operator: Operator, *inputs: Any) -> Sequence[Value | None] | None:
        if operator.node.domain or operator.is_outdated or operator.op_type not in ("Conv", "MatMul", "Gemm"):
            return None
        x, w = inputs[:2]
        if x.name in self.fixed or w.name not in self.fixed or w.dtype != FLOAT32 or w.rank < 2:
            return None
        result = self.layer(operator, *inputs) if weight_axes(operator, w)[1] >= _MIN_K else None
        return None if result is None else [result]


class _Bfloat16Weights(_LayerRewriter):
    def layer(self, operator: Operator, x: Value, w: Value, bias: Value | None = None) -> Value:
        return self.op(operator.op_type, x, self.cast(self.cast(w, BFLOAT16), FLOAT32), bias, **operator.attributes)


class _DynamicQuantizer(_LayerRewriter):
    def layer(self, operator: Operator, x: Value, w: Value, bias: Value | None = None) -> Value | None:
        if operator.attributes.get("transA"):
            return None
        codes, scale, zero = self._activations(x, by_row=operator.op_type != "Conv")
        unscaled = Quantized(codes, self.constant(1, FLOAT32), zero)
        if (sums := integer_layer(self, operator, unscaled, self._weights(operator, w), bias)) is None:
            return None
        result = sums._replace(bias=None).times(self, 1) * scale
        return result if sums.bias is None else result + sums.bias

    def _weights(self, operator: Operator, w: Value) -> Quantized:
        axis, _ = weight_axes(operator, w)
        largest = self.ReduceMax(self.Abs(w), [each for each in range(w.rank) if each != axis], keepdims=0)
        scale, zero = self.Max(largest / 127, _MIN_SCALE), self.constant(0, INT8)
        return Quantized(self.QuantizeLinear(w, scale, zero, axis=axis), scale, zero, axis)

    def _activations(self, x: Value, *, by_row: bool) -> tuple[Value, Value, Value]:
        """Codes, scale and zero point. A NaN or an infinity makes the scale, and so the result, not finite."""
        axes = [-1] if by_row else None
        low = self.Min(self.ReduceMin(x, axes, keepdims=by_row), 0.0)
        high = self.Max(self.ReduceMax(x, axes, keepdims=by_row), 0.0)
        scale = self.Max(high / 255 - low / 255, _MIN_SCALE)
        reciprocal = 1 / scale
        zero = self.Round(-low * reciprocal)
        codes, zero = (
            self.QuantizeLinear(each, 1.0, self.constant(0, UINT8)) for each in (x * reciprocal + zero, zero)
        )
        return codes, scale, zero
