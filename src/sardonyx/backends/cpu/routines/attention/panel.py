"""A *panel* of consecutive queries of one head, which is how attention and its gradient take many queries.

Everything is transposed, so that each query has a lane. The softmax then needs no operation across lanes, and GEMMs
broadcast keys and values from where they lie. A *matrix* here is scratch memory with one row for each key or feature,
and one column for each query.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from sardonyx.backends.cpu.codegen.arguments import StridedTensor
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE, FLOAT, I32, IRValue, Variable
from sardonyx.backends.cpu.codegen.transposing import SIDE, load_rows, store_rows
from sardonyx.backends.cpu.routines.attention.scores import AttentionOperands
from sardonyx.backends.cpu.target import Target

#: The keys in a block. It is even, and every height of a tile divides it.
BLOCK = 72
_UNROLL = 4


def panel_width(target: Target) -> int:
    return max(2 * target.lanes, 16)


class Panel:
    def __init__(self, operands: AttentionOperands, batch: IRValue, head: IRValue, first: IRValue) -> None:
        self.operands, self.code, self.config = operands, operands.code, operands.config
        target, arguments = self.code.target, operands.arguments
        self.width, self.vector = panel_width(target), FLOAT.times(target.lanes)
        self.columns, self.row_bytes = range(0, self.width, target.lanes), self.width * 4
        self.height = min((target.vector_registers - 1) // len(self.columns) - 1, 8)
        self.batch, self.head, self.key_head = batch, head, head // arguments["group"]
        self.first, self.end = first, self.code.minimum(first + self.width, arguments["queries"])

    def visible_keys(self) -> tuple[IRValue, IRValue, IRValue]:
        """The first query's position among the keys, and the range of keys that the panel sees."""
        position = self.operands.offset(self.batch) + self.first
        return position, *self.operands.visible_keys(self.batch, position, position + (self.end - 1 - self.first))

    def pack(self, source: StridedTensor, size: int, matrix: IRValue, scale: IRValue | float) -> None:
        """Transposes and scales the panel's rows of `source`. Lanes beyond the last query repeat it."""
        code = self.code
        for column in code.loop(0, self.width, self.vector.lanes):
            rows = (code.minimum(self.first + column + lane, self.end - 1) for lane in range(self.vector.lanes))
            starts = [source.at(self.batch, self.head, row) for row in rows]
            for feature in code.loop(0, size, SIDE):
                for index, each in enumerate(load_rows([start + feature * 4 for start in starts], FLOAT)):
                    code.store(matrix + ((feature + index) * self.row_bytes + column * 4), each * scale)

    def unpack(
        self,
        matrix: IRValue,
        size: int,
        into: StridedTensor,
        unused: IRValue,
        finisher: Callable[[IRValue], Callable[[IRValue], IRValue]],
    ) -> None:
        """The inverse of `pack`. Each vector goes through `finisher(its column)`, and unused lanes to `unused`."""
        code = self.code
        for column in code.loop(0, self.end - self.first, self.vector.lanes):
            finish, rows = finisher(column), (self.first + column + lane for lane in range(self.vector.lanes))
            starts = [code.select(row < self.end, into.at(self.batch, self.head, row), unused) for row in rows]
            for feature in code.loop(0, size, SIDE):
                addresses = (matrix + ((feature + index) * self.row_bytes + column * 4) for index in range(SIDE))
                results = [finish(code.load(each, self.vector)) for each in addresses]
                store_rows([start + feature * 4 for start in starts], results)

    def multiply_rows(
        self,
        source: StridedTensor,
        first_key: IRValue,
        count: IRValue,
        size: int,
        packed: IRValue,
        into: IRValue,
        prefetch: Callable[[IRValue], None],
    ) -> None:
        """into = source @ packed, for `count` keys and in whole tiles. `prefetch(key)` is called for each key."""
        code, block = self.code, source.at(self.batch, self.key_head, first_key)
        for top in code.loop(0, count, self.height):
            rows = [block + code.minimum(top + row, count - 1) * source.strides[2] for row in range(self.height)]
            for row in range(self.height):
                prefetch(first_key + top + row)
            tile = [self.zeros() for _ in rows]
            for feature in code.loop(0, size, _UNROLL):
                for step in range(_UNROLL):
                    elements = [row + (feature + step) * 4 for row in rows]
                    rank_one_update(tile, elements, self.load(packed, feature + step))
            for row, sums in enumerate(tile):
                self.store(into, top + row, [each.value for each in sums])

    def multiply_columns(
        self,
        source: StridedTensor,
        first_key: IRValue,
        count: IRValue,
        size: int,
        weights: IRValue,
        sums: IRValue,
        factors: Sequence[IRValue | float],
    ) -> None:
        """sums = sums * factors + source.T @ weights, for `count` keys."""
        code, block = self.code, source.at(self.batch, self.key_head, first_key)
        tiles, rest = divmod(size, self.height)
        # A last tile of very few rows could not hide the latency, so it shares the rows of the one before.
        tiles, rest = (tiles - 1, rest + self.height) if tiles and 0 < rest < 4 else (tiles, rest)
        last_height = rest if rest <= self.height else rest // 2
        for start, stop, height in (0, tiles * self.height, self.height), (tiles * self.height, size, last_height):
            for top in code.loop(start, stop, height) if start < stop else ():
                tile, row = [self.zeros() for _ in range(height)], code.variable(block + top * 4)
                for key in code.loop(0, count):
                    rank_one_update(tile, [row.value + each * 4 for each in range(height)], self.load(weights, key))
                    row.value += source.strides[2]
                for index, added in enumerate(tile):
                    terms = zip(self.load(sums, top + index), factors, added, strict=True)
                    self.store(sums, top + index, [code.intrinsic("fmuladd", *each, new.value) for *each, new in terms])

    def score(
        self,
        queries: IRValue,
        first_key: IRValue,
        count: IRValue,
        position: IRValue,
        into: IRValue,
        peaks: Sequence[Variable],
    ) -> None:
        """Writes the scores of `count` keys, after the soft cap, the bias and the window. Raises `peaks` to them."""
        code, operands, lanes = self.code, self.operands, self.vector.lanes
        values, bias = operands.value.at(self.batch, self.key_head), operands.bias
        biases = bias.at(self.batch, self.head, self.first) if bias else None

        def bias_at(key: IRValue, column: int = 0) -> IRValue | None:
            if not (bias and biases):
                return None
            return biases + (key * bias.strides[3] + (column * 4 if self.config.bias_varies else 0))

        def prefetch(key: IRValue) -> None:
            self.prefetch(values + key * operands.value.strides[2], self.config.value_size)
            if self.config.bias_varies and (terms := bias_at(key)):
                self.prefetch(terms, self.width + 1)

        self.multiply_rows(operands.key, first_key, count, self.config.size, queries, into, prefetch)
        used = [code.first_lanes(self.end - self.first - column, lanes) for column in self.columns]
        positions = [code.lane_numbers(lanes, I32) + (position + each).convert("trunc", I32) for each in self.columns]
        before, after = (operands.arguments[each] for each in ("before", "after"))
        for row in code.loop(0, count):
            scores, key = self.load(into, row), first_key + row
            earliest, latest = (each.convert("trunc", I32) for each in (key - after, key + before))
            for index, column in enumerate(self.columns):
                score = operands.adjusted(scores[index], bias_at(key, column), used[index])
                if self.config.is_windowed:
                    score = code.select((positions[index] < earliest) | (positions[index] > latest), -math.inf, score)
                scores[index], peaks[index].value = score, code.maximum(peaks[index].value, score)
            self.store(into, row, scores)

    def prefetch(self, row: IRValue, features: int, *, to_write: bool = False) -> None:
        for offset in range(0, features * 4, CACHE_LINE):
            self.code.prefetch(row + offset, level=2, to_write=to_write)

    def zeros(self) -> list[Variable]:
        return [self.code.variable(self.code.constant(0, self.vector)) for _ in self.columns]

    def fill(self, matrix: IRValue, first: IRValue | int, end: IRValue | int, number: float) -> None:
        for row in self.code.loop(first, end):
            self.store(matrix, row, [self.code.constant(number, self.vector)] * len(self.columns))

    def load(self, matrix: IRValue, row: IRValue) -> list[IRValue]:
        return [self.code.load(matrix + (row * self.row_bytes + column * 4), self.vector) for column in self.columns]

    def store(self, matrix: IRValue, row: IRValue | int, vectors: Sequence[IRValue]) -> None:
        for column, vector in zip(self.columns, vectors, strict=True):
            self.code.store(matrix + (row * self.row_bytes + column * 4), vector)


def rank_one_update(
    tile: Sequence[Sequence[Variable]], elements: Sequence[IRValue], vectors: Sequence[IRValue]
) -> None:
    """Adds the outer product of the floats at the addresses `elements` and a row of `vectors`."""
    for sums, address in zip(tile, elements, strict=True):
        element = address.code.load(address, FLOAT).splat(vectors[0].type.lanes)
        for total, vector in zip(sums, vectors, strict=True):
            total.value = address.code.intrinsic("fmuladd", element, vector, total.value)
