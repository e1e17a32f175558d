"""The part of the binder that gives each buffer its offset in the arena: in a slot, or else by first fit."""

from __future__ import annotations

from collections.abc import Iterator

from sardonyx.backends.cpu.codegen.arguments import WORD, ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import BIT, I64, POINTER, IRValue, Module
from sardonyx.formats.alignment import ALIGNMENT

#: Up to this many buffers of at least this size, such as an embedding's gradient, are placed before all others. In
#: order of first use, they would find no gap wide enough.
_MAX_EARLY, _EARLY_BYTES = 8, 16 << 20
#: A buffer goes in a slot from this size on, if the budget holds so many like it, and if it lives for at most so many
#: steps. Its size and the slot's so far differ by less than this factor.
_MIN_SLOT_BYTES, _MIN_SLOTS, _SHORT_LIFE, _MAX_MISFIT = 4 << 10, 3, 48, 8
_SLOT_FIELDS = "size", "last", "start"
#: The largest buffer. No machine has more memory, and sums of such sizes still fit in 64 bits.
_MAX_BYTES = 1 << 47
#: Scratch words for each buffer: a flag for whether it is placed, and an entry in the list of placed buffers.
SCRATCH_WORDS = 5
_ENTRY = I64.times(4)


def lay_out(arguments: ArgumentBuffer, registers: IRValue, scratch: IRValue, first_fit: IRValue) -> IRValue:
    """Writes each buffer's offset to its register, and returns the arena's size. `scratch` must be zeroed."""
    code, buffers, count = registers.code, arguments.pointer("buffers"), arguments["buffer_count"]
    floor = _fill_slots(arguments, registers, scratch)
    total, placed, placed_count = code.variable(floor), scratch + count * WORD, code.allocate(I64)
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
        offset = code.call(first_fit, I64, placed, placed_count, floor, size, first, last, expired)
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


def _fill_slots(arguments: ArgumentBuffer, registers: IRValue, scratch: IRValue) -> IRValue:
    """Places the short-lived buffers that stay in the caches, and returns the offset at which they end.

    Threads take equal parts of a buffer, in order. If one buffer began in the middle of an earlier one, a thread would
    write memory that another core's cache holds, which is slow between chiplets. So these buffers share *slots*, each
    with others of about its size, and all have their centre at the slot's.
    """
    code, buffers, count = registers.code, arguments.pointer("buffers"), arguments["buffer_count"]
    slots, used = scratch + count * WORD, code.variable(0)

    def field(slot: IRValue, name: str) -> IRValue:
        return slots + (slot * len(_SLOT_FIELDS) + _SLOT_FIELDS.index(name)) * WORD

    def rows() -> Iterator[tuple[IRValue, ...]]:
        """Each buffer's flag, which is 1 + its slot, its aligned size, its first and last step, and its offset."""
        for index in code.loop(0, count):
            size, first, last, offset = (code.load(buffers + (index * 4 + column) * WORD) for column in range(4))
            size = (code.load(registers + size * WORD) + (ALIGNMENT - 1)) & -ALIGNMENT
            yield scratch + index * WORD, size, first, last, registers + offset * WORD

    spare = code.variable(arguments["slot_budget"])
    for flag, size, first, last, _ in rows():
        is_in_range = (size >= _MIN_SLOT_BYTES) & (size <= arguments["slot_budget"] // _MIN_SLOTS)
        with code.when(is_in_range & (last - first <= _SHORT_LIFE)):
            # The free slot that is nearest in size, by a ratio with eight bits of fraction; or else a new one.
            best, least = code.variable(used.value), code.variable(_MAX_MISFIT << 8)
            for slot in code.loop(0, used.value):
                own = code.load(field(slot, "size"))
                misfit = (code.maximum(own, size) << 8) // code.minimum(own, size)
                with code.when((code.load(field(slot, "last")) < first) & (misfit < least.value)):
                    best.value, least.value = slot, misfit
            own = code.load(field(best.value, "size"))
            with code.when((growth := code.maximum(size - own, 0)) <= spare.value):
                used.value, spare.value = code.maximum(used.value, best.value + 1), spare.value - growth
                code.store(field(best.value, "size"), own + growth)
                code.store(field(best.value, "last"), last)
                code.store(flag, best.value + 1)
    end = code.variable(arguments["reserved"])
    for slot in code.loop(0, used.value):
        code.store(field(slot, "start"), end.value)
        end.value += code.load(field(slot, "size"))
    for flag, size, _, _, offset in rows():
        with code.when((slot := code.load(flag) - 1) >= 0):
            margin = (code.load(field(slot, "size")) - size) >> 1 & -ALIGNMENT
            code.store(offset, code.load(field(slot, "start")) + margin)
    return end.value


def write_first_fit(module: Module, name: str) -> IRValue:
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
