"""Pairwise coupling, as an operator that only SVMClassifier's decomposition uses."""

from __future__ import annotations

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.dtypes import FLOAT64, Array
from sardonyx.ir.routines.coupling import Coupling
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_inputs
from sardonyx.ops.registry import register
from sardonyx.ops.schemaless import Schemaless
from sardonyx.ops.statistics.graphs import DOMAIN


@register
class PairwiseCoupling(Schemaless):
    """For each row, the distribution over `classes` that agrees best with the chances that class i beats class j.

    The input is a float64 matrix with a column for each pair i < j, in lexical order.
    """

    domain = DOMAIN
    input_names = ("X",)
    output_names = ("Y",)
    classes: int

    def validate(self) -> None:
        super().validate()
        if self.classes < 2:
            raise ModelError(f"there must be at least two classes, not {self.classes}")

    def infer(self, x: TensorType) -> TensorType:
        if x.element != FLOAT64 or x.rank != 2:
            raise ShapeError("the input must be a matrix of doubles")
        dims.agree(x.dims[1], self.classes * (self.classes - 1) // 2, "the numbers of columns and of pairs")
        return x.with_shape((x.dims[0], self.classes))

    def reference(self, x: Array) -> Array:
        check_inputs(self, x)
        return couple(x, self.classes)

    def lower(self, x: TensorType) -> Coupling:
        return _stopping_rule(self.classes)


def _stopping_rule(classes: int) -> Coupling:
    """LIBSVM's. It stops short of the minimum, so only the same rule gives the same results."""
    return Coupling(tolerance=0.005 / classes, max_passes=max(100, classes))


def couple(first_wins: Array, classes: int) -> Array:
    """The second method of Wu, Lin and Weng (2004): minimise p'Qp over distributions p, one coordinate at a time."""
    (first, second), diagonal, rule = np.triu_indices(classes, 1), np.arange(classes), _stopping_rule(classes)
    wins = np.zeros((len(first_wins), classes, classes))
    wins[:, first, second], wins[:, second, first] = first_wins, 1 - first_wins
    quadratic = -wins * wins.transpose(0, 2, 1)
    quadratic[:, diagonal, diagonal] = (wins**2).sum(axis=1)
    estimate = np.full((len(wins), classes), 1 / classes)

    def residual() -> Array:
        slope = np.matvec(quadratic, estimate)
        return np.asarray(np.vecdot(estimate, slope)[:, None] - slope)

    for _ in range(rule.max_passes):
        unsettled = ~(np.abs(residual()).max(axis=1) < rule.tolerance)
        if not unsettled.any():
            break
        for index in range(classes):
            estimate[:, index] += np.where(unsettled, residual()[:, index] / quadratic[:, index, index], 0)
            estimate /= estimate.sum(axis=1, keepdims=True)
    return estimate
