"""The kernel for Fourier transforms: it moves signals between their rows and the vectors of `codegen.fft`.

A real signal of even length is *packed*: its even and odd samples are the two parts of a complex signal of half the
length. Two signals never share a transform, since the rounding errors and infinities of one would reach the other.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen import elements, fft
from sardonyx.backends.cpu.codegen.arguments import WORD, axes_buffer
from sardonyx.backends.cpu.codegen.builder import (
    I64,
    IRValue,
    Module,
)
from sardonyx.backends.cpu.codegen.fft import ArrayPair, Complex, ComplexArray, Transform
from sardonyx.backends.cpu.codegen.rows import RowTask
from sardonyx.backends.cpu.codegen.transposing import SIDE, load_rows, store_rows
from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.schedule.calls import KernelCall, address, in_bytes
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.schedule.rows import call_by_rows
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.compiler.loop_ir.tensors import nominal
from sardonyx.ir import dims
from sardonyx.ir.dtypes import DType
from sardonyx.ir.routines.fourier import FourierTransform

#: Longer signals are transformed one at a time. A vector of them would need too much scratch memory.
_MAX_VECTOR_LENGTH = 1 << 16
#: Vector operations for each sample, at a typical length.
_COST = 60


@schedule_routine.register
def _schedule(routine: FourierTransform, step: RoutineStep, context: Context) -> list[KernelCall]:
    (source, window), (result,), (length,) = step.inputs, step.outputs, step.sizes
    assert source and result
    signals = dims.product(source.shape[:-2])
    takes_real, gives_real = source.shape[-1] == 1, routine.inverse and routine.onesided
    is_packed = (takes_real or gives_real) and length % 2 == 0
    size = length // 2 if is_packed else length
    radices = fft.radices_of(size) if isinstance(size, int) else None
    may_convolve = radices is None
    if radices is None:
        radices = fft.CONVOLUTION_RADICES if isinstance(size, int) else fft.RADICES
    is_vectorised = context.exceeds(signals, 1) and not context.exceeds(length, _MAX_VECTOR_LENGTH)
    lanes = context.machine.lanes if is_vectorised else 1
    # An array also holds a whole spectrum. The extra lines keep the two arrays out of each other's cache sets.
    capacity = (fft.MAX_GROWTH * size if may_convolve else length) + 4
    kernel = FourierTask(
        source.dtype, lanes, radices, may_convolve, routine.inverse, takes_real, gives_real, is_packed, bool(window)
    )
    arguments = FourierArguments(
        source=address(source),
        signal_axes=axes_buffer(in_bytes(source, source.axes[:-2])),
        signals=signals,
        samples=source.shape[-2],
        window=address(window) if window else 0,
        result=address(result),
        bins=result.shape[-2],
        length=length,
        capacity=capacity,
    )
    call = call_by_rows(
        kernel,
        arguments,
        step,
        context,
        rows=dims.ceil_divide(signals, lanes),
        cost=size * _COST,
        sizes=(signals, length),
        operations=signals * size * 5 * nominal(size).bit_length(),
        scratch_bytes=(2 * lanes + 1 + Transform.table_count(may_convolve)) * capacity * 2 * source.dtype.itemsize,
    )
    return [call]


class FourierArguments(NamedTuple):
    #: The input's address, the `axes_buffer` that gives a signal's offset, and the numbers of signals and samples.
    source: Any
    signal_axes: Any
    signals: Any
    samples: Any
    window: Any
    #: The output, which is dense, and the length of its rows.
    result: Any
    bins: Any
    #: The length of the transform, and that of each array and table in the scratch memory.
    length: Any
    capacity: Any


@dataclass(frozen=True)
class FourierTask:
    """A row of the task is a group of `lanes` signals."""

    dtype: DType
    lanes: int
    radices: tuple[int, ...]
    may_convolve: bool
    inverse: bool
    takes_real: bool
    gives_real: bool
    is_packed: bool
    has_window: bool

    def write(self, module: Module, name: str) -> None:
        _FourierWriter(self, RowTask(module, name, FourierArguments._fields)).write()


class _FourierWriter:
    def __init__(self, kernel: FourierTask, task: RowTask) -> None:
        self.kernel, self.task, self.code, self.arguments = kernel, task, task.code, task.arguments
        self.element, self.sign = elements.STORED[kernel.dtype], 1 if kernel.inverse else -1
        self.length, capacity = self.arguments["length"], self.arguments["capacity"]
        self.half = self.length // 2
        first = ComplexArray(task.scratch, self.element.times(kernel.lanes))
        self.arrays = ArrayPair(first, first.after(capacity))
        #: The roots of unity of the whole length, for a packed signal.
        self.roots = ComplexArray(first.after(2 * capacity).start, self.element)
        size = self.half if kernel.is_packed else self.length
        self.transform = Transform(
            self.arrays, self.roots.after(capacity), size, self.sign, kernel.radices, kernel.may_convolve
        )

    def write(self) -> None:
        code, kernel, last = self.code, self.kernel, self.arguments["signals"] - 1
        with code.when(self.task.is_threads_first):
            self.transform.prepare()
            if kernel.is_packed:
                fft.fill_roots(self.roots, self.length, self.sign)
        for group in self.task.rows():
            # Lanes that are left over repeat the last signal.
            signals = [code.minimum(group * kernel.lanes + lane, last) for lane in range(kernel.lanes)]
            self.load(signals)
            if kernel.gives_real:
                self.from_one_sided()
            elif kernel.takes_real and not kernel.is_packed:
                self.from_real()
            self.transform.run()
            if kernel.takes_real:
                self.to_symmetric()
            elif kernel.gives_real and not kernel.is_packed:
                self.to_real()
            self.store(signals)

    def load(self, signals: Sequence[IRValue]) -> None:
        """Reads the signals' parts into the data, times the window, and pads them with zeros."""
        code, kernel, arguments, data = self.code, self.kernel, self.arguments, self.arrays.data
        parts, itemsize = 1 if kernel.takes_real else 2, kernel.dtype.itemsize
        needed = self.half + 1 if kernel.gives_real else self.length
        given = code.minimum(arguments["samples"], needed) * parts
        rows = self.row_addresses(signals)
        window = arguments.address("window") if kernel.has_window else None
        for start, width in self.blocks(given):
            addresses = [row + start * itemsize for row in rows]
            if width == SIDE:
                values = load_rows(addresses, self.element)
            else:
                values = [code.vector([code.load(each, self.element) for each in addresses])]
            for index, value in enumerate(values):
                if window:
                    value *= code.load(window + (start + index) // parts * itemsize, self.element)
                code.store(data.address(start + index), value)
        data.clear(given, needed * parts)

    def row_addresses(self, signals: Sequence[IRValue]) -> list[IRValue]:
        """One loop finds the offsets of all lanes, which keeps the code short."""
        code, offsets = self.code, self.code.allocate(I64.times(self.kernel.lanes))
        for lane in code.loop(0, self.kernel.lanes):
            signal = code.minimum(signals[0] + lane, signals[-1])
            code.store(offsets + lane * WORD, self.arguments.offset("signal_axes", signal))
        return [self.arguments.address("source") + code.load(offsets + lane * WORD) for lane in range(len(signals))]

    def store(self, signals: Sequence[IRValue]) -> None:
        code, kernel, data = self.code, self.kernel, self.arrays.data
        count, itemsize = self.arguments["bins"] * (1 if kernel.gives_real else 2), kernel.dtype.itemsize
        rows = [self.arguments.address("result") + signal * count * itemsize for signal in signals]
        scale = 1 / self.length.convert("sitofp", self.element)
        for start, width in self.blocks(count):
            addresses = [row + start * itemsize for row in rows]
            values = [code.load(data.address(start + index), data.part) for index in range(width)]
            values = [value * scale for value in values] if kernel.inverse else values
            if width == SIDE:
                store_rows(addresses, values)
            else:
                for lane, each in enumerate(addresses):
                    code.store(each, values[0].lane(lane))

    def blocks(self, count: IRValue) -> Iterator[tuple[IRValue, int]]:
        """Writes loops over `count` parts. Yields the start and the width of each block that is transposed at once."""
        whole: IRValue | int = 0
        if self.kernel.lanes >= SIDE:
            whole = count - count % SIDE
            yield from ((start, SIDE) for start in self.code.loop(0, whole, SIDE))
        yield from ((start, 1) for start in self.code.loop(whole, count))

    def from_real(self) -> None:
        code, data, spare = self.code, self.arrays.data, self.arrays.spare
        for index in code.loop(0, self.length):
            spare[index] = Complex(code.load(data.address(index), data.part), code.constant(0, data.part))
        self.arrays.swap()

    def to_real(self) -> None:
        data = self.arrays.data
        for index in self.code.loop(0, self.length):
            self.code.store(data.address(index), data[index].real)

    def from_one_sided(self) -> None:
        self.clear_unpaired_bins()
        if self.kernel.is_packed:
            self.combine_mirror_images(self.half, 1, 1)
        else:
            self.mirror(self.length)

    def to_symmetric(self) -> None:
        """Completes the spectrum of a real signal, and makes its symmetry exact."""
        if self.kernel.is_packed:
            data = self.arrays.data
            data[self.half] = data[0]
            self.combine_mirror_images(self.half + 1, -1, 0.5)
        self.clear_unpaired_bins()
        self.mirror(self.arguments["bins"])

    def combine_mirror_images(self, count: IRValue, turn: int, scale: float) -> None:
        """From the spectrum of a packed signal to that of the real one, or back. Both take a butterfly of two bins."""
        data, spare = self.arrays.data, self.arrays.spare
        for index in self.code.loop(0, count):
            own, image = data[index].scaled(scale), data[self.half - index].conjugate().scaled(scale)
            spare[index] = own.plus(image).plus(own.minus(image).times(self.roots[index]).rotated(turn))
        self.arrays.swap()

    def clear_unpaired_bins(self) -> None:
        """The first bin, and at an even length the middle one, are real. A phase depends on the sign of their zero."""
        code, data = self.code, self.arrays.data
        for index in (0, code.select((self.length % 2).equals(0), self.half, 0)):
            code.store(data.address(2 * index + 1), code.constant(0, data.part))

    def mirror(self, end: IRValue) -> None:
        data = self.arrays.data
        for index in self.code.loop(self.half + 1, end):
            data[index] = data[self.length - index].conjugate()
