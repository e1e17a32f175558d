"""Packing a matrix into panels: within a GEMM's tasks, by a call ahead of it, or for a weight at compile time."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from sardonyx.backends.cpu.codegen.arguments import axes_buffer
from sardonyx.backends.cpu.codegen.packing import Contiguous, PackArguments, PackKernel
from sardonyx.backends.cpu.codegen.tasks import PackTask, PackTaskArguments
from sardonyx.backends.cpu.schedule.blocking import pack_blocks
from sardonyx.backends.cpu.schedule.calls import Entry, KernelCall, address, in_bytes
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.weight_formats import FORMATS, WeightFormat
from sardonyx.compiler.loop_ir.steps import GemmTypes
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor
from sardonyx.errors import LimitError
from sardonyx.formats.alignment import LARGE_BYTES
from sardonyx.ir import dims
from sardonyx.ir.constants import Constant
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import static
from sardonyx.runtime.artifact import Unpacking


def packer(
    source: Tensor, batch_rank: int, width: int, form: WeightFormat, lanes: int
) -> tuple[PackKernel, PackArguments]:
    """`source` has the axes batch, K and N."""
    *depth_axes, (columns, column_stride) = source.axes[batch_rank:]
    *run_axes, (length, step) = in_bytes(source, depth_axes) or [(1, 0)]
    column_step = column_stride * source.dtype.itemsize
    contiguous: Contiguous = "columns" if column_step == form.b_bytes else "depth" if step == form.b_bytes else None
    return form.pack(width, lanes, contiguous), PackArguments(
        source=address(source),
        batches=axes_buffer(in_bytes(source, source.axes[:batch_rank])),
        run_offsets=axes_buffer(run_axes),
        run_length=length,
        step=step,
        columns=columns,
        column_step=column_step,
    )


def pack(
    context: Context, source: Tensor, batch_rank: int, width: int, form: WeightFormat
) -> tuple[Tensor, KernelCall | None]:
    """The result has the axes batch, panel, K and column. If it is no constant, it comes with the call that fills it.

    A batch that only repeats another is packed once.
    """
    distinct = [(1 if stride == 0 else size, stride) for size, stride in source.axes[:batch_rank]]
    matrices = source.with_axes([*distinct, *source.axes[batch_rank:]])
    depth, panels = dims.product(source.shape[batch_rank:-1]), dims.ceil_divide(source.shape[-1], width)
    whole = Tensor.fresh(source.dtype, (*matrices.shape[:batch_rank], panels, depth, width, form.types.group))
    packed = whole.with_axes(whole.axes[:-1])
    call = None
    if source.is_constant:
        whole.buffer.constant = _packed_weight(context, matrices, whole, form)
    else:
        call = _pack_call(context, matrices, packed, form)
    return packed._replace(shape=(*source.shape[:batch_rank], *packed.shape[batch_rank:])), call


def _pack_call(context: Context, source: Tensor, packed: Tensor, form: WeightFormat) -> KernelCall:
    *batch_axes, panels, depth, width = packed.shape
    batches, width = dims.product(batch_axes), static(width)
    kernel, arguments = packer(source, len(batch_axes), width, form, context.machine.lanes)
    blocks = context.blocks(pack_blocks, batches, panels, depth, width, kernel.contiguous == "columns")
    task = PackTaskArguments(
        Entry(kernel), arguments, address(packed), panels, depth, width * form.b_bytes, *blocks[1:]
    )
    sizes = (*([] if batches == 1 else [batches]), depth, source.shape[-1])
    return KernelCall(PackTask(), blocks.tasks, task, [source.buffer], [packed.buffer], "pack", sizes, [])


def _packed_weight(context: Context, source: Tensor, packed: Tensor, form: WeightFormat) -> Constant:
    """It is packed only if no specialization, and no artifact in the cache, has it already."""
    weight, shape = source.buffer.constant, tuple(map(static, packed.shape))
    assert weight is not None
    recipe = "pack", form.name, *map(tuple, source.geometry[:2]), source.offset, shape
    if (run := context.packers.get(recipe)) is None:  # Most weights have the shape of an earlier one.
        inputs, outputs = (each._replace(buffer=Buffer(each.dtype, each.buffer.size)) for each in (source, packed))
        call = _pack_call(context, inputs, outputs.with_axes(outputs.axes[:-1]), form)
        run = context.packers[recipe] = context.standalone(call, context.target, context.machine.threads)

    def compute(elements: Array) -> Array:
        try:
            panels = context.slabs.empty(shape, weight.dtype)
        except (MemoryError, ValueError) as error:
            raise LimitError(f"there is not enough memory to pack a weight of {math.prod(shape):,} elements") from error
        run(np.asarray(elements, order="C"), panels)
        return panels

    result = Constant.derived(recipe, compute, [weight], weight.dtype, shape)
    is_large = weight.size * weight.dtype.itemsize >= LARGE_BYTES
    if (
        is_large
        and (groups := source.with_axes([*source.axes, (form.types.group, 1)])).covers_buffer()
        and groups.size == weight.size
    ):
        decode = partial(_unpack, form.types, groups.geometry, weight.shape)
        context.unpackings.append(Unpacking(weight.key, result.key, decode))
    return result


def _unpack(
    types: GemmTypes, geometry: tuple[list[int], list[int], int], shape: tuple[int, ...], packed: Array
) -> Array:
    sizes, strides, _ = geometry
    weight = np.empty(shape, packed.dtype)
    view = np.lib.stride_tricks.as_strided(weight, sizes, [stride * weight.itemsize for stride in strides])
    view[...] = FORMATS[types].decode(packed.reshape(-1, *packed.shape[-4:]), sizes[-2]).reshape(sizes)
    weight.flags.writeable = False
    return weight
