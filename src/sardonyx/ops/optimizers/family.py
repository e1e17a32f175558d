"""What optimizers share: an update is written once, and becomes one fused map or standard operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from sardonyx import scalar
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT64
from sardonyx.ir.primitives import Map
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_one_element
from sardonyx.ops.operator import Operator


@dataclass(frozen=True)
class Functions:
    """The functions that an update needs beyond arithmetic, for either `Scalar`s or `Value`s."""

    sqrt: Callable[[Any], Any]
    power: Callable[[float, Any], Any]
    where: Callable[[Any, Any, Any], Any]
    cast_like: Callable[[Any, Any], Any]


class OptimizerOperator(Operator):
    """The update of one tensor. Its settings, such as the rate and the step count, are inputs of one element."""

    #: The positions of the settings among the inputs.
    settings: ClassVar[Sequence[int]]

    #: `update(functions, *inputs)` gives the outputs. Settings arrive in float64: 1 - beta**t cancels badly.
    update: Callable[..., tuple[Any, ...]]

    def tensors(self, inputs: Sequence[Any]) -> list[Any]:
        return [each for index, each in enumerate(inputs) if index not in self.settings]

    def check(self, inputs: Sequence[TensorType | None]) -> None:
        for index, each in enumerate(inputs):
            if each is not None and index in self.settings:
                check_one_element(each.shape, f"input {self.node.inputs[index]!r}")

    def lower(self, *inputs: TensorType | None) -> Map | None:
        first, *others = self.tensors(inputs)
        if any(each.rank != first.rank or not all(map(dims.equal, each.dims, first.dims)) for each in others):
            return None
        if any(each is not None and each.rank > first.rank for each in inputs):
            return None
        functions = Functions(scalar.sqrt, scalar.power, scalar.where, lambda x, other: x.astype(other.dtype))
        return Map.of(lambda *elements: self._apply(functions, lambda x: x.astype(FLOAT64), elements), *inputs)

    def decompose(self, b: Builder, *inputs: Value | None) -> tuple[Value, ...]:
        self.check([None if each is None else each.tensor for each in inputs])
        functions = Functions(b.Sqrt, b.Pow, b.Where, b.CastLike)
        return self._apply(functions, lambda x: b.Reshape(b.cast(x, FLOAT64), []), inputs)

    def _apply(self, functions: Functions, setting: Callable[[Any], Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
        operands = (
            setting(each) if each is not None and index in self.settings else each for index, each in enumerate(inputs)
        )
        return self.results(self.update(functions, *operands))
