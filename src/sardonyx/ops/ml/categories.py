"""Mapping categories to other values."""

from __future__ import annotations

from functools import cached_property
from itertools import repeat

import numpy as np

from sardonyx.errors import RunError, ShapeError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT32, INT64, STRING, Array, DType
from sardonyx.ir.types import TensorType, Unknown
from sardonyx.ops.checks import checked
from sardonyx.ops.keys import KeyTable
from sardonyx.ops.ml.base import MLOperator, check_lengths
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register

_KINDS = ("tensor", "strings", "int64s", "floats")


class Encoder(MLOperator):
    def gradient(self, b: Builder, back: Backward, x: Value) -> None:
        return None  # A table lookup is piecewise constant.


class _Mapping:
    """Keys to values, and anything else to a default."""

    def __init__(self, keys: Array, values: Array, default: object) -> None:
        check_lengths(keys=keys, values=values)
        self._keys, self._find = keys, KeyTable(keys)
        self._values = np.append(values, np.array(default, values.dtype))  # Position -1 is the default.
        # Strings are Python objects anyway, and a dict needs few calls of NumPy. It would not find NaN.
        suits_dict = keys.dtype == STRING or (values.dtype == STRING and keys.dtype.kind == "i")
        self._get = dict(zip(keys.tolist(), values.tolist(), strict=True)).get if suits_dict else None
        self._default = self._values.item(-1)

    def result_type(self, x: TensorType) -> TensorType:
        if x.dtype is not None and x.dtype != self._keys.dtype:
            raise ShapeError(f"the keys are {dtypes.onnx_name(self._keys.dtype)}, so the input must be too")
        return x.with_dtype(self._values.dtype)

    def __call__(self, x: Array) -> Array:
        if x.dtype != self._keys.dtype:
            self.result_type(TensorType(x.dtype))
        if self._get is None:
            return np.asarray(self._values[self._find(x)], self._values.dtype)
        if x.size == 1:  # Serving a row at a time.
            return np.array(self._get(x.item(), self._default), self._values.dtype, ndmin=x.ndim)
        found = np.fromiter(map(self._get, x.ravel().tolist(), repeat(self._default)), self._values.dtype, x.size)
        return found if x.ndim == 1 else found.reshape(x.shape)

    def build(self, b: Builder, x: Value) -> Value:
        if STRING in (x.dtype, self._values.dtype):
            raise Unknown("its strings, which are Python objects")
        keys = np.unique(self._keys[~np.isnan(self._keys)])
        if keys.dtype.kind == "i" and _are_dense(keys):
            # The table has the default at both ends, for everything outside the keys' range.
            low, high = int(keys[0]) - 1, int(keys[-1]) + 1
            table = self._values[self._find(np.arange(low, high + 1))]
            return b.Gather(table, b.Clip(b.cast(x, INT64), low, high) - low)
        result = self._build_search(b, x, keys) if len(keys) else b.Expand(self._values[-1, ...], b.shape(x))
        return b.Where(b.IsNaN(x), self(np.array(np.nan, x.dtype)), result) if np.isnan(self._keys).any() else result

    def _build_search(self, b: Builder, x: Value, keys: Array) -> Value:
        """A binary search among sorted keys, unrolled."""
        levels = (len(keys) - 1).bit_length()
        keys = np.pad(keys, (0, 2**levels - len(keys)), "edge")
        table, position = b.constant(keys), b.constant(0, INT64)
        for level in reversed(range(levels)):
            further = position + 2**level
            position = b.Where(b.Gather(table, further) <= x, further, position)
        return b.Where(b.Equal(b.Gather(table, position), x), b.Gather(self(keys), position), self._values[-1, ...])


def _are_dense(keys: Array) -> bool:
    """Whether sorted integers are small enough, and close enough together, to index a table."""
    low, high = int(keys[0]), int(keys[-1])
    return max(-low, high) < 2**31 and high - low <= 16 * len(keys)


@register
class LabelEncoder(Encoder):
    since = 2
    default_float: float
    default_int64: int
    default_string: str

    @cached_property
    def mapping(self) -> _Mapping:
        keys, values = (self.required_table(*(f"{side}_{kind}" for kind in _KINDS)) for side in ("keys", "values"))
        default = self.attributes.get("default_tensor")
        if default is None:
            by_kind = {"O": self.default_string, "f": self.default_float}
            default = by_kind.get(values.dtype.kind, self.default_int64)
        elif default.size != 1 or default.dtype != values.dtype:
            given = TensorType(default.dtype, default.shape)
            raise ShapeError(f"default_tensor must be one {dtypes.onnx_name(values.dtype)}, but is {given}")
        return _Mapping(keys, values, default)

    def reference(self, x: Array) -> Array:
        return self.mapping(x)

    def infer(self, x: TensorType) -> TensorType:
        return self.mapping.result_type(x)

    def decompose(self, b: Builder, x: Value) -> Value:
        return self.mapping.build(b, x)

    def upgrade(self, b: Builder, x: Value) -> Value:
        """The first version maps strings to their positions in a list, or back."""
        classes = self.attributes["classes_strings"] or ()
        defaults = {name: self.attributes[name] for name in ("default_int64", "default_string")}
        return b.CategoryMapper(
            x, domain=self.domain, cats_strings=classes, cats_int64s=range(len(classes)), **defaults
        )


@register
class CategoryMapper(Encoder):
    default_int64: int
    default_string: str

    @cached_property
    def mappings(self) -> dict[DType, _Mapping]:
        """By the type of the input."""
        strings, integers = self.table("cats_strings").astype(STRING), self.table("cats_int64s")
        return {
            STRING: _Mapping(strings, integers, self.default_int64),
            INT64: _Mapping(integers, strings, self.default_string),
        }

    def mapping_from(self, dtype: DType) -> _Mapping:
        if dtype not in self.mappings:
            raise ShapeError(f"the input must hold strings or int64, but holds {dtypes.onnx_name(dtype)}")
        return self.mappings[dtype]

    def reference(self, x: Array) -> Array:
        return self.mapping_from(x.dtype)(x)

    def infer(self, x: TensorType) -> TensorType:
        return x if x.dtype is None else self.mapping_from(x.dtype).result_type(x)


@register
class OneHotEncoder(Encoder):
    zeros: int

    @cached_property
    def categories(self) -> Array:
        return self.required_table("cats_strings", "cats_int64s")

    @cached_property
    def find(self) -> KeyTable:
        return KeyTable(self.categories)

    def reference(self, x: Array) -> Array:
        self.infer(TensorType(x.dtype))
        positions = self.find(x if x.dtype == STRING else x.astype(INT64))
        if not self.zeros and (positions < 0).any():
            raise RunError(f"{x[positions < 0].tolist()[0]!r} is not one of the categories")
        return np.asarray(positions[..., None] == np.arange(len(self.categories)), FLOAT32)

    def decompose(self, b: Builder, x: Value) -> Value:
        columns = np.arange(len(self.categories))
        if x.dtype == STRING:
            mapping = {"keys_strings": self.attributes["cats_strings"], "values_int64s": columns.tolist()}
            matches = b.Equal(b.Unsqueeze(b.LabelEncoder(x, domain=self.domain, **mapping), [-1]), columns)
        else:
            is_last = b.constant(self.find(self.categories) == columns)  # Of equal categories, the last one counts.
            matches = b.Equal(b.Unsqueeze(b.cast(x, INT64), [-1]), self.categories) & is_last
        result = b.cast(matches, FLOAT32)
        if self.zeros:
            return result
        return checked(b, result, b.ReduceMax(result, [-1]) > 0, "each element must be one of the categories")

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype is not None and (x.dtype == STRING) != (self.categories.dtype == STRING):
            raise ShapeError(f"the categories are {dtypes.onnx_name(self.categories.dtype)}, unlike the input")
        return TensorType(FLOAT32, None if x.shape is None else (*x.shape, len(self.categories)))
