"""Support vector machines, in the layout of LIBSVM."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from sardonyx.errors import GradientError, ModelError
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT32, FLOAT64, Array
from sardonyx.ops.control.backward import walk_back, write_body
from sardonyx.ops.ml.base import Classifier, Predictor, check_lengths
from sardonyx.ops.ml.coupling import PairwiseCoupling, couple
from sardonyx.ops.ml.transforms import TRANSFORMS, logistic
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register

#: How many entries of the kernel matrix are held at a time.
_BLOCK = 1 << 20
#: No class beats another with a smaller probability.
_LEAST_CHANCE = 1e-7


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

    def build_decisions(self, b: Builder, x: Value, *, is_differentiated: bool = False) -> Value:
        rows = b.Unsqueeze(x, [0]) if x.rank == 1 else x
        rows = rows if x.dtype == FLOAT64 else b.cast(rows, FLOAT32)
        if self.vector_count:
            rows = self.build_kernel(b, rows, is_differentiated=is_differentiated)
        return rows @ b.like(self.weights, rows) + b.like(self.rho, rows)

    def build_kernel(self, b: Builder, rows: Value, *, is_differentiated: bool) -> Value:
        gamma, offset, degree = self.kernel_params or (0, 0, 0)
        vectors = b.like(self.vectors.T.copy(), rows)
        if self.kernel_name == "RBF" and not is_differentiated:
            # The expanded square would cancel for features far from 0. Fusion never stores the differences.
            differences = b.Unsqueeze(rows, [2]) - vectors
            return b.Exp(-gamma * b.ReduceSum(differences * differences, [1], keepdims=0))
        products = rows @ vectors
        match self.kernel_name:
            case "POLY":
                return (gamma * products + offset) ** degree
            case "SIGMOID":
                return b.Tanh(gamma * products + offset)
            case "RBF":
                lengths = b.ReduceSum(rows * rows, [1]) + b.like((self.vectors**2).sum(axis=1), rows)
                return b.Exp(-gamma * (lengths - 2 * products))
        return products

    def build_scores(self, b: Builder, decisions: Value) -> Value:
        return b.cast(TRANSFORMS[self.transform_name].build(b, decisions), FLOAT32)

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value | None:
        def write(x: Value, grad: Value) -> list[Value]:
            scores = self.build_scores(b, self.build_decisions(b, x, is_differentiated=True))
            return walk_back(back, [scores], [grad], [x])

        if (grad := back.grads[-1]) is None or self.attributes.get("one_class"):
            return None
        if self.vector_count and self.attributes.get("prob_a"):
            raise GradientError("its probabilities come from an iterative solver, which is not differentiable")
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

    def decompose(self, b: Builder, x: Value) -> Value:
        decisions = self.build_decisions(b, x)
        return self.build_scores(b, 2 * b.cast(decisions > 0, FLOAT32) - 1 if self.one_class else decisions)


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
                slopes, offsets = self.sigmoids
                first_wins = np.clip(logistic(-(scores * slopes + offsets)), _LEAST_CHANCE, 1 - _LEAST_CHANCE)
                scores = couple(first_wins, len(self.labels))
            elif len(self.labels) == 2:
                scores = np.hstack([-scores, scores])
        return self.labels[standing.argmax(axis=1)], self.transform(scores).astype(FLOAT32)

    def decompose(self, b: Builder, x: Value) -> tuple[Value, Value]:
        standing = decisions = self.build_decisions(b, x)
        if self.vector_count:
            # Each pair votes for its second class, unless its decision moves that vote to the first.
            first, second = (np.eye(len(self.labels), dtype=FLOAT32)[side] for side in self.pairs)
            standing = b.cast(decisions > 0, FLOAT32) @ b.constant(first - second) + b.constant(second.sum(axis=0))
        return self.build_labels(b, b.ArgMax(standing, axis=1, keepdims=0)), self.build_scores(b, decisions)

    def build_scores(self, b: Builder, decisions: Value) -> Value:
        if self.vector_count and self.prob_a:
            slopes, offsets = (b.constant(each, FLOAT64) for each in self.sigmoids)
            first_wins = b.Sigmoid(-(b.cast(decisions, FLOAT64) * slopes + offsets))
            first_wins = b.Clip(first_wins, _LEAST_CHANCE, 1 - _LEAST_CHANCE)
            decisions = b.PairwiseCoupling(first_wins, domain=PairwiseCoupling.domain, classes=len(self.labels))
        elif self.vector_count and len(self.labels) == 2:
            decisions = b.Concat(-decisions, decisions, axis=1)
        return super().build_scores(b, decisions)

    @cached_property
    def sigmoids(self) -> tuple[Array, Array]:
        """The slope and offset of Platt's sigmoid for each pair, which turns its decision into a probability."""
        slopes, offsets = self.table("prob_a"), self.table("prob_b")
        check_lengths(prob_a=slopes, prob_b=offsets, pairs_of_classes=self.pairs[0])
        return slopes, offsets
