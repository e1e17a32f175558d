"""Support vector machines, in the layout of LIBSVM."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from sardonyx.errors import GradientError, ModelError
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT32, FLOAT64, Array
from sardonyx.ops.control.backward import walk_back, write_body
from sardonyx.ops.ml.base import Classifier, Predictor, check_lengths
from sardonyx.ops.ml.transforms import TRANSFORMS, logistic
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register

#: How many entries of the kernel matrix are held at a time.
_BLOCK = 1 << 20


class SupportVectorMachine(Predictor):
    """Decisions are `kernel(x, vectors) @ weights + rho`; without support vectors, `x @ weights + rho`."""

    kernel_params: tuple[float, ...] | None

    def validate(self) -> None:
        super().validate()
        self.kernel_name = self.choice("kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"))
        if self.kernel_params and len(self.kernel_params) != 3:
            raise ModelError(f"kernel_params must be gamma, coef0 and degree, but is {list(self.kernel_params)}")

    @property
    def vector_count(self) -> int:
        raise NotImplementedError

    @cached_property
    def weights(self) -> Array:
        raise NotImplementedError

    @cached_property
    def vectors(self) -> Array:
        return self.matrix("support_vectors", self.vector_count)

    @cached_property
    def rho(self) -> Array:
        rho = self.required_table("rho")
        return rho[: self.weights.shape[1] if self.vector_count else 1]

    @property
    def feature_count(self) -> int:
        return int(self.vectors.shape[1]) if self.vector_count else len(self.weights)

    def matrix(self, name: str, rows: int) -> Array:
        table = self.required_table(name)
        if rows < 1 or len(table) % rows:
            raise ModelError(f"the {len(table)} {name} do not make {rows} rows")
        return table.reshape(rows, -1).astype(FLOAT64)

    def kernel(self, x: Array) -> Array:
        gamma, offset, degree = self.kernel_params or (0, 0, 0)
        products: Array = x @ self.vectors.T
        match self.kernel_name:
            case "POLY":
                return np.asarray((gamma * products + offset) ** degree)
            case "SIGMOID":
                return np.asarray(np.tanh(gamma * products + offset))
            case "RBF":
                distances = (x**2).sum(axis=1, keepdims=True) - 2 * products + (self.vectors**2).sum(axis=1)
                is_far = np.isinf(x).any(axis=1) & ~np.isnan(x).any(axis=1)
                distances[is_far] = np.inf  # The expanded square would give inf - inf.
                return np.asarray(np.exp(-gamma * np.maximum(distances, 0)))
        return products

    def decisions(self, x: Array) -> Array:
        rows = self.rows(x).astype(FLOAT64)
        if not self.vector_count:
            return np.asarray(rows @ self.weights + self.rho)
        blocks = np.array_split(rows, len(rows) * self.vector_count // _BLOCK + 1)
        return np.asarray(np.concatenate([self.kernel(block) @ self.weights for block in blocks]) + self.rho)

    def build_scores(self, b: Builder, rows: Value) -> Value:
        """The scores before the transform, as a graph."""
        if self.vector_count:
            gamma, offset, degree = self.kernel_params or (0, 0, 0)
            products = rows @ b.like(self.vectors.T, rows)
            match self.kernel_name:
                case "POLY":
                    products = (gamma * products + offset) ** degree
                case "SIGMOID":
                    products = b.Tanh(gamma * products + offset)
                case "RBF":
                    lengths = b.ReduceSum(rows * rows, [1]) + b.like((self.vectors**2).sum(axis=1), rows)
                    products = b.Exp(-gamma * (lengths - 2 * products))
            rows = products
        return rows @ b.like(self.weights, rows) + b.like(self.rho, rows)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value | None:
        def write(x: Value, grad: Value) -> list[Value]:
            scores = self.build_scores(b, b.Unsqueeze(x, [0]) if x.rank == 1 else x)
            return walk_back(back, [b.cast(TRANSFORMS[self.transform_name].build(b, scores), FLOAT32)], [grad], [x])

        if (grad := back.grads[-1]) is None or self.attributes.get("one_class"):
            return None
        return b.inline(write_body(b, [x.tensor.plain(), grad.tensor.plain()], write), [x, grad])[0]


@register
class SVMRegressor(SupportVectorMachine):
    n_supports: int
    one_class: int

    @property
    def vector_count(self) -> int:
        return self.n_supports

    @property
    def score_count(self) -> int:
        return 1

    @cached_property
    def weights(self) -> Array:
        weights = self.matrix("coefficients", 1).T
        if self.n_supports and len(weights) != self.n_supports:
            raise ModelError(f"there are {len(weights)} coefficients for {self.n_supports} support vectors")
        return weights

    def reference(self, x: Array) -> Array:
        decisions = self.decisions(x)
        return self.transform(np.where(decisions > 0, 1, -1) if self.one_class else decisions).astype(FLOAT32)


@register
class SVMClassifier(SupportVectorMachine, Classifier):
    """With support vectors there is a decision for each pair of classes, and the pairs vote."""

    vectors_per_class: tuple[int, ...] | None
    prob_a: tuple[float, ...] | None

    @property
    def vector_count(self) -> int:
        return sum(self.vectors_per_class or ())

    @cached_property
    def pairs(self) -> tuple[Array, Array]:
        return np.triu_indices(len(self.labels), 1)

    @property
    def score_count(self) -> int:
        return max(len(self.pairs[0]), 2) if self.vector_count and not self.prob_a else len(self.labels)

    @cached_property
    def weights(self) -> Array:
        if not self.vector_count:
            return self.matrix("coefficients", len(self.labels)).T
        counts = self.table("vectors_per_class")
        # A vector has a coefficient against each class but its own.
        coefficients = self.matrix("coefficients", len(self.labels) - 1).T
        first, second = self.pairs
        check_lengths(vectors_per_class=counts, labels=self.labels)
        check_lengths(coefficients_per_class=coefficients, support_vectors=self.vectors)
        check_lengths(rho=self.table("rho"), pairs_of_classes=first)
        owner = np.repeat(np.arange(len(counts)), counts)[:, None]
        return np.where(
            owner == first, coefficients[:, second - 1], np.where(owner == second, coefficients[:, first], 0)
        )

    def reference(self, x: Array) -> tuple[Array, Array]:
        scores = standing = self.decisions(x)
        if self.vector_count:
            winners = np.where(scores > 0, *self.pairs)
            standing = np.zeros((len(scores), len(self.labels)))
            np.add.at(standing, (np.arange(len(scores))[:, None], winners), 1)
            if self.prob_a:
                scores = self.probabilities(scores)
            elif len(self.labels) == 2:
                scores = np.hstack([-scores, scores])
        return self.labels[standing.argmax(axis=1)], self.transform(scores).astype(FLOAT32)

    def build_scores(self, b: Builder, rows: Value) -> Value:
        if self.vector_count and self.prob_a:
            raise GradientError("its probabilities come from an iterative solver, which is not differentiable")
        scores = super().build_scores(b, rows)
        return b.Concat(-scores, scores, axis=1) if self.vector_count and len(self.labels) == 2 else scores

    def probabilities(self, decisions: Array) -> Array:
        """Platt's sigmoid for each pair, and then one distribution that agrees with them all."""
        (first, second), slopes, offsets = self.pairs, self.table("prob_a"), self.table("prob_b")
        check_lengths(prob_a=slopes, prob_b=offsets, pairs_of_classes=first)
        first_wins = np.clip(logistic(-(decisions * slopes + offsets)), 1e-7, 1 - 1e-7)
        wins = np.zeros((len(decisions), len(self.labels), len(self.labels)))
        wins[:, first, second], wins[:, second, first] = first_wins, 1 - first_wins
        return _couple(wins)


def _couple(wins: Array) -> Array:
    """Class probabilities from `wins[row, i, j]`, the chance that i beats j.

    This is the second method of Wu, Lin and Weng (2004): minimise p'Qp over distributions p, one coordinate at
    a time. Each row stops where LIBSVM does, short of the minimum, so that the results match LIBSVM's.
    """
    rows, classes, _ = wins.shape
    diagonal = np.arange(classes)
    quadratic = -wins * wins.transpose(0, 2, 1)
    quadratic[:, diagonal, diagonal] = (wins**2).sum(axis=1)
    estimate = np.full((rows, classes), 1 / classes)

    def residual() -> Array:
        slope = np.matvec(quadratic, estimate)
        return np.asarray(np.vecdot(estimate, slope)[:, None] - slope)

    for _ in range(max(100, classes)):
        unsettled = ~(np.abs(residual()).max(axis=1) < 0.005 / classes)
        if not unsettled.any():
            break
        for index in range(classes):
            estimate[:, index] += np.where(unsettled, residual()[:, index] / quadratic[:, index, index], 0)
            estimate /= estimate.sum(axis=1, keepdims=True)
    return estimate
