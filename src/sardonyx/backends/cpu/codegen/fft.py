"""The fast Fourier transform of complex arrays of any length. Each lane of a vector belongs to another signal.

A length whose prime factors are all small takes Stockham's algorithm, whose passes go back and forth between two arrays
and need no reordering. Any other length becomes a convolution of such a length, by Bluestein's algorithm. Factors and
roots of unity are found at run time, so one kernel serves for many lengths.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

from sardonyx.backends.cpu.codegen.builder import (
    BIT,
    DOUBLE,
    I64,
    POINTER,
    Code,
    IRValue,
    Type,
)

#: In the order in which they are divided out of a length.
RADICES = (4, 2, 3, 5, 7)
#: The factors of the length of a convolution, which is less than `MAX_GROWTH` times that of its transform.
CONVOLUTION_RADICES, MAX_GROWTH = (4, 2, 3), 3
#: A root of unity is the product of two that the C library gives: one of this many fine steps, and a coarse one.
_FINE_ROOTS = 32


class Complex(NamedTuple):
    real: IRValue
    imaginary: IRValue

    def plus(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def minus(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def times(self, other: Complex) -> Complex:
        fused = partial(self.real.code.intrinsic, "fmuladd")
        return Complex(
            fused(self.real, other.real, -(self.imaginary * other.imaginary)),
            fused(self.real, other.imaginary, self.imaginary * other.real),
        )

    def scaled(self, factor: IRValue | float) -> Complex:
        return Complex(self.real * factor, self.imaginary * factor)

    def plus_scaled(self, other: Complex, factor: float) -> Complex:
        fused = partial(self.real.code.intrinsic, "fmuladd")
        return Complex(fused(other.real, factor, self.real), fused(other.imaginary, factor, self.imaginary))

    def rotated(self, sign: int) -> Complex:
        """The product with i or with -i."""
        return Complex(-self.imaginary, self.real) if sign > 0 else Complex(self.imaginary, -self.real)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary)


@dataclass(frozen=True)
class ComplexArray:
    """Complex numbers in memory, each a real part and then an imaginary part of the type `part`."""

    start: IRValue
    part: Type

    def address(self, index: IRValue | int) -> IRValue:
        """That of a part, of which each number has two."""
        return self.start + index * (self.part.lanes * self.part.bits // 8)

    def after(self, count: IRValue | int) -> ComplexArray:
        return replace(self, start=self.address(2 * count))

    def __getitem__(self, index: IRValue | int) -> Complex:
        number = self.after(index)
        return Complex(*(self.start.code.load(number.address(part), self.part) for part in (0, 1)))

    def __setitem__(self, index: IRValue | int, value: Complex) -> None:
        number = self.after(index)
        for part, each in enumerate(value):
            self.start.code.store(number.address(part), each.splat(self.part.lanes))

    def clear(self, first_part: IRValue, end_part: IRValue) -> None:
        code = self.start.code
        for index in code.loop(first_part, end_part):
            code.store(self.address(index), code.constant(0, self.part))


class ArrayPair:
    """Two arrays: the one that holds the data, and a spare one for the results of the next pass."""

    def __init__(self, data: ComplexArray, spare: ComplexArray) -> None:
        self._part, self._starts = data.part, [each.start.code.variable(each.start) for each in (data, spare)]

    @property
    def data(self) -> ComplexArray:
        return ComplexArray(self._starts[0].value, self._part)

    @property
    def spare(self) -> ComplexArray:
        return ComplexArray(self._starts[1].value, self._part)

    def swap(self) -> None:
        self._starts[0].value, self._starts[1].value = self._starts[1].value, self._starts[0].value


def radices_of(length: int) -> tuple[int, ...] | None:
    """The radices that a length needs, or None if it has a larger prime factor."""
    used = []
    for radix in RADICES:
        while length % radix == 0:
            length //= radix
            used.append(radix)
    return tuple(dict.fromkeys(used)) if length == 1 else None


def fill_roots(table: ComplexArray, order: IRValue, sign: int) -> None:
    """Fills `table` with exp(sign 2 pi i k / order) for each k below `order`."""
    code = order.code
    step = sign * 2 * math.pi / order.convert("sitofp", DOUBLE)

    def root(index: IRValue) -> Complex:
        angle = index.convert("sitofp", DOUBLE) * step
        return Complex(code.call("cos", DOUBLE, angle), code.call("sin", DOUBLE, angle))

    fine = ComplexArray(code.allocate(DOUBLE.times(2 * _FINE_ROOTS)), DOUBLE)
    for index in code.loop(0, code.minimum(order, _FINE_ROOTS)):
        fine[index] = root(index)
    for start in code.loop(0, order, _FINE_ROOTS):
        coarse = root(start)
        for index in code.loop(0, code.minimum(order - start, _FINE_ROOTS)):
            table[start + index] = Complex(*(each.convert("fptrunc", table.part) for each in coarse.times(fine[index])))


class Transform:
    """Writes the code for unscaled transforms of one length, with `sign` in the exponent.

    Unless it `may_convolve`, the length is a product of `radices`. Then each array of the pair needs room for `length`
    numbers, and otherwise for `MAX_GROWTH` times as many. The tables take `table_count` times the room of one array.
    """

    def __init__(
        self,
        arrays: ArrayPair,
        tables: ComplexArray,
        length: IRValue,
        sign: int,
        radices: Sequence[int],
        may_convolve: bool,
    ) -> None:
        self.code, self._arrays, self._length, self._sign = length.code, arrays, length, sign
        self._passes = _write_passes(self.code, arrays.data.part, radices, sign)
        self._convolves = self._has_large_factor(radices) if may_convolve else None
        #: The length that Stockham's algorithm runs at.
        self._size = (
            self.code.select(self._convolves, self._convolution_length(), length) if self._convolves else length
        )
        self._roots = tables
        self._chirp, self._filter = tables.after(self._size), tables.after(2 * self._size)

    @staticmethod
    def table_count(may_convolve: bool) -> int:
        return 3 if may_convolve else 1

    def prepare(self) -> None:
        """Fills the tables, and overwrites the arrays."""
        fill_roots(self._roots, self._size, self._sign)
        if self._convolves:
            with self.code.when(self._convolves):
                self._prepare_convolution()

    def run(self) -> None:
        """Transforms the data of the pair of arrays."""
        if not self._convolves:
            return self._stockham()
        code, arrays = self.code, self._arrays
        with code.when(self._convolves):
            data = arrays.data
            for index in code.loop(0, self._length):
                data[index] = data[index].times(self._chirp[index])
            data.clear(2 * self._length, 2 * self._size)
        self._stockham()
        with code.when(self._convolves):
            # Conjugates before and after a transform make it the opposite one.
            data = arrays.data
            for index in code.loop(0, self._size):
                data[index] = data[index].times(self._filter[index]).conjugate()
            self._stockham()
            data = arrays.data
            for index in code.loop(0, self._length):
                data[index] = data[index].conjugate().times(self._chirp[index])
        return None

    def _stockham(self) -> None:
        arrays = self._arrays
        is_odd = self.code.call(self._passes, BIT, arrays.data.start, arrays.spare.start, self._roots.start, self._size)
        with self.code.when(is_odd):
            arrays.swap()

    def _has_large_factor(self, radices: Sequence[int]) -> IRValue:
        rest = self.code.variable(self._length)
        for radix in radices:
            with self.code.repeat_while(lambda: (rest.value % radix).equals(0)):  # noqa: B023
                rest.value //= radix
        return rest.value > 1

    def _convolution_length(self) -> IRValue:
        """The least 2^k or 3 * 2^k at which a circular convolution does not wrap around."""
        least, size = 2 * self._length - 1, self.code.variable(4)
        with self.code.repeat_while(lambda: size.value < least):
            size.value *= 2
        smaller = size.value // 4 * 3
        return self.code.select(smaller >= least, smaller, size.value)

    def _prepare_convolution(self) -> None:
        """The chirp is exp(sign pi i k^2 / length), and the filter is the spectrum of its conjugate."""
        code, length, size, data = self.code, self._length, self._size, self._arrays.data
        half_steps = replace(self._roots, start=self._arrays.spare.start)
        fill_roots(half_steps, 2 * length, self._sign)
        data.clear(code.constant(0), 2 * size)
        square = code.variable(0)
        for index in code.loop(0, length):
            self._chirp[index] = chirp = half_steps[square.value]
            data[index] = data[(size - index) % size] = chirp.conjugate()
            square.value = (square.value + 2 * index + 1) % (2 * length)
        self._stockham()
        data, scale = self._arrays.data, 1 / size.convert("sitofp", self._roots.part)
        for index in code.loop(0, size):
            self._filter[index] = Complex(*(each.lane(0) for each in data[index])).scaled(scale)


def _write_passes(caller: Code, part: Type, radices: Sequence[int], sign: int) -> IRValue:
    """A function of two arrays, the roots and the length. It tells whether the result is in the second array."""
    name = f"{caller.address.name[1:]}_passes"
    code, (*starts, table, length) = caller.module.function(name, (POINTER, POINTER, POINTER, I64), BIT, internal=True)
    arrays, roots = ArrayPair(*(ComplexArray(start, part) for start in starts)), ComplexArray(table, part.times(1))
    # The data are `stride` interleaved signals of the length `rest`. A pass splits each into `radix` shorter ones.
    rest, stride = code.variable(length), code.variable(1)
    for radix in radices:
        with code.repeat_while(lambda: (rest.value % radix).equals(0)):  # noqa: B023
            rest.value //= radix
            distance, signals = length // radix, stride.value
            for position in code.loop(0, rest.value):
                first = position * signals
                source, target = arrays.data.after(first), arrays.spare.after(first * radix)
                twiddles = [roots[first * power] for power in range(1, radix)]
                for signal in code.loop(0, signals):
                    total, *others = _butterfly([source[signal + distance * each] for each in range(radix)], sign)
                    for index, value in enumerate((total, *map(Complex.times, others, twiddles))):
                        target[signal + signals * index] = value
            stride.value *= radix
            arrays.swap()
    code.ret(arrays.data.start.differs(starts[0]))
    return code.address


def _butterfly(x: Sequence[Complex], sign: int) -> list[Complex]:
    """The transform of 2 or 4 numbers, or of an odd number of them."""
    size = len(x)
    if size == 2:
        return [x[0].plus(x[1]), x[0].minus(x[1])]
    if size == 4:
        even, odd = _butterfly(x[::2], sign), _butterfly(x[1::2], sign)
        turned = odd[1].rotated(sign)
        return [even[0].plus(odd[0]), even[1].plus(turned), even[0].minus(odd[0]), even[1].minus(turned)]
    # Bins k and -k share their cosine terms, and have opposite sine terms.
    half = range(1, size // 2 + 1)
    sums, differences = [x[j].plus(x[-j]) for j in half], [x[j].minus(x[-j]) for j in half]
    y = [reduce(Complex.plus, sums, x[0])] * size
    for k in half:
        angles = [2 * math.pi * (j * k % size) / size for j in half]
        cosines, sines = x[0], differences[0].scaled(math.sin(angles[0]))
        for term, angle in zip(sums, angles, strict=True):
            cosines = cosines.plus_scaled(term, math.cos(angle))
        for term, angle in zip(differences[1:], angles[1:], strict=True):
            sines = sines.plus_scaled(term, math.sin(angle))
        y[k], y[-k] = cosines.plus(turned := sines.rotated(sign)), cosines.minus(turned)
    return y
