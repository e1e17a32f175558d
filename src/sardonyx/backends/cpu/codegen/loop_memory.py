"""The loads and stores of the loop kernel: contiguous, broadcast, strided, or gathered and scattered."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from sardonyx.backends.cpu.codegen import elements
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE, Code, IRValue
from sardonyx.ir.dtypes import DType

#: The number of an operand, and a fixed displacement from it in bytes.
Location: TypeAlias = tuple[int, int]
#: A stride in bytes for each operand.
Strides: TypeAlias = Sequence[IRValue | int]

#: How many iterations ahead a prefetch reaches.
_PREFETCH_DISTANCE = 16


class Operand(NamedTuple):
    """Something whose address is linear in the loop's indices. For a "count", the address itself is the value."""

    kind: Literal["memory", "count", "tile read", "tile written"]
    #: Bytes from one column to the next, or None if that is a run-time argument.
    step: int | None
    moves_in_middle: bool = False
    #: False only in a kernel that takes several rows at once, which then share one load of it.
    moves_by_row: bool = True
    #: True only in such a kernel, if the elements of those rows lie side by side and have four bytes.
    is_transposed: bool = False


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
        """A point for a nested block, whose values the code after that block cannot use."""
        return replace(self, values=dict(self.values), **changes)

    def unless_masked(self, condition: IRValue) -> IRValue:
        return condition & self.mask if self.mask and condition.type.lanes > 1 else condition


@dataclass(frozen=True)
class LoopMemory:
    """An `offset` is in bytes, and may differ from lane to lane."""

    code: Code
    operands: Sequence[Operand]
    column_strides: Strides
    #: Those of the axis along which to prefetch, if there is one.
    prefetch_strides: Strides | None

    def address(self, location: Location, point: Point, offset: IRValue | None = None, *, contiguous: int) -> IRValue:
        """One address if the lanes lie `contiguous` bytes apart or coincide; otherwise a vector of addresses."""
        operand, displacement = location
        address, step = point.addresses[operand] + displacement, self.column_strides[operand]
        is_scattered = offset is not None and offset.type.lanes > 1
        if point.lanes > 1 and step != 0 and (is_scattered or step != contiguous):
            apart = self.code.lane_numbers(point.lanes) * step
            offset = apart if offset is None else apart + offset
        return address if offset is None else address + offset

    def strided_addresses(self, location: Location, point: Point, offset: IRValue | None = None) -> list[IRValue]:
        """Each lane's address, if they lie evenly apart. Scalar accesses to those are faster than a gather."""
        operand, displacement = location
        if self.operands[operand].step is not None or point.mask or (offset and offset.type.lanes > 1):
            return []
        first = point.addresses[operand] + displacement + (offset or 0)
        return [first + self.column_strides[operand] * lane for lane in range(point.lanes)]

    def load(self, location: Location, dtype: DType, point: Point, offset: IRValue | None = None) -> IRValue:
        code, stored = self.code, elements.STORED[dtype]
        if addresses := self.strided_addresses(location, point, offset):
            return elements.from_memory(code.vector([code.load(each, stored) for each in addresses]), dtype)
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
        self._prefetch(location[0], address, point.lanes * dtype.itemsize)
        self.code.store(address, value, point.mask)

    def _prefetch(self, operand: int, address: IRValue, size: int) -> None:
        if self.prefetch_strides and address.type.lanes == 1 and self.operands[operand].moves_in_middle:
            for line in range(0, size, CACHE_LINE):
                self.code.prefetch(address + (self.prefetch_strides[operand] * _PREFETCH_DISTANCE + line), level=2)
