"""The kernels for sliding windows. A *plane* is one channel of one image. Padding is skipped, and never stored."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen import elements
from sardonyx.backends.cpu.codegen.arguments import WORD
from sardonyx.backends.cpu.codegen.builder import (
    BIT,
    I8,
    I64,
    VOID,
    IRValue,
    Module,
)
from sardonyx.backends.cpu.codegen.rows import RowTask
from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.schedule.calls import KernelCall, address
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.schedule.rows import call_by_rows
from sardonyx.compiler.loop_ir.steps import RoutineStep, identity
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.ir import dims
from sardonyx.ir.dims import Shape
from sardonyx.ir.dtypes import DType
from sardonyx.ir.primitives import Window
from sardonyx.ir.routines.windows import Fold, MaxPoolingWithIndices

#: A pooling takes this many planes at once, as the lanes of a vector, at this cost in vector operations for each tap.
_PLANES, _TAP_COST = 4, 24
#: Up to this stride, a fold adds whole vectors.
_MAX_VECTOR_STRIDE = 4


@schedule_routine.register
def _schedule_pooling(routine: MaxPoolingWithIndices, step: RoutineStep, context: Context) -> list[KernelCall]:
    image, (maxima, indices), window = step.inputs[0], step.outputs, routine.window
    assert image and indices
    kernel = PoolingTask(image.dtype, window.strides, window.dilations, routine.column_major, bool(maxima))
    tensors = address(image), address(maxima) if maxima else 0, address(indices)
    return [_call(kernel, tensors, image, indices.shape[2:], window, step, context)]


@schedule_routine.register
def _schedule_fold(routine: Fold, step: RoutineStep, context: Context) -> list[KernelCall]:
    windows, image, window = step.inputs[0], step.outputs[0], routine.window
    assert windows and image
    kernel, tensors = FoldTask(image.dtype, window.strides, window.dilations), (address(image), address(windows), 0)
    return [_call(kernel, tensors, image, routine.counts, window, step, context)]


def _call(
    kernel: PoolingTask | FoldTask,
    addresses: tuple[Any, Any, Any],
    image: Tensor,
    counts: Shape,
    window: Window,
    step: RoutineStep,
    context: Context,
) -> KernelCall:
    axes = tuple(map(_Axis, image.shape[2:], counts, window.kernel, window.before))
    planes, taps = dims.product(image.shape[:2]), dims.product((*counts, *window.kernel))
    together, tap_cost = (_PLANES, _TAP_COST) if isinstance(kernel, PoolingTask) else (1, 1)
    return call_by_rows(
        kernel,
        WindowArguments(*addresses, planes, axes),
        step,
        context,
        rows=dims.ceil_divide(planes, together),
        cost=taps * tap_cost,
        sizes=image.shape,
        operations=planes * taps,
    )


class _Axis(NamedTuple):
    """Along a spatial axis: the numbers of pixels, of windows and of their taps, and the padding at the start."""

    size: Any
    count: Any
    taps: Any
    before: Any


class WindowArguments(NamedTuple):
    #: The addresses of dense tensors.
    image: Any
    windows: Any
    indices: Any
    planes: Any
    axes: Sequence[_Axis]


def _read_axes(task: RowTask, rank: int) -> list[_Axis]:
    buffers = (task.arguments.nested("axes").nested(axis, _Axis._fields) for axis in range(rank))
    return [_Axis(*(buffer[field] for field in _Axis._fields)) for buffer in buffers]


def _inside(start: IRValue, step: int, count: IRValue, size: IRValue) -> tuple[IRValue, IRValue]:
    """The range of those i below `count` for which `start + i * step` is one of `size` pixels."""
    code = start.code
    first, end = ((code.maximum(limit - start, 0) + (step - 1)) // step for limit in (0, size))
    return first, code.minimum(end, count)


@dataclass(frozen=True)
class PoolingTask:
    """A row of the task is a group of planes. Lanes that are left over repeat the last plane."""

    dtype: DType
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    column_major: bool
    gives_maxima: bool

    def write(self, module: Module, name: str) -> None:
        task = RowTask(module, name, WindowArguments._fields)
        code, arguments, axes, dtype = task.code, task.arguments, _read_axes(task, len(self.strides)), self.dtype
        area, count = (math.prod(each, start=code.constant(1)) for each in [*zip(*axes, strict=True)][:2])
        image, indices = arguments.address("image"), arguments.address("indices")
        maxima = arguments.address("windows") if self.gives_maxima else None
        for group in task.rows():
            planes = [code.minimum(group * _PLANES + lane, arguments["planes"] - 1) for lane in range(_PLANES)]
            sources = [image + plane * area * dtype.itemsize for plane in planes]
            for number, ranges in self._windows(task, axes, code.constant(0), []):
                best, found = self._search(sources, axes, ranges)
                found = code.select(found < 0, found, found + code.vector(planes) * area)
                for lane, place in enumerate(plane * count + number for plane in planes):
                    code.store(indices + place * WORD, found.lane(lane))
                    if maxima:
                        code.store(maxima + place * dtype.itemsize, best.lane(lane))

    def _search(
        self, planes: Sequence[IRValue], axes: Sequence[_Axis], ranges: Sequence[tuple[IRValue, IRValue]]
    ) -> tuple[IRValue, IRValue]:
        """One window's maximum in each plane, and its index there."""
        code, dtype, zero = planes[0].code, self.dtype, planes[0].code.constant(0)
        best = code.variable(elements.constant(code, identity("maximum", dtype), dtype).splat(len(planes)))
        found = code.variable(code.constant(-1, I64.times(len(planes))))
        for pixel in _points(ranges, self.dilations):
            flat = _flat(zero, pixel, axes)
            value = code.vector([code.load(plane + flat * dtype.itemsize, elements.STORED[dtype]) for plane in planes])
            is_larger = ~elements.apply("at_most", dtype, value, best.value) & best.value.equals(best.value)
            wins, index = (
                is_larger | (found.value < 0),
                _flat(zero, pixel[::-1], axes[::-1]) if self.column_major else flat,
            )
            best.value, found.value = code.select(wins, value, best.value), code.select(wins, index, found.value)
        return best.value, found.value

    def _windows(
        self, task: RowTask, axes: Sequence[_Axis], number: IRValue, ranges: list[tuple[IRValue, IRValue]]
    ) -> Iterator[tuple[IRValue, list[tuple[IRValue, IRValue]]]]:
        """Writes the loops over windows. Yields the number of each, and the range of its pixels along each axis."""
        if (depth := len(ranges)) == len(axes):
            yield number, ranges
            return
        axis, dilation = axes[depth], self.dilations[depth]
        for position in task.code.loop(0, axis.count):
            start = position * self.strides[depth] - axis.before
            first, end = (start + each * dilation for each in _inside(start, dilation, axis.taps, axis.size))
            if depth == len(axes) - 1:
                with task.code.when((position % 256).equals(0)):
                    task.poll()
            yield from self._windows(task, axes, number * axis.count + position, [*ranges, (first, end)])


def _points(ranges: Sequence[tuple[IRValue | int, IRValue]], steps: Sequence[int]) -> Iterator[list[IRValue]]:
    """Writes a loop for each range, and yields their indices."""
    if not ranges:
        yield []
        return
    first, end = ranges[0]
    for index in end.code.loop(first, end, steps[0]):
        yield from ([index, *others] for others in _points(ranges[1:], steps[1:]))


def _flat(plane: IRValue, indices: Sequence[IRValue], axes: Sequence[_Axis], extent: str = "size") -> IRValue:
    for index, axis in zip(indices, axes, strict=True):
        plane = plane * getattr(axis, extent) + index
    return plane


@dataclass(frozen=True)
class FoldTask:
    """A row of the task is a plane. One tap after another is added to all of it, which is the reference's order."""

    dtype: DType
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def write(self, module: Module, name: str) -> None:
        task = RowTask(module, name, WindowArguments._fields)
        code, axes, itemsize = task.code, _read_axes(task, rank := len(self.strides)), self.dtype.itemsize
        image, windows = task.arguments.address("image"), task.arguments.address("windows")
        plane_bytes = math.prod((axis.size for axis in axes), start=code.constant(itemsize))
        for plane in task.rows():
            zero, is_volatile = code.constant(0, I8), code.constant(0, BIT)
            code.call("llvm.memset.p0.i64", VOID, image + plane * plane_bytes, zero, plane_bytes, is_volatile)
            for tap in _points([(0, axis.taps) for axis in axes], [1] * rank):
                starts = [
                    index * step - axis.before for index, step, axis in zip(tap, self.dilations, axes, strict=True)
                ]
                *outer, (first, end) = (
                    _inside(start, stride, axis.count, axis.size)
                    for start, stride, axis in zip(starts, self.strides, axes, strict=True)
                )
                for leading in _points(outer, [1] * rank):
                    window = [*leading, first]
                    pixel = [
                        start + index * step for start, index, step in zip(starts, window, self.strides, strict=True)
                    ]
                    terms = windows + _flat(_flat(plane, tap, axes, "taps"), window, axes, "count") * itemsize
                    self._add_row(image + _flat(plane, pixel, axes) * itemsize, terms, code.maximum(end - first, 0))

    def _add_row(self, pixels: IRValue, terms: IRValue, count: IRValue) -> None:
        code, itemsize, stride = pixels.code, self.dtype.itemsize, self.strides[-1]
        stored, lanes = elements.STORED[self.dtype], code.target.lanes if stride <= _MAX_VECTOR_STRIDE else 1

        def add(index: IRValue, width: int) -> None:
            pixel, term = pixels + index * (stride * itemsize), code.load(terms + index * itemsize, stored.times(width))
            if width > 1 and stride > 1:  # The pixels in between get a zero that changes none of them.
                spread = [width if lane % stride else lane // stride for lane in range(width * stride)]
                term = term.shuffle(spread, code.constant(-0.0, term.type))
            old = code.load(pixel, term.type)
            code.store(pixel, old | term if self.dtype.kind == "b" else old + term)

        # A strided vector reaches up to the next pixel, so it never takes the last one.
        whole = code.maximum(count - int(stride > 1), 0) // lanes * lanes
        for index in code.loop(0, whole, lanes):
            add(index, lanes)
        for index in code.loop(whole, count):
            add(index, 1)
