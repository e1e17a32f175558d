"""Runs on the reference device that settle a disagreement: one in float64, and some with simulated rounding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sardonyx.backends.reference.interpreter import ReferenceDevice
from sardonyx.comparison.case import Case
from sardonyx.comparison.difference import describe, elements, numbers, precision
from sardonyx.errors import Error
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Node
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry, built_ins

#: No sound engine rounds in these, nor in operators that only move elements.
_EXACT = {
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Relu", "Clip", "Max", "Min", "Where", "Cast", "CastLike"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "NonZero", "Unique"),
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool"),
    *("Constant", "ConstantOfShape", "Identity", "Pad", "Trilu", "OneHot", "BitCast"),
}
#: These round their result and nothing before it. Any other operator may lose digits of its inputs, as a sum does.
_ROUNDED_ONCE = {"Add", "Sub", "Mul", "Div", "Sqrt", "Reciprocal", "Range", "Resize", "Upsample"}
#: Usual formulas for these subtract numbers near one, so a small result has a small absolute error only.
_ABSOLUTE = {"Tanh", "Erf", "Sigmoid", "Softplus", "LogSoftmax", "Elu", "Selu", "Celu"}
#: These multiply such a result, and its error, by their input.
_GATED = {"Gelu", "Mish", "Swish", "HardSwish"}

_TRIAL_PAIRS = 4
#: The simulated error of a float32 or float64 operator, in units of the type's precision.
_ROUNDINGS = 8
#: A few trials understate the range of what can happen.
_MARGIN = 4


@dataclass
class Slack:
    """How far rounding alone can move one output."""

    #: For each element; infinite where rounding decides a string, or whether the element is finite.
    margins: Array
    changes_shape: bool = False

    def widen(self, plain: Any, disturbed: Any) -> None:
        if describe(plain) != describe(disturbed):
            self.changes_shape = True
        else:
            self.margins = np.maximum(self.margins, _MARGIN * _distance(elements(plain), elements(disturbed)))


def in_float64(case: Case) -> list[Any] | None:
    """The outputs with every float32 operator computed in float64, or None where that is not possible."""
    try:
        return _run(case, _Widening())
    except Error:
        return None


def rounding_slack(case: Case) -> Iterator[list[Slack]]:
    """Ever better estimates of the slack of each output.

    Each trial disturbs what every inexact node reads and writes by a few roundings. Its twin disturbs them the
    other way, so that a value on the edge of a comparison falls to both sides.
    """
    try:
        plain = _run(case, _Treatment())
        slacks = [Slack(np.zeros(elements(each).size)) for each in plain]
        for seed in range(_TRIAL_PAIRS):
            for sign in (1, -1):
                for slack, *pair in zip(slacks, plain, _run(case, _Rounding(seed, sign)), strict=True):
                    slack.widen(*pair)
            yield slacks
    except Error:
        return


class _Treatment:
    """What happens to the tensors that go into and come out of each node: here, nothing."""

    def before(self, operator: Operator, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return inputs

    def after(self, operator: Operator, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return outputs


class _Widening(_Treatment):
    def before(self, operator: Operator, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if operator.op_type == "BitCast":
            return inputs
        return {name: each.astype(np.float64) if _is_wide_float(each) else each for name, each in inputs.items()}


class _Rounding(_Treatment):
    def __init__(self, seed: int, sign: int) -> None:
        self._generator = np.random.default_rng(seed)
        self._sign = sign

    def before(self, operator: Operator, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if _is_exact(operator) or operator.op_type in _ROUNDED_ONCE:
            return inputs
        return {name: each if _is_whole(each) else self._disturb(each) for name, each in inputs.items()}

    def after(self, operator: Operator, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        # Arithmetic on whole numbers is exact, and masks and positions rely on that.
        if _is_exact(operator) or all(map(_is_whole, (*outputs.values(), *inputs.values()))):
            return outputs
        floor: Array | float = float(operator.op_type in _ABSOLUTE)
        if operator.op_type in _GATED and not operator.domain:
            floor = np.abs(dtypes.widen(inputs[operator.node.inputs[0]]))
        return {name: self._disturb(each, floor) for name, each in outputs.items()}

    def _disturb(self, value: Any, floor: Array | float = 0) -> Any:
        """By a few roundings of each element, and one of `floor`."""
        if not (isinstance(value, np.ndarray) and dtypes.is_float(value.dtype) and value.itemsize > 1):
            return value
        step = precision(value.dtype) * (_ROUNDINGS if _is_wide_float(value) else 1)
        wide = dtypes.widen(value)
        noise = np.asarray(self._generator.random(value.shape, np.float32) - 0.5, wide.dtype) * (2 * self._sign * step)
        with np.errstate(all="ignore"):
            # The floor counts in full, so that a trial and its twin straddle zero wherever one rounding could.
            disturbed = np.asarray(wide + noise * np.abs(wide) + np.sign(noise) * (floor * step / _ROUNDINGS))
            # Nothing promises the sign of a computed zero, which a division turns into the sign of infinity.
            disturbed = np.where(disturbed == 0, np.copysign(0, noise), disturbed).astype(value.dtype)
            return np.where(np.isfinite(disturbed), disturbed, value)


def _run(case: Case, treatment: _Treatment) -> list[Any]:
    """A custom operator that replaces a built-in one may be the suspect, so the built-in one is used."""
    custom = [each for each in case.new_ops if (each.domain, each.op_type) not in built_ins()]
    runner = ReferenceDevice(Registry(case.loaded.functions, custom), check_types=False).runner
    values = {**case.graph.initializers, **case.feeds}
    last_reader: dict[str, Node] = {name: node for node in case.nodes for name in node.reads}
    for node in case.nodes:
        operator = runner.registry.bind(node)
        inputs = {name: values.get(name) for name in node.reads}
        values.update(treatment.after(operator, inputs, runner.run(operator, treatment.before(operator, inputs))))
        for name in inputs.keys() - set(case.graph.outputs):
            if last_reader[name] is node:
                values.pop(name, None)
    return [values.get(name) for name in case.graph.outputs]


def _distance(left: Array, right: Array) -> Array:
    if left.dtype == dtypes.STRING:
        return np.where(left == right, 0, np.inf)
    left, right = numbers(left), numbers(right)
    with np.errstate(all="ignore"):
        gap = np.abs(left - right)
    return np.where((left == right) | (np.isnan(left) & np.isnan(right)), 0, np.where(np.isnan(gap), np.inf, gap))


def _is_exact(operator: Operator) -> bool:
    return operator.moves is not None or operator.op_type in _EXACT


def _is_wide_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in (dtypes.FLOAT32, dtypes.FLOAT64)


def _is_whole(value: Any) -> bool:
    if not (isinstance(value, np.ndarray) and dtypes.is_float(value.dtype)):
        return True
    return bool(np.all(np.floor(dtypes.widen(value)) == value))
