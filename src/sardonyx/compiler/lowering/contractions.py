"""Lowering of contractions: labelled axes are sorted into a GEMM's batch, M, K and N."""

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
    operands: Sequence[Tensor],
    zero_points: Sequence[Tensor | None],
    output: TensorType,
) -> Tensor:
    is_quantized = (
        all(operand.dtype.kind in "iu" and operand.dtype.itemsize == 1 for operand in operands)
        and output.dtype == INT32
    )
    if is_quantized:
        # An operand must move wherever its zero point does. A weight that does is left where it is.
        operands = [
            operand if operand.is_constant and operand == operand.distinct() else emitter.arranged(operand)
            for operand in operands
        ]
    else:
        require(operands[0].dtype == operands[1].dtype == output.dtype and output.element.kind != "b", "mixed types")

    sizes: dict[int | str, Dim] = dict(zip(primitive.result, output.dims, strict=True))
    for labels, operand in zip((primitive.left, primitive.right), operands, strict=True):
        for label, length in zip(labels, operand.shape, strict=True):
            if label not in primitive.result:
                sizes[label] = dims.broadcast(sizes.get(label, 1), length)
    a_strides, b_strides = (
        _strides(labels, operand, sizes)
        for labels, operand in zip((primitive.left, primitive.right), operands, strict=True)
    )

    free = [label for label in primitive.result if sizes[label] != 1]
    k_labels = [label for label in sizes if label not in primitive.result and sizes[label] != 1]
    columns = [label for label in free if label not in a_strides and label in b_strides][-1:]
    batch = [label for label in free if label in b_strides and label not in columns]
    rows = [label for label in free if label not in b_strides]

    def view(operand: Tensor, strides: dict[int | str, Dim], labels: Sequence[int | str], last: bool) -> Tensor:
        axes = [(sizes[label], strides.get(label, 0)) for label in labels]
        return operand.with_axes([*axes, (1, 0)] if last and not columns else axes)

    def factors(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return (
            view(a, _strides(primitive.left, a, sizes), [*batch, *rows, *k_labels], False),
            view(b, _strides(primitive.right, b, sizes), [*batch, *k_labels, *columns], True),
        )

    order = sorted(range(output.rank), key=lambda axis: primitive.result[axis] in columns)
    result = Tensor.fresh(output.element, output.dims, order)
    into = view(result, dict(zip(primitive.result, result.strides, strict=True)), [*batch, *rows, *columns], True)
    gemm = GemmOp(*factors(*operands), len(batch), len(rows))
    if is_quantized:
        zeros = (_zero_point(zero_points[index], operands[index], by_row=index == 0) for index in range(2))
        integers.write_gemm(emitter, into, gemm, *factors(*zeros))
    else:
        emitter.write_gemm(into, gemm)
    return result


def _strides(labels: Sequence[int | str], operand: Tensor, sizes: dict[int | str, Dim]) -> dict[int | str, Dim]:
    """The stride for each label along which `operand` moves. A repeated label walks a diagonal."""
    strides: dict[int | str, Dim] = {}
    for label, axis in zip(labels, operand.axes, strict=True):
        if (stride := stretched(axis, sizes[label])[1]) != 0:
            strides[label] = strides.get(label, 0) + stride
    return strides


def _zero_point(zero: Tensor | None, operand: Tensor, *, by_row: bool) -> Tensor:
    zero = integers.zero_or(zero, operand)
    if by_row and len(zero.shape) == 1 and len(operand.shape) > 1:
        zero = zero.with_axes([*zero.axes, (1, 0)])
    return broadcast(zero, operand.shape)
