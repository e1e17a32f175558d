"""What is known about a value without running the model.

At run time a tensor is an array, a sequence a list, a map a dict, and an optional is None or its content.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from sardonyx.errors import ShapeError
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import FLOAT32, INT64, STRING, Array, DType

#: A type carries the elements of a tensor up to this size, which covers shapes and axes but not weights.
SMALL = 256
#: Inference treats a higher rank as unknown. No tensor has one, but a model can declare a shape input of any length.
MAX_RANK = 256


class Unknown(Exception):
    """A rule needs a rank, size or value that is not known before the run. The rule's caller falls back."""


class Placeholder(np.ndarray[Any, Any]):
    """Stands for a stored tensor whose elements were not read: only its element type and shape are true."""


@dataclass(frozen=True, slots=True)
class TensorType:
    """A tensor's element type, shape and, if it is small, its elements. None means not known.

    `value` holds `Dim` objects when an integer tensor is known only symbolically, as `Shape`'s result is.
    `element`, `dims`, `rank`, `array` and the like raise `Unknown` where the field is None, so a rule need only
    handle the known case.
    """

    dtype: DType | None = None
    shape: Shape | None = None
    value: Array | None = field(default=None, compare=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorType) or type(other) is not type(self):
            return NotImplemented
        # To NumPy, None is a way to spell float64.
        return (self.dtype is None, self.dtype, self.shape) == (other.dtype is None, other.dtype, other.shape)

    @staticmethod
    def holding(elements: Any, dtype: DType | None = INT64) -> TensorType:
        """The type of an integer tensor with these elements, a `Dim` or an array-like of them."""
        value = np.array(elements, dtype=object)
        if dtype is not None and not any(isinstance(each, dims.Expression) for each in value.flat):
            try:
                value = np.array([int(each) for each in value.flat], INT64).astype(dtype).reshape(value.shape)
            except OverflowError:  # The Size of a tensor too large to exist, say.
                return TensorType(dtype, value.shape)
        return TensorType(dtype, value.shape, value)

    @property
    def element(self) -> DType:
        if self.dtype is None:
            raise Unknown("element type")
        return self.dtype

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise Unknown("rank")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> Dim:
        return dims.product(self.dims)

    @property
    def is_symbolic(self) -> bool:
        """Whether the elements are known, but only as expressions."""
        return self.value is not None and self.value.dtype == object and self.dtype != STRING

    @property
    def constant(self) -> Array | None:
        """The elements, if they are the same in every run."""
        return None if self.is_symbolic else self.value

    def array(self) -> Array:
        if (constant := self.constant) is None:
            raise Unknown("value")
        return constant

    def ints(self) -> tuple[int, ...]:
        return tuple(int(each) for each in self.array().flat)

    def elements(self) -> Shape:
        """The elements of an integer tensor as dimensions, flattened."""
        if self.value is None:
            raise Unknown("value")
        return tuple(each if isinstance(each, dims.Expression) else int(each) for each in self.value.flat)

    def with_shape(self, shape: Iterable[Dim] | None) -> TensorType:
        return TensorType(self.dtype, None if shape is None else tuple(shape))

    def with_dtype(self, dtype: DType | None) -> TensorType:
        return TensorType(dtype, self.shape)

    def plain(self) -> TensorType:
        """This type without its elements."""
        return self if self.value is None else replace(self, value=None)

    def __str__(self) -> str:
        element = "?" if self.dtype is None else "string" if self.dtype == STRING else self.dtype.name
        return f"{element}[{'...' if self.shape is None else ', '.join(map(str, self.shape))}]"


@dataclass(frozen=True, slots=True, eq=False)
class SparseTensorType(TensorType):
    """A tensor that the model declares as sparse. At run time it is dense."""


@dataclass(frozen=True, slots=True)
class SequenceType:
    """`item` is a type that holds for every item. `items`, if the length is known, has each item's own type."""

    item: ValueType
    items: tuple[ValueType, ...] | None = None

    def any_item(self, origin: str) -> ValueType:
        """The type of one item. A data-dependent size may differ between items, so it gets a fresh symbol."""
        if not isinstance(self.item, TensorType) or self.item.shape is None:
            return self.item
        return self.item.with_shape(dim if dims.is_determined(dim) else dims.unknown(origin) for dim in self.item.shape)

    def __str__(self) -> str:
        return f"sequence of {self.item}"


@dataclass(frozen=True, slots=True)
class OptionalType:
    content: ValueType

    def __str__(self) -> str:
        return f"optional {self.content}"


@dataclass(frozen=True, slots=True)
class MapType:
    key: DType
    item: ValueType

    def __str__(self) -> str:
        return f"map from {self.key} to {self.item}"


ValueType: TypeAlias = TensorType | SequenceType | OptionalType | MapType

#: Nothing is known, not even that the value is a tensor.
UNKNOWN = TensorType()


def is_small(shape: Shape | None) -> bool:
    """Whether inference may keep and compute the elements of a tensor of this shape.

    An empty tensor with a long axis does not qualify, since operators allocate by the length of an axis.
    """
    if shape is None:
        return False
    size = 1
    for dim in shape:
        if not isinstance(dim, int) or dim > SMALL:
            return False
        size *= dim
    return size <= SMALL


def static(dim: Dim) -> int:
    """`dim` as a number, for a rule that cannot work with a symbol."""
    if isinstance(dim, dims.Expression):
        raise Unknown(f"size {dim}")
    return dim


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(normalize_axis(axis, rank) for axis in axes)


def type_of(value: Any) -> ValueType:
    """The type of a run-time value."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        dtype = STRING if array.dtype.kind in "UST" else array.dtype
        is_known = is_small(array.shape) and not isinstance(value, Placeholder)
        return TensorType(dtype, array.shape, array if is_known else None)
    if isinstance(value, list):
        items = tuple(map(type_of, value))
        return SequenceType(either(items, "a sequence's items"), items)
    if isinstance(value, dict):
        key, item = next(iter(value.items()), (0, 0.0))
        item_type = TensorType(FLOAT32, ()) if type(item) is float else type_of(np.asarray(item))
        return MapType(STRING if isinstance(key, str) else INT64, either([item_type, item_type], "a map"))
    return OptionalType(UNKNOWN) if value is None else UNKNOWN


def either(types: Iterable[ValueType], origin: str) -> ValueType:
    """The join of `types`: what they all share. Sizes that differ become fresh symbols labelled `origin`."""
    first, *others = [*types] or [UNKNOWN]
    for other in others:
        first = _either(first, other, origin)
    return first


def _either(left: ValueType, right: ValueType, origin: str) -> ValueType:
    match left, right:
        case TensorType(), TensorType():
            dtype = left.dtype if right.dtype is None else right.dtype
            if left.dtype is not None and left.dtype != dtype:
                raise ShapeError(f"{left} and {right} must have one element type")
            if left.shape is None or right.shape is None or left.rank != right.rank:
                return TensorType(dtype)
            pairs = zip(left.shape, right.shape, strict=True)
            return TensorType(dtype, tuple(a if a == b else dims.unknown(origin) for a, b in pairs))
        case (SequenceType(empty, ()), SequenceType(item, items)) | (
            SequenceType(item, items),
            SequenceType(empty, ()),
        ):
            # An empty sequence has no item whose shape could differ. It may still be the one that knows the type.
            joined = _either(empty, item, origin)
            return SequenceType(joined, ()) if items == () else SequenceType(joined if item == UNKNOWN else item)
        case SequenceType(), SequenceType():
            return SequenceType(_either(left.item, right.item, origin))
        case OptionalType(), OptionalType():
            return OptionalType(_either(left.content, right.content, origin))
        case (OptionalType(content), other) | (other, OptionalType(content)):
            return OptionalType(_either(content, other, origin))
        case MapType(), MapType():
            return MapType(left.key, _either(left.item, right.item, origin))
    if UNKNOWN in (left, right):
        return UNKNOWN
    raise ShapeError(f"{left} and {right} are different kinds of value")
