"""The straight-line code of the loop kernel: its instructions, its writes, and the traps that they can raise."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sardonyx.backends.cpu.codegen import elements, integers, transcendental
from sardonyx.backends.cpu.codegen.arguments import WORD, Status, end_run
from sardonyx.backends.cpu.codegen.builder import BIT, I32, IRValue, Type
from sardonyx.backends.cpu.codegen.loop_memory import Location, LoopMemory, Point
from sardonyx.ir.dtypes import DType

_TRAPS = {
    "index": Status.INDEX_OUT_OF_RANGE,
    "divide": Status.DIVISION_BY_ZERO,
    "remainder": Status.DIVISION_BY_ZERO,
    "finite": Status.WEIGHT_NOT_FINITE,
}


class Instruction(NamedTuple):
    """An operation of the loop IR (`loop_ir.steps`), whose inputs are the numbers of earlier instructions.

    The `detail` of a "load" or a "count" is a `Location`. A "parameter" is a constant, never NaN, that comes from the
    argument buffer at the position in `detail`.
    """

    operation: str
    dtype: DType
    inputs: tuple[int, ...]
    detail: Hashable


class Write(NamedTuple):
    """A store of the instruction numbered `value`, to a `Location`."""

    operand: int
    displacement: int
    value: int
    #: The instruction that gives an offset in bytes, for a scatter.
    offset: int | None = None
    #: As in `Store`.
    combine: str | None = None
    if_changed: bool = False

    @property
    def location(self) -> Location:
        return self.operand, self.displacement


class LoopBody:
    """Emits instructions at points of the loop nest. The result of a "reduce" must already be in the point's values."""

    def __init__(
        self, instructions: Sequence[Instruction], memory: LoopMemory, parameters: IRValue, widths: Iterable[int]
    ) -> None:
        """`parameters` is the address of the "parameter" values in the argument buffer. `widths` are in lanes."""
        self.instructions, self.memory = instructions, memory
        self.code = code = memory.code
        traps = {_TRAPS[each.operation] for each in instructions if each.operation in _TRAPS}
        self._trapped = {status: code.variable(code.constant(0, BIT)) for status in sorted(traps)}
        self._parameters = {
            position: code.load(parameters + position * WORD, elements.register_type(dtype))
            for operation, dtype, _, position in instructions
            if operation == "parameter" and isinstance(position, int)
        }
        # Left to itself, LLVM repeats these broadcasts in the innermost loop as soon as registers run short.
        self._broadcasts = {
            (value.name, lanes): value.splat(lanes)
            for lanes in widths
            for value in self._parameters.values()
            if value.type.is_float
        }

    def evaluate(self, roots: Iterable[int], point: Point) -> list[IRValue]:
        roots = list(roots)
        for index in self.dependencies(roots, point.values):
            point.values[index] = self._compute(self.instructions[index], point)
        return [point.values[root] for root in roots]

    def dependencies(self, roots: Iterable[int], known: Container[int] = ()) -> list[int]:
        """The instructions that it takes to compute `roots` from the `known` ones, in order."""
        found, stack = set(), list(roots)
        while stack:
            if (index := stack.pop()) not in found and index not in known:
                found.add(index)
                stack += self.instructions[index].inputs
        return sorted(found)

    def store(self, writes: Sequence[Write], point: Point) -> None:
        # Every load comes before any store, because an update writes the memory that it reads.
        values = self.evaluate((write.value for write in writes), point)
        for write, value in zip(writes, values, strict=True):
            dtype = self.instructions[write.value].dtype
            offset = None if write.offset is None else self.evaluate([write.offset], point)[0]
            if write.if_changed:
                with self.code.when(self._any_bit_differs(self.memory.load(write.location, dtype, point), value)):
                    self.memory.store(write.location, value, dtype, point, offset)
                continue
            if write.combine:
                old = self.memory.load(write.location, dtype, point, offset)
                value = elements.apply(write.combine, dtype, old, value)
            self.memory.store(write.location, value, dtype, point, offset)

    def raise_traps(self, frame: IRValue) -> None:
        """Ends the run if any instruction trapped. Until this point, the kernel continued with a safe substitute."""
        for status, has_happened in self._trapped.items():
            with self.code.when(has_happened.value):
                end_run(frame, status)

    def _compute(self, instruction: Instruction, point: Point) -> IRValue:
        code, dtype = self.code, instruction.dtype
        detail: Any = instruction.detail
        inputs = self._operands(instruction.inputs, point)
        match instruction.operation:
            case "constant":
                return elements.constant(code, detail, dtype)
            case "parameter":
                return self._parameters[detail]
            case "maximum" | "minimum" if (
                dtype.kind == "f" and self.instructions[instruction.inputs[1]].operation == "parameter"
            ):
                return (code.maximum if instruction.operation == "maximum" else code.minimum)(*inputs)
            case "add" | "subtract" if (
                dtype.kind == "f" and self.instructions[instruction.inputs[0]].detail == "unrounded"
            ):
                factors = self._operands(self.instructions[instruction.inputs[0]].inputs, point)
                return code.intrinsic("fmuladd", *factors, inputs[1] if instruction.operation == "add" else -inputs[1])
            case "multiply" if detail == "narrow":
                return integers.narrow_multiply(*inputs)
            case "low_bits":
                return inputs[0].convert("bitcast", I32).convert("trunc", elements.STORED[dtype])
            case "load" if inputs and inputs[0].type.element == "i8":
                return integers.look_up(point.addresses[detail[0]] + detail[1], inputs[0])
            case "count":
                return self.memory.address(detail, point, contiguous=0)
            case "load":
                return self.memory.load(detail, dtype, point, *inputs)
            case "cast":
                return elements.cast(inputs[0], self.instructions[instruction.inputs[0]].dtype, dtype)
            case "bitcast":
                return inputs[0].convert("bitcast", elements.register_type(dtype))
            case "index":
                index, length = inputs
                index = code.select(index < 0, index + length, index)
                return code.select(self._trap_if(instruction, code.binary("icmp uge", index, length), point), 0, index)
            case "finite":
                self._trap_if(instruction, elements.is_not_finite(inputs[0]), point)
                return inputs[0]
            case "exp" if detail == "not positive":
                return transcendental.exp_of_negative(inputs[0])
            case "divide" | "remainder" if dtype.kind != "f":
                inputs[1] = code.select(self._trap_if(instruction, inputs[1].equals(0), point), 1, inputs[1])
                # LLVM turns a division by a constant into a multiplication.
                if np.can_cast(dtype, np.int32) and self.instructions[instruction.inputs[1]].operation != "constant":
                    return elements.divide_as_floats(instruction.operation, dtype, *inputs)
        return elements.apply(instruction.operation, self.instructions[instruction.inputs[-1]].dtype, *inputs)

    def _operands(self, indices: Sequence[int], point: Point) -> list[IRValue]:
        values = [point.values[index] for index in indices]
        lanes = max((each.type.lanes for each in values), default=1)
        return [self._broadcasts.get((each.name, lanes), each) for each in values]

    def _trap_if(self, instruction: Instruction, condition: IRValue, point: Point) -> IRValue:
        self._trapped[_TRAPS[instruction.operation]].value |= self.code.any(point.unless_masked(condition))
        return condition

    def _any_bit_differs(self, old: IRValue, new: IRValue) -> IRValue:
        bits = Type(f"i{old.type.bits}")
        return self.code.any(old.convert("bitcast", bits).differs(new.convert("bitcast", bits)))
