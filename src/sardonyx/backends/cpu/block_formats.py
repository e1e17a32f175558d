"""Block-quantized weights in memory, and the dot products that multiply them by int8 activations.

Like any packed B, such a matrix is a series of panels with one row for each step along K. A step is a whole block:

    codes         for each 32-bit word of a block's codes, that word of each column
    scales        one for each column
    zero points   one for each column, if the matrix has any

So a vector holds a word of each of its columns, and no sum across lanes is ever needed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sardonyx.backends.cpu.codegen import elements
from sardonyx.backends.cpu.codegen.builder import FLOAT, I16, I32, IRValue, Type
from sardonyx.backends.cpu.codegen.integers import arm_dot, pmaddubsw, pmaddwd, vpdpbusd
from sardonyx.backends.cpu.target import Target
from sardonyx.ir.dtypes import FLOAT32, Array, DType
from sardonyx.ir.routines.blocks import BlockFormat


class DotProduct(NamedTuple):
    """Multiplies unsigned codes of the weights by signed ones of the activations, four in each 32-bit lane."""

    name: str
    runs_on: Callable[[Target], bool]
    #: The widest weights that it takes. Wider ones are multiplied in two halves.
    bits: int
    #: `multiply_add(sums, weights, activations)`, the element type of its sums, and what makes them int32.
    multiply_add: Callable[[IRValue, IRValue, IRValue], IRValue]
    sum_type: Type = I32
    widen: Callable[[IRValue], IRValue] = lambda sums: sums


def _add_pairs(sums: IRValue, weights: IRValue, activations: IRValue) -> IRValue:
    """A chunk adds 16 products into each int16, and 16 * 15 * 127 fits."""
    return sums.code.opaque(sums + pmaddubsw(weights, activations))


def _widen_pairs(sums: IRValue) -> IRValue:
    return pmaddwd(sums, sums.code.constant(1, sums.type))


#: In order of preference.
DOT_PRODUCTS = (
    DotProduct("vpdpbusd", operator.attrgetter("has_vnni"), 8, vpdpbusd),
    DotProduct("pmaddubsw", operator.attrgetter("has_integer_dot_products"), 4, _add_pairs, I16, _widen_pairs),
    DotProduct("usdot", operator.attrgetter("has_usdot"), 8, partial(arm_dot, "usdot")),
    DotProduct("sdot", operator.attrgetter("has_sdot"), 4, partial(arm_dot, "sdot")),
)


def dot_product(target: Target) -> DotProduct | None:
    return next((each for each in DOT_PRODUCTS if each.runs_on(target)), None)


class Panels(NamedTuple):
    """The layout of a packed matrix."""

    format: BlockFormat
    #: The columns of a panel.
    width: int

    @staticmethod
    def on(target: Target, block_format: BlockFormat) -> Panels:
        return Panels(block_format, max(2 * target.lanes, 16))

    @property
    def step_bytes(self) -> int:
        return self.width * self.format.bytes

    @property
    def step_type(self) -> DType:
        """One step of a panel, as a NumPy record."""
        blocks, width = self
        fields = [("codes", np.dtype("<u4"), (blocks.code_bytes // 4, width)), ("scales", blocks.scale, (1, width))]
        return np.dtype(fields if blocks.zero_point is None else [*fields, ("zeros", blocks.zero_point, (1, width))])

    def pack(self, into: Array, rows: int, *parts: Array) -> None:
        """Fills bytes with the axes panel, block and byte, from the codes, the scales and any zero points."""
        whole, rest = divmod(rows, self.width)
        into[whole:] = 0
        for name, part in zip(self.step_type.names or (), parts, strict=True):
            columns = self._columns(into, name)
            source = np.ascontiguousarray(part).reshape(-1).view(columns.dtype).reshape(rows, *columns.shape[2:])
            columns[:whole] = source[: rows - rest].reshape(whole, *columns.shape[1:])
            columns[whole:, :rest] = source[rows - rest :]

    def unpack(self, name: str, rows: int, dtype: DType, shape: tuple[int, ...], packed: Array) -> Array:
        """Undoes `pack` for one of its parts."""
        columns = np.ascontiguousarray(self._columns(packed, name))
        part = columns.reshape(-1, *columns.shape[2:])[:rows].view(dtype).reshape(shape)
        part.flags.writeable = False
        return part

    def load_word(self, step: IRValue, word: IRValue | int, column: IRValue | int, lanes: int) -> IRValue:
        return step.code.load(step + (word * self.width + column) * 4, I32.times(lanes))

    def load_scales(self, step: IRValue, column: IRValue | int, lanes: int) -> IRValue:
        return _load_floats(step + self.width * self.format.code_bytes, self.format.scale, column, lanes)

    def load_zero_points(self, step: IRValue, column: IRValue | int, lanes: int) -> IRValue:
        blocks = self.format
        if blocks.zero_point is None:
            return step.code.constant(2 ** (blocks.bits - 1), FLOAT.times(lanes))
        start = step + self.width * (blocks.code_bytes + blocks.scale.itemsize)
        return _load_floats(start, blocks.zero_point, column, lanes)

    def _columns(self, packed: Array, name: str) -> Array:
        """A view of one field, with the axes panel, column, block and word."""
        return packed.view(self.step_type)[name][:, :, 0].transpose(0, 3, 1, 2)


def _load_floats(start: IRValue, dtype: DType, column: IRValue | int, lanes: int) -> IRValue:
    stored = start.code.load(start + column * dtype.itemsize, elements.STORED[dtype].times(lanes))
    return elements.cast(stored, dtype, FLOAT32)
