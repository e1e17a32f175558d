"""The standard's optimizers. Inputs are R, T, all the weights, all the gradients, then each state."""

from __future__ import annotations

from typing import Any

from sardonyx.errors import ModelError
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.primitives import Map
from sardonyx.ir.types import TensorType
from sardonyx.ops.optimizers.family import Functions, OptimizerOperator
from sardonyx.ops.registry import register


class PreviewOptimizer(OptimizerOperator):
    """A node of several tensors decomposes into one for each. The formal names are those of such a node."""

    domain = "ai.onnx.preview.training"
    settings = (0, 1)
    norm_coefficient: float

    def validate(self) -> None:
        inputs, outputs = len(self.input_names) - 2, len(self.output_names)
        self.count, rest = divmod(len(self.node.inputs) - 2, inputs)
        if rest or len(self.node.outputs) != self.count * outputs or not all(self.node.inputs):
            raise ModelError(
                f"after R and T it takes {inputs} inputs and {outputs} outputs for each tensor, "
                f"but has {len(list(filter(None, self.node.inputs[2:])))} and {len(self.node.outputs)}"
            )

    def regularized(self, x: Any, grad: Any) -> Any:
        return grad + self.norm_coefficient * x if self.norm_coefficient else grad

    def lower(self, *inputs: TensorType | None) -> Map | None:
        return super().lower(*inputs) if self.count == 1 else None

    def decompose(self, b: Builder, *inputs: Value | None) -> tuple[Value, ...]:
        if self.count == 1:
            return super().decompose(b, *inputs)
        updates = [
            b.multi(
                self.op_type,
                *inputs[:2],
                *inputs[2 + index :: self.count],
                outputs=len(self.output_names),
                domain=self.domain,
                **self.attributes,
            )
            for index in range(self.count)
        ]
        return tuple(value for kind in zip(*updates, strict=True) for value in kind)


@register
class Adam(PreviewOptimizer):
    input_names = ("R", "T", "X", "G", "V", "H")
    output_names = ("X_new", "V_new", "H_new")
    alpha: float
    beta: float
    epsilon: float
    norm_coefficient_post: float

    def update(
        self, math: Functions, rate: Any, step: Any, x: Any, grad: Any, mean: Any, square: Any
    ) -> tuple[Any, ...]:
        grad = self.regularized(x, grad)
        mean = self.alpha * mean + (1 - self.alpha) * grad
        square = self.beta * square + (1 - self.beta) * grad * grad
        count = math.where(step > 0, step, 1.0)  # Keeps 0/0 out of the branch that `where` discards.
        correction = math.sqrt(1 - math.power(self.beta, count)) / (1 - math.power(self.alpha, count))
        rate = math.cast_like(rate * math.where(step > 0, correction, 1.0), x)
        x = x - rate * mean / (math.sqrt(square) + self.epsilon)
        return (1 - self.norm_coefficient_post) * x if self.norm_coefficient_post else x, mean, square


@register
class Adagrad(PreviewOptimizer):
    input_names = ("R", "T", "X", "G", "H")
    output_names = ("X_new", "H_new")
    decay_factor: float
    epsilon: float

    def update(self, math: Functions, rate: Any, step: Any, x: Any, grad: Any, square: Any) -> tuple[Any, ...]:
        grad = self.regularized(x, grad)
        square = square + grad * grad
        rate = math.cast_like(rate / (1 + step * self.decay_factor), x)
        return x - rate * grad / (math.sqrt(square) + self.epsilon), square


@register
class Momentum(PreviewOptimizer):
    input_names = ("R", "T", "X", "G", "V")
    output_names = ("X_new", "V_new")
    alpha: float
    beta: float
    mode: str

    def validate(self) -> None:
        super().validate()
        self.choice("mode", ("standard", "nesterov"))

    def update(self, math: Functions, rate: Any, step: Any, x: Any, grad: Any, velocity: Any) -> tuple[Any, ...]:
        grad = self.regularized(x, grad)
        velocity = self.alpha * velocity + math.where(step > 0, self.beta * grad, grad)
        direction = grad + self.alpha * velocity if self.mode == "nesterov" else velocity
        return x - math.cast_like(rate, x) * direction, velocity
