"""Lowering of contractions: labelled axes are sorted into batch, rows, depth and columns."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.compiler.loop_ir.steps import GemmOp
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering import integers
from sardonyx.compiler.lowering.emitter import Emitter, broadcast, require, stretched
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import INT32
from sardonyx.ir.primitives import Contraction
from sardonyx.ir.types import TensorType


def contract(
    emitter: Emitter,
    primitive: Contraction,
    sides: Sequence[Tensor],
    zero_points: Sequence[Tensor | None],
    output: TensorType,
) -> Tensor:
    is_quantized = all(side.dtype.kind in "iu" and side.dtype.itemsize == 1 for side in sides) and output.dtype == INT32
    if is_quantized:
        # An operand must move wherever its zero point does. A weight that does is left where it is.
        sides = [side if side.is_constant and side == side.distinct() else emitter.arranged(side) for side in sides]
    else:
        require(sides[0].dtype == sides[1].dtype == output.dtype and output.element.kind != "b", "mixed types")

    sizes: dict[int | str, Dim] = dict(zip(primitive.result, output.dims, strict=True))
    for labels, side in zip((primitive.left, primitive.right), sides, strict=True):
        for label, length in zip(labels, side.shape, strict=True):
            if label not in primitive.result:
                sizes[label] = dims.broadcast(sizes.get(label, 1), length)
    left, right = (
        _strides(labels, side, sizes) for labels, side in zip((primitive.left, primitive.right), sides, strict=True)
    )

    free = [label for label in primitive.result if sizes[label] != 1]
    depth = [label for label in sizes if label not in primitive.result and sizes[label] != 1]
    columns = [label for label in free if label not in left and label in right][-1:]
    batch = [label for label in free if label in right and label not in columns]
    rows = [label for label in free if label not in right]

    def view(side: Tensor, strides: dict[int | str, Dim], labels: Sequence[int | str], last: bool) -> Tensor:
        axes = [(sizes[label], strides.get(label, 0)) for label in labels]
        return side.with_axes([*axes, (1, 0)] if last and not columns else axes)

    def factors(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return (
            view(first, _strides(primitive.left, first, sizes), [*batch, *rows, *depth], False),
            view(second, _strides(primitive.right, second, sizes), [*batch, *depth, *columns], True),
        )

    order = sorted(range(output.rank), key=lambda axis: primitive.result[axis] in columns)
    result = Tensor.fresh(output.element, output.dims, order)
    into = view(result, dict(zip(primitive.result, result.strides, strict=True)), [*batch, *rows, *columns], True)
    gemm = GemmOp(*factors(*sides), len(batch), len(rows))
    if is_quantized:
        zeros = (_zero_point(zero_points[index], sides[index], by_row=index == 0) for index in range(2))
        integers.write_gemm(emitter, into, gemm, *factors(*zeros))
    else:
        emitter.write_gemm(into, gemm)
    return result


def _strides(labels: Sequence[int | str], side: Tensor, sizes: dict[int | str, Dim]) -> dict[int | str, Dim]:
    """The stride for each label along which `side` moves. A repeated label walks a diagonal."""
    strides: dict[int | str, Dim] = {}
    for label, axis in zip(labels, side.axes, strict=True):
        if (stride := stretched(axis, sizes[label])[1]) != 0:
            strides[label] = strides.get(label, 0) + stride
    return strides


def _zero_point(zero: Tensor | None, side: Tensor, *, by_row: bool) -> Tensor:
    zero = integers.zero_or(zero, side)
    if by_row and len(zero.shape) == 1 and len(side.shape) > 1:
        zero = zero.with_axes([*zero.axes, (1, 0)])
    return broadcast(zero, side.shape)
