"""Typed expressions over one element of each input."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from sardonyx.ir.dtypes import BOOL, INT64, DType


def _binary(
    operation: str, *, reflected: bool = False, dtype: DType | None = None
) -> Callable[[Scalar, Scalar | float], Scalar]:
    def method(self: Scalar, other: Scalar | float) -> Scalar:
        return apply(operation, *((other, self) if reflected else (self, other)), dtype=dtype)

    return method


@dataclass(frozen=True, eq=False, slots=True)
class Scalar:
    """One operation and its operands, which all have one type: nothing is promoted without `astype`.

    Floats follow IEEE 754, with NaN and infinities. Integers wrap, and `/` truncates towards zero; dividing
    them by zero is an error of the run. `&`, `|`, `^` and `~` are logical on booleans, bitwise on integers.
    `>>` keeps a signed integer's sign, and a count that is negative or not below the width shifts every bit out.
    """

    operation: str
    dtype: DType
    operands: tuple[Scalar, ...] = ()
    #: The payload of a leaf: a constant's value, an argument's index, a position's axis.
    detail: Hashable = None

    __array_ufunc__ = None

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", reflected=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", reflected=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", reflected=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shift_left"), _binary("shift_right")
    __lt__, __gt__ = _binary("less", dtype=BOOL), _binary("less", reflected=True, dtype=BOOL)
    __le__, __ge__ = _binary("at_most", dtype=BOOL), _binary("at_most", reflected=True, dtype=BOOL)
    equals = _binary("equal", dtype=BOOL)

    def __neg__(self) -> Scalar:
        return apply("negate", self)

    def __abs__(self) -> Scalar:
        return apply("abs", self)

    def __invert__(self) -> Scalar:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a scalar expression has no truth value; use scalar.where")

    def astype(self, dtype: DType | type) -> Scalar:
        """A C-style conversion. A float outside an integer type's range gives an unspecified value."""
        return self if self.dtype == dtype else Scalar("cast", np.dtype(dtype), (self,))


def argument(index: int, dtype: DType) -> Scalar:
    """The element of the node's input number `index`."""
    return Scalar("argument", dtype, detail=index)


def constant(value: float, dtype: DType | type) -> Scalar:
    with np.errstate(all="ignore"):
        return Scalar("constant", np.dtype(dtype), detail=np.asarray(value).astype(dtype).item())


def bitcast(x: Scalar, dtype: DType | type) -> Scalar:
    """The bits of `x` as another type of the same size. Neither is bool."""
    return x if x.dtype == dtype else Scalar("bitcast", np.dtype(dtype), (x,))


def position(axis: int) -> Scalar:
    """The index of the output element along `axis`, counted from the first axis."""
    return Scalar("position", INT64, detail=axis)


def apply(operation: str, *operands: Scalar | float, dtype: DType | None = None) -> Scalar:
    typed = unify(operands)
    return Scalar(operation, typed[0].dtype if dtype is None else dtype, typed)


def unify(operands: Iterable[Scalar | float]) -> tuple[Scalar, ...]:
    """`operands`, with Python numbers turned into constants of the others' type."""
    operands = tuple(operands)
    types = {operand.dtype for operand in operands if isinstance(operand, Scalar)}
    if len(types) != 1:
        raise TypeError(f"operands need exactly one type among them, not {sorted(map(str, types))}")
    (dtype,) = types
    return tuple(each if isinstance(each, Scalar) else constant(each, dtype) for each in operands)


def ordered(roots: Iterable[Scalar]) -> list[Scalar]:
    """Every expression under `roots`, once, and after its operands."""
    done: dict[Scalar, None] = {}
    stack = list(roots)[::-1]
    while stack:
        for operand in stack[-1].operands:
            if operand not in done:
                stack.append(operand)
                break
        else:
            done[stack.pop()] = None
    return list(done)


def substitute(
    roots: Iterable[Scalar], replacement: Callable[[Scalar], Scalar], known: Mapping[Scalar, Scalar] | None = None
) -> list[Scalar]:
    """`roots` rebuilt from the leaves up, with `replacement` applied to every expression that has no `known` one."""
    roots = list(roots)
    new: dict[Scalar, Scalar] = {}
    for old in ordered(roots):
        if known and old in known:
            new[old] = known[old]
            continue
        operands = old.operands and tuple(map(new.__getitem__, old.operands))
        same = operands == old.operands
        new[old] = replacement(old if same else Scalar(old.operation, old.dtype, operands, old.detail))
    return [new[root] for root in roots]
