"""Attention for a few queries, which is bound by reading the cache.

A piece of work is one position of the heads that share their keys, and one *split* of those keys, so that each key is
read once and threads have work even with one head. For each head it gives a *partial*: the weighted sum of its values,
its largest score, and the total of its weights. A second kernel combines the partials of all splits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sardonyx.backends.cpu.codegen import elements
from sardonyx.backends.cpu.codegen.arguments import TASK, StridedTensor
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE, FLOAT, IRValue, Module
from sardonyx.backends.cpu.codegen.tasks import split_block
from sardonyx.backends.cpu.routines.attention.scores import AttentionConfig, AttentionOperands, weight
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import FLOAT32, DType

#: How many keys meet all heads before the next do, and how many bytes ahead of them the cache is prefetched.
_BLOCK, _PREFETCH_DISTANCE = 16, 2048
#: How many vectors of a head's sums are kept in registers.
_ACCUMULATORS = 8


def partial_bytes(config: AttentionConfig) -> int:
    return -(-(config.value_size + 2) * 4 // CACHE_LINE) * CACHE_LINE


def padded_keys(keys: Dim, splits: int) -> Dim:
    """The most keys in a split, in whole blocks."""
    return (keys // (splits * _BLOCK) + 1) * _BLOCK


@dataclass(frozen=True)
class DecodingTask:
    config: AttentionConfig
    group: int

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, task, thread, _) = module.function(name, TASK)
        operands = AttentionOperands(self.config, buffer, frame, thread)
        arguments = operands.arguments
        for piece in code.loop(*split_block(task, arguments["pieces"], arguments["piece_block"])[1:]):
            _Split(operands, self.group, piece).write()


class _Split:
    def __init__(self, operands: AttentionOperands, group: int, piece: IRValue) -> None:
        self.operands, self.code, self.config, self.group = operands, operands.code, operands.config, group
        code, arguments = self.code, operands.arguments
        self.vector, splits, queries = FLOAT.times(code.target.lanes), arguments["splits"], arguments["queries"]
        split, self.query, rest = piece % splits, piece // splits % queries, piece // splits // queries
        self.batch, self.key_head = rest // (arguments["heads"] // group), rest % (arguments["heads"] // group)
        position = operands.offset(self.batch) + self.query
        start, end = operands.visible_keys(self.batch, position, position)
        length = (code.maximum(end - start, 0) + (splits * _BLOCK - 1)) // (splits * _BLOCK) * _BLOCK
        self.first = start + split * length
        self.count = code.minimum(end - self.first, length)
        self.scores, self.scores_stride = operands.scratch, length * 4
        self.partials = arguments.address("partials") + piece * (group * partial_bytes(self.config))
        self.keys, self.values = (
            each.at(self.batch, self.key_head, self.first) for each in (operands.key, operands.value)
        )

    def write(self) -> None:
        self.multiply_keys()
        for head in self.code.loop(0, self.group):
            self.exponentiate(head)
        self.multiply_values()

    def multiply_keys(self) -> None:
        code, operands, lanes = self.code, self.operands, self.vector.lanes
        for first, ahead in self.blocks(operands.key, self.keys, self.values):
            for member in code.loop(0, self.group):
                head = self.key_head * self.group + member
                query = self.load_row(operands.query.at(self.batch, head, self.query), FLOAT32)
                for start in code.loop(0, _BLOCK, lanes):
                    top, products = first + start, []
                    for lane in range(lanes):
                        self.prefetch(ahead, member * _BLOCK + start + lane, self.config.size)
                        row = self.keys + code.minimum(top + lane, self.count - 1) * operands.key.strides[2]
                        products.append(_sum_of_products(query, self.load_row(row, self.config.stored)))
                    used = code.first_lanes(self.count - top, lanes)
                    bias = operands.bias.at(self.batch, head, self.query, self.first + top) if operands.bias else None
                    scores = operands.adjusted(_sums_across_lanes(products) * operands.scale, bias, used)
                    code.store(
                        self.scores + (member * self.scores_stride + top * 4), code.select(used, scores, -math.inf)
                    )

    def exponentiate(self, member: IRValue) -> None:
        """Turns a head's scores into weights, and starts its partial."""
        code, lanes, scores = self.code, self.vector.lanes, self.scores + member * self.scores_stride
        peaks, totals = (code.variable(code.constant(each, self.vector)) for each in (-math.inf, 0))
        for key in code.loop(0, self.count, lanes):
            peaks.value = code.maximum(peaks.value, code.load(scores + key * 4, self.vector))
        peak = code.call(f"llvm.vector.reduce.fmax.{self.vector.suffix}", FLOAT, peaks.value)
        for key in code.loop(0, self.count, lanes):
            code.store(scores + key * 4, weights := weight(code.load(scores + key * 4, self.vector), peak))
            totals.value += weights
        partial, size = self.partials + member * partial_bytes(self.config), self.config.value_size
        code.store(partial, code.constant(0, FLOAT.times(size)))
        code.store(partial + size * 4, peak)
        code.store(partial + (size + 1) * 4, _sums_across_lanes([totals.value] * lanes).lane(0))

    def multiply_values(self) -> None:
        code, value, size, stored = self.code, self.operands.value, self.config.value_size, self.config.stored
        parts = [
            range(size)[at : at + _ACCUMULATORS * self.vector.lanes]
            for at in range(0, size, _ACCUMULATORS * self.vector.lanes)
        ]
        # The next split's keys follow this one's.
        for first, ahead in self.blocks(value, self.values, self.keys + self.count * self.operands.key.strides[2]):
            for member in code.loop(0, self.group):
                partial = self.partials + member * partial_bytes(self.config)
                weights = self.scores + (member * self.scores_stride + first * 4)
                for features in parts:
                    sums = code.variable(code.constant(0, FLOAT.times(len(features))))
                    for key in code.loop(0, code.minimum(self.count - first, _BLOCK)):
                        if features is parts[0]:
                            self.prefetch(ahead, member * _BLOCK + key, size)
                        row = self.values + ((first + key) * value.strides[2] + features.start * stored.itemsize)
                        terms = _load(row, stored, len(features)), code.load(weights + key * 4, FLOAT)
                        sums.value = code.intrinsic("fmuladd", *terms, sums.value)
                    address = partial + features.start * 4
                    code.store(address, code.load(address, sums.value.type) + sums.value)

    def blocks(self, tensor: StridedTensor, start: IRValue, following: IRValue) -> Iterator[tuple[IRValue, IRValue]]:
        """Writes a loop over the blocks. Yields each one's first key, and what to prefetch: at the end, `following`."""
        for first in self.code.loop(0, self.count, _BLOCK):
            ahead = (first + _BLOCK) * tensor.strides[2] + _PREFETCH_DISTANCE
            beyond = ahead - self.count * tensor.strides[2]
            yield first, self.code.select(beyond < 0, start + ahead, following + beyond)

    def prefetch(self, ahead: IRValue, index: IRValue, size: int) -> None:
        """Each product of a head and a row prefetches an equal share of a block, so that loads never come in bursts."""
        share = -(-size * self.config.stored.itemsize // self.group)
        for offset in range(0, share, CACHE_LINE):
            self.code.prefetch(ahead + (index * share + offset), level=1)

    def load_row(self, start: IRValue, dtype: DType) -> list[IRValue]:
        """A query or a key, in vectors. The last may end in zeros."""
        lanes, size, vectors = self.vector.lanes, self.config.size, []
        for at in range(0, size, lanes):
            part = _load(start + at * dtype.itemsize, dtype, count := min(size - at, lanes))
            vectors.append(part.shuffle([min(lane, count) for lane in range(lanes)], self.code.constant(0, part.type)))
        return vectors


@dataclass(frozen=True)
class CombiningTask:
    """A piece of work is one head at one position."""

    config: AttentionConfig

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, task, thread, _) = module.function(name, TASK)
        operands, size = AttentionOperands(self.config, buffer, frame, thread), self.config.value_size
        arguments, row = operands.arguments, FLOAT.times(size)
        group, queries, splits, heads = (arguments[each] for each in ("group", "queries", "splits", "heads"))
        for piece in code.loop(*split_block(task, arguments["pieces"], arguments["piece_block"])[1:]):
            member, query, rest = piece % group, piece // group % queries, piece // group // queries
            batch, head = rest // (heads // group), rest % (heads // group) * group + member
            stride = group * partial_bytes(self.config)
            first = arguments.address("partials") + (
                piece // group * splits * stride + member * partial_bytes(self.config)
            )
            peak = code.variable(sink := operands.sink(head))
            for split in code.loop(0, splits):
                peak.value = code.maximum(peak.value, code.load(first + (split * stride + size * 4), FLOAT))
            sums, total = code.variable(code.constant(0, row)), code.variable(weight(sink, peak.value))
            for split in code.loop(0, splits):
                partial = first + split * stride
                share = weight(code.load(partial + size * 4, FLOAT), peak.value)
                sums.value = code.intrinsic("fmuladd", code.load(partial, row), share, sums.value)
                total.value += code.load(partial + (size + 1) * 4, FLOAT) * share
            code.store(operands.result.at(batch, head, query), operands.normalizer(total.value)(sums.value))


def _load(address: IRValue, dtype: DType, count: int) -> IRValue:
    return elements.cast(address.code.load(address, elements.STORED[dtype].times(count)), dtype, FLOAT32)


def _sum_of_products(left: Sequence[IRValue], right: Sequence[IRValue]) -> IRValue:
    total = left[0] * right[0]
    for pair in zip(left[1:], right[1:], strict=True):
        total = total.code.intrinsic("fmuladd", *pair, total)
    return total


def _sums_across_lanes(vectors: Sequence[IRValue]) -> IRValue:
    """A vector with the sum of each of as many vectors as there are lanes. Each round halves their number."""
    lanes, distance = vectors[0].type.lanes, 1
    while len(vectors) > 1:
        kept = [lane + (lanes if lane & distance else 0) for lane in range(lanes)]
        swapped = [each ^ distance for each in kept]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, distance = [a.shuffle(kept, b) + a.shuffle(swapped, b) for a, b in pairs], 2 * distance
    return vectors[0]
