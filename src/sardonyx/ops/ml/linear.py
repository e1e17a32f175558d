"""Linear models."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from sardonyx.errors import ModelError
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT32, FLOAT64, Array
from sardonyx.ops.ml.base import Classifier, Predictor
from sardonyx.ops.ml.transforms import TRANSFORMS
from sardonyx.ops.registry import register


class LinearModel(Predictor):
    @cached_property
    def affine(self) -> tuple[Array, Array]:
        """The weights as [features, scores], and the intercepts."""
        raise NotImplementedError

    def read_affine(self, count: int) -> tuple[Array, Array]:
        coefficients, intercepts = self.required_table("coefficients"), self.table("intercepts")
        if count < 1 or len(coefficients) % count or len(intercepts) not in (0, count):
            raise ModelError(
                f"{len(coefficients)} coefficients and {len(intercepts)} intercepts do not make {count} functions"
            )
        return coefficients.reshape(count, -1).T.copy(), intercepts if len(intercepts) else np.zeros(count, FLOAT32)

    @property
    def feature_count(self) -> int:
        return len(self.affine[0])

    @property
    def score_count(self) -> int:
        return len(self.affine[1])

    def scores(self, x: Array) -> Array:
        weights, intercepts = self.affine
        return np.asarray(self.rows(x) @ weights + intercepts)

    def build_scores(self, b: Builder, x: Value) -> tuple[Value, Value]:
        """The scores before and after the transform."""
        rows = b.Unsqueeze(x, [0]) if x.rank == 1 else x
        rows = rows if x.dtype == FLOAT32 else b.cast(rows, FLOAT64)
        weights, intercepts = (b.like(each, rows) for each in self.affine)
        scores = rows @ weights + intercepts
        return scores, b.cast(TRANSFORMS[self.transform_name].build(b, scores), FLOAT32)


@register
class LinearRegressor(LinearModel):
    targets: int

    @cached_property
    def affine(self) -> tuple[Array, Array]:
        return self.read_affine(self.targets)

    def reference(self, x: Array) -> Array:
        return self.transform(self.scores(x)).astype(FLOAT32)

    def decompose(self, b: Builder, x: Value) -> Value:
        return self.build_scores(b, x)[1]


@register
class LinearClassifier(LinearModel, Classifier):
    @cached_property
    def affine(self) -> tuple[Array, Array]:
        count = len(self.table("intercepts")) or len(self.labels)
        weights, intercepts = self.read_affine(count)
        if (count, len(self.labels)) == (1, 2):  # One function decides between two classes.
            return np.hstack([-weights, weights]), np.hstack([-intercepts, intercepts])
        if count != len(self.labels):
            raise ModelError(f"there are {len(self.labels)} labels for {count} functions")
        return weights, intercepts

    def reference(self, x: Array) -> tuple[Array, Array]:
        scores = self.scores(x)
        if self.score_count == 1:
            labels = self.no_and_yes[(scores[:, 0] > 0).astype(int)]
        else:
            labels = self.labels[scores.argmax(axis=1)]
        return labels, self.transform(scores).astype(FLOAT32)

    def decompose(self, b: Builder, x: Value) -> tuple[Value, Value]:
        scores, transformed = self.build_scores(b, x)
        if self.score_count == 1:
            no, yes = (b.constant(self.no_and_yes[index, ...]) for index in (0, 1))
            return b.Where(b.Squeeze(scores, [1]) > 0, yes, no), transformed
        return self.build_labels(b, b.ArgMax(scores, axis=1, keepdims=0)), transformed
