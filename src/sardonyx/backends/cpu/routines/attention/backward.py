"""The gradient of attention. Its weights are computed again, so that the forward pass need not store them.

A piece of work is one head, so that one thread sums each key's gradient, in a fixed order:

    for each panel of queries, over the keys that it sees:
        weights = softmax(K @ Q.T)
        slopes = V @ dO.T
        slopes = weights * (slopes - sum(weights * slopes))      the gradient of the scores
        dQ.T = K.T @ slopes
        dK += slopes @ Q
        dV += weights @ dO
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.arguments import TASK, StridedTensor, should_stop
from sardonyx.backends.cpu.codegen.builder import FLOAT, IRValue, Module, Type
from sardonyx.backends.cpu.codegen.gemm_tiles import widest_panel
from sardonyx.backends.cpu.codegen.tasks import split_block
from sardonyx.backends.cpu.codegen.transposing import joined
from sardonyx.backends.cpu.routines.attention.panel import BLOCK, Panel, panel_width, rank_one_update
from sardonyx.backends.cpu.routines.attention.scores import AttentionConfig, AttentionOperands, weight
from sardonyx.backends.cpu.target import Target
from sardonyx.ir.dims import Dim

#: The keys in a tile of dK or dV, and the rows that any tile may reach beyond the last key.
_HEIGHT, _OVERHANG = 6, 8


class _Scratch(NamedTuple):
    """The size, or the address, of each part of a thread's scratch memory."""

    #: Matrices, as `panel` describes them, with a row for each feature: Q, dO and dQ.
    queries: Any
    gradients: Any
    query_gradients: Any
    #: The panel's rows of Q or of dO, side by side.
    rows: Any
    #: Matrices with a row for each key that the panel sees.
    weights: Any
    slopes: Any
    #: The head's dK and dV.
    key_gradients: Any
    value_gradients: Any


def _part_bytes(config: AttentionConfig, target: Target, keys: Dim | IRValue) -> _Scratch:
    width, size, value_size, rows = panel_width(target), config.size, config.value_size, keys + _OVERHANG
    by_feature = (each * width for each in (size, value_size, size, max(size, value_size)))
    return _Scratch(*(4 * each for each in (*by_feature, rows * width, rows * width, rows * size, rows * value_size)))


def scratch_bytes(config: AttentionConfig, target: Target, keys: Dim) -> Dim:
    return sum(_part_bytes(config, target, keys))


@dataclass(frozen=True)
class AttentionGradientTask:
    config: AttentionConfig

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, task, thread, _) = module.function(name, TASK)
        operands = AttentionOperands(self.config, buffer, frame, thread)
        arguments, keys = operands.arguments, operands.arguments["keys"]
        sizes = _part_bytes(self.config, code.target, keys)
        scratch = _Scratch(*itertools.accumulate(sizes[:-1], initial=operands.scratch))
        results = (
            (scratch.key_gradients, self.config.size, StridedTensor(arguments, "key_gradient", 3)),
            (scratch.value_gradients, self.config.value_size, StridedTensor(arguments, "value_gradient", 3)),
        )
        for piece in code.loop(*split_block(task, arguments["pieces"], arguments["piece_block"])[1:]):
            batch, head = piece // arguments["heads"], piece % arguments["heads"]
            for sums, size, _ in results:
                vector = _vector_for(size, code.target)
                for offset in code.loop(0, (keys + _OVERHANG) * (size * 4), vector.lanes * 4):
                    code.store(sums + offset, code.constant(0, vector))
            for first in code.loop(0, arguments["queries"], panel_width(code.target)):
                _GradientPanel(operands, batch, head, first).write(scratch)
                with code.when(should_stop(frame)):
                    code.ret()
            for sums, size, into in results:
                for key in code.loop(0, keys):
                    _copy_row(sums + key * (size * 4), into.at(batch, head, key), size, 1)


class _GradientPanel(Panel):
    def write(self, scratch: _Scratch) -> None:
        code, operands, size, value_size = self.code, self.operands, self.config.size, self.config.value_size
        query, gradient = operands.query, operands.result
        query_gradient = StridedTensor(operands.arguments, "query_gradient", 3)
        self.pack(query, size, scratch.queries, operands.scale)
        self.pack(gradient, value_size, scratch.gradients, 1)
        for row in code.loop(self.first, self.end):
            self.prefetch(query.at(self.batch, self.head, row + self.width), size)
            self.prefetch(gradient.at(self.batch, self.head, row + self.width), value_size)
            self.prefetch(query_gradient.at(self.batch, self.head, row), size, to_write=True)

        position, start, end = self.visible_keys()
        count, peaks = (
            code.maximum(end - start, 0),
            [code.variable(code.constant(-math.inf, self.vector)) for _ in self.columns],
        )
        self.score(scratch.queries, start, count, position, scratch.weights, peaks)
        self.multiply_rows(
            operands.value, start, count, value_size, scratch.gradients, scratch.slopes, lambda key: None
        )
        self.differentiate_softmax(scratch, count, [each.value for each in peaks])

        self.fill(scratch.query_gradients, 0, size, 0)
        for done in code.loop(0, count, BLOCK):
            block, slopes = code.minimum(count - done, BLOCK), scratch.slopes + done * self.row_bytes
            ones = [1.0] * len(self.columns)
            self.multiply_columns(operands.key, start + done, block, size, slopes, scratch.query_gradients, ones)
        self.unpack(scratch.query_gradients, size, query_gradient, scratch.rows, lambda _: operands.scale.__mul__)
        for sums, matrix, source, features, scale in (
            (scratch.key_gradients, scratch.slopes, query, size, operands.scale),
            (scratch.value_gradients, scratch.weights, gradient, value_size, 1),
        ):
            for row in code.loop(0, self.end - self.first):
                own = source.at(self.batch, self.head, self.first + row)
                _copy_row(own, scratch.rows + row * (features * 4), features, scale)
            self.add_product(sums + start * (features * 4), count, features, matrix, scratch.rows)

    def differentiate_softmax(self, scratch: _Scratch, count: IRValue, peaks: Sequence[IRValue]) -> None:
        """Turns the scores into weights, and the gradient of the weights into that of the scores."""
        code, row_type, peak = self.code, FLOAT.times(self.width), joined(peaks)
        totals = [code.variable(code.constant(0, row_type)) for _ in range(2)]
        for done in code.loop(0, count, BLOCK):  # Summing by blocks keeps the error of a long row small.
            parts = mass, moment = [code.variable(code.constant(0, row_type)) for _ in totals]
            for offset in code.loop(
                done * self.row_bytes, code.minimum(done + BLOCK, count) * self.row_bytes, self.row_bytes
            ):
                code.store(
                    scratch.weights + offset, each := weight(code.load(scratch.weights + offset, row_type), peak)
                )
                mass.value += each
                moment.value = code.intrinsic(
                    "fmuladd", each, code.load(scratch.slopes + offset, row_type), moment.value
                )
            for total, part in zip(totals, parts, strict=True):
                total.value += part.value
        normalized = self.operands.normalizer(totals[0].value)
        mean = normalized(totals[1].value)
        for offset in code.loop(0, count * self.row_bytes, self.row_bytes):
            code.store(scratch.weights + offset, each := normalized(code.load(scratch.weights + offset, row_type)))
            code.store(scratch.slopes + offset, each * (code.load(scratch.slopes + offset, row_type) - mean))
        for matrix in scratch.weights, scratch.slopes:
            self.fill(matrix, count, count + _HEIGHT, 0)

    def add_product(self, sums: IRValue, count: IRValue, size: int, matrix: IRValue, rows: IRValue) -> None:
        """sums += matrix @ rows. Here vectors run along the features, since the sum is over the queries."""
        code, vector = self.code, _vector_for(size, self.code.target)
        vectors = next(each for each in range(widest_panel(code.target), 0, -1) if size % (each * vector.lanes) == 0)
        offsets = range(0, vectors * vector.lanes * 4, vector.lanes * 4)
        for top in code.loop(0, count, _HEIGHT):
            for left in code.loop(0, size * 4, offsets.stop):
                tile = [[code.variable(code.constant(0, vector)) for _ in offsets] for _ in range(_HEIGHT)]
                for query in code.loop(0, self.end - self.first):
                    elements = [matrix + ((top + key) * self.row_bytes + query * 4) for key in range(_HEIGHT)]
                    row = [code.load(rows + (query * (size * 4) + left + offset), vector) for offset in offsets]
                    rank_one_update(tile, elements, row)
                for key, added in enumerate(tile):
                    for offset, each in zip(offsets, added, strict=True):
                        address = sums + ((top + key) * (size * 4) + left + offset)
                        code.store(address, code.load(address, vector) + each.value)


def _vector_for(size: int, target: Target) -> Type:
    """The widest vector of which a row of `size` features is a whole number."""
    return FLOAT.times(math.gcd(size, target.lanes))


def _copy_row(source: IRValue, into: IRValue, size: int, scale: IRValue | float) -> None:
    code, vector = source.code, _vector_for(size, source.code.target)
    for offset in range(0, size * 4, vector.lanes * 4):
        code.store(into + offset, code.load(source + offset, vector) * scale)
