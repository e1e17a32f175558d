"""Element-wise functions of one tensor of bytes. However many nodes compute one, it has only 256 values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT32, INT32, Array
from sardonyx.ops.operator import Operator

_CHEAP = frozenset(("Abs", "Add", "Clip", "Div", "HardSigmoid", "HardSwish", "LeakyRelu", "Mul", "Neg", "Relu", "Sub"))
_COSTLY = frozenset(("Elu", "Erf", "Exp", "Gelu", "Mish", "Selu", "Sigmoid", "Softplus", "Tanh"))
#: Rough costs, in vector operations. A cheap operator costs 1, and a costly one as much as a lookup.
_LOOKUP_COST, _QUANTIZATION_COST = 20, 7


class Table(NamedTuple):
    """A tensor that is values[codes], where the codes are uint8."""

    codes: Value
    values: Array
    #: What it takes to compute the values from the codes, without a table.
    cost: int = 0

    @property
    def is_costly(self) -> bool:
        return self.cost >= _LOOKUP_COST

    @staticmethod
    def identity(codes: Value) -> Table:
        return Table(codes, np.arange(256, dtype=np.uint8))

    def dequantized(self, scale: float, zero: float) -> Table:
        return self._replace(values=dequantize(self.values, scale, zero))

    def quantized(self, scale: float, zero: float) -> Table:
        return Table(self.codes, quantize(self.values, scale, zero), self.cost + _QUANTIZATION_COST)

    def looked_up(self, b: Builder) -> Value:
        return b.Gather(self.values, b.cast(self.codes, INT32))


def dequantize(codes: Array, scale: float, zero: float) -> Array:
    return np.asarray((codes.astype(FLOAT32) - zero) * np.float32(scale))


def quantize(values: Array, scale: float, zero: float) -> Array:
    """To uint8. A NaN gives 0."""
    with np.errstate(over="ignore"):
        rounded = np.rint(values / np.float32(scale)) + zero
    return np.asarray(np.fmax(rounded, 0).clip(max=255), np.uint8)


def is_known_scalar(value: Value) -> bool:
    return value.tensor.shape == () and value.constant is not None


def tabulate(operator: Operator, inputs: Sequence[Value | None], tables: Mapping[str, Table]) -> Table | None:
    """The table of a node's result, if all its inputs are constant scalars or have tables over the same codes."""
    if operator.op_type not in _CHEAP | _COSTLY or not operator.has("reference"):
        return None
    sources = [tables[each.name] for each in inputs if each is not None and each.name in tables]
    others = [each for each in inputs if each is not None and each.name not in tables]
    if len({each.codes.name for each in sources}) != 1 or any(each.values.dtype != FLOAT32 for each in sources):
        return None
    if not all(map(is_known_scalar, others)):
        return None
    if operator.op_type == "Clip" and any(name in tables for name in operator.node.inputs[1:]):
        return None
    arrays = [
        None if each is None else tables[each.name].values if each.name in tables else each.constant for each in inputs
    ]
    with np.errstate(all="ignore"):
        (values,) = operator.compute(arrays)
    cost = max(each.cost for each in sources) + (_LOOKUP_COST if operator.op_type in _COSTLY else 1)
    return Table(sources[0].codes, values, cost)
