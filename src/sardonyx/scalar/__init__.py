"""A small language for element-wise math, which any device can turn into code.

A formula is a plain function:

    def swish(x: Scalar) -> Scalar:
        return x / (1 + scalar.exp(-x))
"""

from sardonyx.scalar.expression import Scalar, argument, constant, position
from sardonyx.scalar.functions import (
    ceil,
    cos,
    erf,
    exp,
    expm1,
    floor,
    is_nan,
    log,
    log1p,
    maximum,
    minimum,
    power,
    remainder,
    round_even,
    sin,
    sqrt,
    tanh,
    where,
)

__all__ = [
    "Scalar",
    "argument",
    "ceil",
    "constant",
    "cos",
    "erf",
    "exp",
    "expm1",
    "floor",
    "is_nan",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "position",
    "power",
    "remainder",
    "round_even",
    "sin",
    "sqrt",
    "tanh",
    "where",
]
