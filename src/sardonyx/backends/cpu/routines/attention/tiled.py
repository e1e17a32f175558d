"""Attention for many queries, with an online softmax (Milakov and Gimelshein, 2018; Dao and others, 2022).

A piece of work is one `Panel`:

    for each block of the keys that the panel sees:
        scores = K @ Q.T
        weights = exp(scores - the largest score so far)
        sums = sums * exp(the old largest - the new one) + V.T @ weights
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sardonyx.backends.cpu.codegen.arguments import TASK
from sardonyx.backends.cpu.codegen.builder import FLOAT, IRValue, Module, Variable
from sardonyx.backends.cpu.codegen.tasks import split_block
from sardonyx.backends.cpu.codegen.transposing import joined
from sardonyx.backends.cpu.routines.attention.panel import BLOCK, Panel, panel_width
from sardonyx.backends.cpu.routines.attention.scores import AttentionConfig, AttentionOperands, weight
from sardonyx.backends.cpu.target import Target


def scratch_bytes(config: AttentionConfig, target: Target) -> int:
    """For the transposed queries, the sums, a block of scores, and a row that takes the results of unused lanes."""
    return ((config.size + config.value_size + BLOCK + 1) * panel_width(target) + config.value_size) * 4


@dataclass(frozen=True)
class TiledAttentionTask:
    config: AttentionConfig

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, task, thread, _) = module.function(name, TASK)
        operands = AttentionOperands(self.config, buffer, frame, thread)
        arguments = operands.arguments
        for piece in code.loop(*split_block(task, arguments["pieces"], arguments["piece_block"])[1:]):
            _Piece(operands, piece).write(_Piece(operands, code.minimum(piece + 1, arguments["pieces"] - 1)))


class _Piece(Panel):
    def __init__(self, operands: AttentionOperands, piece: IRValue) -> None:
        # The heads of a group come next to each other, since they read the same keys.
        arguments, width = operands.arguments, operands.code.constant(panel_width(operands.code.target))
        group, key_heads = arguments["group"], arguments["heads"] // arguments["group"]
        rest, first, _ = split_block(piece // group, arguments["queries"], width)
        super().__init__(operands, rest // key_heads, rest % key_heads * group + piece % group, first)
        self.queries = operands.scratch
        self.sums = self.queries + self.config.size * self.row_bytes
        self.scores = self.sums + self.config.value_size * self.row_bytes
        self.unused = self.scores + (BLOCK + 1) * self.row_bytes

    def write(self, following: Panel) -> None:
        """Operands are prefetched a block ahead, or for the `following` panel: another core may have written them."""
        code, operands, size, value_size = self.code, self.operands, self.config.size, self.config.value_size
        self.pack(operands.query, size, self.queries, operands.scale)
        for row in code.loop(0, self.end - self.first):
            self.prefetch(operands.query.at(following.batch, following.head, following.first + row), size)
            self.prefetch(operands.result.at(self.batch, self.head, self.first + row), value_size, to_write=True)
        self.fill(self.sums, 0, value_size, 0)
        sink = operands.sink(self.head).splat(self.vector.lanes)
        peaks, totals = ([code.variable(each) for _ in self.columns] for each in (sink, weight(sink, sink)))
        position, start, end = self.visible_keys()
        for first_key in code.loop(start, end, BLOCK):
            count, old = code.minimum(end - first_key, BLOCK), [each.value for each in peaks]
            self.score(self.queries, first_key, count, position, self.scores, peaks)
            is_last, next_key = first_key + BLOCK >= end, first_key + BLOCK
            next_keys = operands.key.at(self.batch, self.key_head, next_key)
            next_keys = code.select(is_last, operands.key.at(following.batch, following.key_head, start), next_keys)
            corrections = [weight(before, peak.value) for before, peak in zip(old, peaks, strict=True)]
            self.exponentiate(count, [each.value for each in peaks], corrections, totals, next_keys)
            self.multiply_columns(operands.value, first_key, count, value_size, self.scores, self.sums, corrections)
        self.store(self.scores, 0, [each.value for each in totals])

        def normalizer(column: IRValue) -> Callable[[IRValue], IRValue]:
            return operands.normalizer(code.load(self.scores + column * 4, self.vector))

        self.unpack(self.sums, value_size, operands.result, self.unused, normalizer)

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
