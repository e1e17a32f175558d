"""The base classes that make an element-wise operator a few lines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from sardonyx.errors import GradientError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Shape
from sardonyx.ir.dtypes import BOOL, INT32, INT64, DType
from sardonyx.ir.primitives import Map, Primitive
from sardonyx.ir.types import SMALL, TensorType, Unknown, static
from sardonyx.ops.operator import Backward, Operator

#: The types that may hold symbolic values. A size is assumed never to overflow them.
SIZE_TYPES = (INT32, INT64)


class Elementwise(Operator):
    """One function of inputs that broadcast. Its parts are methods, or functions set as class attributes."""

    broadcasts = True
    #: The element type of the output, if it is not that of the first input.
    result_dtype: ClassVar[DType | None] = None

    #: The function on NumPy arrays. Narrow floats arrive as float32, and the result is rounded once.
    evaluate: Callable[..., Any]
    #: The function on `Scalar`s, which devices compile and fuse. Without it the node runs on NumPy.
    formula: Callable[..., Any] | None = None
    #: The function on dimensions, for integers that are known only as expressions. None is "undecided".
    on_sizes: Callable[..., Any] | None = None

    def output_dtype(self, *given: DType | None) -> DType | None:
        return given[0] if self.result_dtype is None else self.result_dtype

    def output_shape(self, *inputs: TensorType) -> Shape | None:
        known = [each.shape for each in inputs if each.shape is not None]
        shape = dims.broadcast_shapes(*known)
        return shape if len(known) == len(inputs) else None

    def reference(self, *inputs: Any, **context: Any) -> Any:
        result = self.evaluate(*map(dtypes.widen, inputs))
        return np.asarray(result, self.output_dtype(*(each.dtype for each in inputs)))

    def infer(self, *inputs: Any, **context: Any) -> Any:
        dtype = self.output_dtype(*(each.dtype for each in inputs))
        if dtype is None and self.schema is not None:
            dtype = self.schema.output_dtype(0, inputs)
        return self.with_sizes(TensorType(dtype, self.output_shape(*inputs)), inputs)

    def lower(self, *inputs: Any, **context: Any) -> Primitive | None:
        return None if self.formula is None else Map.of(self.formula, *inputs)

    def with_sizes(self, output: TensorType, inputs: Sequence[TensorType]) -> TensorType:
        """`output` with its elements, if the inputs are symbolic and `on_sizes` can decide every one."""
        if self.on_sizes is None or not any(each.is_symbolic for each in inputs):
            return output
        try:
            operands = (np.array(each.elements(), object).reshape([*map(static, each.dims)]) for each in inputs)
            columns = np.broadcast_arrays(*operands)
            if columns[0].size > SMALL:
                return output
            elements = [self.on_sizes(*row) for row in zip(*(column.flat for column in columns), strict=True)]
            if any(element is None for element in elements):
                return output
            return TensorType.holding(np.array(elements, object).reshape(columns[0].shape), output.dtype)
        except (Unknown, ArithmeticError):
            return output


class Unary(Elementwise):
    """A function of one input: give `evaluate`, and optionally `formula` and `derivative`.

    For example:

        class Square(Unary):
            domain = "my.domain"
            evaluate = np.square

            def formula(self, x):
                return x * x

            def derivative(self, b, x, y):
                return 2 * x
    """

    broadcasts = False

    def derivative(self, b: Builder, x: Value, y: Value) -> Value:
        """dy/dx, built from the input `x` and the output `y`."""
        raise GradientError(f"{self.op_type} defines no derivative")

    def gradient(self, b: Builder, back: Backward, x: Value) -> Value | None:
        return back.grad * self.derivative(b, x, back.output)


class Stepwise(Elementwise):
    """A function that is constant between its jumps, or whose inputs are discrete."""

    def gradient(self, b: Builder, back: Backward, *inputs: Value) -> None:
        return None


class Predicate(Stepwise):
    result_dtype = BOOL


class LegacyBroadcasting(Elementwise):
    """A binary operator that, before opset 7, broadcast only its right side, from the left's `axis` on."""

    since = 7

    def upgrade(self, b: Builder, left: Value, right: Value) -> Value:
        axis = self.attributes["axis"]
        if self.attributes["broadcast"] and axis is not None:
            right = aligned(b, right, left, axis)
        result = b.op(self.op_type, left, right)
        # The old form never grew its left side, which tells the shape even if the right's is not known.
        return b.Reshape(result, b.shape(left), allowzero=1) if result.tensor.shape is None else result


def aligned(b: Builder, part: Value, whole: Value, axis: int) -> Value:
    """`part` with trailing axes of length 1, so that its first axis broadcasts against `axis` of `whole`."""
    if part.tensor.shape is not None and whole.tensor.shape is not None:
        missing = (whole.rank - axis if axis >= 0 else -axis) - part.rank
        return b.Unsqueeze(part, list(range(-missing, 0))) if missing > 0 else part
    count = b.Shape(b.Shape(whole, start=axis)) - b.Shape(b.Shape(part))
    return b.Reshape(part, [b.Shape(part), b.Expand([1], b.Max(count, 0))], allowzero=1)
