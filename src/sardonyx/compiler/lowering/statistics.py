"""Lowering of means and Euclidean norms. The mean of means is the mean, and likewise the others, so they stage too."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from sardonyx import scalar
from sardonyx.compiler.loop_ir.steps import as_float, load, mean, root_mean_square
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.dispatch import Operands, lower
from sardonyx.compiler.lowering.emitter import Emitter, summing_type
from sardonyx.compiler.lowering.reductions import reduce_in_stages, stage
from sardonyx.ir.dims import Dim
from sardonyx.ir.scalar import Scalar
from sardonyx.ops.statistics.primitives import Statistic


@lower.register
def _statistic(primitive: Statistic, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    source, axes = operands[0], primitive.axes
    if finer := emitter.finer.get(source):
        source, axes = finer.view, tuple(axis for axis, owner in enumerate(finer.owners) if owner in axes)
    if any(source.shape[axis] != 1 for axis in axes):
        first, later = (stage(emitter, partial(_reduction, primitive.kind, each)) for each in (primitive.epsilon, 0))
        source = reduce_in_stages(source, axes, first, later, emitter.tuning)
    elif primitive.kind != "mean":
        source = emitter.mapped(source, partial(_root_square, primitive.epsilon))
    return [emitter.reshaped(source, operands.output.dims)]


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
