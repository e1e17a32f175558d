"""Packing one side of a product into panels: within the product's tasks, or by a call ahead of it."""

from __future__ import annotations

from typing import Literal

from sardonyx.backends.cpu.codegen.packing import PackArguments, PackKernel
from sardonyx.backends.cpu.codegen.records import axes_record
from sardonyx.backends.cpu.codegen.tasks import PackTask, PackTaskArguments
from sardonyx.backends.cpu.plan.tensors import Tensor
from sardonyx.backends.cpu.schedule.blocking import Machine, pack_blocks
from sardonyx.backends.cpu.schedule.calls import Call, Entry, address, choose, in_bytes
from sardonyx.ir import dims
from sardonyx.ir.dtypes import FLOAT32


def packer(source: Tensor, batch_rank: int, width: int, lanes: int) -> tuple[PackKernel, PackArguments]:
    """`source` has batch axes, depth axes and columns."""
    *depth_axes, (columns, column_stride) = source.axes[batch_rank:]
    *run_axes, (length, step) = in_bytes(source, depth_axes) or [(1, 0)]
    column_step = column_stride * source.dtype.itemsize
    contiguous: Literal["columns", "depth"] | None = "columns" if column_step == 4 else "depth" if step == 4 else None
    return PackKernel(width, lanes if width % lanes == 0 else width, contiguous), PackArguments(
        source=address(source),
        batches=axes_record(in_bytes(source, source.axes[:batch_rank])),
        run_offsets=axes_record(run_axes),
        run_length=length,
        step=step,
        columns=columns,
        column_step=column_step,
    )


def pack_call(source: Tensor, batch_rank: int, width: int, machine: Machine) -> tuple[Tensor, Call]:
    """The result has the batch axes, panel, depth and lane. A batch that only repeats another is packed once."""
    distinct = [(1 if stride == 0 else size, stride) for size, stride in source.axes[:batch_rank]]
    kernel, arguments = packer(
        source.with_axes([*distinct, *source.axes[batch_rank:]]), batch_rank, width, machine.lanes
    )
    batches, depth = dims.product(size for size, _ in distinct), dims.product(source.shape[batch_rank:-1])
    columns = source.shape[-1]
    panels = dims.ceil_divide(columns, width)
    packed = Tensor.fresh(FLOAT32, (*(size for size, _ in distinct), panels, depth, width))

    blocks = choose(pack_blocks, machine, batches, panels, depth, width, kernel.contiguous == "columns")
    task = PackTaskArguments(Entry(kernel), arguments, address(packed), panels, depth, width * 4, *blocks[1:])
    sizes = (depth, columns) if batches == 1 else (batches, depth, columns)
    call = Call(PackTask(), blocks.tasks, task, [source.buffer], [packed.buffer], "pack", sizes, [])
    return packed._replace(shape=(*source.shape[:batch_rank], *packed.shape[batch_rank:])), call
