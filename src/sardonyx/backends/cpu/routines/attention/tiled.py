"""Attention for many queries, with an online softmax (Milakov and Gimelshein, 2018; Dao and others, 2022).

A piece of work is a *panel* of consecutive queries of one head, and everything is transposed so that each query has a
lane. The softmax then needs no operation across lanes, and both GEMMs broadcast keys and values from where they lie:

    for each block of the keys that the panel sees:
        scores = K @ Q.T
        weights = exp(scores - the largest score so far)
        sums = sums * exp(the old largest - the new one) + V.T @ weights
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sardonyx.backends.cpu.codegen.arguments import TASK
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE, FLOAT, I32, IRValue, Module, Variable
from sardonyx.backends.cpu.codegen.tasks import split_block
from sardonyx.backends.cpu.codegen.transposing import SIDE, joined, load_rows, store_rows
from sardonyx.backends.cpu.routines.attention.scores import AttentionConfig, AttentionOperands, weight
from sardonyx.backends.cpu.target import Target

#: The keys in a block. It is even, and every height of a tile divides it.
_BLOCK = 72
_UNROLL = 4


def panel_width(target: Target) -> int:
    return max(2 * target.lanes, 16)


def scratch_bytes(config: AttentionConfig, target: Target) -> int:
    """For the transposed queries, the sums, a block of scores, and a row that takes the results of unused lanes."""
    return ((config.size + config.value_size + _BLOCK + 1) * panel_width(target) + config.value_size) * 4


@dataclass(frozen=True)
class TiledAttentionTask:
    config: AttentionConfig

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, task, thread, _) = module.function(name, TASK)
        operands = AttentionOperands(self.config, buffer, frame, thread)
        arguments = operands.arguments
        for piece in code.loop(*split_block(task, arguments["pieces"], arguments["piece_block"])[1:]):
            _Panel(operands, piece).write(_Panel(operands, code.minimum(piece + 1, arguments["pieces"] - 1)))


class _Panel:
    def __init__(self, operands: AttentionOperands, piece: IRValue) -> None:
        self.operands, self.code, self.config = operands, operands.code, operands.config
        target, arguments = self.code.target, operands.arguments
        self.width, self.vector = panel_width(target), FLOAT.times(target.lanes)
        self.columns, self.row_bytes = range(0, self.width, target.lanes), self.width * 4
        self.height = min((target.vector_registers - 1) // len(self.columns) - 1, 8)
        # The heads of a group come next to each other, since they read the same keys.
        group, key_heads = arguments["group"], arguments["heads"] // arguments["group"]
        rest, self.first, self.end = split_block(piece // group, arguments["queries"], self.code.constant(self.width))
        self.batch, self.key_head = rest // key_heads, rest % key_heads
        self.head = self.key_head * group + piece % group
        self.queries = operands.scratch
        self.sums = self.queries + self.config.size * self.row_bytes
        self.scores = self.sums + self.config.value_size * self.row_bytes
        self.unused = self.scores + (_BLOCK + 1) * self.row_bytes

    def write(self, following: _Panel) -> None:
        """Operands are prefetched a block ahead, or for the `following` panel: another core may have written them."""
        code, operands = self.code, self.operands
        self.pack_queries()
        for row in code.loop(0, self.end - self.first):
            self.prefetch(operands.query.at(following.batch, following.head, following.first + row), self.config.size)
            self.prefetch(operands.result.at(self.batch, self.head, self.first + row), self.config.value_size)
        for feature in code.loop(0, self.config.value_size):
            self.store(self.sums, feature, [code.constant(0, self.vector)] * len(self.columns))
        sink = operands.sink(self.head).splat(self.vector.lanes)
        peaks, totals = ([code.variable(each) for _ in self.columns] for each in (sink, weight(sink, sink)))
        position = operands.offset(self.batch) + self.first
        start, end = operands.visible_keys(self.batch, position, position + (self.end - 1 - self.first))
        for first_key in code.loop(start, end, _BLOCK):
            count, old = code.minimum(end - first_key, _BLOCK), [each.value for each in peaks]
            self.multiply_keys(first_key, count)
            is_last, next_key = first_key + _BLOCK >= end, first_key + _BLOCK
            next_keys = operands.key.at(self.batch, self.key_head, next_key)
            next_keys = code.select(is_last, operands.key.at(following.batch, following.key_head, start), next_keys)
            self.mask(first_key, count, position, peaks)
            corrections = [weight(before, peak.value) for before, peak in zip(old, peaks, strict=True)]
            self.exponentiate(count, [each.value for each in peaks], corrections, totals, next_keys)
            self.multiply_values(first_key, count, corrections)
        self.unpack_results([each.value for each in totals])

    def pack_queries(self) -> None:
        """Transposes and scales the queries. Lanes beyond the last repeat it."""
        code, operands = self.code, self.operands
        for column in code.loop(0, self.width, self.vector.lanes):
            rows = (code.minimum(self.first + column + lane, self.end - 1) for lane in range(self.vector.lanes))
            starts = [operands.query.at(self.batch, self.head, row) for row in rows]
            for feature in code.loop(0, self.config.size, SIDE):
                for index, each in enumerate(load_rows([start + feature * 4 for start in starts], FLOAT)):
                    code.store(self.queries + ((feature + index) * self.row_bytes + column * 4), each * operands.scale)

    def multiply_keys(self, first_key: IRValue, count: IRValue) -> None:
        code, key, value, bias = self.code, self.operands.key, self.operands.value, self.operands.bias
        block = key.at(self.batch, self.key_head, first_key)
        for top in code.loop(0, count, self.height):
            rows = [block + code.minimum(top + row, count - 1) * key.strides[2] for row in range(self.height)]
            for row in range(self.height):
                self.prefetch(value.at(self.batch, self.key_head, first_key + top + row), self.config.value_size)
                if bias and self.config.bias_varies:
                    self.prefetch(bias.at(self.batch, self.head, self.first, first_key + top + row), self.width + 1)
            tile = [[code.variable(code.constant(0, self.vector)) for _ in self.columns] for _ in rows]
            for feature in code.loop(0, self.config.size, _UNROLL):
                for step in range(_UNROLL):
                    elements = [row + (feature + step) * 4 for row in rows]
                    _rank_one_update(tile, elements, self.load(self.queries, feature + step))
            for row, sums in enumerate(tile):
                self.store(self.scores, top + row, [each.value for each in sums])

    def mask(self, first_key: IRValue, count: IRValue, position: IRValue, peaks: Sequence[Variable]) -> None:
        """Applies the soft cap, the bias and the window to the scores, and raises `peaks` to the largest."""
        code, operands, lanes = self.code, self.operands, self.vector.lanes
        used = [code.first_lanes(self.end - self.first - column, lanes) for column in self.columns]
        positions = [code.lane_numbers(lanes, I32) + (position + each).convert("trunc", I32) for each in self.columns]
        before, after = (operands.arguments[each] for each in ("before", "after"))
        for row in code.loop(0, count):
            scores, key = self.load(self.scores, row), first_key + row
            earliest, latest = (each.convert("trunc", I32) for each in (key - after, key + before))
            for index, column in enumerate(self.columns):
                score = operands.adjusted(scores[index], (self.batch, self.head, self.first + column, key), used[index])
                if self.config.is_windowed:
                    score = code.select((positions[index] < earliest) | (positions[index] > latest), -math.inf, score)
                scores[index], peaks[index].value = score, code.maximum(peaks[index].value, score)
            self.store(self.scores, row, scores)

    def exponentiate(
        self,
        count: IRValue,
        peaks: Sequence[IRValue],
        corrections: Sequence[IRValue],
        totals: Sequence[Variable],
        next_keys: IRValue,
    ) -> None:
        """Takes two rows at a time, since one exponential's operations mostly wait for each other."""
        code, lanes, both = self.code, self.vector.lanes, FLOAT.times(2 * self.width)
        self.store(self.scores, count, [code.constant(-math.inf, self.vector)] * len(self.columns))
        peak, added = joined([*peaks, *peaks]), code.variable(code.constant(0, FLOAT.times(self.width)))
        for row in code.loop(0, count, 2):
            for each in (row, row + 1):
                self.prefetch(next_keys + each * self.operands.key.strides[2], self.config.size)
            address = self.scores + row * self.row_bytes
            code.store(address, weights := weight(code.load(address, both), peak))
            added.value += weights.shuffle(range(self.width)) + weights.shuffle(range(self.width, both.lanes))
        for column, correction, total in zip(self.columns, corrections, totals, strict=True):
            total.value = total.value * correction + added.value.shuffle(range(column, column + lanes))

    def multiply_values(self, first_key: IRValue, count: IRValue, corrections: Sequence[IRValue]) -> None:
        code, value = self.code, self.operands.value
        block, (tiles, rest) = (
            value.at(self.batch, self.key_head, first_key),
            divmod(self.config.value_size, self.height),
        )
        # A last tile of very few rows could not hide the latency, so it shares the rows of the one before.
        tiles, rest = (tiles - 1, rest + self.height) if tiles and 0 < rest < 4 else (tiles, rest)
        last_height = rest if rest <= self.height else rest // 2
        for start, stop, height in (
            (0, tiles * self.height, self.height),
            (tiles * self.height, self.config.value_size, last_height),
        ):
            for top in code.loop(start, stop, height) if start < stop else ():
                tile = [[code.variable(code.constant(0, self.vector)) for _ in self.columns] for _ in range(height)]
                row = code.variable(block + top * 4)
                for key in code.loop(0, count):
                    _rank_one_update(
                        tile, [row.value + each * 4 for each in range(height)], self.load(self.scores, key)
                    )
                    row.value += value.strides[2]
                for index, sums in enumerate(tile):
                    terms = zip(self.load(self.sums, top + index), corrections, sums, strict=True)
                    self.store(
                        self.sums, top + index, [code.intrinsic("fmuladd", *each, new.value) for *each, new in terms]
                    )

    def unpack_results(self, totals: Sequence[IRValue]) -> None:
        code, operands = self.code, self.operands
        self.store(self.scores, 0, totals)
        for column in code.loop(0, self.end - self.first, self.vector.lanes):
            total = code.load(self.scores + column * 4, self.vector)
            rows = (self.first + column + lane for lane in range(self.vector.lanes))
            starts = [
                code.select(row < self.end, operands.result.at(self.batch, self.head, row), self.unused) for row in rows
            ]
            for feature in code.loop(0, self.config.value_size, SIDE):
                addresses = (self.sums + ((feature + index) * self.row_bytes + column * 4) for index in range(SIDE))
                results = [operands.normalized(code.load(each, self.vector), total) for each in addresses]
                store_rows([start + feature * 4 for start in starts], results)

    def prefetch(self, row: IRValue, features: int) -> None:
        for offset in range(0, features * 4, CACHE_LINE):
            self.code.prefetch(row + offset, level=2)

    def load(self, matrix: IRValue, row: IRValue) -> list[IRValue]:
        return [self.code.load(matrix + (row * self.row_bytes + column * 4), self.vector) for column in self.columns]

    def store(self, matrix: IRValue, row: IRValue | int, vectors: Sequence[IRValue]) -> None:
        for column, vector in zip(self.columns, vectors, strict=True):
            self.code.store(matrix + (row * self.row_bytes + column * 4), vector)


def _rank_one_update(
    tile: Sequence[Sequence[Variable]], elements: Sequence[IRValue], vectors: Sequence[IRValue]
) -> None:
    """Adds the outer product of the floats at the addresses `elements` and a row of `vectors`."""
    for sums, address in zip(tile, elements, strict=True):
        element = address.code.load(address, FLOAT).splat(vectors[0].type.lanes)
        for total, vector in zip(sums, vectors, strict=True):
            total.value = address.code.intrinsic("fmuladd", element, vector, total.value)
