"""Large operators that check their inputs against named sizes, and are then built from smaller ones."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, ClassVar

from sardonyx.errors import RunError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_broadcasts_to
from sardonyx.ops.operator import Operator


class Composite(Operator):
    """An operator whose `build` may trust its inputs: they passed `infer`, and narrow floats are widened.

    The results are rounded once, to the types that `infer` gives or, without that rule, to the first input's.
    """

    #: The positions of the inputs that `build` takes as they are, even if they are narrow floats.
    narrow_inputs: ClassVar[Collection[int]] = ()

    def build(self, *builder_and_inputs: Any, **context: Any) -> Any:
        """`build(b, *inputs)` makes the outputs, with None for any that is not wanted."""
        raise NotImplementedError

    def decompose(self, b: Builder, *inputs: Value | None) -> tuple[Value | None, ...]:
        given = [None if each is None else each.tensor for each in inputs]
        promised = self.results(self.infer(*given) if self.has("infer") else given[0])
        wide = (each if each is None or at in self.narrow_inputs else _widen(b, each) for at, each in enumerate(inputs))
        results = self.results(self.build(b, *wide))
        return tuple(
            result if result is None or wanted.dtype is None else b.cast(result, wanted.dtype)
            for result, wanted in zip(results, promised, strict=True)
        )


def _widen(b: Builder, value: Value) -> Value:
    return value if value.tensor.dtype is None else b.cast(value, dtypes.working(value.dtype))


class Sizes:
    """The sizes that the inputs of one node share, by name. An axis is given by such a name, or by its size.

    An input that is absent or of unknown rank adds no constraint. A size that no input gives is unknown.
    """

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._known: dict[str, Dim] = {}

    def __getitem__(self, axis: str | Dim) -> Dim:
        if not isinstance(axis, str):
            return axis
        if axis not in self._known:
            self._known[axis] = self._operator.unknown()
        return self._known[axis]

    def __setitem__(self, name: str, size: Dim) -> None:
        self._known[name] = dims.agree(self._known.get(name, size), size, f"all values of {name}")

    def shape(self, *axes: str | Dim) -> Shape:
        return tuple(self[axis] for axis in axes)

    def match(self, name: str, tensor: TensorType | None, *axes: str | Dim) -> None:
        """Require that the input `name` has these axes, and learn their sizes from it."""
        if tensor is None or tensor.shape is None:
            return
        if tensor.rank != len(axes):
            raise ShapeError(f"{name} must have the shape [{', '.join(map(str, axes))}], but is {tensor}")
        for index, (axis, size) in enumerate(zip(axes, tensor.shape, strict=True)):
            if isinstance(axis, str):
                self._known[axis] = dims.agree(size, self._known.get(axis, size), f"axis {index} of {name} and {axis}")
            else:
                dims.agree(size, axis, f"axis {index} of {name} and the size that it needs")

    def match_broadcast(self, name: str, tensor: TensorType | None, *axes: str | Dim) -> None:
        """Require that the input `name` broadcasts to these axes."""
        if tensor is not None and tensor.shape is not None:
            check_broadcasts_to(tensor.shape, self.shape(*axes), name)

    def divide(self, whole: str, parts: str | Dim) -> Dim:
        """The size `whole` divided by `parts`, which must divide it evenly."""
        size, count = self[whole], self[parts]
        if dims.at_most(count, 0) or dims.equal(size % count, 0) is False:
            raise ShapeError(f"{whole} is {size}, which is no multiple of {count}")
        return size // count


def check_counts(name: str, counts: Array, most: int) -> None:
    if ((counts < 0) | (counts > most)).any():
        raise RunError(f"{name} must lie between 0 and {most}, but is {counts.ravel().tolist()}")


def bounded(b: Builder, name: str, counts: Value, most: Value) -> Value:
    """`counts` as int64, with a run-time assertion that they lie between 0 and `most`, a one-element vector."""
    counts = b.cast(counts, dtypes.INT64)
    if counts.constant is not None and most.constant is not None:
        check_counts(name, counts.constant, most.constant.item())
        return counts
    # The assertion is a gather from `most` + 1 zeros, which take no memory, since every device checks indices.
    zeros = b.Expand(b.constant(0, dtypes.INT64), most + 1)
    return counts + b.Gather(zeros, b.Where(counts < 0, counts - b.Squeeze(most, [0]) - 1, counts))


def rank_of(tensor: TensorType | None) -> int | None:
    return None if tensor is None or tensor.shape is None else tensor.rank
