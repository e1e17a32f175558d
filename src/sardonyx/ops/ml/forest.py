"""Walking a forest with NumPy, for all rows and all trees at once."""

from __future__ import annotations

import numpy as np

from sardonyx.ir.dtypes import Array
from sardonyx.ir.routines.forest import Forest, Mode
from sardonyx.ops.keys import KeyTable

#: In the order of `Mode`.
_COMPARISONS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
#: How many (row, tree) pairs to walk at once: enough to hide Python's overhead, and few enough for the cache.
_WALKS = 1 << 15


class ForestWalker:
    def __init__(self, forest: Forest) -> None:
        self._forest = forest
        self._modes_in_use: list[int] = np.unique(forest.modes).tolist()
        self._member_numbers = KeyTable(forest.members)
        self._memberships = KeyTable(self._pairs(forest.member_nodes, forest.members))
        order = np.argsort(forest.voters, kind="stable")
        leaves = forest.voters[order]
        slots = np.arange(len(leaves)) - np.searchsorted(leaves, leaves)
        # Leaves with fewer votes than others are padded with votes for a dummy target.
        self._targets = np.full((forest.leaf_count, slots.max(initial=0) + 1), forest.target_count)
        self._weights = np.zeros(self._targets.shape, forest.weights.dtype)
        self._targets[leaves, slots], self._weights[leaves, slots] = forest.targets[order], forest.weights[order]

    def scores(self, x: Array, aggregate: str) -> Array:
        """The votes for each target, combined tree after tree in the type of `x`. A target without any gets 0."""
        trees = max(len(self._forest.roots), 1)
        blocks = np.array_split(x, min(len(x) * trees // _WALKS, len(x)) + 1)
        scores = np.concatenate([self._combine(block, aggregate) for block in blocks])
        return scores / trees if aggregate == "AVERAGE" else scores

    def _combine(self, x: Array, aggregate: str) -> Array:
        leaves, width = self._leaves(x), self._forest.target_count + 1
        cells = (self._targets.take(leaves, axis=0) + np.arange(len(x))[:, None, None] * width).ravel()
        weights = self._weights.take(leaves, axis=0).ravel().astype(x.dtype, copy=False)
        if extreme := {"MIN": np.fmin, "MAX": np.fmax}.get(aggregate):
            extreme.at(scores := np.full(len(x) * width, np.nan, x.dtype), cells, weights)
            scores[np.isnan(scores)] = 0
        else:
            np.add.at(scores := np.zeros(len(x) * width, x.dtype), cells, weights)
        return scores.reshape(len(x), width)[:, :-1]

    def _leaves(self, x: Array) -> Array:
        """The leaf that each row of `x` reaches in each tree."""
        forest, (rows, width) = self._forest, x.shape
        flat, children = x.ravel(), forest.children.ravel()
        has_missing = bool(np.isnan(flat).any())
        reached = np.tile(forest.roots, rows)
        walks = np.flatnonzero(reached >= 0)
        nodes, starts = reached[walks], walks // max(len(forest.roots), 1) * width
        while len(walks):
            values = flat.take(starts + forest.features.take(nodes))
            holds = self._test(nodes, values)
            if has_missing:
                holds |= np.isnan(values) & forest.takes_missing.take(nodes)
            nodes = children.take(2 * nodes + holds)
            if nodes.min() < 0:
                reached[walks] = nodes
                inner = np.flatnonzero(nodes >= 0)
                walks, nodes, starts = walks.take(inner), nodes.take(inner), starts.take(inner)
        return ~reached.reshape(rows, len(forest.roots))

    def _test(self, nodes: Array, values: Array) -> Array:
        thresholds = self._forest.thresholds.take(nodes)

        def test(mode: int) -> Array:
            if mode == Mode.MEMBER:
                return self._memberships(self._pairs(nodes, values)) >= 0
            return np.asarray(_COMPARISONS[mode](values, thresholds))

        first, *others = self._modes_in_use
        holds = test(first)
        for mode in others:
            holds = np.where(self._forest.modes.take(nodes) == mode, test(mode), holds)
        return holds

    def _pairs(self, nodes: Array, values: Array) -> Array:
        """One integer for each pair of a node and a value. It is negative if the value is in no set."""
        return np.asarray(self._member_numbers(values) * len(self._forest.modes) + nodes)
