"""Matrix products and convolutions with a transposition or an activation folded in."""

from __future__ import annotations

from typing import Any

from sardonyx.errors import ModelError
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.graph import Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.types import TensorType
from sardonyx.ops.contrib.base import Contrib
from sardonyx.ops.contrib.layout import Windowed
from sardonyx.ops.linear.matmul import MatMul
from sardonyx.ops.registry import register

#: The activations that can be folded in, with the attributes that their parameters stand for.
_ACTIVATIONS = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "Elu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "ScaledTanh": ("alpha", "beta"),
    "ParametricSoftplus": ("alpha", "beta"),
}


@register
class FusedMatMul(Contrib):
    input_names = ("A", "B")
    output_names = ("Y",)
    alpha: float = 1.0
    transA: int = 0
    transB: int = 0
    transBatchA: int = 0
    transBatchB: int = 0

    def order(self, x: TensorType, side: str) -> list[int] | None:
        """How to transpose the operand "A" or "B", if at all."""
        transposed, rows_first = getattr(self, f"trans{side}"), getattr(self, f"transBatch{side}")
        if not (transposed or rows_first) or x.rank < 2:
            return None
        order = list(range(x.rank))
        if rows_first:
            order.insert(-1, order.pop(0))
        if transposed:
            order[-2:] = reversed(order[-2:])
        return order

    def infer(self, left: TensorType, right: TensorType) -> TensorType:
        if left.shape is None or right.shape is None:
            return TensorType(left.dtype)
        arranged = (
            x.with_shape(x.dims[axis] for axis in self.order(x, side) or range(x.rank))
            for x, side in ((left, "A"), (right, "B"))
        )
        return MatMul(Node("MatMul", ("A", "B"), ("Y",), version=NEWEST[""])).infer(*arranged)

    def build(self, b: Builder, left: Value, right: Value) -> Value:
        left = b.Transpose(left, perm=order) if (order := self.order(left.tensor, "A")) else left
        right = b.Transpose(right, perm=order) if (order := self.order(right.tensor, "B")) else right
        return left @ right if self.alpha == 1 else (left @ right) * self.alpha


@register
class TransposeMatMul(FusedMatMul):
    """The name under which early releases of ONNX Runtime saved FusedMatMul."""


@register
class GemmFastGelu(Contrib):
    input_names = ("X", "W", "bias")
    optional_inputs = ("bias",)
    output_names = ("Y",)

    def build(self, b: Builder, x: Value, weights: Value, bias: Value | None = None) -> Value:
        return b.FastGelu(x @ weights, bias, domain=self.domain)


@register
class FusedGemm(Contrib):
    input_names = ("A", "B", "C")
    optional_inputs = ("C",)
    output_names = ("Y",)
    alpha: float = 1.0
    beta: float = 1.0
    transA: int = 0
    transB: int = 0
    activation: str
    activation_alpha: float | None = None
    activation_beta: float | None = None
    activation_gamma: float | None = None

    def validate(self) -> None:
        super().validate()
        if self.activation not in _ACTIVATIONS:
            raise self.refusal(f"the activation {self.activation!r}")

    def build(self, b: Builder, *inputs: Value | None) -> Value:
        product = b.Gemm(*inputs, alpha=self.alpha, beta=self.beta, transA=self.transA, transB=self.transB)
        parameters = {name: getattr(self, f"activation_{name}") for name in _ACTIVATIONS[self.activation]}
        return b.op(self.activation, product, **parameters)


@register
class FusedConv(Contrib, Windowed):
    input_names = ("X", "W", "B", "Z")
    optional_inputs = ("B", "Z")
    output_names = ("Y",)
    group: int = 1
    activation: str | None = None
    activation_params: tuple[float, ...] = ()

    def validate(self) -> None:
        super().validate()
        if self.activation not in (*_ACTIVATIONS, "Clip", None):
            raise self.refusal(f"the activation {self.activation!r}")
        count = 2 if self.activation == "Clip" else len(_ACTIVATIONS.get(self.activation or "", ()))
        if count and len(self.activation_params) != count:
            raise ModelError(f"{self.activation} takes {count} activation_params, not {list(self.activation_params)}")

    def build(
        self, b: Builder, x: Value, weights: Value, bias: Value | None = None, residual: Value | None = None
    ) -> Value:
        y = b.Conv(x, weights, bias, group=self.group, **self.window)
        if residual is not None:
            y = y + residual
        if self.activation is None:
            return y
        if self.activation == "Clip":
            return b.Clip(y, *self.activation_params)
        parameters: dict[str, Any] = dict(zip(_ACTIVATIONS[self.activation], self.activation_params, strict=False))
        return b.op(self.activation, y, **parameters)
