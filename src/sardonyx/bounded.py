"""The dict behind every cache in memory."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import suppress
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class BoundedDict(OrderedDict[Key, Item]):
    """Drops its oldest entry to make room for a new one. Threads may share it. A lookup costs as much as a dict's."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def __setitem__(self, key: Key, item: Item) -> None:
        super().__setitem__(key, item)
        if len(self) > self._capacity:
            with suppress(KeyError):  # Other threads have emptied it.
                self.popitem(last=False)
