"""Arrays in generated code that are read and written an element at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from sardonyx.backends.cpu.codegen.builder import DOUBLE, IRValue, Type


class IRArray:
    def __init__(self, start: IRValue, element: Type, length: IRValue) -> None:
        self.code, self.start, self.element, self.length = start.code, start, element, length

    def __getitem__(self, index: IRValue | int) -> IRValue:
        return self.code.load(self.start + index * (self.element.bits // 8), self.element)

    def __setitem__(self, index: IRValue | int, value: IRValue) -> None:
        self.code.store(self.start + index * (self.element.bits // 8), value)

    def positions(self) -> Iterator[IRValue]:
        return self.code.loop(0, self.length)

    def fold(self, initial: float, combine: Callable[[IRValue, IRValue], IRValue]) -> IRValue:
        """A double that starts as `initial`, and becomes `combine(itself, position)` for each position."""
        result = self.code.variable(self.code.constant(initial, DOUBLE))
        for position in self.positions():
            result.value = combine(result.value, position)
        return result.value
