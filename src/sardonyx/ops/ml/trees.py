"""Ensembles of decision trees: each operator's attributes, read into a `Forest`."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT32, Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.keys import KeyTable
from sardonyx.ops.ml.base import Classifier, Predictor, check_lengths
from sardonyx.ops.ml.forest import AGGREGATES, MEMBER, MODES, Branches, Forest, check_range
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register


class TreeModel(Predictor):
    grows = True

    def parallel(self, *names: str) -> list[Array]:
        """Tables that must have one length. Each may also be given as a tensor, to be of doubles."""
        tables = {name: self.table(name, f"{name}_as_tensor") for name in names}
        check_lengths(**tables)
        return list(tables.values())

    def takes_missing(self, modes: Array) -> Array:
        if not len(flags := self.table("nodes_missing_value_tracks_true")):
            return np.zeros(len(modes), bool)
        check_lengths(nodes_missing_value_tracks_true=flags, nodes_modes=modes)
        return flags.astype(bool)

    def gradient(self, b: Builder, back: Backward, x: Value) -> None:
        return None  # Trees are piecewise constant.


class TreeRegression(TreeModel):
    """Trees whose votes for each target are aggregated. Without `n_targets`, the votes tell how many there are."""

    targets_attribute: str
    n_targets: int | None

    def validate(self) -> None:
        super().validate()
        self.aggregate = self.choice("aggregate_function", AGGREGATES)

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
        roots, children, is_leaf = self.table("tree_roots"), np.stack(sides[:2], 1), np.stack(sides[2:], 1) != 0
        check_range("node", np.concatenate([roots, children[~is_leaf]]), len(modes))
        check_range("leaf", children[is_leaf], len(weights))
        children = np.where(is_leaf, ~children, children)
        sets = self.table("membership_values")
        branches = Branches(roots, children, features, modes, thresholds, self.takes_missing(modes), sets)
        return Forest(branches, len(weights), self.score_count, np.arange(len(weights)), targets, weights)

    def reference(self, x: Array) -> Array:
        return self.transform(self.forest.scores(self.rows(x), self.aggregate)).astype(x.dtype)

    def infer(self, x: TensorType) -> TensorType:
        _ = self.forest  # Building it checks that the tables fit together.
        for name in ("nodes_splits", "leaf_weights"):
            if x.dtype is not None and (table := self.attributes[name]).dtype != x.dtype:
                raise ShapeError(f"{name} must have the input's type, but is {table.dtype}")
        return x.with_shape((self.row_count(x), self.score_count))


class NumberedTrees(TreeModel):
    """The older layout: leaves are nodes too, and a node is known by a tree id and a node id."""

    #: What the names of the votes' attributes begin with.
    votes: str

    @cached_property
    def base(self) -> Array:
        base = self.table("base_values", "base_values_as_tensor")
        if len(base) not in (0, 1, self.score_count):
            raise ModelError(f"there are {len(base)} base values for {self.score_count} scores")
        return base if len(base) else np.zeros(1)

    @cached_property
    def forest(self) -> Forest:
        trees, ids, features, names, thresholds, *sides = self.parallel(
            *("nodes_treeids", "nodes_nodeids", "nodes_featureids", "nodes_modes", "nodes_values"),
            *("nodes_falsenodeids", "nodes_truenodeids"),
        )
        vote_trees, vote_ids, targets, weights = self.parallel(
            *(f"{self.votes}_{name}" for name in ("treeids", "nodeids", "ids", "weights"))
        )
        modes = KeyTable(np.array(MODES[:MEMBER], object))(names)
        inner = names != "LEAF"
        if (unknown := names[inner & (modes < 0)]).size:
            raise ModelError(f"{unknown[0]!r} is not a mode of a node")
        tree_number, id_number = KeyTable(trees), KeyTable(ids)
        position = KeyTable(tree_number(trees) * (len(ids) + 1) + id_number(ids))

        def find(in_trees: Array, with_ids: Array) -> Array:
            found = position(tree_number(in_trees) * (len(ids) + 1) + id_number(with_ids))
            if (missing := np.flatnonzero(found < 0)).size:
                raise ModelError(f"tree {in_trees[missing[0]]} has no node {with_ids[missing[0]]}")
            return found

        children = np.stack([find(trees[inner], side[inner]) for side in sides], axis=1)
        orphans = np.setdiff1d(np.arange(len(ids)), children)
        roots = orphans[np.unique(trees[orphans], return_index=True)[1]]
        if len(roots) < len(np.unique(trees)):
            raise ModelError("a tree has a cycle")
        codes = np.where(inner, np.cumsum(inner) - 1, ~(np.cumsum(~inner) - 1))
        columns = features[inner], modes[inner], thresholds[inner], self.takes_missing(modes)[inner]
        branches = Branches(codes[roots], codes[children], *columns, sets=np.empty(0))
        voters = codes[find(vote_trees, vote_ids)]
        at_leaf = voters < 0  # Some converters also record votes at inner nodes, where no traversal ends.
        return Forest(
            branches, int((~inner).sum()), self.score_count, ~voters[at_leaf], targets[at_leaf], weights[at_leaf]
        )


@register
class TreeEnsembleRegressor(NumberedTrees, TreeRegression):
    votes = "target"
    targets_attribute = "target_ids"

    def reference(self, x: Array) -> Array:
        return self.transform(self.forest.scores(self.rows(x), self.aggregate) + self.base).astype(FLOAT32)


@register
class TreeEnsembleClassifier(NumberedTrees, Classifier):
    votes = "class"

    @property
    def score_count(self) -> int:
        return len(self.labels)

    @cached_property
    def sole_class(self) -> int | None:
        """Of two classes, converters often score only one. Whichever id they give it, it means the second label."""
        scored = set(self.attributes["class_ids"] or ())
        return int(scored.pop()) if len(scored) == 1 and len(self.labels) == 2 else None

    @cached_property
    def gives_probability(self) -> bool:
        """Whether a sole score is a probability, as a random forest's is, and not a margin around zero."""
        weights = self.table("class_weights", "class_weights_as_tensor")
        return self.transform_name in ("NONE", "PROBIT") and bool((weights >= 0).all())

    def reference(self, x: Array) -> tuple[Array, Array]:
        # Labels are chosen from the rounded scores, so that a tie in the output is a tie here too.
        scores = (self.forest.scores(self.rows(x)) + self.base).astype(FLOAT32)
        if self.sole_class is not None:
            score = scores[:, self.sole_class]
            scores = np.stack([1 - score if self.gives_probability else -score, score], axis=1)
        return self.labels[scores.argmax(axis=1)], self.transform(scores).astype(FLOAT32)
