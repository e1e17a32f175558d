"""What the operators of ai.onnx.ml share: tables in attributes, rows of features, and labels."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import FLOAT32, INT64, STRING, Array, DType
from sardonyx.ir.lists import LongList
from sardonyx.ir.types import TensorType
from sardonyx.ops.ml.transforms import TRANSFORMS
from sardonyx.ops.operator import Operator

_DTYPES: dict[type, DType] = {float: FLOAT32, int: INT64, str: STRING}


def _has_entries(attribute: Array | tuple[object, ...] | None) -> bool:
    return bool(attribute.size if isinstance(attribute, np.ndarray) else attribute)


class MLOperator(Operator):
    domain = "ai.onnx.ml"

    def table(self, *names: str) -> Array:
        """The vector in whichever of these attributes is given; an empty one if none is."""
        given = [name for name in names if _has_entries(self.attributes.get(name))]
        if len(given) > 1:
            raise ModelError(f"only one of {' and '.join(given)} may be given")
        entries = self.attributes[given[0]] if given else np.empty(0, INT64)
        if isinstance(entries, LongList) and entries.distinct is None:
            return entries.array
        return entries.ravel() if isinstance(entries, np.ndarray) else np.array(entries, _DTYPES[type(entries[0])])

    def required_table(self, *names: str) -> Array:
        if not len(table := self.table(*names)):
            raise ModelError(f"{' or '.join(names)} is required")
        return table


def check_lengths(**tables: Array) -> None:
    lengths = {name: len(table) for name, table in tables.items()}
    if len(set(lengths.values())) > 1:
        raise ModelError(f"these must have one length: {lengths}")


def check_rows(what: str, x: TensorType) -> None:
    if x.shape is not None and x.rank not in (1, 2):
        raise ShapeError(f"{what} must be a matrix or a vector, but have rank {x.rank}")


class Predictor(MLOperator):
    """A model that gives scores for each row of features. A vector is one row."""

    def validate(self) -> None:
        self.transform_name = self.choice("post_transform", TRANSFORMS)

    @property
    def feature_count(self) -> int | None:
        """How many features a row must have, if the model fixes that."""
        return None

    @property
    def score_count(self) -> int:
        raise NotImplementedError

    def rows(self, x: Array) -> Array:
        self.row_count(TensorType(x.dtype, x.shape))
        return np.atleast_2d(x)

    def row_count(self, x: TensorType) -> Dim:
        if x.shape is None:
            return self.unknown()
        check_rows("the features", x)
        if self.feature_count is not None:
            dims.agree(x.dims[-1], self.feature_count, "the input's and the model's numbers of features")
        return x.dims[0] if x.rank == 2 else 1

    def transform(self, scores: Array) -> Array:
        return TRANSFORMS[self.transform_name].compute(scores.astype(np.float64))

    def infer(self, x: TensorType) -> TensorType | tuple[TensorType, TensorType]:
        return TensorType(FLOAT32, (self.row_count(x), self.score_count))


class Classifier(Predictor):
    """A model that also gives each row a label."""

    @cached_property
    def labels(self) -> Array:
        return self.required_table("classlabels_strings", "classlabels_ints", "classlabels_int64s")

    @property
    def no_and_yes(self) -> Array:
        """The labels of a model with a single score."""
        if len(self.labels) == 2:
            return self.labels
        return np.array(["0", "1"] if self.labels.dtype == STRING else [0, 1], self.labels.dtype)

    def build_labels(self, b: Builder, positions: Value) -> Value:
        """The labels at `positions`."""
        labels = self.labels
        if labels.dtype != STRING:
            return b.Gather(labels, positions)
        # This runs in Python, where it is quicker than a Gather, which checks its indices.
        return b.LabelEncoder(positions, domain=self.domain, keys_int64s=range(len(labels)), values_strings=[*labels])

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        rows = self.row_count(x)
        return TensorType(self.labels.dtype, (rows,)), TensorType(FLOAT32, (rows, self.score_count))
