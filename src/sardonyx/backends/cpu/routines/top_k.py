"""The top-k kernel.

A min-heap holds the best k elements so far, so the worst of them is at its root. Most elements do not beat that one,
and are rejected a whole vector at a time. An *entry* of the heap is one integer. Its high bits are a *key*, which is
larger for a better element, and its low bits are the complement of the element's index. So no two entries are equal,
and the earlier element wins a tie.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen import elements
from sardonyx.backends.cpu.codegen.arguments import WORD, axes_buffer
from sardonyx.backends.cpu.codegen.builder import BIT, I64, IRValue, Module, Type
from sardonyx.backends.cpu.codegen.rows import RowTask
from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.schedule.calls import KernelCall, address, in_bytes
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.schedule.rows import call_by_rows
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.ir import dims
from sardonyx.ir.dtypes import DType
from sardonyx.ir.routines.top_k import TopKSelect

_INDEX_BITS = 32
MAX_ROW_LENGTH = 2**_INDEX_BITS - 1
#: The size of the widest entry. A heap of k entries takes k + 1, with its sentinel.
ENTRY_BYTES = 16
#: Costs in vector operations: of scanning one vector of a row, and of the heap's work for each of the k results.
_SCAN_COST, _HEAP_COST = 8, 400


@schedule_routine.register
def _schedule(routine: TopKSelect, step: RoutineStep, context: Context) -> list[KernelCall]:
    """Each task takes some rows, and each thread has a heap."""
    source, indices = filter(None, (*step.inputs, *step.outputs))
    rows, length, count = dims.product(source.shape[:-1]), source.shape[-1], indices.shape[-1]
    row_axes = axes_buffer(in_bytes(source, source.axes[:-1]))
    call = call_by_rows(
        TopKTask(source.dtype, routine.largest),
        TopKArguments(address(source), row_axes, length, address(indices), count),
        step,
        context,
        rows=rows,
        cost=dims.ceil_divide(length, context.machine.lanes) * _SCAN_COST + count * _HEAP_COST,
        sizes=(rows, length, count),
        operations=rows * (length + count * _HEAP_COST),
        scratch_bytes=(count + 1) * ENTRY_BYTES,
    )
    return [call]


class TopKArguments(NamedTuple):
    #: The input's address, the `axes_buffer` that gives a row's offset, and the length of a row.
    source: Any
    row_axes: Any
    length: Any
    #: The output, a matrix of int64, and its number of columns: k.
    indices: Any
    count: Any


@dataclass(frozen=True)
class TopKTask:
    dtype: DType
    largest: bool

    def write(self, module: Module, name: str) -> None:
        task = RowTask(module, name, TopKArguments._fields)
        code, arguments = task.code, task.arguments
        count, length = arguments["count"], arguments["length"]
        entry_type = I64 if self.dtype.itemsize <= 4 else Type("i128")
        heap = _Heap(task.scratch, entry_type)
        for row in task.rows():
            source = arguments.address("source") + arguments.offset("row_axes", row)
            for index in code.loop(0, count):
                heap[index] = self._entry(source, index, entry_type)
            heap.heapify(count)
            self._scan(source, count, length, heap)
            for done in code.loop(0, count):
                rank = count - 1 - done
                index = ~heap.pop(rank).convert("trunc", I64) & MAX_ROW_LENGTH
                code.store(arguments.address("indices") + (row * count + rank) * WORD, index)

    def _scan(self, source: IRValue, count: IRValue, length: IRValue, heap: _Heap) -> None:
        """Scans the elements after the first `count`, and puts each that beats the heap's root in its place."""
        code = source.code
        lanes = min(4 * code.target.vector_bytes // self.dtype.itemsize, 32)
        for start in code.loop(count, length, lanes):
            remaining = length - start
            candidates = code.variable((code.constant(1) << code.minimum(remaining, lanes)) - 1)
            with code.when(remaining >= lanes):
                keys = self._keys(source, start, lanes)
                beats = keys > (heap[0] >> _INDEX_BITS).convert("trunc", keys.type)
                candidates.value = code.emit(Type(f"i{lanes}"), f"bitcast {beats} to i{lanes}").convert("zext", I64)
            with code.repeat_while(lambda: candidates.value.differs(0)):  # noqa: B023
                lane = code.call("llvm.cttz.i64", I64, candidates.value, code.constant(1, BIT))
                candidates.value &= candidates.value - 1
                entry = self._entry(source, start + lane, heap.entry_type)
                with code.when(entry > heap[0]):
                    heap.sift_down(entry, 0, count)

    def _entry(self, source: IRValue, index: IRValue, entry_type: Type) -> IRValue:
        key = self._keys(source, index, 1).convert("sext", entry_type)
        complement: IRValue = MAX_ROW_LENGTH - index
        return key << _INDEX_BITS | complement.convert("zext", entry_type)

    def _keys(self, source: IRValue, index: IRValue, lanes: int) -> IRValue:
        """Signed integers that are larger for better elements. NaN counts as the largest value, and -0 equals 0."""
        code, bits = source.code, self.dtype.itemsize * 8
        x = code.load(source + index * self.dtype.itemsize, elements.STORED[self.dtype].times(lanes))
        keys, highest = x.convert("bitcast", Type(f"i{bits}")), 2 ** (bits - 1) - 1
        if self.dtype.kind == "f":
            keys = code.select(x.equals(x), code.select(keys < 0, -(keys & highest), keys), highest)
        elif self.dtype.kind == "u":
            keys ^= ~highest
        return keys if self.largest else ~keys


class _Heap:
    """A binary min-heap. A sentinel, larger than any entry, follows the last, so no node has only one child."""

    def __init__(self, start: IRValue, entry_type: Type) -> None:
        self.code, self.start, self.entry_type = start.code, start, entry_type

    def __getitem__(self, index: IRValue | int) -> IRValue:
        return self.code.load(self.start + index * (self.entry_type.bits // 8), self.entry_type)

    def __setitem__(self, index: IRValue | int, entry: IRValue) -> None:
        self.code.store(self.start + index * (self.entry_type.bits // 8), entry)

    def heapify(self, size: IRValue) -> None:
        self._put_sentinel(size)
        for done in self.code.loop(0, size // 2):
            index = size // 2 - 1 - done
            self.sift_down(self[index], index, size)

    def pop(self, remaining: IRValue) -> IRValue:
        """Removes and returns the least entry, which leaves `remaining` entries."""
        least, last = self[0], self[remaining]
        self._put_sentinel(remaining)
        self.sift_down(last, 0, remaining)
        return least

    def sift_down(self, entry: IRValue, index: IRValue | int, size: IRValue) -> None:
        """Replaces the entry at `index` by `entry`, and moves that down until the heap is in order."""
        code = self.code
        hole, end = code.variable(index), code.variable(size)
        with code.repeat_while(lambda: hole.value * 2 + 1 < end.value):
            first = hole.value * 2 + 1
            left, right = self[first], self[first + 1]
            lesser = code.minimum(left, right)
            with code.when(lesser > entry):
                end.value = code.constant(0)
            with code.when(lesser <= entry):
                self[hole.value] = lesser
                hole.value = first + (right < left).convert("zext", I64)
        self[hole.value] = entry

    def _put_sentinel(self, size: IRValue) -> None:
        self[size] = self.code.constant(2 ** (self.entry_type.bits - 1) - 1, self.entry_type)
