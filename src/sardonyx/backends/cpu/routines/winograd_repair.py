"""The kernel for `WinogradRepair`: it measures each pixel's energy, and convolves the few suspect tiles directly."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from sardonyx.backends.cpu.codegen.arguments import TASK, ArgumentBuffer, StridedTensor
from sardonyx.backends.cpu.codegen.builder import BIT, FLOAT, I32, I64, POINTER, VOID, IRValue, Module
from sardonyx.backends.cpu.codegen.tasks import split_block
from sardonyx.backends.cpu.codegen.transposing import SIDE, transposed
from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.schedule.blocking import loop_blocks, thread_share
from sardonyx.backends.cpu.schedule.calls import KernelCall, address, scratch_memory, strided
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.ir import dims
from sardonyx.ir.dtypes import FLOAT32
from sardonyx.ir.routines.winograd_repair import WinogradRepair

#: Output channels that are computed together.
_CHANNELS = 4
#: Costs in vector operations: for each vector of a pixel's channels, and for each pixel. They are set high, so that the
#: work is split between threads, which then share any repairs.
_VECTOR_COST, _PIXEL_COST = 6, 16


@schedule_routine.register
def _schedule(routine: WinogradRepair, step: RoutineStep, context: Context) -> list[KernelCall]:
    """Each task takes some rows of tiles."""
    image, scales, weights, bias, result = step.inputs
    assert image and weights and result
    batch, outputs, height, _ = result.shape
    inputs, tile_rows_per_image = weights.shape[1], height // routine.tile
    padded_width = image.shape[3]
    tile_row_pixels = (routine.tile + 2) * padded_width
    cost = tile_row_pixels * (dims.ceil_divide(inputs, context.machine.lanes) * _VECTOR_COST + _PIXEL_COST)
    blocks = context.blocks(loop_blocks, batch * tile_rows_per_image, 1, cost, 0, 0)
    scratch = scratch_memory()
    scratch_bytes = context.sizes.call(thread_share, (inputs * 9 * routine.tile**2 + tile_row_pixels) * 4)
    arguments = RepairArguments(
        image=strided(image),
        scales=address(scales) if scales else 0,
        padded_width=padded_width,
        weights=strided(weights),
        bias=strided(bias or Tensor.of_array(np.zeros(1, FLOAT32))),
        result=strided(result),
        inputs=inputs,
        outputs=outputs,
        height=step.sizes[0],
        width=step.sizes[1],
        tile_rows_per_image=tile_rows_per_image,
        tile_rows=batch * tile_rows_per_image,
        tile_rows_per_task=blocks.rows,
        scratch=address(scratch),
        scratch_bytes=scratch_bytes,
    )
    call = KernelCall(
        RepairTask(routine.tile, routine.dilations, scales is not None),
        blocks.tasks,
        arguments,
        step.reads(),
        step.writes(),
        kind=routine.name,
        sizes=(batch, *step.sizes),
        nodes=step.nodes,
        scratch={scratch.buffer: scratch_bytes * context.machine.threads},
    )
    return [call]


class RepairArguments(NamedTuple):
    #: Each is a `StridedTensor`.
    image: Any
    weights: Any
    bias: Any
    result: Any
    #: An address, if the kernel has scales.
    scales: Any
    padded_width: Any
    #: The numbers of input and output channels.
    inputs: Any
    outputs: Any
    #: The rows and columns of the result that are used.
    height: Any
    width: Any
    #: A *tile row* is a row of tiles in one image, and in one phase of the dilation. Their number in each image, in
    #: all, and in each task.
    tile_rows_per_image: Any
    tile_rows: Any
    tile_rows_per_task: Any
    #: For each thread: the energies of a tile row's pixels, and then the input patches of one tile.
    scratch: Any
    scratch_bytes: Any


@dataclass(frozen=True)
class RepairTask:
    tile: int
    dilations: tuple[int, ...]
    has_scales: bool

    def write(self, module: Module, name: str) -> None:
        convolve = self._write_convolution(module, f"{name}.convolve")
        code, (buffer, frame, task, thread, _) = module.function(name, TASK)
        arguments = ArgumentBuffer(buffer, frame, RepairArguments._fields)
        pixels, (y_dilation, x_dilation) = StridedTensor(arguments, "image", 4), self.dilations
        energies, row_stride = (
            arguments.address("scratch") + thread * arguments["scratch_bytes"],
            arguments["padded_width"] * 4,
        )
        height, width, tile_rows_per_image = arguments["height"], arguments["width"], arguments["tile_rows_per_image"]
        for tile_row in code.loop(*split_block(task, arguments["tile_rows"], arguments["tile_rows_per_task"])[1:]):
            image, within = tile_row // tile_rows_per_image, tile_row % tile_rows_per_image
            top = within // y_dilation * (self.tile * y_dilation) + within % y_dilation
            for row in code.loop(0, self.tile + 2):
                self._measure(
                    arguments,
                    pixels.at(image, 0, top + row * y_dilation),
                    pixels.strides[3],
                    energies + row * row_stride,
                )
            for start in code.loop(0, width, self.tile * x_dilation):
                for left in code.loop(start, start + x_dilation):
                    rows = (height - top + (y_dilation - 1)) / y_dilation
                    columns = (width - left + (x_dilation - 1)) / x_dilation
                    with code.when(self._is_suspect(energies + left * 4, row_stride, rows, columns)):
                        code.call(convolve, VOID, buffer, frame, thread, image, top, left)

    def _measure(self, arguments: ArgumentBuffer, row: IRValue, pixel_stride: IRValue, energies: IRValue) -> None:
        """Writes the energies of a row of pixels. Four go together, so that one transpose sums all their lanes."""
        code, channels, width = row.code, arguments["inputs"], arguments["padded_width"]
        vector, scales = FLOAT.times(code.target.lanes), arguments.address("scales") if self.has_scales else None
        whole = channels & -vector.lanes
        for start in code.loop(0, width, SIDE):
            first = code.minimum(start, width - SIDE)
            sums = [code.variable(code.constant(0, vector)) for _ in range(SIDE)]
            for begin, end, is_tail in ((0, whole, False), (whole, channels, True)):
                for channel in code.loop(begin, end, vector.lanes):
                    mask = code.first_lanes(channels - channel, vector.lanes) if is_tail else None
                    scale = 1 if scales is None else code.load(scales + channel * 4, vector, mask)
                    for pixel, total in enumerate(sums):
                        value = code.load(row + ((first + pixel) * pixel_stride + channel * 4), vector, mask) * scale
                        total.value = code.intrinsic("fmuladd", value, value, total.value)
            summed = reduce(operator.add, transposed([total.value for total in sums]))
            parts = (summed.shuffle(range(lane, lane + SIDE)) for lane in range(0, vector.lanes, SIDE))
            code.store(energies + first * 4, reduce(operator.add, parts))

    def _is_suspect(self, corner: IRValue, row_stride: IRValue, rows: IRValue, columns: IRValue) -> IRValue:
        """Whether the tile must be recomputed. Only the first `rows` and `columns` of its outputs count."""
        code, tile, x_dilation = corner.code, self.tile, self.dilations[1]

        def energies(row: IRValue | int, first: int) -> IRValue:
            start = corner + (row_stride * row + first * x_dilation * 4)
            if x_dilation == 1:
                return code.load(start, FLOAT.times(tile))
            return code.vector([code.load(start + column * x_dilation * 4, FLOAT) for column in range(tile)])

        def extreme(which: str, vectors: Iterable[IRValue]) -> IRValue:
            """The maximum or minimum. Energies are not negative, so they compare as integers, NaN above infinity."""
            bits = reduce(partial(code.intrinsic, which), (each.convert("bitcast", I32) for each in vectors))
            return code.call(f"llvm.vector.reduce.{which}.{bits.type.suffix}", I32, bits).convert("bitcast", FLOAT)

        peak = extreme("umax", (energies(row, first) for row in range(tile + 2) for first in (0, 2)))
        # A quick test that nearly all tiles pass: a window's energy is at least that of its centre.
        least_centre = extreme("umin", (energies(row + 1, 1) for row in range(tile)))
        suspect = code.variable(code.constant(0, BIT))
        with code.when(~(peak < least_centre * WinogradRepair.OUTLIER)):
            for row in code.loop(0, code.minimum(rows, tile)):
                windows = reduce(
                    operator.add, (energies(row + down, across) for down in range(3) for across in range(3))
                )
                is_trusted = (peak <= windows * WinogradRepair.OUTLIER) & (peak < math.inf)
                suspect.value |= code.any(windows.equals(windows) & ~is_trusted & code.first_lanes(columns, tile))
        return suspect.value

    def _write_convolution(self, module: Module, name: str) -> IRValue:
        """Writes the direct convolution of one tile. It is vectorised over pixels, so weights may have any layout."""
        code, (buffer, frame, thread, batch, top, left) = module.function(
            name, (POINTER, POINTER, *[I64] * 4), internal=True
        )
        arguments, (y_dilation, x_dilation) = ArgumentBuffer(buffer, frame, RepairArguments._fields), self.dilations
        image, weights, result = (StridedTensor(arguments, field, 4) for field in ("image", "weights", "result"))
        pixels = FLOAT.times(self.tile**2)
        patches = arguments.address("scratch") + (
            thread * arguments["scratch_bytes"] + arguments["padded_width"] * (4 * (self.tile + 2))
        )

        def taps() -> Iterator[tuple[IRValue, IRValue, IRValue, IRValue]]:
            """Each input channel, row and column of the kernel, and where its pixels lie in `patches`."""
            for channel in code.loop(0, arguments["inputs"]):
                for row in code.loop(0, 3):
                    for column in code.loop(0, 3):
                        yield channel, row, column, patches + ((channel * 3 + row) * 3 + column) * (4 * pixels.lanes)

        def positions() -> Iterator[tuple[IRValue, IRValue, IRValue]]:
            """Each output's row and column, and the byte offset of its lane."""
            for row in code.loop(0, self.tile):
                for column in code.loop(0, self.tile):
                    yield top + row * y_dilation, left + column * x_dilation, (row * self.tile + column) * 4

        for channel, row, column, patch in taps():
            for y, x, lane in positions():
                code.store(
                    patch + lane,
                    code.load(image.at(batch, channel, y + row * y_dilation, x + column * x_dilation), FLOAT),
                )
        finished = code.allocate(pixels)
        for first in code.loop(0, arguments["outputs"], _CHANNELS):
            outputs = [code.minimum(first + each, arguments["outputs"] - 1) for each in range(_CHANNELS)]
            sums = [
                code.variable(code.load(StridedTensor(arguments, "bias", 1).at(each), FLOAT).splat(pixels.lanes))
                for each in outputs
            ]
            for channel, row, column, patch in taps():
                for output, total in zip(outputs, sums, strict=True):
                    weight = code.load(weights.at(output, channel, row, column), FLOAT)
                    total.value = code.intrinsic("fmuladd", code.load(patch, pixels), weight, total.value)
            for output, total in zip(outputs, sums, strict=True):
                code.store(finished, total.value)
                for y, x, lane in positions():
                    code.store(result.at(batch, output, y, x), code.load(finished + lane, FLOAT))
        return code.address
