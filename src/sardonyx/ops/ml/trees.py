"""Ensembles of decision trees: each operator's attributes, read into a `Forest`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import FLOAT32, FLOAT64, INT64, STRING, Array, DType
from sardonyx.ir.lists import numbered
from sardonyx.ir.routines.forest import Forest, ForestPrediction, Mode, check_range
from sardonyx.ir.types import TensorType, Unknown
from sardonyx.ops.keys import KeyTable
from sardonyx.ops.ml.base import Classifier, Predictor, check_lengths
from sardonyx.ops.ml.forest import ForestWalker
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register

#: In the order in which TreeEnsemble numbers them.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_LEAF = -1
_MODES = {"LEAF": _LEAF} | {f"BRANCH_{mode.name}": mode.value for mode in Mode if mode != Mode.MEMBER}
#: Compiled code finds nodes, weights and targets by 32-bit offsets. No trained forest comes near these numbers.
_MAX_NODES, _MAX_WEIGHTS, _MAX_TARGETS = 1 << 25, 1 << 27, 1 << 24


class TreeModel(Predictor):
    grows = True
    aggregate = "SUM"

    @cached_property
    def forest(self) -> Forest:
        raise NotImplementedError

    @cached_property
    def walker(self) -> ForestWalker:
        return ForestWalker(self.forest)

    @cached_property
    def base(self) -> Array:
        (base,) = self.parallel("base_values")
        if len(base) not in (0, 1, self.score_count):
            raise ModelError(f"there are {len(base)} base values for {self.score_count} scores")
        return base if len(base) else np.zeros(1, FLOAT32)

    def parallel(self, *names: str) -> list[Array]:
        """Tables that must have one length. Each may also be given as a tensor, to be of doubles."""
        tables = {name: self.table(name, f"{name}_as_tensor") for name in names}
        for name, table in tables.items():
            if table.dtype.kind not in "iuf":
                raise ModelError(f"{name} must hold numbers, but holds {dtypes.onnx_name(table.dtype)}")
        check_lengths(**tables)
        return list(tables.values())

    def takes_missing(self, modes: Array) -> Array:
        if not len(flags := self.table("nodes_missing_value_tracks_true")):
            return np.zeros(len(modes), bool)
        check_lengths(nodes_missing_value_tracks_true=flags, nodes_modes=modes)
        return flags.astype(bool)

    def working_type(self, features: DType) -> DType:
        """As in ONNX Runtime, float32 unless something is a double. Wider sums would break some ties another way."""
        given = features, self.forest.thresholds.dtype, self.forest.weights.dtype, self.base.dtype
        return FLOAT64 if FLOAT64 in given else FLOAT32

    def check_features(self, count: Dim) -> None:
        lowest, highest = self.forest.feature_range
        if lowest < 0 or not dims.at_most(highest + 1, count):
            raise ShapeError(f"the trees read features {lowest} to {highest}, but a row has {count}")

    def scores(self, x: Array) -> Array:
        """The scores before the transform."""
        rows, dtype = self.rows(x), self.working_type(x.dtype)
        self.check_features(rows.shape[1])
        return np.asarray(self.walker.scores(rows.astype(dtype, copy=False), self.aggregate) + self.base.astype(dtype))

    def lower(self, x: TensorType) -> ForestPrediction:
        self.check_features(x.dims[-1])
        forest = self.forest
        if (
            len(forest.modes) + len(forest.members) + forest.leaf_count > _MAX_NODES
            or forest.target_count > _MAX_TARGETS
            or forest.leaf_count * forest.vote_windows[1] > _MAX_WEIGHTS
        ):
            raise Unknown("the size of the forest")
        return ForestPrediction(forest, self.working_type(x.element), self.aggregate, self.base, self.transform_name)

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        raise Unknown("the depth of each walk")

    def gradient(self, b: Builder, back: Backward, x: Value) -> None:
        return None  # Trees are piecewise constant.


class TreeRegression(TreeModel):
    """Trees whose votes for each target are aggregated. Without `n_targets`, the votes tell how many there are."""

    targets_attribute: str
    n_targets: int | None

    def validate(self) -> None:
        super().validate()
        self.aggregate = self.choice("aggregate_function", _AGGREGATES)

    @property
    def score_count(self) -> int:
        return self.n_targets or int(self.table(self.targets_attribute).max(initial=0)) + 1


@register
class TreeEnsemble(TreeRegression):
    targets_attribute = "leaf_targetids"

    @cached_property
    def forest(self) -> Forest:
        targets, weights = self.parallel("leaf_targetids", "leaf_weights")
        features, modes, thresholds, *sides = self.parallel(
            *("nodes_featureids", "nodes_modes", "nodes_splits"),
            *("nodes_falsenodeids", "nodes_truenodeids", "nodes_falseleafs", "nodes_trueleafs"),
        )
        if modes.dtype.kind not in "iu":
            raise ModelError(f"nodes_modes must hold integers, but holds {dtypes.onnx_name(modes.dtype)}")
        roots, children, is_leaf = self.table("tree_roots"), np.stack(sides[:2], 1), np.stack(sides[2:], 1) != 0
        check_range("node", roots, len(modes))
        check_range("node or leaf", children, max(len(modes), len(weights)))
        member_nodes, members = self.sets(np.flatnonzero(modes == Mode.MEMBER))
        return Forest(
            roots=roots,
            children=np.where(is_leaf, ~children, children),
            features=features,
            modes=modes,
            thresholds=thresholds,
            takes_missing=self.takes_missing(modes),
            member_nodes=member_nodes,
            members=members,
            leaf_count=len(weights),
            target_count=self.score_count,
            voters=np.arange(len(weights)),
            targets=targets,
            weights=weights,
        )

    def sets(self, nodes: Array) -> tuple[Array, Array]:
        """The node and the value of each member. The attribute has a set for each of `nodes`, with NaN after each."""
        values = self.parallel("membership_values")[0] if len(nodes) else np.empty(0)
        is_end = np.isnan(values)
        owners = np.cumsum(is_end)[~is_end]
        if (count := max(is_end.sum(), owners.max(initial=-1) + 1)) != len(nodes):
            raise ModelError(f"membership_values has {count} sets for {len(nodes)} nodes")
        return nodes[owners], values[~is_end]

    def reference(self, x: Array) -> Array:
        return self.transform(self.scores(x)).astype(x.dtype)

    def infer(self, x: TensorType) -> TensorType:
        _ = self.forest  # Building it checks that the tables fit together.
        for name in ("nodes_splits", "leaf_weights", "membership_values"):
            if x.dtype is not None and len(table := self.table(name)) and table.dtype != x.dtype:
                raise ShapeError(f"{name} must have the input's type, but is {table.dtype}")
        return x.with_shape((self.row_count(x), self.score_count))


class _NodeIndex:
    """Finds a node's position from its tree id and node id."""

    def __init__(self, trees: Array, ids: Array) -> None:
        self._trees, self._ids = trees, ids

    def __call__(self, trees: Array, ids: Array) -> Array:
        if not len(ids):
            return ids
        if self._starts is not None:
            found = self._starts.take(trees, mode="clip") + ids
            if all(
                np.array_equal(listed.take(found, mode="clip"), wanted)
                for listed, wanted in ((self._trees, trees), (self._ids, ids))
            ):
                return found.clip(0, len(self._ids) - 1)
        found = self._positions(self._key(trees, ids))
        if (missing := np.flatnonzero(found < 0)).size:
            raise ModelError(f"tree {trees[missing[0]]} has no node {ids[missing[0]]}")
        return found

    @cached_property
    def _starts(self) -> Array | None:
        """Where each tree starts. Converters number trees and nodes in order, and then no search is needed."""
        return starts if len(starts := np.flatnonzero(self._ids == 0)) else None

    @cached_property
    def _numbers(self) -> tuple[KeyTable, KeyTable]:
        return KeyTable(self._trees), KeyTable(self._ids)

    @cached_property
    def _positions(self) -> KeyTable:
        return KeyTable(self._key(self._trees, self._ids))

    def _key(self, trees: Array, ids: Array) -> Array:
        tree_numbers, id_numbers = self._numbers
        return np.asarray(tree_numbers(trees) * (len(self._ids) + 1) + id_numbers(ids))


class NumberedTrees(TreeModel):
    """The older layout: leaves are nodes too, and a node is known by a tree id and a node id."""

    #: What the names of the votes' attributes begin with.
    votes: str

    def modes(self) -> Array:
        names, numbers = numbered(self.attributes["nodes_modes"] or ())
        for name in set(names) - _MODES.keys():
            raise ModelError(f"{name!r} is not a mode of a node")
        return np.array([_MODES[name] for name in names], np.int8).take(numbers)

    @cached_property
    def forest(self) -> Forest:
        trees, ids, features, thresholds, *sides = self.parallel(
            *("nodes_treeids", "nodes_nodeids", "nodes_featureids", "nodes_values"),
            *("nodes_falsenodeids", "nodes_truenodeids"),
        )
        vote_trees, vote_ids, targets, weights = self.parallel(
            *(f"{self.votes}_{name}" for name in ("treeids", "nodeids", "ids", "weights"))
        )
        check_lengths(nodes_nodeids=ids, nodes_modes=(modes := self.modes()))
        find = _NodeIndex(trees, ids)
        inner, leaves = np.flatnonzero(modes != _LEAF), np.flatnonzero(modes == _LEAF)
        children = np.stack([find(trees[inner], side[inner]) for side in sides], axis=1)
        codes = np.empty(len(ids), INT64)
        codes[inner], codes[leaves] = np.arange(len(inner)), ~np.arange(len(leaves))
        voters = codes[find(vote_trees, vote_ids)]
        at_leaf = voters < 0  # Some converters also record votes at inner nodes, where no walk ends.
        return Forest(
            roots=codes[_roots(trees, children)],
            children=codes[children],
            features=features[inner],
            modes=modes[inner],
            thresholds=thresholds[inner],
            takes_missing=self.takes_missing(modes)[inner],
            member_nodes=np.empty(0, INT64),
            members=np.empty(0, FLOAT32),
            leaf_count=len(leaves),
            target_count=self.score_count,
            voters=~voters[at_leaf],
            targets=targets[at_leaf],
            weights=weights[at_leaf],
        )


def _roots(trees: Array, children: Array) -> Array:
    """The position of each tree's first node without a parent, in order. A tree that has none has a cycle."""
    is_orphan = np.ones(len(trees), bool)
    is_orphan[children] = False
    orphans = np.flatnonzero(is_orphan)
    return np.sort(orphans[np.unique(trees[orphans], return_index=True)[1]])


@register
class TreeEnsembleRegressor(NumberedTrees, TreeRegression):
    votes = "target"
    targets_attribute = "target_ids"

    def reference(self, x: Array) -> Array:
        return self.transform(self.scores(x)).astype(FLOAT32)


@register
class TreeEnsembleClassifier(NumberedTrees, Classifier):
    votes = "class"

    @property
    def score_count(self) -> int:
        return len(self.labels)

    @cached_property
    def sole_class(self) -> int | None:
        """Of two classes, converters often score only one. Whichever id they give it, it means the second label."""
        scored = self.table("class_ids")
        return int(scored[0]) if len(self.labels) == 2 and len(scored) and (scored == scored[0]).all() else None

    @cached_property
    def gives_probability(self) -> bool:
        """Whether a sole score is a probability, as a random forest's is, and not a margin around zero."""
        weights = self.table("class_weights", "class_weights_as_tensor")
        return self.transform_name in ("NONE", "PROBIT") and bool((weights >= 0).all())

    def reference(self, x: Array) -> tuple[Array, Array]:
        # Labels are chosen from the rounded scores, so that a tie in the output is a tie here too.
        scores = self.scores(x).astype(FLOAT32)
        if self.sole_class is not None:
            score = scores[:, self.sole_class]
            scores = np.stack([1 - score if self.gives_probability else -score, score], axis=1)
        return self.labels[scores.argmax(axis=1)], self.transform(scores).astype(FLOAT32)

    def lower(self, x: TensorType) -> ForestPrediction:
        if self.labels.dtype == STRING:
            raise Unknown("its labels, which are strings")
        return replace(
            super().lower(x), labels=self.labels, sole_class=self.sole_class, gives_probability=self.gives_probability
        )

    def decompose(self, b: Builder, x: Value) -> tuple[Value, Value]:
        """With strings for labels: the same trees with positions for labels, and a lookup."""
        if self.labels.dtype != STRING:
            raise Unknown("its labels, which are integers already")
        attributes = {name: value for name, value in self.node.attributes.items() if name != "classlabels_strings"}
        attributes["classlabels_int64s"] = tuple(range(len(self.labels)))
        positions, scores = names = b.fresh_name("positions"), b.fresh_name("scores")
        b.add(replace(self.node, inputs=(x.name,), outputs=names, attributes=attributes))
        return self.build_labels(b, b.value(positions)), b.value(scores)
