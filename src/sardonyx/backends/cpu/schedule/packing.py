"""Schedules the packing of a matrix: inside a GEMM's tasks, as a call before it, or for a weight at compile time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sardonyx.backends.cpu.block_formats import Panels
from sardonyx.backends.cpu.codegen.arguments import axes_buffer
from sardonyx.backends.cpu.codegen.packing import Contiguous, PackArguments, PackKernel
from sardonyx.backends.cpu.codegen.tasks import PackTask, PackTaskArguments
from sardonyx.backends.cpu.schedule.blocking import pack_blocks
from sardonyx.backends.cpu.schedule.calls import KernelAddress, KernelCall, address, in_bytes
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.unpacking import then, unpack_panels
from sardonyx.backends.cpu.weight_formats import WeightFormat
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor
from sardonyx.errors import LimitError
from sardonyx.formats.alignment import LARGE_BYTES
from sardonyx.ir import dims
from sardonyx.ir.constants import Constant
from sardonyx.ir.dtypes import FLOAT32, Array, DType
from sardonyx.ir.narrow import UINT8
from sardonyx.ir.types import static
from sardonyx.runtime.artifact import Unpacking

#: A narrow weight is dropped after packing from this size on. Small layers make up much of a quantized model.
_LARGE_NARROW_BYTES = 4 << 10


def packer(
    source: Tensor, batch_rank: int, width: int, weight_format: WeightFormat, lanes: int
) -> tuple[PackKernel, PackArguments]:
    """The kernel that packs `source`, whose axes are batch, K and N, and its arguments."""
    *k_axes, (columns, stride) = source.axes[batch_rank:]
    *segment_axes, (length, k_stride) = in_bytes(source, k_axes) or [(1, 0)]
    column_stride = stride * source.dtype.itemsize
    contiguous: Contiguous = (
        "columns" if column_stride == weight_format.b_bytes else "k" if k_stride == weight_format.b_bytes else None
    )
    return weight_format.pack(width, lanes, contiguous), PackArguments(
        source=address(source),
        batch_axes=axes_buffer(in_bytes(source, source.axes[:batch_rank])),
        segment_axes=axes_buffer(segment_axes),
        segment_length=length,
        k_stride=k_stride,
        columns=columns,
        column_stride=column_stride,
    )


def pack(
    context: Context, source: Tensor, batch_rank: int, width: int, weight_format: WeightFormat
) -> tuple[Tensor, KernelCall | None]:
    """The packed tensor, with the axes batch, panel, K and column, and the call that fills it unless it is a constant.

    A matrix that is broadcast along a batch axis is packed only once.
    """
    distinct = [(1 if stride == 0 else size, stride) for size, stride in source.axes[:batch_rank]]
    matrices = source.with_axes([*distinct, *source.axes[batch_rank:]])
    k, panels = dims.product(source.shape[batch_rank:-1]), dims.ceil_divide(source.shape[-1], width)
    whole = Tensor.fresh(source.dtype, (*matrices.shape[:batch_rank], panels, k, width, weight_format.types.group))
    packed = whole.with_axes(whole.axes[:-1])
    call = None
    if source.is_constant:
        whole.buffer.constant = _packed_weight(context, matrices, whole, weight_format)
    else:
        call = _pack_call(context, matrices, packed, weight_format)
    return packed._replace(shape=(*source.shape[:batch_rank], *packed.shape[batch_rank:])), call


def _pack_call(context: Context, source: Tensor, packed: Tensor, weight_format: WeightFormat) -> KernelCall:
    *batch_axes, panels, k, width = packed.shape
    batches, width = dims.product(batch_axes), static(width)
    kernel, arguments = packer(source, len(batch_axes), width, weight_format, context.machine.lanes)
    blocks = context.blocks(pack_blocks, batches, panels, k, width, kernel.contiguous == "columns")
    task = PackTaskArguments(
        KernelAddress(kernel), arguments, address(packed), panels, k, width * weight_format.b_bytes, *blocks[1:]
    )
    sizes = (*([] if batches == 1 else [batches]), k, source.shape[-1])
    return KernelCall(PackTask(), blocks.tasks, task, [source.buffer], [packed.buffer], "pack", sizes, [])


def _packed_weight(context: Context, source: Tensor, packed: Tensor, weight_format: WeightFormat) -> Constant:
    """A lazy constant. It is evaluated only if no other specialization and no cached artifact has it already."""
    weight, shape = source.buffer.constant, tuple(map(static, packed.shape))
    assert weight is not None
    recipe = "pack", weight_format.name, *map(tuple, source.geometry[:2]), source.offset, shape
    if (run := context.packers.get(recipe)) is None:  # Most weights have the shape of an earlier one.
        inputs, outputs = (each._replace(buffer=Buffer(each.dtype, each.buffer.size)) for each in (source, packed))
        call = _pack_call(context, inputs, outputs.with_axes(outputs.axes[:-1]), weight_format)
        run = context.packers[recipe] = context.standalone(call, context.target, context.machine.threads)

    def compute(elements: Array) -> Array:
        try:
            panels = context.slabs.empty(shape, weight.dtype)
        except (MemoryError, ValueError) as error:
            raise LimitError(f"there is not enough memory to pack a weight of {math.prod(shape):,} elements") from error
        run(np.asarray(elements, order="C"), panels)
        return panels

    is_large = weight.size * weight.dtype.itemsize >= (LARGE_BYTES if weight.dtype == FLOAT32 else _LARGE_NARROW_BYTES)
    groups = source.with_axes([*source.axes, (weight_format.types.group, 1)])
    is_whole = is_large and groups.covers_buffer() and groups.size == weight.size
    replaced = [(weight, partial(unpack_panels, groups.geometry, weight.shape))] if is_whole else []
    return _replacing(context, replaced, recipe, compute, [weight], weight.dtype, shape)


def pack_block_quantized(context: Context, codes: Buffer, rows: int, panels: Panels) -> Tensor:
    """The panels of a block-quantized matrix, as a lazy constant. A GEMM and a lookup in its weights share them."""
    assert codes.constant and codes.blocks
    parts = [codes.constant, *filter(None, codes.blocks)]
    shape = -(-rows // panels.width), codes.blocks.scales.size // rows, panels.step_bytes
    decodings = [
        (part, partial(panels.unpack, name, rows, part.dtype, part.shape))
        for name, part in zip(panels.step_type.names or (), parts, strict=True)
    ]

    def compute(*arrays: Array) -> Array:
        panels.pack(packed := context.slabs.empty(shape, UINT8), rows, *arrays)
        return packed

    return Tensor.of_constant(_replacing(context, decodings, ("pack blocks", panels), compute, parts, UINT8, shape))


def _replacing(
    context: Context,
    decodings: Sequence[tuple[Constant, Callable[[Array], Array]]],
    recipe: object,
    pack: Callable[..., Array],
    operands: Sequence[Constant],
    dtype: DType,
    shape: tuple[int, ...],
) -> Constant:
    """As `Constant.derived`, for a packed constant from which `decodings` recover some weights.

    Those, and the weights that they were made from, are freed as soon as it exists. So no model is in memory twice.
    """
    replaced = list(decodings)
    for weight, decode in replaced:  # The list grows meanwhile.
        if weight.origin:
            replaced.append((weight.origin.weight, partial(then, decode, weight.origin.restore)))

    def compute(*arrays: Array) -> Array:
        packed = pack(*arrays)
        for weight, decode in replaced:
            weight.release(partial(decode, packed))
        return packed

    result = Constant.derived(recipe, compute, operands, dtype, shape)
    context.unpackings.extend(Unpacking(weight.key, result.key, decode) for weight, decode in replaced)
    return result
