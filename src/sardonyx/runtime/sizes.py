"""Size programs: all the integer arithmetic that binds a compiled graph to the shapes of its inputs.

Strides, buffer sizes and the choice of cache blocks are ordinary Python functions of sizes. Called with numbers, they
give numbers. Called with `SymbolicInt`s, they are traced into a straight-line program, which native code then evaluates
for each new shape. Such functions use `minimum`, `maximum` and `select` in place of branches.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from typing import Any, TypeAlias, TypeVar

import numpy as np

from sardonyx.ir import algebra
from sardonyx.ir.algebra import Expression
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import Array


class Opcode(IntEnum):
    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    #: Rounds down, and gives 0 for a divisor of 0.
    DIVIDE = 3
    MINIMUM = 4
    MAXIMUM = 5
    LESS = 6
    #: The second operand if the first is not 0, and otherwise the third.
    SELECT = 7


def _operator(opcode: Opcode, *, reflected: bool = False) -> Callable[[SymbolicInt, Integer], Integer]:
    def method(self: SymbolicInt, other: Integer) -> Integer:
        return self.builder.apply(opcode, *((other, self) if reflected else (self, other)))

    return method


class SymbolicInt:
    """A register of a size program. Comparisons give a `SymbolicInt` that is 1 or 0, but `==` compares registers."""

    __slots__ = ("builder", "register")

    def __init__(self, builder: SizeBuilder, register: int) -> None:
        self.builder, self.register = builder, register

    __add__ = __radd__ = _operator(Opcode.ADD)
    __mul__ = __rmul__ = _operator(Opcode.MULTIPLY)
    __sub__, __rsub__ = _operator(Opcode.SUBTRACT), _operator(Opcode.SUBTRACT, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(Opcode.DIVIDE), _operator(Opcode.DIVIDE, reflected=True)
    __lt__, __gt__ = _operator(Opcode.LESS), _operator(Opcode.LESS, reflected=True)

    def __le__(self, other: Integer) -> Integer:
        return 1 - (self > other)

    def __ge__(self, other: Integer) -> Integer:
        return 1 - (self < other)

    def __bool__(self) -> bool:
        raise TypeError("a size has no truth value at compile time; use select")


Integer: TypeAlias = "int | SymbolicInt"


def minimum(*values: Integer) -> Integer:
    return _extreme(Opcode.MINIMUM, min, values)


def maximum(*values: Integer) -> Integer:
    return _extreme(Opcode.MAXIMUM, max, values)


def select(condition: Integer, if_true: Integer, if_false: Integer) -> Integer:
    """Both sides are evaluated, so neither may divide by zero."""
    if isinstance(condition, int) or if_true == if_false:
        return if_false if condition == 0 else if_true
    return condition.builder.apply(Opcode.SELECT, condition, if_true, if_false)


def ceil(dividend: Integer, divisor: Integer) -> Integer:
    """Division that rounds up, for a positive divisor."""
    return (dividend + (divisor - 1)) // divisor


def round_up(number: Integer, multiple: Integer) -> Integer:
    return ceil(number, multiple) * multiple


def _extreme(opcode: Opcode, of_numbers: Callable[[list[int]], int], values: Sequence[Integer]) -> Integer:
    numbers = [each for each in values if isinstance(each, int)]
    result: Integer | None = of_numbers(numbers) if numbers else None
    for each in values:
        if isinstance(each, SymbolicInt):
            result = each if result is None else each.builder.apply(opcode, each, result)
    assert result is not None
    return result


@dataclass(frozen=True)
class SizeProgram:
    #: The registers at the start: constants, and zeros.
    registers: Array
    #: The register that takes the value of each symbolic dimension.
    symbols: Mapping[str, int]
    #: A row for each operation: its opcode, the register that it writes, and three that it may read.
    instructions: Array


Result = TypeVar("Result")
_NEUTRAL = {Opcode.ADD: 0, Opcode.SUBTRACT: 0, Opcode.MULTIPLY: 1, Opcode.DIVIDE: 1}
_FUNCTIONS = {"floor": Opcode.DIVIDE, "Min": Opcode.MINIMUM, "Max": Opcode.MAXIMUM}


class SizeBuilder:
    """Records a size program. An operation that was recorded before is reused."""

    def __init__(self) -> None:
        self._registers: list[int] = []
        self._symbols: dict[str, int] = {}
        self._instructions: list[tuple[int, ...]] = []
        #: Values that are already computed, by their dimension, atom or operation.
        self._values: dict[Hashable, Integer] = {}
        self._constants: dict[int, int] = {}
        self._calls: dict[Hashable, Any] = {}

    def of(self, dim: Dim | SymbolicInt) -> Integer:
        if not isinstance(dim, Expression):
            return dim
        if (total := self._values.get(dim)) is None:
            total = 0
            for atoms, factor in dim.terms.items():
                total = reduce(operator.mul, map(self._of_atom, atoms), factor) + total
            self._values[dim] = total
        return total

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments)`, with a `SymbolicInt` for each symbolic dimension. Equal calls are made once."""
        if (key := (function, *arguments)) not in self._calls:
            self._calls[key] = function(*map(self.of, arguments))
        result: Result = self._calls[key]
        return result

    def new_register(self, value: int = 0) -> SymbolicInt:
        self._registers.append(value)
        return SymbolicInt(self, len(self._registers) - 1)

    def register_of(self, value: Dim | SymbolicInt) -> int:
        if isinstance(size := self.of(value), SymbolicInt):
            return size.register
        if size not in self._constants:
            self._constants[size] = self.new_register(size).register
        return self._constants[size]

    def apply(self, opcode: Opcode, *operands: Integer) -> Integer:
        if operands[-1] == _NEUTRAL.get(opcode):
            return operands[0]
        if (result := self._values.get(key := (opcode, *operands))) is None:
            result = self._values[key] = self.new_register()
            sources = (*map(self.register_of, operands), 0)
            self._instructions.append((opcode, result.register, *sources[:3]))
        return result

    def finish(self) -> SizeProgram:
        """Raises `OverflowError` if a constant does not fit in 64 bits."""
        instructions = np.array(self._instructions, np.int64).reshape(-1, 5)
        return SizeProgram(np.array(self._registers, np.int64), self._symbols, instructions)

    def _of_atom(self, atom: algebra.Atom) -> Integer:
        if not isinstance(atom, algebra.Call):
            if atom not in self._values:
                size = self._values[atom] = self.new_register()
                self._symbols[atom.text] = size.register
            return self._values[atom]
        left, right = self.of(atom.left), self.of(atom.right)
        if atom.function == "broadcast":
            return select(left - 1, left, right)
        return self.apply(_FUNCTIONS[atom.function], left, right)
