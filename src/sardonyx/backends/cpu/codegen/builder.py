"""Writing LLVM IR as if it were Python: values have operators, and control flow is `for` and `with`.

for index in code.loop(0, count):
    with code.when(index > 0):
        total.value += code.load(data + index * 4, FLOAT)
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeAlias

from sardonyx.backends.cpu.target import Target


class Type(NamedTuple):
    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def bits(self) -> int:
        return _FLOAT_BITS.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells this type."""
        element = "p0" if self.element == "ptr" else f"{'f' if self.is_float else 'i'}{self.bits}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def times(self, lanes: int) -> Type:
        """The same element type with this number of lanes."""
        return Type(self.element, lanes)


_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
BIT, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
HALF, FLOAT, DOUBLE, POINTER, VOID = map(Type, ("half", "float", "double", "ptr", "void"))

CACHE_LINE = 64

#: A Python number becomes a constant with the type of the other operand.
IROperand: TypeAlias = "IRValue | float"


def _arithmetic(
    on_integers: str, on_floats: str = "", *, reflected: bool = False
) -> Callable[[IRValue, IROperand], IRValue]:
    def method(self: IRValue, other: IROperand) -> IRValue:
        instruction = on_floats if self.type.is_float else on_integers
        return self.code.binary(instruction, *((other, self) if reflected else (self, other)))

    return method


class IRValue:
    """A typed SSA value. Integers are signed, a scalar is splatted to match a vector, and pointer offsets are bytes."""

    __slots__ = ("code", "name", "type")

    def __init__(self, code: Code, value_type: Type, name: str) -> None:
        self.code, self.type, self.name = code, value_type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __add__(self, other: IROperand) -> IRValue:
        if isinstance(other, int) and other == 0 and not self.type.is_float:
            return self
        if self.type.element == "ptr":
            offset = self.code.typed(other, I64)
            return self.code.emit(POINTER.times(offset.type.lanes), f"getelementptr i8, {self}, {offset}")
        return self.code.binary("fadd" if self.type.is_float else "add", self, other)

    __radd__ = __add__
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __truediv__, __rtruediv__ = _arithmetic("sdiv", "fdiv"), _arithmetic("sdiv", "fdiv", reflected=True)
    #: For counts and indices, which are never negative.
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__ = _arithmetic("icmp slt", "fcmp olt"), _arithmetic("icmp sle", "fcmp ole")
    __gt__, __ge__ = _arithmetic("icmp sgt", "fcmp ogt"), _arithmetic("icmp sge", "fcmp oge")
    equals, differs = _arithmetic("icmp eq", "fcmp oeq"), _arithmetic("icmp ne", "fcmp une")

    def __neg__(self) -> IRValue:
        return self.code.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> IRValue:
        return self ^ -1

    def convert(self, instruction: str, to: Type) -> IRValue:
        """A cast such as "sext" or "bitcast", lane by lane."""
        to = to.times(self.type.lanes)
        return self if to == self.type else self.code.emit(to, f"{instruction} {self} to {to}")

    def splat(self, lanes: int) -> IRValue:
        if self.type.lanes == lanes:
            return self
        vector = self.type.times(lanes)
        if self.name[0] != "%":
            return IRValue(self.code, vector, f"splat ({self})")
        return self.code.emit(vector, f"insertelement {vector} poison, {self}, i32 0").shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: IRValue | None = None) -> IRValue:
        """The given lanes of this vector followed by `other`."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.code.emit(self.type.times(len(lanes)), f"shufflevector {self}, {other or self}, {mask}")

    def lane(self, index: int) -> IRValue:
        if self.type.lanes == 1:
            return self
        return self.code.emit(self.type.times(1), f"extractelement {self}, i32 {index}")


class Variable:
    """A mutable variable: an `alloca`, which LLVM promotes to registers."""

    def __init__(self, initial: IRValue) -> None:
        self._code, self._type = initial.code, initial.type
        self._slot = self._code.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> IRValue:
        return self._code.load(self._slot, self._type)

    @value.setter
    def value(self, new: IRValue) -> None:
        self._code.store(self._slot, new)


#: LLVM's loader reserves only the GOT entries that the code names, and aborts if a stub needs another. So all calls go
#: through the GOT: ours because of `nonlazybind`, and those that LLVM adds because of this module flag.
_CALLS_THROUGH_GOT = '!llvm.module.flags = !{!0}\n!0 = !{i32 7, !"RtLibUseGOT", i32 1}'


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self._functions: list[Code] = []

    def function(
        self, name: str, parameters: Sequence[Type], result: Type = VOID, *, internal: bool = False
    ) -> tuple[Code, list[IRValue]]:
        """A new function and its parameters."""
        self._functions.append(code := Code(self, name, parameters, result, internal))
        return code, code.parameters

    @property
    def calls_library(self) -> bool:
        return not all(name.startswith("llvm.") for name in self.declarations)

    def __str__(self) -> str:
        return "\n".join((*self.declarations.values(), *map(str, self._functions), _CALLS_THROUGH_GOT))


class Kernel(Protocol):
    """A frozen description of a function. Its `repr` is its identity, also in the cache on disk."""

    def __hash__(self) -> int: ...

    def write(self, module: Module, name: str) -> None: ...


class Code:
    """The body of one function, while it is written."""

    def __init__(self, module: Module, name: str, parameters: Sequence[Type], result: Type, internal: bool) -> None:
        self.module, self.target = module, module.target
        self.address = IRValue(self, POINTER, f"@{name}")
        self.parameters = [IRValue(self, each, f"%p{index}") for index, each in enumerate(parameters)]
        self._result, self._internal = result, internal
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._serial = itertools.count()

    def __str__(self) -> str:
        signature = f"{self._result} {self.address.name}({', '.join(map(str, self.parameters))})"
        head = f"define {'internal ' * self._internal}{signature} nounwind noinline {{"
        end = "ret void" if self._result == VOID else "unreachable"
        return "\n".join((head, "entry:", *self._slots, *self._lines, end, "}"))

    def emit(self, result: Type, instruction: str) -> IRValue:
        name = f"%v{next(self._serial)}"
        self._lines.append(instruction if result == VOID else f"{name} = {instruction}")
        return IRValue(self, result, name)

    # Values

    def constant(self, number: float, of: Type = I64) -> IRValue:
        if of.is_float:
            rounded = struct.unpack("f", struct.pack("f", number))[0] if of.element == "float" else number
            text = f"0x{struct.pack('>d', rounded).hex()}"
        else:
            text = str(int(number) & 1 if of.bits == 1 else int(number))
        return IRValue(self, of.times(1), text).splat(of.lanes)

    def typed(self, operand: IROperand, of: Type) -> IRValue:
        return operand if isinstance(operand, IRValue) else self.constant(operand, of)

    def lane_numbers(self, lanes: int, of: Type = I64) -> IRValue:
        return IRValue(self, of.times(lanes), f"<{', '.join(f'{of} {lane}' for lane in range(lanes))}>")

    def first_lanes(self, count: IRValue, lanes: int) -> IRValue:
        """The mask of the first `count` lanes, where `count` may be negative or above `lanes`."""
        return self.lane_numbers(lanes, I32) < self.minimum(count, lanes).convert("trunc", I32)

    def vector(self, elements: Sequence[IRValue]) -> IRValue:
        if len(elements) == 1:
            return elements[0]
        result = IRValue(self, elements[0].type.times(len(elements)), "poison")
        for index, element in enumerate(elements):
            result = self.emit(result.type, f"insertelement {result}, {element}, i32 {index}")
        return result

    def matched(self, *operands: IROperand, lanes: int = 1) -> list[IRValue]:
        """Converts `operands` to one type: numbers become constants, and scalars are splatted."""
        types = [operand.type for operand in operands if isinstance(operand, IRValue)] or [I64]
        lanes = max(lanes, *(each.lanes for each in types))
        return [self.typed(operand, types[0].times(1)).splat(lanes) for operand in operands]

    def binary(self, instruction: str, left: IROperand, right: IROperand) -> IRValue:
        left, right = self.matched(left, right)
        result = BIT.times(left.type.lanes) if "cmp" in instruction else left.type
        return self.emit(result, f"{instruction} {left}, {right.name}")

    def select(self, condition: IRValue, if_true: IROperand, if_false: IROperand) -> IRValue:
        if_true, if_false = self.matched(if_true, if_false, lanes=condition.type.lanes)
        return self.emit(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def minimum(self, left: IRValue, right: IROperand) -> IRValue:
        """A NaN in `left` propagates, and one in `right` does not; likewise for `maximum`."""
        return self.select(left > right, right, left)

    def maximum(self, left: IRValue, right: IROperand) -> IRValue:
        return self.select(left < right, right, left)

    def call(self, function: str | IRValue, result: Type, *arguments: IROperand) -> IRValue:
        """Call an address, or an outside function by name. Python numbers are passed as i64."""
        values = [self.typed(argument, I64) for argument in arguments]
        if isinstance(function, str):
            parameters = ", ".join(str(value.type) for value in values)
            self.module.declarations[function] = f"declare {result} @{function}({parameters}) nonlazybind"
        callee = f"@{function}" if isinstance(function, str) else function.name
        return self.emit(result, f"call {result} {callee}({', '.join(map(str, values))})")

    def intrinsic(self, name: str, *operands: IROperand) -> IRValue:
        """An intrinsic whose operands and result have one type, such as "sqrt" or "fmuladd"."""
        values = self.matched(*operands)
        return self.call(f"llvm.{name}.{values[0].type.suffix}", values[0].type, *values)

    def opaque(self, value: IRValue) -> IRValue:
        """An optimization barrier: passes an integer, a pointer or an x86 vector through empty inline assembly."""
        register = "r" if value.type.lanes == 1 else "v"
        return self.emit(value.type, f'call {value.type} asm "", "={register},0"({value})')

    def any(self, bits: IRValue) -> IRValue:
        return bits if bits.type.lanes == 1 else self.call(f"llvm.vector.reduce.or.{bits.type.suffix}", BIT, bits)

    # Memory. Nothing is assumed to be aligned, and lanes outside a mask are not touched and read as zero.

    def allocate(self, of: Type) -> IRValue:
        name = f"%v{next(self._serial)}"
        self._slots.append(f"{name} = alloca {of}")
        return IRValue(self, POINTER, name)

    def variable(self, initial: IROperand) -> Variable:
        return Variable(self.typed(initial, I64))

    def load(self, address: IRValue, of: Type = I64, mask: IRValue | None = None) -> IRValue:
        """A load, or a gather if `address` is a vector."""
        if mask is None and address.type.lanes == 1:
            return self.emit(of, f"load {of}, {address}, align 1")
        name = f"llvm.masked.{'load' if address.type.lanes == 1 else 'gather'}.{of.suffix}.{address.type.suffix}"
        return self.call(name, of, address, mask or self.constant(1, BIT.times(of.lanes)), self.constant(0, of))

    def store(self, address: IRValue, value: IRValue, mask: IRValue | None = None) -> None:
        """A store, or a scatter if `address` is a vector."""
        if mask is None and address.type.lanes == 1:
            self.emit(VOID, f"store {value}, {address}, align 1")
            return
        kind = "store" if address.type.lanes == 1 else "scatter"
        mask = mask or self.constant(1, BIT.times(value.type.lanes))
        self.call(f"llvm.masked.{kind}.{value.type.suffix}.{address.type.suffix}", VOID, value, address, mask)

    def prefetch(self, address: IRValue, level: int, *, to_write: bool = False) -> None:
        """Prefetches a cache line into the L1 or the L2 cache, as `level` says."""
        self.call("llvm.prefetch.p0", VOID, address, *(self.constant(flag, I32) for flag in (to_write, 4 - level, 1)))

    # Control flow

    @contextmanager
    def when(self, condition: IRValue) -> Iterator[None]:
        inside, after = self._labels(2)
        self._lines += [f"br {condition}, label %{inside}, label %{after}", f"{inside}:"]
        yield
        self._lines += [f"br label %{after}", f"{after}:"]

    @contextmanager
    def repeat_while(self, condition: Callable[[], IRValue]) -> Iterator[None]:
        test, body, after = self._labels(3)
        self._lines += [f"br label %{test}", f"{test}:"]
        holds = condition()
        self._lines += [f"br {holds}, label %{body}, label %{after}", f"{body}:"]
        yield
        self._lines += [f"br label %{test}", f"{after}:"]

    def loop(self, start: IROperand, stop: IROperand, step: IROperand = 1) -> Iterator[IRValue]:
        """Like `range`, in the generated code: the Python body runs once, to write the loop's body."""
        counter = self.variable(start)
        with self.repeat_while(lambda: counter.value < stop):
            yield (index := counter.value)
            counter.value = index + step

    def ret(self, result: IRValue | None = None) -> None:
        self._lines += [f"ret {result or 'void'}", f"{self._labels(1)[0]}:"]

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._serial)}" for _ in range(count)]
