"""Finding the top elements of each row.

A heap holds the best so far, with the worst of them at its root. Most elements do not beat that one, and are
passed over in whole vectors. An *entry* of the heap is one integer: an element's *key*, which orders elements as
they are wanted, above its place counted backwards. So no two entries are equal, and the earlier element wins a tie.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen import elements
from sardonyx.backends.cpu.codegen.arguments import TASK, WORD, ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import BIT, I64, IRValue, Module, Type
from sardonyx.backends.cpu.codegen.tasks import split_block
from sardonyx.ir.dtypes import DType

_PLACE_BITS = 32
LONGEST_ROW = 2**_PLACE_BITS - 1
#: The room for an entry, of which a heap needs one more than it holds.
ENTRY_BYTES = 16


class TopKArguments(NamedTuple):
    source: Any
    source_rows: Any
    length: Any
    #: A matrix of int64, with `count` columns.
    places: Any
    count: Any
    rows: Any
    row_block: Any
    scratch: Any
    scratch_bytes: Any


@dataclass(frozen=True)
class TopKTask:
    dtype: DType
    largest: bool

    def write(self, module: Module, name: str) -> None:
        code, (record, frame, task, thread, _) = module.function(name, TASK)
        arguments = ArgumentBuffer(record, frame, TopKArguments._fields)
        count, length = arguments["count"], arguments["length"]
        entry_type = I64 if self.dtype.itemsize <= 4 else Type("i128")
        heap = _Heap(arguments.address("scratch") + thread * arguments["scratch_bytes"], entry_type)
        for row in code.loop(*split_block(task, arguments["rows"], arguments["row_block"])[1:]):
            source = arguments.address("source") + arguments.offset("source_rows", row)
            for place in code.loop(0, count):
                heap[place] = self._entry(source, place, entry_type)
            heap.arrange(count)
            self._sift(source, count, length, heap)
            for done in code.loop(0, count):
                rank = count - 1 - done
                place = ~heap.pop(rank).convert("trunc", I64) & LONGEST_ROW
                code.store(arguments.address("places") + (row * count + rank) * WORD, place)

    def _sift(self, source: IRValue, count: IRValue, length: IRValue, heap: _Heap) -> None:
        """Offers the heap every element after its first `count`."""
        code = source.code
        lanes = min(4 * code.target.vector_bytes // self.dtype.itemsize, 32)
        for start in code.loop(count, length, lanes):
            left = length - start
            candidates = code.variable((code.constant(1) << code.minimum(left, lanes)) - 1)
            with code.when(left >= lanes):
                keys = self._keys(source, start, lanes)
                beats = keys > (heap[0] >> _PLACE_BITS).convert("trunc", keys.type)
                candidates.value = code.emit(Type(f"i{lanes}"), f"bitcast {beats} to i{lanes}").convert("zext", I64)
            with code.repeat_while(lambda: candidates.value.differs(0)):  # noqa: B023
                lane = code.call("llvm.cttz.i64", I64, candidates.value, code.constant(1, BIT))
                candidates.value &= candidates.value - 1
                entry = self._entry(source, start + lane, heap.entry_type)
                with code.when(entry > heap[0]):
                    heap.sink(entry, 0, count)

    def _entry(self, source: IRValue, place: IRValue, entry_type: Type) -> IRValue:
        key = self._keys(source, place, 1).convert("sext", entry_type)
        backwards: IRValue = LONGEST_ROW - place
        return key << _PLACE_BITS | backwards.convert("zext", entry_type)

    def _keys(self, source: IRValue, place: IRValue, lanes: int) -> IRValue:
        code, bits = source.code, self.dtype.itemsize * 8
        x = code.load(source + place * self.dtype.itemsize, elements.STORED[self.dtype].times(lanes))
        keys, highest = x.convert("bitcast", Type(f"i{bits}")), 2 ** (bits - 1) - 1
        if self.dtype.kind == "f":
            keys = code.select(x.equals(x), code.select(keys < 0, -(keys & highest), keys), highest)
        elif self.dtype.kind == "u":
            keys ^= ~highest
        return keys if self.largest else ~keys


class _Heap:
    """The least entry is at the root. After the last comes one that is larger than any, so none has an only child."""

    def __init__(self, start: IRValue, entry_type: Type) -> None:
        self.code, self.start, self.entry_type = start.code, start, entry_type

    def __getitem__(self, index: IRValue | int) -> IRValue:
        return self.code.load(self.start + index * (self.entry_type.bits // 8), self.entry_type)

    def __setitem__(self, index: IRValue | int, entry: IRValue) -> None:
        self.code.store(self.start + index * (self.entry_type.bits // 8), entry)

    def arrange(self, size: IRValue) -> None:
        self._end_at(size)
        for done in self.code.loop(0, size // 2):
            index = size // 2 - 1 - done
            self.sink(self[index], index, size)

    def pop(self, remaining: IRValue) -> IRValue:
        least, last = self[0], self[remaining]
        self._end_at(remaining)
        self.sink(last, 0, remaining)
        return least

    def sink(self, entry: IRValue, index: IRValue | int, size: IRValue) -> None:
        """Puts `entry` in place of the one at `index`, or as far below that as it belongs."""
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

    def _end_at(self, size: IRValue) -> None:
        self[size] = self.code.constant(2 ** (self.entry_type.bits - 1) - 1, self.entry_type)
