"""The kernel that binds a table to input shapes: it evaluates a size program, lays out the arena, and patches words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.arguments import WORD, ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import BIT, I64, POINTER, Code, IRValue, Module, Type
from sardonyx.formats.alignment import ALIGNMENT
from sardonyx.runtime.sizes import Opcode

#: Up to this many buffers of at least this size, such as an embedding's gradient, are placed before all others. In
#: order of first use, they would find no gap wide enough.
_MAX_EARLY, _EARLY_BYTES = 8, 16 << 20
#: The largest buffer. No machine has more memory, and sums of such sizes still fit in 64 bits.
_MAX_BYTES = 1 << 47
#: Scratch words for each buffer: a flag for whether it is placed, and an entry in the list of placed buffers.
SCRATCH_WORDS = 5
_ENTRY = I64.times(4)


class BinderArguments(NamedTuple):
    """Addresses of the arrays of an `Image`, and their numbers of rows."""

    instructions: Any
    instruction_count: Any
    buffers: Any
    buffer_count: Any
    patches: Any
    patch_count: Any
    #: The bytes at the start of the arena that the frame takes.
    reserved: Any


@dataclass(frozen=True)
class BinderKernel:
    """`bind(arguments, registers, table, scratch)` gives the arena's size, or -1 if a size overflows."""

    def write(self, module: Module, name: str) -> None:
        first_fit = _write_first_fit(module, f"{name}.place")
        code, (buffer, registers, table, scratch) = module.function(name, (POINTER,) * 4, I64)
        arguments = ArgumentBuffer(buffer, buffer, BinderArguments._fields)
        for row in _rows(arguments, "instructions", "instruction_count", 5):
            result = _evaluate(code, row[0], *(code.load(registers + each * WORD) for each in row[2:]))
            code.store(registers + row[1] * WORD, result)
        total = _lay_out(arguments, registers, scratch, first_fit)
        for position, register in _rows(arguments, "patches", "patch_count", 2):
            code.store(word := table + position * WORD, code.load(word) + code.load(registers + register * WORD))
        code.ret(total)


def _rows(arguments: ArgumentBuffer, field: str, count: str, width: int) -> Iterator[list[IRValue]]:
    """Writes a loop over a matrix of words that has `width` columns, and yields the words of a row."""
    code, start = arguments.start.code, arguments.pointer(field)
    for index in code.loop(0, arguments[count]):
        yield [code.load(start + (index * width + column) * WORD) for column in range(width)]


def _evaluate(code: Code, opcode: IRValue, a: IRValue, b: IRValue, c: IRValue) -> IRValue:
    """Evaluates one instruction. All opcodes but division are computed, and one result is selected.

    Sums and products are computed in 128 bits, and the kernel returns -1 if one overflows 64.
    """
    wide_a, wide_b = (each.convert("sext", Type("i128")) for each in (a, b))
    wide = code.select(opcode.equals(Opcode.ADD), wide_a + wide_b, wide_a - wide_b)
    wide = code.select(opcode.equals(Opcode.MULTIPLY), wide_a * wide_b, wide)
    result = wide.convert("trunc", I64)
    with code.when((opcode <= Opcode.MULTIPLY) & result.convert("sext", wide.type).differs(wide)):
        code.ret(code.constant(-1))
    quotient = code.variable(a * b)  # Correct for a divisor of 0 or -1, where `sdiv` could trap.
    with code.when(opcode.equals(Opcode.DIVIDE) & b.differs(0) & b.differs(-1)):
        remainder = a - a / b * b
        quotient.value = a / b - (remainder.differs(0) & ((remainder ^ b) < 0)).convert("zext", I64)
    others = {
        Opcode.DIVIDE: quotient.value,
        Opcode.MINIMUM: code.minimum(a, b),
        Opcode.MAXIMUM: code.maximum(a, b),
        Opcode.LESS: (a < b).convert("zext", I64),
        Opcode.SELECT: code.select(a.differs(0), b, c),
    }
    for other, value in others.items():
        result = code.select(opcode.equals(other), value, result)
    return result


def _lay_out(arguments: ArgumentBuffer, registers: IRValue, scratch: IRValue, first_fit: IRValue) -> IRValue:
    """Writes each buffer's offset to its register, and returns the arena's size. `scratch` must be zeroed."""
    code, buffers, count = registers.code, arguments.pointer("buffers"), arguments["buffer_count"]
    total, placed, placed_count = code.variable(arguments["reserved"]), scratch + count * WORD, code.allocate(I64)
    code.store(placed_count, code.constant(0))

    def size_of(index: IRValue) -> IRValue:
        return code.load(registers + code.load(buffers + index * (4 * WORD)) * WORD)

    def is_unplaced(index: IRValue) -> IRValue:
        return code.load(scratch + index * WORD).equals(0)

    def put(index: IRValue, is_in_order: bool) -> None:
        first, last, register = (code.load(buffers + (index * 4 + column) * WORD) for column in (1, 2, 3))
        with code.when(size_of(index) > _MAX_BYTES):
            code.ret(code.constant(-1))
        size = (size_of(index) + (ALIGNMENT - 1)) & -ALIGNMENT
        expired = first if is_in_order else 0
        offset = code.call(first_fit, I64, placed, placed_count, arguments["reserved"], size, first, last, expired)
        code.store(registers + register * WORD, offset)
        code.store(scratch + index * WORD, code.constant(1))
        total.value = code.maximum(total.value, offset + size)

    for _ in code.loop(0, _MAX_EARLY):
        largest, size = code.variable(-1), code.variable(_EARLY_BYTES - 1)
        for index in code.loop(0, count):
            with code.when(is_unplaced(index) & (size_of(index) > size.value)):
                largest.value, size.value = index, size_of(index)
        with code.when(largest.value >= 0):
            put(largest.value, False)
    for index in code.loop(0, count):
        with code.when(is_unplaced(index)):
            put(index, True)
    return total.value


def _write_first_fit(module: Module, name: str) -> IRValue:
    """Writes a first-fit allocator, which returns the lowest free offset: that memory is the likeliest to be in cache.

    `placed` lists the start, end, first step and last step of each buffer so far, sorted by start. The new buffer is
    inserted. Entries whose last step is before `expired` cannot overlap any later buffer in time, and are dropped.
    """
    parameters = (POINTER, POINTER, I64, I64, I64, I64, I64)
    code, (placed, count, floor, size, first, last, expired) = module.function(name, parameters, I64, internal=True)
    offset, kept, has_fit = code.variable(floor), code.variable(0), code.variable(code.constant(0, BIT))

    def entry_at(index: IRValue) -> IRValue:
        return placed + index * (_ENTRY.lanes * WORD)

    for index in code.loop(0, code.load(count)):
        entry = code.load(entry_at(index), _ENTRY)
        start, end, other_first, other_last = map(entry.lane, range(4))
        code.store(entry_at(kept.value), entry)
        kept.value += (other_last >= expired).convert("zext", I64)
        with code.when((other_first <= last) & (other_last >= first)):
            has_fit.value |= start - offset.value >= size
            offset.value = code.select(has_fit.value, offset.value, code.maximum(offset.value, end))
    hole = code.variable(kept.value)
    with code.repeat_while(
        lambda: (hole.value > 0) & (code.load(entry_at(code.maximum(hole.value - 1, 0))) > offset.value)
    ):
        code.store(entry_at(hole.value), code.load(entry_at(hole.value - 1), _ENTRY))
        hole.value -= 1
    code.store(entry_at(hole.value), code.vector([offset.value, offset.value + size, first, last]))
    code.store(count, kept.value + 1)
    code.ret(offset.value)
    return code.address
