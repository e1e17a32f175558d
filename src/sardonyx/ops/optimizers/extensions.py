"""Optimizers that the standard lacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from sardonyx.errors import ModelError
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import INT64
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import agreed_shape
from sardonyx.ops.optimizers.family import Functions, OptimizerOperator
from sardonyx.ops.registry import register

DOMAIN = "sardonyx.training"


class ExtensionOptimizer(OptimizerOperator):
    """Makes the checks that a schema would make. All tensors have one type and one shape."""

    domain = DOMAIN
    required_inputs: ClassVar[int]
    attribute_names: ClassVar[Sequence[str]]

    def validate(self) -> None:
        for what, names, least, formal in (
            ("inputs", self.node.inputs, self.required_inputs, self.input_names),
            ("outputs", self.node.outputs, 3, self.output_names),
        ):
            if not least <= len(names) <= len(formal) or not all(names[:least]):
                raise ModelError(f"its {what} are {list(names)}, but it needs the first {least} of {list(formal)}")
        for name, value in self.attributes.items():
            if name not in self.attribute_names or not isinstance(value, int | float):
                raise ModelError(f"its attributes are the numbers {list(self.attribute_names)}, not {name}={value!r}")

    def check(self, inputs: Sequence[TensorType | None]) -> None:
        super().check(inputs)
        first = inputs[0]
        assert first is not None
        for index, (name, each) in enumerate(zip(self.input_names, inputs, strict=False)):
            if each is None:
                continue
            if each.dtype is not None and not (each.dtype == INT64 if name == "iter" else dtypes.is_float(each.dtype)):
                raise ModelError(f"input {name!r} cannot be {each.dtype}")
            if index not in self.settings and len({each.dtype, first.dtype} - {None}) > 1:
                raise ModelError(f"input {name!r} is {each.dtype}, but {self.input_names[0]!r} is {first.dtype}")
            if index not in self.settings and first.shape is not None:
                agreed_shape(each, first.dims, name)

    def infer(self, *inputs: Any) -> tuple[TensorType, ...]:
        self.check(inputs)
        return (inputs[0].plain(),) * len(self.output_names)


@register
class Caffe2Adam(ExtensionOptimizer):
    """Adam as Caffe2 has it: `iter` counts from 0, and descent needs a negative `lr`."""

    input_names = ("param", "moment_1", "moment_2", "grad", "lr", "iter")
    output_names = ("output_param", "output_moment_1", "output_moment_2", "output_grad")
    required_inputs = 6
    settings = (4, 5)
    attribute_names = ("beta1", "beta2", "epsilon")
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-5

    def update(
        self, math: Functions, x: Any, mean: Any, square: Any, grad: Any, rate: Any, done: Any
    ) -> tuple[Any, ...]:
        mean = self.beta1 * mean + (1 - self.beta1) * grad
        square = self.beta2 * square + (1 - self.beta2) * grad * grad
        step = done + 1
        correction = math.sqrt(1 - math.power(float(self.beta2), step)) / (1 - math.power(float(self.beta1), step))
        direction = math.cast_like(correction, x) * mean / (math.sqrt(square) + self.epsilon)
        return x + math.cast_like(rate, x) * direction, mean, square, direction


@register
class Adadelta(ExtensionOptimizer):
    """Adadelta as Paddle has it. Without a `LearningRate` the rate is 1."""

    input_names = ("Param", "Grad", "AvgSquaredGrad", "AvgSquaredUpdate", "LearningRate")
    output_names = ("ParamOut", "AvgSquaredGradOut", "AvgSquaredUpdateOut")
    required_inputs = 4
    settings = (4,)
    attribute_names = ("rho", "epsilon")
    rho: float = 0.95
    epsilon: float = 1e-6

    def update(
        self, math: Functions, x: Any, grad: Any, grad_square: Any, change_square: Any, rate: Any = None
    ) -> tuple[Any, ...]:
        grad_square = self.rho * grad_square + (1 - self.rho) * grad * grad
        change = -grad * math.sqrt((change_square + self.epsilon) / (grad_square + self.epsilon))
        change_square = self.rho * change_square + (1 - self.rho) * change * change
        return x + (change if rate is None else math.cast_like(rate, x) * change), grad_square, change_square
