"""The loads and stores of the loop kernel: contiguous, broadcast, strided, or gathered and scattered."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from sardonyx.backends.cpu.codegen import elements
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE, Code, IRValue
from sardonyx.backends.cpu.codegen.transposing import load_interleaved, load_rows, store_interleaved, store_rows
from sardonyx.ir.dtypes import DType

#: The number of an operand, and a fixed displacement from it in bytes.
Location: TypeAlias = tuple[int, int]
#: A stride in bytes for each operand.
Strides: TypeAlias = Sequence[IRValue | int]


class Operand(NamedTuple):
    """Something whose address is an affine function of the loop's indices. Its `kind` is one of:

    memory        a tensor
    count         no memory: the "address" itself is the value
    gemm result   in an epilogue, the GEMM's C buffer
    next a        in the first epilogue of a back-to-back GEMM, the scratch memory that the second reads as its A
    """

    kind: Literal["memory", "count", "gemm result", "next a"]
    #: Bytes from one column to the next, or None if that is a run-time argument.
    column_stride: int | None
    #: Whether it has a stride other than 0 along any middle axis.
    moves_in_middle: bool = False
    #: False if the kernel takes several rows at once, and they all have the same address and so share one load.
    moves_by_row: bool = True
    #: True if the kernel takes several rows at once, or interleaves, and their elements are adjacent in memory.
    is_transposed: bool = False
    #: For a window that slides over it: how far it moves from row to row, and from tap to tap along the last middle
    #: axis, in a common unit. Rows that are computed together then share loads.
    slide: tuple[int, int] | None = None
    #: What to prefetch, if anything: later steps along the last middle axis, or later rows.
    prefetch: Literal["steps", "rows"] | None = None


@dataclass(frozen=True)
class Point:
    """A position in the loop nest: each operand's address, and the values that the enclosing loops have computed."""

    addresses: Sequence[IRValue]
    values: dict[int, IRValue] = field(default_factory=dict)
    lanes: int = 1
    mask: IRValue | None = None

    def moved(self, strides: Strides, count: IRValue | int, **changes: Any) -> Point:
        addresses = [address + stride * count for address, stride in zip(self.addresses, strides, strict=True)]
        return self.copy(addresses=addresses, **changes)

    def copy(self, **changes: Any) -> Point:
        """A point for a nested block. Values computed there stay in the copy, since later code cannot use them."""
        return replace(self, values=dict(self.values), **changes)

    def unless_masked(self, condition: IRValue) -> IRValue:
        return condition & self.mask if self.mask and condition.type.lanes > 1 else condition


@dataclass(frozen=True)
class LoopMemory:
    """Emits loads and stores. An `offset` is in bytes, and may be a vector with one for each lane."""

    code: Code
    operands: Sequence[Operand]
    column_strides: Strides
    #: How far ahead to prefetch each operand.
    prefetch_offsets: Strides

    def address(self, location: Location, point: Point, offset: IRValue | None = None, *, contiguous: int) -> IRValue:
        """One address if the lanes lie `contiguous` bytes apart or coincide; otherwise a vector of addresses."""
        operand, displacement = location
        address, column_stride = point.addresses[operand] + displacement, self.column_strides[operand]
        is_scattered = offset is not None and offset.type.lanes > 1
        if point.lanes > 1 and column_stride != 0 and (is_scattered or column_stride != contiguous):
            lane_offsets = self.code.lane_numbers(point.lanes) * column_stride
            offset = lane_offsets if offset is None else lane_offsets + offset
        return address if offset is None else address + offset

    def strided_addresses(self, location: Location, point: Point, offset: IRValue | None = None) -> list[IRValue]:
        """Each lane's address if the access is strided and unmasked, where scalar accesses beat a gather; or none."""
        operand, displacement = location
        if self.operands[operand].column_stride is not None or point.mask or (offset and offset.type.lanes > 1):
            return []
        first = point.addresses[operand] + displacement + (offset or 0)
        return [first + self.column_strides[operand] * lane for lane in range(point.lanes)]

    def load(self, location: Location, dtype: DType, point: Point, offset: IRValue | None = None) -> IRValue:
        code, stored = self.code, elements.STORED[dtype]
        if addresses := self.strided_addresses(location, point, offset):
            return elements.from_memory(code.vector([code.load(each, stored) for each in addresses]), dtype)
        if point.lanes > 1 and self.operands[location[0]].column_stride == 2 * dtype.itemsize:
            return elements.from_memory(self._load_every_other(location, dtype, point), dtype)
        address = self.address(location, point, offset, contiguous=dtype.itemsize)
        if address.type.lanes == 1 and self.column_strides[location[0]] == 0:
            return elements.from_memory(code.load(address, stored), dtype)
        self._prefetch(location[0], address, point.lanes * dtype.itemsize)
        return elements.from_memory(code.load(address, stored.times(point.lanes), point.mask), dtype)

    def store(self, location: Location, value: IRValue, dtype: DType, point: Point, offset: IRValue | None) -> None:
        value = elements.to_memory(value).splat(point.lanes)
        if addresses := self.strided_addresses(location, point, offset):
            for lane, address in enumerate(addresses):
                self.code.store(address, value.lane(lane))
            return
        address = self.address(location, point, offset, contiguous=dtype.itemsize)
        self._prefetch(location[0], address, point.lanes * dtype.itemsize, to_write=True)
        self.code.store(address, value, point.mask)

    def load_transposed(self, location: Location, dtype: DType, point: Point, interleaved: int) -> Sequence[IRValue]:
        """The rows that start at `point`: all that are `interleaved`, or if that is 0, `SIDE` of them."""
        stored, (operand, displacement) = elements.STORED[dtype], location
        if interleaved:
            rows = load_interleaved(point.addresses[operand] + displacement, stored.times(point.lanes), interleaved)
        else:
            rows = load_rows(self.strided_addresses(location, point), stored)
        return [elements.from_memory(row, dtype) for row in rows]

    def store_transposed(self, location: Location, rows: Sequence[IRValue], point: Point, interleaved: int) -> None:
        rows, (operand, displacement) = [elements.to_memory(row).splat(point.lanes) for row in rows], location
        if interleaved:
            store_interleaved(point.addresses[operand] + displacement, rows)
        else:
            store_rows(self.strided_addresses(location, point), rows)

    def _load_every_other(self, location: Location, dtype: DType, point: Point) -> IRValue:
        """Two vectors and a shuffle. Nothing is read beyond the last lane's element."""
        address, lanes, stored = point.addresses[location[0]] + location[1], point.lanes, elements.STORED[dtype]
        if point.mask:
            doubled = [lanes if lane % 2 else lane // 2 for lane in range(2 * lanes)]
            mask = point.mask.shuffle(doubled, self.code.constant(0, point.mask.type))
            return self.code.load(address, stored.times(2 * lanes), mask).shuffle(range(0, 2 * lanes, 2))
        low, high = (self.code.load(address + first * dtype.itemsize, stored.times(lanes)) for first in (0, lanes - 1))
        return low.shuffle([each if each < lanes else each + 1 for each in range(0, 2 * lanes, 2)], high)

    def _prefetch(self, operand: int, address: IRValue, size: int, *, to_write: bool = False) -> None:
        if address.type.lanes == 1 and self.operands[operand].prefetch:
            for line in range(0, size, CACHE_LINE):
                self.code.prefetch(address + (self.prefetch_offsets[operand] + line), level=2, to_write=to_write)
