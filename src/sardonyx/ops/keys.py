"""Finding the elements of a tensor in a table of keys."""

from __future__ import annotations

import itertools

import numpy as np

from sardonyx.ir.dtypes import INT64, STRING, Array


class KeyTable:
    """The positions of keys. Of equal keys the last one counts, and NaN is a key like any other."""

    def __init__(self, keys: Array) -> None:
        self._strings = {key: index for index, key in enumerate(keys)} if keys.dtype == STRING else None
        if self._strings is None:
            self._keys, from_the_end = np.unique(keys[::-1], return_index=True)
            self._positions = len(keys) - 1 - from_the_end

    def __call__(self, queries: Array) -> Array:
        """The position of each element of `queries`, or -1."""
        if self._strings is not None:
            positions = map(self._strings.get, queries.flat, itertools.repeat(-1))
            return np.fromiter(positions, INT64, queries.size).reshape(queries.shape)
        if not len(self._keys):
            return np.full(queries.shape, -1)
        slots = np.minimum(np.searchsorted(self._keys, queries), len(self._keys) - 1)
        nearest = self._keys[slots]
        return np.where((nearest == queries) | (np.isnan(nearest) & np.isnan(queries)), self._positions[slots], -1)
