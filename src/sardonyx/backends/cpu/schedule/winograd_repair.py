"""Schedules the repair of Winograd tiles: each task takes some rows of tiles."""

from __future__ import annotations

from typing import Any

import numpy as np

from sardonyx.backends.cpu.codegen.builder import CACHE_LINE
from sardonyx.backends.cpu.codegen.winograd_repair import RepairArguments, RepairTask
from sardonyx.backends.cpu.schedule.blocking import loop_blocks
from sardonyx.backends.cpu.schedule.calls import KernelCall, address, scratch_memory
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import WinogradRepair
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.ir import dims
from sardonyx.ir.dtypes import FLOAT32

#: Costs in vector operations: for each vector of a pixel's channels, and for each pixel. They are set high, so that the
#: work is split between threads, which then share any repairs.
_VECTOR_COST, _PIXEL_COST = 6, 16


def repair_call(step: WinogradRepair, context: Context) -> KernelCall:
    batch, outputs, height, _ = step.result.shape
    inputs, tile_rows_per_image = step.weights.shape[1], height // step.tile
    padded_width = step.image.shape[3]
    tile_row_pixels = (step.tile + 2) * padded_width
    cost = tile_row_pixels * (dims.ceil_divide(inputs, context.machine.lanes) * _VECTOR_COST + _PIXEL_COST)
    blocks = context.blocks(loop_blocks, batch * tile_rows_per_image, 1, cost, 0, 0)
    scratch, scratch_bytes = scratch_memory(), (inputs * 9 * step.tile**2 + tile_row_pixels) * 4 + 2 * CACHE_LINE
    arguments = RepairArguments(
        image=_strided(step.image),
        scales=address(step.scales) if step.scales else 0,
        padded_width=padded_width,
        weights=_strided(step.weights),
        bias=_strided(step.bias or Tensor.of_array(np.zeros(1, FLOAT32))),
        result=_strided(step.result),
        inputs=inputs,
        outputs=outputs,
        height=step.extent[0],
        width=step.extent[1],
        tile_rows_per_image=tile_rows_per_image,
        tile_rows=batch * tile_rows_per_image,
        tile_rows_per_task=blocks.rows,
        scratch=address(scratch),
        scratch_bytes=scratch_bytes,
    )
    return KernelCall(
        RepairTask(step.tile, step.dilations, step.scales is not None),
        blocks.tasks,
        arguments,
        step.reads(),
        step.writes(),
        kind="winograd repair",
        sizes=(batch, *step.extent),
        nodes=step.nodes,
        scratch={scratch.buffer: scratch_bytes * context.machine.threads},
    )


def _strided(tensor: Tensor) -> tuple[Any, ...]:
    return address(tensor), *(stride * tensor.dtype.itemsize for stride in tensor.strides)
