"""Building blocks for kernels that select and sort: arrays in memory, the lanes that are set, and a lazy sort."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from sardonyx.backends.cpu.codegen.builder import BIT, I64, IRValue, Type

#: An odd number near 2**64 divided by the golden ratio, as a signed word. Multiplying by it mixes bits upwards.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64


class Elements:
    """An array in memory."""

    def __init__(self, start: IRValue, element: Type = I64) -> None:
        self.start, self.element = start, element

    def at(self, index: IRValue | int) -> IRValue:
        return self.start + index * (self.element.bits // 8)

    def __getitem__(self, index: IRValue | int) -> IRValue:
        return self.start.code.load(self.at(index), self.element)

    def __setitem__(self, index: IRValue | int, value: IRValue) -> None:
        self.start.code.store(self.at(index), value)


def set_lanes(mask: IRValue) -> Iterator[IRValue]:
    """Writes a loop over the numbers of the lanes that are true, in ascending order."""
    code, lanes = mask.code, mask.type.lanes
    left = code.variable(code.emit(Type(f"i{lanes}"), f"bitcast {mask} to i{lanes}").convert("zext", I64))
    with code.repeat_while(lambda: left.value.differs(0)):
        lane = code.call("llvm.cttz.i64", I64, left.value, code.constant(1, BIT))
        left.value &= left.value - 1
        yield lane


def in_order(
    entries: Elements,
    count: IRValue,
    stack: Elements,
    is_less: Callable[[IRValue, IRValue], IRValue],
    wants_more: Callable[[], IRValue],
) -> Iterator[IRValue]:
    """Writes a loop over `count` distinct words in ascending order, which sorts them only as far as it gets.

    This is incremental quicksort: the first k cost O(count + k log k). `stack` needs room for `count` words, and holds
    the positions of the pivots that are still ahead. Pivots are pseudo-random, and partitioning has no branches.
    """
    code = count.code
    position, end, depth, noise = code.variable(0), code.variable(count), code.variable(0), code.variable(1)
    with code.repeat_while(lambda: (position.value < count) & wants_more()):
        first = position.value
        with code.repeat_while(lambda: end.value > first):
            stack[depth.value] = end.value
            depth.value += 1
            noise.value = noise.value * GOLDEN + 1
            chosen, last = first + (code.binary("lshr", noise.value, 33) * (end.value - first) >> 31), end.value - 1
            pivot, boundary = entries[chosen], code.variable(first)
            entries[chosen] = entries[last]
            for index in code.loop(first, last):
                entry = entries[index]
                entries[index] = entries[boundary.value]
                entries[boundary.value] = entry
                boundary.value += is_less(entry, pivot).convert("zext", I64)
            entries[last] = entries[boundary.value]
            entries[boundary.value] = pivot
            end.value = boundary.value
        yield entries[first]
        depth.value -= 1
        position.value, end.value = first + 1, stack[depth.value]


def float_key(bits: IRValue, infinity: int, nan_key: int) -> IRValue:
    """An integer that orders as the float with these bits does. -0 equals 0, and every NaN gives `nan_key`."""
    code, magnitude = bits.code, bits & (2 ** (bits.type.bits - 1) - 1)
    return code.select(magnitude > infinity, nan_key, code.select(bits < 0, -magnitude, magnitude))
