"""Lowering of means and Euclidean norms. The mean of means is the mean, and likewise the others, so they stage too."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from sardonyx import scalar
from sardonyx.compiler.loop_ir.steps import as_float, load, mean, root_mean_square
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import Emitter, summing_type
from sardonyx.compiler.lowering.reductions import reduce_in_stages, stage
from sardonyx.ir.dims import Dim
from sardonyx.ir.primitives import Statistic
from sardonyx.ir.scalar import Scalar


def reduce_statistic(emitter: Emitter, primitive: Statistic, source: Tensor, axes: Collection[int]) -> Tensor:
    """As `reduce_axes`. `axes` are the primitive's, in this view of its input."""
    if any(source.shape[axis] != 1 for axis in axes):
        first, later = (stage(emitter, partial(_reduction, primitive.kind, each)) for each in (primitive.epsilon, 0))
        return reduce_in_stages(source, axes, first, later, emitter.tuning)
    return source if primitive.kind == "mean" else emitter.mapped(source, partial(_root_square, primitive.epsilon))


def _reduction(kind: str, epsilon: float, terms: Tensor, count: Dim) -> Scalar:
    working = summing_type(terms.dtype, count)
    term, divisor = load(terms).astype(working), as_float(1 if kind == "norm" else count, terms.shape, working)
    return mean(term, divisor) if kind == "mean" else root_mean_square(term, divisor, epsilon)


def _root_square(epsilon: float, x: Scalar) -> Scalar:
    """The root mean square of one term."""
    if not epsilon:
        return abs(x)
    larger, smaller = (each(abs(x), epsilon**0.5) for each in (scalar.maximum, scalar.minimum))
    return larger * scalar.sqrt(1 + (ratio := smaller / larger) * ratio)
