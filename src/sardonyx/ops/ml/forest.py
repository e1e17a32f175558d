"""Decision trees as flat tables, traversed for all rows and all trees at once."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir.dtypes import Array
from sardonyx.ops.keys import KeyTable

#: In the order in which TreeEnsemble numbers them.
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
MEMBER = MODES.index("BRANCH_MEMBER")

_COMPARISONS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
#: How many (row, tree) pairs to traverse at once: enough to hide Python's overhead, and few enough for the cache.
_WALKS = 1 << 15


def check_range(what: str, indices: Array, count: int) -> None:
    if (outside := indices[(indices < 0) | (indices >= count)]).size:
        raise ModelError(f"{what} {outside[0]} is out of range: there are {count}")


@dataclass(frozen=True)
class Branches:
    """The inner nodes of all trees. In `roots` and `children`, a negative entry is `~leaf`."""

    roots: Array
    #: For each node, where to go if its test fails, and where if it holds.
    children: Array
    features: Array
    modes: Array
    thresholds: Array
    takes_missing: Array
    #: The sets of the nodes that test membership, in order, with NaN after each.
    sets: Array

    @cached_property
    def _modes_in_use(self) -> list[int]:
        check_range("mode", self.modes, len(MODES))
        return np.unique(self.modes).tolist()  # type: ignore[no-any-return]

    @cached_property
    def _feature_range(self) -> tuple[int, int]:
        return int(self.features.min(initial=0)), int(self.features.max(initial=-1))

    @cached_property
    def _any_takes_missing(self) -> bool:
        return bool(self.takes_missing.any())

    @cached_property
    def _memberships(self) -> tuple[KeyTable, KeyTable]:
        """A number for each value that is in any set, and the (node, that number) pairs, as single integers."""
        nodes, is_end = np.flatnonzero(self.modes == MEMBER), np.isnan(self.sets)
        owners, members = np.cumsum(is_end)[~is_end], self.sets[~is_end]
        if (count := max(is_end.sum(), owners.max(initial=-1) + 1)) != len(nodes):
            raise ModelError(f"membership_values has {count} sets for {len(nodes)} nodes")
        numbers = KeyTable(members)
        return numbers, KeyTable(numbers(members) * len(self.modes) + nodes[owners])

    def leaves(self, x: Array) -> Array:
        """The leaf that each row of `x` reaches in each tree."""
        rows, width = x.shape
        lowest, highest = self._feature_range
        if lowest < 0 or highest >= width:
            raise ShapeError(f"the trees read features {lowest} to {highest}, but a row has {width}")
        flat, children = x.ravel(), self.children.ravel()
        heeds_missing = self._any_takes_missing and bool(np.isnan(flat).any())
        reached = np.tile(self.roots, rows)
        walks = np.flatnonzero(reached >= 0)
        nodes, starts = reached[walks], walks // max(len(self.roots), 1) * width
        for _ in range(len(self.modes) + 1):
            if not len(walks):
                return ~reached.reshape(rows, len(self.roots))
            values = flat.take(starts + self.features.take(nodes))
            holds = self._test(nodes, values)
            if heeds_missing:
                holds |= np.isnan(values) & self.takes_missing.take(nodes)
            nodes = children.take(2 * nodes + holds)
            if nodes.min() < 0:
                reached[walks] = nodes
                inner = np.flatnonzero(nodes >= 0)
                walks, nodes, starts = walks.take(inner), nodes.take(inner), starts.take(inner)
        raise ModelError("a tree has a cycle")

    def _test(self, nodes: Array, values: Array) -> Array:
        thresholds = self.thresholds.take(nodes)

        def test(mode: int) -> Array:
            if mode != MEMBER:
                return np.asarray(_COMPARISONS[mode](values, thresholds))
            numbers, pairs = self._memberships
            return pairs(numbers(values) * len(self.modes) + nodes) >= 0

        first, *others = self._modes_in_use
        holds = test(first)
        for mode in others:
            holds = np.where(self.modes.take(nodes) == mode, test(mode), holds)
        return holds


class Forest:
    """Trees whose leaves vote: vote i gives `weights[i]` to `targets[i]` when `leaves[i]` is reached."""

    def __init__(
        self, branches: Branches, leaf_count: int, target_count: int, leaves: Array, targets: Array, weights: Array
    ) -> None:
        check_range("target", targets, target_count)
        self._branches, self._target_count = branches, target_count
        order = np.argsort(leaves, kind="stable")
        leaves = leaves[order]
        slots = np.arange(len(leaves)) - np.searchsorted(leaves, leaves)
        # Leaves with fewer votes than others are padded with votes for a dummy target.
        self._targets = np.full((leaf_count, slots.max(initial=0) + 1), target_count)
        self._weights = np.zeros(self._targets.shape)
        self._targets[leaves, slots], self._weights[leaves, slots] = targets[order], weights[order]

    def scores(self, x: Array, aggregate: str = "SUM") -> Array:
        """The votes for each target, combined in float64. A target without any gets 0."""
        trees = max(len(self._branches.roots), 1)
        blocks = np.array_split(x, min(len(x) * trees // _WALKS, len(x)) + 1)
        scores = np.concatenate([self._combine(self._branches.leaves(block), aggregate) for block in blocks])
        return scores / trees if aggregate == "AVERAGE" else scores

    def _combine(self, leaves: Array, aggregate: str) -> Array:
        rows, width = len(leaves), self._target_count + 1
        cells = (self._targets.take(leaves, axis=0) + np.arange(rows)[:, None, None] * width).ravel()
        weights = self._weights.take(leaves, axis=0).ravel()
        scores = np.zeros(rows * width)
        if aggregate in ("MIN", "MAX"):
            scores[cells] = weights  # Each cell starts from one of its own votes.
        {"MIN": np.minimum, "MAX": np.maximum}.get(aggregate, np.add).at(scores, cells, weights)
        return scores.reshape(rows, width)[:, :-1]
