"""Packs a forest into tables in which every node makes the same test: `key & mask > threshold` goes right.

A row's features are first turned into *keys*, which are signed integers. Each *column* of keys comes from one feature:

- In an *ordered* column the keys compare as the floats do, and NaN has the lowest or the highest key. A node reads the
  column that sends NaN its way, so missing values and all four inequalities cost nothing in a walk.
- In a *set* column, each bit says whether the feature equals one value. Equality and membership are then a mask.

A leaf is a node that leads to itself, so a walk may take too many steps. Leaves lie before the first inner node, and
so have negative offsets.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sardonyx.ir.dtypes import INT32, Array, DType
from sardonyx.ir.routines.forest import Forest, ForestPrediction, Mode

#: A set column lists this many values. The last is never used, because its bit would be the sign.
SET_SIZE = 32
#: Votes for several targets are added this many at a time.
VOTE_LANES = 4


def key_type(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def node_type(dtype: DType, has_sets: bool) -> DType:
    """`column`, `left` and `right` are offsets in bytes.

    In a leaf, `column` is the offset of its first target among a row's scores. `threshold` holds the bits of its
    weight, or, if leaves have several weights, the offset of those.
    """
    keys = [(name, key_type(dtype)) for name in ("threshold", "mask")[: 1 + has_sets]]
    return np.dtype([*keys, ("column", INT32), ("left", INT32), ("right", INT32)])


class ForestTables(NamedTuple):
    nodes: Array
    #: The position of the first inner node in `nodes`. Offsets count from there.
    origin: int
    #: For each tree, the offsets of its root and of the end of its inner nodes. These are equal unless the nodes are
    #: consecutive, with each parent before its children.
    trees: Array
    #: For each ordered column: its feature, and the key of NaN.
    ordered_columns: Array
    #: For each set column: its feature, and `SET_SIZE` keys. NaN has the highest key.
    set_columns: Array
    #: A row for each leaf, with weights for consecutive targets. With one column, the nodes have the same weights.
    weights: Array


class _Tests(NamedTuple):
    """Inner nodes, with children numbered as in a `Forest`, but in the order left, right."""

    roots: Array
    children: Array
    columns: Array
    thresholds: Array
    masks: Array | None = None


def pack(routine: ForestPrediction, column_bytes: int, tree_multiple: int) -> ForestTables:
    """Trees that cast no vote are added, to make their number a multiple of `tree_multiple`."""
    forest, dtype = routine.forest, routine.dtype
    tests, ordered_columns = _ordered_tests(forest, dtype)
    set_columns = np.empty((0, 1 + SET_SIZE), key_type(dtype))
    if (forest.modes >= Mode.EQ).any():
        tests, set_columns = _with_set_tests(tests, forest, dtype, len(ordered_columns))
    first_targets, weights = _votes(routine)

    nodes = np.zeros(len(weights) + len(tests.columns), node_type(dtype, len(set_columns) > 0))
    leaves, inner = nodes[: len(weights)][::-1], nodes[len(weights) :]
    leaves["left"] = leaves["right"] = ~np.arange(len(leaves)) * nodes.itemsize
    leaves["column"] = first_targets * dtype.itemsize
    is_single = weights.shape[1] == 1
    leaves["threshold"] = (
        weights[:, 0].view(key_type(dtype)) if is_single else np.arange(len(leaves)) * weights[0].nbytes
    )
    inner["left"], inner["right"] = (tests.children * nodes.itemsize).T
    inner["column"], inner["threshold"] = tests.columns * column_bytes, tests.thresholds
    if tests.masks is not None:
        inner["mask"] = tests.masks

    roots = np.append(tests.roots, np.full(-len(tests.roots) % tree_multiple, ~forest.leaf_count))
    trees = np.stack([roots, _ends(roots, tests.children)], axis=1) * nodes.itemsize
    return ForestTables(nodes, len(leaves), trees.astype(INT32), ordered_columns, set_columns, weights)


def _keys(values: Array, dtype: DType) -> Array:
    """Integers that compare as `values` do, so -0 and 0 have the same one. NaN gets the highest."""
    bits, highest = values.astype(dtype).view(key_type(dtype)), np.iinfo(key_type(dtype)).max
    return np.where(np.isnan(values), highest, np.where(bits < 0, -(bits & highest), bits))


def _ordered_tests(forest: Forest, dtype: DType) -> tuple[_Tests, Array]:
    """Tests for the nodes with inequalities, and their columns. Other nodes get tests that mean nothing."""
    modes, limits = forest.modes, np.iinfo(key_type(dtype))
    holds_on_left = modes <= Mode.LT
    thresholds = _keys(forest.thresholds, dtype) - ((modes == Mode.LT) | (modes == Mode.GTE))
    never_holds = np.flatnonzero(np.isnan(forest.thresholds))
    thresholds[never_holds] = np.where(holds_on_left[never_holds], limits.min, limits.max - 1)

    sources = 2 * forest.features + (forest.takes_missing != holds_on_left)  # Odd if NaN goes right.
    is_used = np.bincount(sources[modes < Mode.EQ], minlength=2 * forest.feature_range[1] + 2) > 0
    features, is_high = np.divmod(np.flatnonzero(is_used), 2)
    columns = np.stack([features, np.where(is_high, limits.max, limits.min)], axis=1)
    children = np.where(holds_on_left[:, None], forest.children[:, ::-1], forest.children)
    return _Tests(forest.roots, children, np.cumsum(is_used)[sources] - 1, thresholds), columns


def _with_set_tests(tests: _Tests, forest: Forest, dtype: DType, first_column: int) -> tuple[_Tests, Array]:
    """Makes tests of the nodes with equalities and sets, which go right for a member. Also returns their columns.

    A set whose members are in several columns becomes a chain of nodes, one for each column.
    """
    modes, is_set = forest.modes, forest.modes >= Mode.EQ
    children = np.where((modes == Mode.NEQ)[:, None], tests.children[:, ::-1], tests.children)
    heads = _merge_chains(children, forest)

    single = np.flatnonzero(is_set & (modes != Mode.MEMBER) & ~np.isnan(forest.thresholds))
    missing = np.flatnonzero(is_set & (modes != Mode.NEQ) & forest.takes_missing)
    owners = heads[np.concatenate([single, forest.member_nodes, missing])]
    values = np.concatenate([forest.thresholds[single], forest.members, np.full(len(missing), np.nan)])
    set_columns, columns, bits = _set_columns(forest.features[owners], _keys(values, dtype))
    pairs, pair_numbers = np.unique(owners * len(set_columns) + columns, return_inverse=True)
    owners, columns = np.divmod(pairs, len(set_columns))

    # An absorbed node has no copy, and a set one for each of its columns.
    copies = np.maximum(np.bincount(owners, minlength=len(heads)), heads == np.arange(len(heads)))
    starts, originals = np.cumsum(copies) - copies, np.repeat(np.arange(len(heads)), copies)

    def renumbered(codes: Array) -> Array:
        return np.where(codes < 0, codes, starts.take(codes, mode="clip"))

    result = _Tests(
        renumbered(tests.roots),
        renumbered(children[originals]),
        np.where(is_set, 0, tests.columns)[originals],
        np.where(is_set, 0, tests.thresholds)[originals],
        masks := np.where(is_set, 0, -1)[originals],
    )
    positions = starts[owners] + np.arange(len(owners)) - np.searchsorted(owners, owners)
    result.columns[positions] = first_column + columns
    np.bitwise_or.at(masks, positions[pair_numbers], 1 << bits)
    continued = np.flatnonzero(originals[:-1] == originals[1:])
    result.children[continued, 0] = continued + 1
    return result, set_columns


def _merge_chains(children: Array, forest: Forest) -> Array:
    """Converters spell a set as a chain of equalities with one right child. This finds each node's first in its chain.

    `children` is changed, so that the first node leads to where the chain ended.
    """
    is_set, (left, right) = forest.modes >= Mode.EQ, children.T
    parents = np.bincount(np.append(children[children >= 0], forest.roots[forest.roots >= 0]), minlength=len(children))
    above = np.flatnonzero(is_set & (left >= 0))
    below = left[above]
    is_link = is_set[below] & (parents[below] == 1) & (right[below] == right[above])
    is_link &= forest.features[below] == forest.features[above]
    above, below = above[is_link], below[is_link]
    heads = np.arange(len(children))
    heads[below] = above
    while not np.array_equal(heads[heads[below]], heads[below]):
        heads[below] = heads[heads[below]]
    tails = below[np.bincount(above, minlength=len(children))[below] == 0]
    left[heads[tails]] = left[tails]
    return heads


def _set_columns(features: Array, keys: Array) -> tuple[Array, Array, Array]:
    """At least one column, with a bit for each distinct pair of a feature and a key; and each pair's column and bit."""
    distinct_keys, key_numbers = np.unique(keys, return_inverse=True)
    pairs, pair_numbers = np.unique(features * len(keys) + key_numbers, return_inverse=True)
    features, key_numbers = np.divmod(pairs, len(keys))
    bits = (np.arange(len(pairs)) - np.searchsorted(features, features)) % (SET_SIZE - 1)
    columns = np.cumsum(bits == 0) - 1
    table = np.zeros((columns.max(initial=0) + 1, 1 + SET_SIZE), keys.dtype)
    table[columns, 0], table[columns, 1 + bits] = features, distinct_keys[key_numbers]
    return table, columns[pair_numbers], bits[pair_numbers]


def _votes(routine: ForestPrediction) -> tuple[Array, Array]:
    """Each leaf's first target and its weights, with one more leaf that casts no vote. MIN and MAX ignore NaN."""
    forest, (first, width) = routine.forest, routine.forest.vote_windows
    width += -width % VOTE_LANES if width > 1 else 0
    combine = {"MIN": np.fmin, "MAX": np.fmax}.get(routine.aggregate, np.add)
    weights = np.full((forest.leaf_count + 1, width), 0 if combine is np.add else np.nan, routine.dtype)
    cells = forest.voters * width + forest.targets - first[forest.voters]
    combine.at(weights.reshape(-1), cells, forest.weights.astype(routine.dtype))
    return np.append(first, 0), weights


def _ends(roots: Array, children: Array) -> Array:
    """Where each tree ends: at the next root if the nodes up to it lead only forward among themselves, else at once."""
    is_bound = np.zeros(len(children) + 1, bool)
    is_bound[[0, -1]] = is_bound[roots[roots >= 0]] = True
    bounds, nodes = np.flatnonzero(is_bound), np.arange(len(children))
    ends = np.repeat(bounds[1:], np.diff(bounds))
    is_spoiled = np.zeros_like(is_bound)
    for side in children.T:
        is_spoiled[ends[(side >= 0) & ((side <= nodes) | (side >= ends))]] = True
    own_ends = np.append(ends, 0)[roots.clip(-1)]
    return np.where((roots < 0) | is_spoiled[own_ends], roots, own_ends)
