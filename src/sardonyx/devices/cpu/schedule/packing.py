"""The call that packs one side of a product into panels."""

from __future__ import annotations

from typing import Literal

from sardonyx.devices.cpu.codegen.packing import PackArguments, PackKernel
from sardonyx.devices.cpu.codegen.records import axes_record
from sardonyx.devices.cpu.plan.tensors import Tensor
from sardonyx.devices.cpu.schedule.blocking import Machine, pack_blocks
from sardonyx.devices.cpu.schedule.calls import Call, address, choose, in_bytes
from sardonyx.graph import dims
from sardonyx.graph.dtypes import FLOAT32


def pack_call(source: Tensor, batch_rank: int, vectors: int, machine: Machine) -> tuple[Tensor, Call]:
    """`source` has batch axes, depth axes and columns. The result has the batch axes, panel, depth and lane.

    A batch that only repeats another is packed once.
    """
    width, batch_shape = vectors * machine.lanes, source.shape[:batch_rank]
    distinct = [(1 if stride == 0 else size, stride) for size, stride in source.axes[:batch_rank]]
    *depth_axes, (columns, column_stride) = source.axes[batch_rank:]
    *run_axes, (length, step) = in_bytes(source, depth_axes) or [(1, 0)]
    runs, batches = (dims.product(size for size, _ in axes) for axes in (run_axes, distinct))
    panels, depth, column_step = dims.ceil_divide(columns, width), runs * length, column_stride * source.dtype.itemsize
    packed = Tensor.fresh(FLOAT32, (*(size for size, _ in distinct), panels, depth, width))

    contiguous: Literal["columns", "depth"] | None = "columns" if column_step == 4 else "depth" if step == 4 else None
    blocks = choose(pack_blocks, machine, batches, panels, depth, width, contiguous == "columns")
    arguments = PackArguments(
        source=address(source),
        packed=address(packed),
        batches=axes_record(in_bytes(source, distinct)),
        run_offsets=axes_record(run_axes),
        runs=runs,
        run_length=length,
        step=step,
        columns=columns,
        column_step=column_step,
        panels=panels,
        panels_per_task=blocks.panels,
        depth_per_task=blocks.depth,
    )
    sizes = (depth, columns) if batches == 1 else (batches, depth, columns)
    call = Call(
        PackKernel(vectors, contiguous), blocks.tasks, arguments, [source.buffer], [packed.buffer], "pack", sizes, []
    )
    return packed._replace(shape=(*batch_shape, *packed.shape[batch_rank:])), call
