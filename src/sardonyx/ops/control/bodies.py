"""What the operators that run a subgraph share: its arity, its conditions, and the stacking of its results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import algebra, dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import FLOAT32, Array
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import UNKNOWN, TensorType, ValueType, normalize_axis
from sardonyx.ops.checks import check_one_element
from sardonyx.ops.operator import RunScope, TypeScope


def check_arity(graph: Graph, attribute: str, inputs: int, outputs: int) -> None:
    """Refuse a subgraph that cannot be called with `inputs` inputs, or does not have `outputs` outputs."""
    if len(graph.inputs) < inputs or any(name not in graph.initializers for name in graph.inputs[inputs:]):
        raise ModelError(f"{attribute} must have {inputs} inputs, but has {len(graph.inputs)}")
    if len(graph.outputs) != outputs:
        raise ModelError(f"{attribute} must have {outputs} outputs, but has {len(graph.outputs)}")


def is_true(condition: Array) -> bool:
    check_one_element(condition.shape, "a condition")
    return bool(condition.item())


def known_truth(condition: ValueType) -> bool | None:
    """The value of a condition, if it is the same in every run."""
    if not isinstance(condition, TensorType):
        raise ShapeError(f"a condition must be a tensor, not a {condition}")
    if condition.shape is not None:
        dims.agree(condition.size, 1, "the size of a condition and 1")
    return None if condition.constant is None else is_true(condition.constant)


def with_declarations(body: Graph, results: Sequence[ValueType], scope: TypeScope) -> list[ValueType]:
    """The types of the body's last outputs, with any static sizes that it declares in place of symbolic ones."""
    names = body.outputs[len(body.outputs) - len(results) :]
    return [_refine(result, scope.declared(body, name)) for result, name in zip(results, names, strict=True)]


def _refine(inferred: ValueType, declared: ValueType) -> ValueType:
    if not (isinstance(inferred, TensorType) and isinstance(declared, TensorType)):
        return inferred
    shape = inferred.shape
    if shape is not None and declared.shape is not None and len(shape) == declared.rank:
        pairs = zip(shape, declared.shape, strict=True)
        shape = tuple(
            theirs if isinstance(theirs, int) and not isinstance(ours, int) else ours for ours, theirs in pairs
        )
    return TensorType(declared.dtype if inferred.dtype is None else inferred.dtype, shape)


def stack(items: Sequence[Array], axis: int = 0) -> Array:
    """A scan output, from its value in each iteration."""
    for iteration, item in enumerate(items):
        if not isinstance(item, np.ndarray):
            raise ShapeError(f"a scan output must be a tensor, not a {type(item).__name__}")
        if item.shape != items[0].shape:
            raise ShapeError(
                f"a scan output has shape {list(items[0].shape)} at first, "
                f"but {list(item.shape)} in iteration {iteration}"
            )
    return np.stack(items, normalize_axis(axis, items[0].ndim + 1))


def stacked_type(item: ValueType, count: Dim, axis: int = 0) -> TensorType:
    if not isinstance(item, TensorType):
        raise ShapeError(f"a scan output must be a tensor, not a {item}")
    if item.shape is None:
        return item.plain()
    axis = normalize_axis(axis, item.rank + 1)
    return item.with_shape((*item.dims[:axis], count, *item.dims[axis:]))


def empty_stacks(body: Graph, inputs: Sequence[ValueType], axes: Sequence[int], scope: RunScope) -> list[Array]:
    """The scan outputs, one for each of `axes`, of a body that never ran. Inference gives their types."""
    try:
        inferred = scope.infer(body, inputs)
    except ShapeError:  # A body need not fit inputs that it is not run on.
        inferred = [UNKNOWN] * len(body.outputs)
    first = len(body.outputs) - len(axes)
    return [
        _empty_stack(item, body.types.get(name, UNKNOWN), axis)
        for item, name, axis in zip(inferred[first:], body.outputs[first:], axes, strict=True)
    ]


def _empty_stack(inferred: ValueType, declared: ValueType, axis: int) -> Array:
    known = [stacked_type(each, 0, axis) for each in (inferred, declared)]
    dtype = next((each.dtype for each in known if each.dtype is not None), FLOAT32)
    shapes = [each.dims for each in known if each.shape is not None] or [(0,)]
    # A data-dependent size is taken from the declaration, or else evaluated with every symbol at 0.
    shape = [
        next((dim for dim in options if isinstance(dim, int)), max(algebra.evaluate(options[0], defaultdict(int)), 0))
        for options in zip(*(each for each in shapes if len(each) == len(shapes[0])), strict=True)
    ]
    return np.empty(shape, dtype)
