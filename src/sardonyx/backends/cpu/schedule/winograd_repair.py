"""The call that repairs Winograd tiles: each task takes some rows of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from sardonyx.backends.cpu.codegen.winograd_repair import RepairArguments, RepairTask
from sardonyx.backends.cpu.schedule.blocking import loop_blocks
from sardonyx.backends.cpu.schedule.calls import KernelCall, address, scratch_memory
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import WinogradRepair
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.ir.dtypes import FLOAT32

#: In vector operations, for looking at a tile. It is overstated, so that threads share any repairs.
_TILE_COST = 400


def repair_call(step: WinogradRepair, context: Context) -> KernelCall:
    batch, outputs, height, width = step.result.shape
    inputs, lines_per_image = step.weights.shape[1], height // step.tile
    blocks = context.blocks(loop_blocks, batch * lines_per_image, 1, width // step.tile * _TILE_COST, 0, 0)
    scratch, patch_bytes = scratch_memory(), inputs * (9 * step.tile**2 * 4)
    arguments = RepairArguments(
        image=_strided(step.image),
        energy=_strided(step.energy),
        weights=_strided(step.weights),
        bias=_strided(step.bias or Tensor.of_array(np.zeros(1, FLOAT32))),
        result=_strided(step.result),
        inputs=inputs,
        outputs=outputs,
        height=step.extent[0],
        width=step.extent[1],
        lines_per_image=lines_per_image,
        lines=batch * lines_per_image,
        line_block=blocks.rows,
        scratch=address(scratch),
        scratch_bytes=patch_bytes,
    )
    return KernelCall(
        RepairTask(step.tile, step.dilations),
        blocks.tasks,
        arguments,
        step.reads(),
        step.writes(),
        kind="winograd repair",
        sizes=(batch, *step.extent),
        nodes=step.nodes,
        scratch={scratch.buffer: patch_bytes * context.machine.threads},
    )


def _strided(tensor: Tensor) -> tuple[Any, ...]:
    return address(tensor), *(stride * tensor.dtype.itemsize for stride in tensor.strides)
