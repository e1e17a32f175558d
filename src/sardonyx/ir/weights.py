"""Initializers that a device may keep in a layout of its own, without the model holding them a second time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass

from sardonyx.ir.dtypes import Array


@dataclass
class _Cell:
    fetch: Callable[[], Array]


class Weights(MutableMapping[str, Array]):
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._cells: dict[str, _Cell] = {}
        self.update(arrays)

    def __getitem__(self, name: str) -> Array:
        return self._cells[name].fetch()

    def __setitem__(self, name: str, array: Array) -> None:
        self._cells[name] = _Cell(lambda: array)

    def __delitem__(self, name: str) -> None:
        del self._cells[name]

    def __contains__(self, name: object) -> bool:
        return name in self._cells

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)

    def set_aside(self, name: str, restore: Callable[[], Array]) -> None:
        """Let go of an array, here and in every selection. If it is wanted after it is gone, `restore` makes it."""
        remembered = weakref.ref(self[name])

        def fetch() -> Array:
            nonlocal remembered
            if (array := remembered()) is None:
                remembered = weakref.ref(array := restore())
            return array

        self._cells[name].fetch = fetch


def select(initializers: Mapping[str, Array], names: Iterable[str]) -> MutableMapping[str, Array]:
    """Some of `initializers`, without fetching any that are set aside."""
    if not isinstance(initializers, Weights):
        return {name: initializers[name] for name in names}
    selection = Weights({})
    selection._cells = {name: initializers._cells[name] for name in names}
    return selection
