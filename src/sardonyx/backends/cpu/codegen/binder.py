"""The kernel that binds a table to input shapes: it evaluates a size program, lays out the arena, and patches words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.arena_layout import lay_out, write_first_fit
from sardonyx.backends.cpu.codegen.arguments import WORD, ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import I64, POINTER, Code, IRValue, Module, Type
from sardonyx.runtime.sizes import Opcode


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
    #: The most bytes that slots may take; see `arena_layout`.
    slot_budget: Any


@dataclass(frozen=True)
class BinderKernel:
    """`bind(arguments, registers, table, scratch)` gives the arena's size, or -1 if a size overflows."""

    def write(self, module: Module, name: str) -> None:
        first_fit = write_first_fit(module, f"{name}.place")
        code, (buffer, registers, table, scratch) = module.function(name, (POINTER,) * 4, I64)
        arguments = ArgumentBuffer(buffer, buffer, BinderArguments._fields)
        for row in _rows(arguments, "instructions", "instruction_count", 5):
            result = _evaluate(code, row[0], *(code.load(registers + each * WORD) for each in row[2:]))
            code.store(registers + row[1] * WORD, result)
        total = lay_out(arguments, registers, scratch, first_fit)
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
