"""The GEMM of bytes on x86 without VNNI, where products are first added in int16. It is exact all the same.

int16 holds 255 * 128, so a sum cannot overflow if neither its positive nor its negative weights exceed 128 in total.
Trained weights are mostly small, and mostly four of them pass. So each step of each panel has a `Hazard`, found when
the weights are packed, and the tile branches on it. All tiles of a panel branch alike, which processors predict.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import chain

import numpy as np

from sardonyx.backends.cpu.codegen.arguments import WORD
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE, I8, I32, I64, POINTER, IROperand, IRValue, Variable
from sardonyx.backends.cpu.codegen.gemm_tiles import UNROLL, TileConfig, TileLoopArguments
from sardonyx.backends.cpu.target import Target
from sardonyx.backends.cpu.weight_formats import add_in_int16
from sardonyx.ir.dtypes import Array


class Hazard(IntEnum):
    """Which sums in int16 could overflow, in a step and the next."""

    #: None: both steps are added up before they are widened.
    NONE = 0
    #: Those of both steps, so each is widened by itself.
    STEPS = 1
    #: Those of two adjacent products, so even and odd weights are multiplied apart.
    PRODUCTS = 2


def find_hazards(panels: Array) -> Array:
    """A byte for each step of packed weights, whose last axes are step, column and group."""
    rows = panels.reshape(-1, panels.shape[-2] * 2, 2)
    hazards = np.full(len(rows), Hazard.NONE, np.uint8)
    for start in range(0, len(rows), 4096):  # In pieces that stay in cache.
        first, second = (rows[start : start + 4097, :, at].astype(np.int16) for at in (0, 1))
        # The greater of the positive and the negative total is (|sum| + sum of magnitudes) / 2.
        sums, magnitudes = first + second, np.abs(first) + np.abs(second)
        alone = (np.abs(sums) > 128).any(1)
        together = (np.abs(sums[:-1] + sums[1:]) + magnitudes[:-1] + magnitudes[1:] > 256).any(1)
        part = hazards[start : start + 4097]
        part[:-1][together] = Hazard.STEPS
        part[:-1][alone[1:]] = part[alone] = Hazard.PRODUCTS
    return hazards


@dataclass(frozen=True)
class SaturatingTileConfig(TileConfig):
    def accumulator_sets(self, target: Target, rows: int) -> int:
        return 1

    def accumulate(
        self,
        arguments: TileLoopArguments,
        top: IRValue,
        sums: Sequence[Sequence[Variable]],
        b: Variable,
        prefetch_at: Variable,
        prefetches: int,
    ) -> None:
        code, length, stride = top.code, arguments.segment_length, self.k_stride or arguments.k_stride
        rows, row_bytes = len(sums[0]) // self.vectors, self.vectors * code.target.vector_bytes
        first = arguments.hazards + b.value.convert("ptrtoint", I64) // row_bytes
        hazards = code.variable(first.convert("inttoptr", POINTER))
        for segment in code.loop(0, arguments.segments):
            a_rows = arguments.a_rows(code.load(arguments.segment_offsets + segment * WORD), top, rows)
            multiply = partial(self._steps, sums[0], a_rows, stride, b.value)
            for k in code.loop(0, length - 1, 2):
                found = code.load(hazards.value + k, I8)
                with code.when(found.equals(int(Hazard.NONE))):
                    multiply(k, 2, Hazard.NONE)
                with code.when(found.differs(int(Hazard.NONE))):
                    for hazard in (Hazard.STEPS, Hazard.PRODUCTS):
                        with code.when(found.equals(int(hazard))):
                            multiply(k, 2, hazard)
                for line in range(-(-prefetches * 2 // UNROLL)):
                    code.prefetch(prefetch_at.value + line * CACHE_LINE, level=2)
                prefetch_at.value += arguments.prefetch_per_iteration * 2 // UNROLL
            with code.when((length & 1).differs(0)):
                is_risky = code.load(hazards.value + (length - 1), I8).equals(int(Hazard.PRODUCTS))
                for condition, hazard in ((~is_risky, Hazard.NONE), (is_risky, Hazard.PRODUCTS)):
                    with code.when(condition):
                        multiply(length - 1, 1, hazard)
            b.value += length * row_bytes
            hazards.value += length

    def _steps(
        self,
        sums: Sequence[Variable],
        a_rows: Sequence[IRValue],
        stride: IROperand,
        b: IRValue,
        k: IRValue,
        count: int,
        hazard: Hazard,
    ) -> None:
        """Adds `count` steps from `k` on: at once if there is no hazard, and otherwise in a loop."""
        code, row_bytes = k.code, self.vectors * k.code.target.vector_bytes
        for first in [k] if hazard is Hazard.NONE else code.loop(k, k + count):
            steps = [first + each for each in range(count if hazard is Hazard.NONE else 1)]
            groups = [[a + step * stride for step in steps] for a in a_rows]
            self._multiply(sums, groups, [b + step * row_bytes for step in steps], apart=hazard is Hazard.PRODUCTS)

    def _multiply(
        self, sums: Sequence[Variable], groups: Sequence[Sequence[IRValue]], panel: Sequence[IRValue], *, apart: bool
    ) -> None:
        """Adds one step or two. `groups` has the addresses in A for each row, and `panel` those in B."""
        code, vector = panel[0].code, I32.times(panel[0].code.target.lanes)
        weights = [
            [code.load(row + at * code.target.vector_bytes, vector) for row in panel] for at in range(self.vectors)
        ]
        for mask in (0x00FF00FF, ~0x00FF00FF) if apart else (-1,):
            totals, masked = iter(sums), [[each & mask for each in column] for column in weights]
            for addresses in groups:
                activations = [code.load(each, I32).splat(vector.lanes) for each in addresses]
                for column in masked:
                    total = next(totals)
                    total.value = add_in_int16(total.value, *chain(*zip(activations, column, strict=True)))
