"""The learning rate and the decay of each weight: from its parameter groups, the optimizer, or its kind."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sardonyx.errors import InputError, ModelError
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph
from sardonyx.optim.optimizers import DefaultRate, Optimizer, rate_at
from sardonyx.training.network import Network
from sardonyx.training.parameters.selection import as_patterns, choose

#: The key of a model's metadata that lists, in JSON, the initializers of a new head.
NEW_WEIGHTS = "sardonyx.new_weights"

#: Default rates, as fractions of a new head's.
_ADAPTER_SHARE, _BODY_SHARE, _TRANSFORMER_SHARE = 0.5, 0.1, 0.05
#: A model with fewer large matrices than this is shallow enough to bear the optimizer's own default.
_DEEP = 8
#: A matrix is large from this many rows and columns on, and is judged by a corner of at most `_CORNER` of each.
_LARGE, _CORNER = 64, 1024


class Cohort(NamedTuple):
    """Weights that always have the same rate."""

    #: The place of the optimizer's parameter group that gives the rate.
    group: int | None
    #: The default rate as a fraction of a new head's; None for the optimizer's own default.
    share: float | None


class Rates:
    def __init__(self, optimizer: Optimizer, network: Network, body_share: float | None) -> None:
        """`body_share` is for the weights that are not those of a new head."""
        self._optimizer = optimizer
        members = [_members(network, group.params) for group in optimizer.groups]
        cohorts: dict[Cohort, list[str]] = defaultdict(list)
        self._decays: dict[str, float] = {}
        for name in network.weights:
            groups = [(place, group) for place, group in enumerate(optimizer.groups) if name in members[place]]
            share = 1.0 if name in network.parameters.new else body_share
            cohorts[Cohort(next((place for place, group in groups if group.lr is not None), None), share)].append(name)
            if decays := [group.weight_decay for _, group in groups if group.weight_decay is not None]:
                self._decays[name] = decays[0]
        self.cohorts = dict(cohorts)

    def scalars(self, step: int) -> list[float]:
        """The optimizer's scalars for the update that follows `step` others, cohort after cohort."""
        optimizer = self._optimizer
        factor = 1.0 if optimizer.schedule is None else rate_at(optimizer.schedule, step, "schedule")
        return [each for cohort in self.cohorts for each in optimizer.rates(step, self.rate(cohort, step) * factor)]

    def rate(self, cohort: Cohort, step: int) -> float:
        """The rate before the optimizer's `schedule`."""
        optimizer = self._optimizer
        if cohort.group is not None:
            return rate_at(optimizer.groups[cohort.group].lr, step)
        if cohort.share is not None and isinstance(optimizer.lr, DefaultRate):
            return optimizer.head_rate * cohort.share
        return optimizer.learning_rate(step)

    def attributes(self, name: str) -> Mapping[str, Any]:
        """The attributes of the operator that updates a weight."""
        decay = {"weight_decay": self._decays[name]} if name in self._decays else {}
        return self._optimizer.attributes() | decay


def _members(network: Network, params: Any) -> set[str]:
    patterns = as_patterns(params, "a parameter group")
    chosen = choose(network.parameters, patterns, network.inheritance.untied, "the parameter group")
    if not (members := network.weights.keys() & chosen):
        raise InputError(f"the parameter group {params!r} matches no weight that is trained")
    return members


def marked_as_new(metadata: Mapping[str, str]) -> set[str]:
    try:
        return set(map(str, json.loads(metadata.get(NEW_WEIGHTS, "[]"))))
    except (TypeError, ValueError) as error:
        raise ModelError(f"the model's metadata {NEW_WEIGHTS!r} must be a JSON list of names: {error}") from error


def body_share(network: Network) -> float | None:
    """The default rate of all but a new head, as a fraction of that head's. None for a model that is not pretrained."""
    if network.adapters:
        return _ADAPTER_SHARE
    parameters, trained = network.parameters, network.weights
    matrices = (
        parameters.tensors[name] for name, each in parameters.weights.items() if each.is_matrix and name in trained
    )
    if not (parameters.new or _is_deep_and_pretrained([each for each in matrices if _is_large(each)])):
        return None
    return _TRANSFORMER_SHARE if _has_attention(parameters.graph) else _BODY_SHARE


def _is_large(weight: Array) -> bool:
    return weight.ndim > 1 and len(weight) >= _LARGE and weight.size >= _LARGE * len(weight)


def _is_deep_and_pretrained(matrices: list[Array]) -> bool:
    return len(matrices) >= _DEEP and sum(map(_has_learned, matrices[:: len(matrices) // _DEEP][:_DEEP])) > _DEEP / 2


def _has_learned(weight: Array) -> bool:
    """Whether a matrix has structure that no random initialization gives it.

    The largest singular value of an m x n matrix of independent numbers is close to (sqrt(m) + sqrt(n)) times their
    standard deviation (Marchenko and Pastur). Training lifts it well above that.
    """
    corner = weight[:_CORNER].reshape(min(len(weight), _CORNER), -1)[:, :_CORNER].astype(np.float32)
    corner -= corner.mean(1, keepdims=True)
    spread = corner.std(1, keepdims=True)  # Each row has its own: a folded normalization scales them unequally.
    rows = corner[spread.ravel() > 0] / spread[spread.ravel() > 0]
    if not (rows.size and np.isfinite(rows).all()):
        return False
    vector = rows[0]
    for _ in range(20):  # Power iteration.
        vector = rows @ (vector / np.linalg.norm(vector)) @ rows
    return bool(np.sqrt(np.linalg.norm(vector)) > 1.2 * np.sqrt(rows.shape).sum())


def _has_attention(graph: Graph) -> bool:
    """One softmax may be a classifier's last node."""
    op_types = [node.op_type for each in graph.walk() for node in each.nodes]
    return op_types.count("Softmax") > 1 or any("Attention" in each for each in op_types)
