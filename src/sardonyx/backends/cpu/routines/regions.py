"""The kernels for regions of interest. A row of a task is one row of bins of one region."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen import elements
from sardonyx.backends.cpu.codegen.arguments import WORD, Status, end_run
from sardonyx.backends.cpu.codegen.builder import (
    I64,
    IRValue,
    Module,
    Type,
)
from sardonyx.backends.cpu.codegen.rows import RowTask
from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.schedule.calls import KernelCall, address
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.schedule.rows import call_by_rows
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.ir import dims
from sardonyx.ir.dtypes import DType
from sardonyx.ir.routines.regions import RegionMaxPooling, RegionSampling

#: A guess at the pixels that a bin reads, which only the regions can tell.
_BIN_AREA = 16
#: Along one axis of a bin. A region that needs more samples traps, and the reference refuses it for its size.
_MAX_SAMPLES = 2.0**30


@schedule_routine.register
def _schedule(routine: RegionMaxPooling | RegionSampling, step: RoutineStep, context: Context) -> list[KernelCall]:
    image, regions, *indices, result = filter(None, (*step.inputs, *step.outputs))
    count, bin_rows, bin_columns, channels = result.shape
    addresses = address(image), address(regions), address(indices[0]) if indices else 0, address(result)
    batch, height, width, _ = image.shape
    call = call_by_rows(
        RegionTask(image.dtype, routine),
        RegionArguments(*addresses, batch, height, width, channels, bin_rows, bin_columns),
        step,
        context,
        rows=count * bin_rows,
        cost=bin_columns * dims.ceil_divide(channels, context.machine.lanes) * _BIN_AREA * 4,
        sizes=result.shape,
        operations=result.size * _BIN_AREA,
        scratch_bytes=channels * image.dtype.itemsize,
    )
    return [call]


class RegionArguments(NamedTuple):
    image: Any
    regions: Any
    image_indices: Any
    result: Any
    #: The shape of the image.
    batch: Any
    height: Any
    width: Any
    channels: Any
    #: The bins of a region.
    bin_rows: Any
    bin_columns: Any


@dataclass(frozen=True)
class RegionTask:
    dtype: DType
    routine: RegionMaxPooling | RegionSampling

    def write(self, module: Module, name: str) -> None:
        regions = _Regions(RowTask(module, name, RegionArguments._fields), self.dtype)
        if isinstance(self.routine, RegionSampling):
            _write_sampling(regions, self.routine)
        else:
            _write_max_pooling(regions, self.routine.scale)


class _Regions:
    """What both kernels need: the regions' checks, and the addresses of pixels and of results."""

    def __init__(self, task: RowTask, dtype: DType) -> None:
        self.task, self.code, self.dtype, self.element = task, task.code, dtype, elements.STORED[dtype]
        self.height, self.width, self.bin_rows, self.bin_columns, channels = (
            task.arguments[each] for each in ("height", "width", "bin_rows", "bin_columns", "channels")
        )
        self.pixel_bytes = channels * dtype.itemsize

    def numbers(self, row: IRValue, count: int) -> list[IRValue]:
        """The `count` numbers that describe the region of a task's row."""
        first, start = row // self.bin_rows * count, self.task.arguments.address("regions")
        return [self.code.load(start + (first + each) * self.dtype.itemsize, self.element) for each in range(count)]

    def image(self, index: IRValue, corners: Sequence[IRValue]) -> IRValue:
        """The address of a region's image. It traps on a bad index, and unless the region's size is finite."""
        left, top, right, bottom = corners
        self.trap_if(self.code.binary("icmp uge", index, self.task.arguments["batch"]))
        self.trap_if(elements.is_not_finite(right - left) | elements.is_not_finite(bottom - top))
        return self.task.arguments.address("image") + index * self.height * self.width * self.pixel_bytes

    def trap_if(self, condition: IRValue) -> None:
        with self.code.when(condition):
            end_run(self.task.frame, Status.INDEX_OUT_OF_RANGE)
            self.code.ret()

    def pixel(self, image: IRValue, row: IRValue, column: IRValue) -> IRValue:
        return image + (row * self.width + column) * self.pixel_bytes

    def result(self, row: IRValue, column: IRValue) -> IRValue:
        return self.task.arguments.address("result") + (row * self.bin_columns + column) * self.pixel_bytes

    def channels(self) -> Iterator[tuple[IRValue, Type]]:
        """Writes loops over a pixel, in four vectors, in one, and in elements. Yields each block's offset and type."""
        start: IRValue | int = 0
        for size in (4 * self.code.target.vector_bytes, self.code.target.vector_bytes, self.dtype.itemsize):
            end, block = self.pixel_bytes - self.pixel_bytes % size, self.element.times(size // self.dtype.itemsize)
            yield from ((offset, block) for offset in self.code.loop(start, end, size))
            start = end

    def fill(self, pixel: IRValue, value: IRValue) -> None:
        for offset, block in self.channels():
            self.code.store(pixel + offset, value.splat(block.lanes))


def _as_index(number: IRValue) -> IRValue:
    """A float, truncated and clamped to between -1 and 2^62. NaN gives -1."""
    code = number.code
    return code.select(number > -1, code.minimum(number, 2.0**62), -1).convert("fptosi", I64)


def _write_max_pooling(regions: _Regions, scale: float) -> None:
    code = regions.code
    for row in regions.task.rows():
        index, *corners = regions.numbers(row, 5)
        left, top, right, bottom = corners = [_rounded_away_from_zero(corner * scale) for corner in corners]
        image = regions.image(_as_index(index), corners)
        rows = _bin(top, bottom, row % regions.bin_rows, regions.bin_rows, regions.height)
        for column in code.loop(0, regions.bin_columns):
            columns = _bin(left, right, column, regions.bin_columns, regions.width)
            is_empty, result = (rows[0] >= rows[1]) | (columns[0] >= columns[1]), regions.result(row, column)
            for offset, block in regions.channels():
                best = code.variable(code.constant(-math.inf, block))
                for y in code.loop(*rows):
                    for x in code.loop(*columns):
                        pixel = code.load(regions.pixel(image, y, x) + offset, block)
                        best.value = elements.apply("maximum", regions.dtype, best.value, pixel)
                code.store(result + offset, code.select(is_empty, 0, best.value))


def _rounded_away_from_zero(x: IRValue) -> IRValue:
    return x.code.intrinsic("copysign", x.code.intrinsic("floor", x.code.intrinsic("fabs", x) + 0.5), x)


def _bin(start: IRValue, end: IRValue, index: IRValue, count: IRValue, size: IRValue) -> tuple[IRValue, IRValue]:
    """The range of pixels in one of `count` bins of a region from `start` to `end` inclusive."""
    code = start.code
    step = code.maximum(end - start + 1, 1) / count.convert("sitofp", start.type)

    def edge(number: IRValue, rounding: str) -> IRValue:
        place = start + code.intrinsic(rounding, number.convert("sitofp", start.type) * step)
        return code.minimum(code.maximum(_as_index(place), 0), size)

    return edge(index, "floor"), edge(index + 1, "ceil")


class _SampledAxis:
    """The samples of a region along one axis of an image of `size` pixels."""

    def __init__(self, routine: RegionSampling, start: IRValue, end: IRValue, bins: IRValue, size: IRValue) -> None:
        self.code = code = start.code
        extent = end - start if routine.is_aligned else code.maximum(end - start, 1)
        self._start, self._step, self._size = start, extent / bins.convert("sitofp", start.type), size
        #: The samples in each bin, as a float.
        self.count = (
            code.constant(routine.samples, start.type)
            if routine.samples
            else code.maximum(code.intrinsic("ceil", self._step), 0)
        )

    def taps(self, bin_index: IRValue) -> Iterator[list[tuple[IRValue, IRValue]]]:
        """Writes the loop over a bin's samples. Yields the two pixels around each, with their weights."""
        code, real, last = self.code, self._start.type, self._size - 1
        first = self._start + bin_index.convert("sitofp", real) * self._step
        for sample in code.loop(0, self.count.convert("fptosi", I64)):
            place = first + (sample.convert("sitofp", real) + 0.5) * self._step / self.count
            is_near = (place >= -1) & (place <= self._size.convert("sitofp", real))
            place = code.minimum(code.select(place > 0, place, 0), last.convert("sitofp", real))
            low = code.minimum(place.convert("fptosi", I64), last)
            fraction = place - low.convert("sitofp", real)
            weights = (code.select(is_near, weight, 0) for weight in (1 - fraction, fraction))
            yield [*zip((low, code.minimum(low + 1, last)), weights, strict=True)]


def _write_sampling(regions: _Regions, routine: RegionSampling) -> None:
    code, zero, is_mean = regions.code, regions.code.constant(0, regions.element), routine.statistic == "mean"
    # A tap of weight zero reads these zeros, so that it makes no NaN of an infinity.
    regions.fill(zeros := regions.task.scratch, zero)
    for row in regions.task.rows():
        corners = [each * routine.scale - (0.5 if routine.is_aligned else 0) for each in regions.numbers(row, 4)]
        index = code.load(regions.task.arguments.address("image_indices") + row // regions.bin_rows * WORD)
        image = regions.image(index, corners)
        rows = _SampledAxis(routine, corners[1], corners[3], regions.bin_rows, regions.height)
        columns = _SampledAxis(routine, corners[0], corners[2], regions.bin_columns, regions.width)
        regions.trap_if(code.maximum(rows.count, columns.count) > _MAX_SAMPLES)
        samples = rows.count * columns.count
        for column in code.loop(0, regions.bin_columns):
            result = regions.result(row, column)
            regions.fill(result, zero if is_mean else code.select(samples > 0, -math.inf, zero))
            for row_taps in rows.taps(row % regions.bin_rows):
                regions.task.poll()
                for column_taps in columns.taps(column):
                    terms = []
                    for (y, row_weight), (x, column_weight) in itertools.product(row_taps, column_taps):
                        weight = row_weight * column_weight
                        pixel = code.select(weight.equals(0), zeros, regions.pixel(image, y, x))
                        terms.append((pixel, weight / samples if is_mean else weight))  # So that no sum overflows.
                    _accumulate(regions, result, terms, "add" if is_mean else "maximum")


def _accumulate(regions: _Regions, result: IRValue, terms: Sequence[tuple[IRValue, IRValue]], combine: str) -> None:
    """Combines pixels, each times its weight, into `result`."""
    code = regions.code
    for offset, block in regions.channels():
        total = code.load(result + offset, block)
        for pixel, weight in terms:
            total = elements.apply(combine, regions.dtype, total, code.load(pixel + offset, block) * weight)
        code.store(result + offset, total)
