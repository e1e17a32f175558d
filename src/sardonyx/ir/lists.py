"""Long lists in attributes. A tree ensemble has millions of entries, too many to convert or to hash one by one."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sardonyx.ir.dtypes import Array


class LongList(tuple[Any, ...]):
    """A tuple that also has its entries as an array. For strings, the array has positions in `distinct`."""

    array: Array
    distinct: Sequence[str] | None

    def __new__(cls, array: Array, distinct: Sequence[str] | None = None) -> LongList:
        self = super().__new__(cls, (array if distinct is None else np.array(distinct, object)[array]).tolist())
        self.array, self.distinct = array, distinct
        array.flags.writeable = False
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return LongList, (self.array, self.distinct)

    @cached_property
    def digest(self) -> str:
        hasher = hashlib.sha256(repr((self.array.dtype, self.distinct)).encode())
        hasher.update(self.array.data)
        return hasher.hexdigest()


def numbered(entries: Sequence[Any]) -> tuple[Sequence[Any], Array]:
    """The distinct entries in the order of their first use, and the position of each entry among them."""
    if isinstance(entries, LongList) and entries.distinct is not None:
        return entries.distinct, entries.array
    positions = {entry: position for position, entry in enumerate(dict.fromkeys(entries))}
    return list(positions), np.fromiter(map(positions.__getitem__, entries), np.int32, len(entries))
