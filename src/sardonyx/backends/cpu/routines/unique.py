"""The kernel of Unique.

A hash table numbers the distinct items in order of first occurrence, and only those are then sorted. Elements are
compared by *keys*: integers that order as they do.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sardonyx.backends.cpu.codegen.arguments import TASK, WORD, ArgumentBuffer, should_stop
from sardonyx.backends.cpu.codegen.builder import BIT, I32, I64, IRValue, Module, Type
from sardonyx.backends.cpu.codegen.ordering import GOLDEN, Elements, float_key, in_order
from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.schedule.calls import KernelCall, address, scratch_memory
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.ir.dtypes import DType, is_float
from sardonyx.ir.routines.selections import DistinctItems

#: Steps between two looks at the clock, less one.
_POLL_MASK = 4095


@schedule_routine.register
def _schedule(routine: DistinctItems, step: RoutineStep, context: Context) -> list[KernelCall]:
    items, *outputs = filter(None, (*step.inputs, *step.outputs))
    scratch, (total, width) = scratch_memory(), items.shape
    call = KernelCall(
        UniqueTask(items.dtype, routine.is_sorted),
        1,
        (address(items), total, width, address(scratch), *map(address, outputs)),
        step.reads(),
        step.writes(),
        kind=routine.name,
        sizes=items.shape,
        nodes=step.nodes,
        scratch={scratch.buffer: (total + 1) * 2 * WORD},
    )
    return [call]


class UniqueArguments(NamedTuple):
    #: The input, a matrix in C order, and its shape.
    items: Any
    total: Any
    width: Any
    #: Two words for each item, and two more: first for the hash table, and then for sorting.
    scratch: Any
    values: Any
    firsts: Any
    inverse: Any
    counts: Any
    count: Any


@dataclass(frozen=True)
class UniqueTask:
    dtype: DType
    is_sorted: bool

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, *_) = module.function(name, TASK)
        arguments = ArgumentBuffer(buffer, frame, UniqueArguments._fields)
        items, width = _Items(arguments, self.dtype), arguments["width"]
        firsts, inverse, counts = (Elements(arguments.address(each)) for each in ("firsts", "inverse", "counts"))
        count = _number_distinct(arguments, items, firsts, inverse)
        if self.is_sorted:
            _sort(arguments, items, firsts, inverse, count)
        values = Elements(arguments.address("values"), items.elements.element)
        for number in code.loop(0, count):
            counts[number], first = code.constant(0), firsts[number]
            for column in code.loop(0, width):
                values[number * width + column] = items.elements[first * width + column]
        for item in code.loop(0, arguments["total"]):
            counts[inverse[item]] += 1
        code.store(arguments.address("count"), count)


class _Items:
    def __init__(self, arguments: ArgumentBuffer, dtype: DType) -> None:
        self._dtype, self._width = dtype, arguments["width"]
        self.elements = Elements(arguments.address("items"), Type(f"i{dtype.itemsize * 8}"))

    def hash(self, item: IRValue) -> IRValue:
        code = item.code
        mixed = code.variable(0)
        for column in code.loop(0, self._width):
            mixed.value = (mixed.value + self._key(item, column)) * GOLDEN
            mixed.value = (mixed.value ^ code.binary("lshr", mixed.value, 32)) * GOLDEN
        return mixed.value

    def first_difference(self, left: IRValue, right: IRValue) -> tuple[IRValue, IRValue]:
        """The keys of two items at the first column where they differ. They are equal if the items are."""
        code = left.code
        column, ours, theirs = code.variable(0), code.variable(0), code.variable(0)
        with code.repeat_while(lambda: (column.value < self._width) & ours.value.equals(theirs.value)):
            ours.value, theirs.value = self._key(left, column.value), self._key(right, column.value)
            column.value += 1
        return ours.value, theirs.value

    def _key(self, item: IRValue, column: IRValue) -> IRValue:
        bits, dtype = self.elements[item * self._width + column], self._dtype
        highest = 2 ** (bits.type.bits - 1) - 1
        if is_float(dtype):
            bits = float_key(bits, int(np.array(np.inf, dtype).view(f"i{dtype.itemsize}")), highest)
        elif dtype.kind == "u":
            bits ^= ~highest
        return bits.convert("sext", I64)


def _number_distinct(arguments: ArgumentBuffer, items: _Items, firsts: Elements, inverse: Elements) -> IRValue:
    """Fills `firsts` and `inverse`, and gives the number of distinct items. The table is at most half full."""
    code, total = arguments.start.code, arguments["total"]
    shift = code.call("llvm.ctlz.i64", I64, total | 1, code.constant(1, BIT)) - 1
    last_slot, table = code.binary("lshr", code.constant(-1), shift), Elements(arguments.address("scratch"), I32)
    for each in code.loop(0, last_slot + 1):
        table[each] = code.constant(-1, I32)
    count = code.variable(0)
    for item in _polling(arguments, total):
        slot, is_found = code.variable(code.binary("lshr", items.hash(item), shift)), code.variable(item < 0)
        with code.repeat_while(lambda: ~is_found.value):  # noqa: B023
            with code.when(table[slot.value] < 0):
                table[slot.value], firsts[count.value] = count.value.convert("trunc", I32), item
                count.value += 1
            inverse[item] = number = table[slot.value].convert("sext", I64)
            is_found.value = IRValue.equals(*items.first_difference(firsts[number], item))
            slot.value = (slot.value + 1) & last_slot
    return count.value


def _sort(arguments: ArgumentBuffer, items: _Items, firsts: Elements, inverse: Elements, count: IRValue) -> None:
    """Sorts `firsts` by their items, and renumbers `inverse` to match."""
    code = count.code
    stack, rank = Elements(arguments.address("scratch")), code.variable(0)
    ranks = Elements(stack.at(count))

    def is_less(left: IRValue, right: IRValue) -> IRValue:
        ours, theirs = items.first_difference(left, right)
        return ours < theirs

    for first in in_order(firsts, count, stack, is_less, lambda: code.constant(1, BIT)):
        _poll(arguments, rank.value)
        ranks[inverse[first]] = rank.value
        rank.value += 1
    for item in code.loop(0, arguments["total"]):
        inverse[item] = ranks[inverse[item]]


def _polling(arguments: ArgumentBuffer, count: IRValue) -> Iterator[IRValue]:
    for index in count.code.loop(0, count):
        _poll(arguments, index)
        yield index


def _poll(arguments: ArgumentBuffer, step: IRValue) -> None:
    code = step.code
    with code.when((step & _POLL_MASK).equals(0)), code.when(should_stop(arguments.frame)):
        code.ret()
