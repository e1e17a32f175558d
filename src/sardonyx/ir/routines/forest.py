"""Decision trees as flat tables, and the routine that predicts with them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from sardonyx.errors import ModelError
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.primitives import Routine


class Mode(IntEnum):
    """A node's test of its feature, numbered as TreeEnsemble does."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6


def check_range(what: str, indices: Array, count: int) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < count:
        outside = indices[(indices < 0) | (indices >= count)]
        raise ModelError(f"{what} {outside[0]} is out of range: there are {count}")


@dataclass(frozen=True, eq=False)
class Forest:
    """Trees whose leaves vote for targets. Nodes may be shared. Every walk from a root is checked to end at a leaf.

    Inner nodes and leaves are numbered apart. In `roots` and `children`, a negative entry is `~leaf`.
    """

    roots: Array
    #: For each node, where to go if its test fails, and where if it holds.
    children: Array
    features: Array
    modes: Array
    thresholds: Array
    #: Whether the test holds for NaN, whatever the comparison says.
    takes_missing: Array
    #: The sets of the nodes that test membership: `members[i]` belongs to the node `member_nodes[i]`.
    member_nodes: Array
    members: Array
    leaf_count: int
    target_count: int
    #: Vote i gives `weights[i]` to `targets[i]` when the leaf `voters[i]` is reached.
    voters: Array
    targets: Array
    weights: Array

    def __post_init__(self) -> None:
        for codes in (self.roots, self.children):
            check_range("node", np.array([codes.max()] if (codes >= 0).any() else [], int), len(self.modes))
            check_range("leaf", np.array([~codes.min()] if (codes < 0).any() else [], int), self.leaf_count)
        check_range("mode", self.modes, len(Mode))
        check_range("target", self.targets, self.target_count)
        if _has_cycle(self.children):
            raise ModelError("a tree has a cycle")

    @cached_property
    def feature_range(self) -> tuple[int, int]:
        """The lowest feature that a node reads, if that is negative, and the highest."""
        return int(self.features.min(initial=0)), int(self.features.max(initial=-1))

    @cached_property
    def vote_windows(self) -> tuple[Array, int]:
        """Each leaf's first target, and how many consecutive targets from there cover the votes of any leaf."""
        first = np.full(self.leaf_count, self.target_count - 1)
        np.minimum.at(first, self.voters, self.targets)
        return first, int((self.targets - first[self.voters]).max(initial=0)) + 1


def _has_cycle(children: Array) -> bool:
    """Kahn's algorithm, a level at a time. It is not needed if all parents precede their children, as is usual."""
    if ((children < 0) | (children > np.arange(len(children))[:, None])).all():
        return False
    parents = np.bincount(children[children >= 0], minlength=len(children))
    level = np.flatnonzero(parents == 0)
    while len(level):
        below = children[level]
        below, counts = np.unique(below[below >= 0], return_counts=True)
        parents[below] -= counts
        level = below[parents[below] == 0]
    return bool(parents.any())


@dataclass(frozen=True, eq=False)
class ForestPrediction(Routine):
    """The scores of each row of its one input, which has every feature that `forest` reads.

    The last output has the scores. With `labels`, the first has the label of each row's highest score.
    """

    name = "trees"

    forest: Forest
    #: The type in which features are compared and votes are combined, tree after tree.
    dtype: DType
    #: SUM, AVERAGE, MIN or MAX. A target without votes gets 0. Then `base`, one value or one for each, is added.
    aggregate: str
    base: Array
    #: A `post_transform` of ONNX-ML. It is applied last, in float64.
    transform: str
    labels: Array | None = None
    #: Of two classes, the only target that has votes. Its score s becomes the row (-s, s), or (1 - s, s).
    sole_class: int | None = None
    gives_probability: bool = False
