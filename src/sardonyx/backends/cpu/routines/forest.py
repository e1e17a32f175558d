"""The kernel of tree ensembles. It interprets the tables of `forest_tables`, so its code does not depend on the trees.

There are three ways to find leaves, and none has a branch that depends on a single test:

- For a few rows, walks through several trees are interleaved, which hides the latency of their dependent loads.
- For many rows, keys are stored in *panels*, column by column. Walks of several rows through one tree are interleaved.
- A small tree is *swept* instead: each of its nodes in turn moves on those rows of a panel that have reached it. That
  makes more tests than walks do, but a whole vector of them at once, and needs no gather.

Votes are combined tree after tree, so the results do not depend on the way, the batch or the number of threads.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from sardonyx.backends.cpu.codegen import elements
from sardonyx.backends.cpu.codegen.arguments import TASK, WORD, ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import CACHE_LINE, I32, I64, IRValue, Module
from sardonyx.backends.cpu.codegen.tasks import split_block
from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.routines.forest_scores import ScoreRule
from sardonyx.backends.cpu.routines.forest_tables import SET_SIZE, VOTE_LANES, key_type, node_type, pack
from sardonyx.backends.cpu.schedule.blocking import Machine, task_count
from sardonyx.backends.cpu.schedule.calls import Address, KernelCall, address, scratch_memory
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.ir import dims
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.routines.forest import ForestPrediction
from sardonyx.runtime.sizes import Integer, ceil, maximum, minimum, round_up

#: How many walks are interleaved. More would not fit x86's registers.
_WALKS = 8
#: The vectors of rows in a panel.
_PANEL_VECTORS = 4
#: A tree is swept if it has at most this many inner nodes for each lane of a vector.
_SWEPT_NODES_PER_LANE = 24
#: Roughly what one row costs in one tree.
_CYCLES_PER_TREE = 16
#: The most rows in a task. With this many, a large tree is in the cache for most of its walks.
_MAX_TASK_ROWS = 512


@schedule_routine.register
def _schedule(routine: ForestPrediction, step: RoutineStep, context: Context) -> list[KernelCall]:
    source, *labels, scores = filter(None, (*step.inputs, *step.outputs))
    forest, dtype, rows = routine.forest, routine.dtype, dims.product(source.shape[:-1])
    lanes = context.target.vector_bytes // dtype.itemsize
    panel = _PANEL_VECTORS * lanes if context.exceeds(rows, _PANEL_VECTORS * lanes // 2) else 1
    tables = pack(routine, panel * dtype.itemsize, _WALKS if panel == 1 else 1)

    constants: list[Tensor] = []

    def constant(array: Array, offset: int = 0) -> Address:
        constants.append(Tensor.of_array(array.reshape(-1).view(np.uint8) if array.size else np.zeros(1, np.uint8)))
        return Address(constants[-1].buffer, offset)

    width = tables.weights.shape[1]
    key_bytes = (len(tables.ordered_columns) + len(tables.set_columns)) * dtype.itemsize
    score_bytes = (forest.target_count + width - 1) * dtype.itemsize
    cost = len(tables.trees) * _CYCLES_PER_TREE + key_bytes + score_bytes
    blocks = context.blocks(_row_blocks, rows, panel, cost, key_bytes + score_bytes)
    scratch = scratch_memory()
    arguments = ForestArguments(
        source=address(source),
        source_row_bytes=source.shape[-1] * source.dtype.itemsize,
        rows=rows,
        row_block=blocks.rows,
        ordered_columns=constant(tables.ordered_columns),
        ordered_count=len(tables.ordered_columns),
        set_columns=constant(tables.set_columns),
        set_count=len(tables.set_columns),
        nodes=constant(tables.nodes, tables.origin * tables.nodes.itemsize),
        trees=constant(tables.trees),
        tree_count=len(tables.trees),
        weights=constant(tables.weights) if width > 1 else 0,
        width=width,
        scratch=address(scratch),
        scratch_bytes=blocks.scratch_bytes,
        score_bytes=score_bytes,
        targets=forest.target_count,
        divisor=max(len(forest.roots), 1),
        base=constant(np.full(forest.target_count, routine.base, dtype)),
        label_values=0 if routine.labels is None else constant(routine.labels),
        labels=address(labels[0]) if labels else 0,
        scores=address(scores),
    )
    rule = ScoreRule.of(routine, scores.dtype)
    call = KernelCall(
        ForestTask(source.dtype, rule, panel, has_sets=len(tables.set_columns) > 0, has_one_weight=width == 1),
        blocks.tasks,
        arguments,
        [*step.reads(), *(each.buffer for each in constants)],
        step.writes(),
        kind=routine.name,
        sizes=(rows, len(forest.roots)),
        # The nodes are saved with the artifact, only to be named. Their attributes are larger than the tables.
        nodes=[replace(node, attributes={}) for node in step.nodes],
        operations=rows * cost,
        scratch={scratch.buffer: blocks.all_scratch_bytes},
    )
    return [call]


class _RowBlocks(NamedTuple):
    tasks: Integer
    rows: Integer
    scratch_bytes: Integer
    all_scratch_bytes: Integer


def _row_blocks(machine: Machine, rows: Integer, panel: int, cost: int, row_bytes: int) -> _RowBlocks:
    """A task takes whole panels, whose keys and scores fill at most a quarter of the cache."""
    most = min(_MAX_TASK_ROWS, machine.cache_bytes // 4 // row_bytes, 8 * machine.tuning.max_task_cycles // cost)
    tasks = maximum(minimum(task_count(machine, rows * cost), machine.threads), ceil(rows, max(most, panel)))
    tasks = round_up(tasks, minimum(tasks, machine.threads))
    block = round_up(maximum(ceil(rows, tasks), 1), panel)
    scratch_bytes = round_up(block * row_bytes + 2 * CACHE_LINE + panel * WORD, CACHE_LINE)
    return _RowBlocks(ceil(rows, block), block, scratch_bytes, scratch_bytes * machine.threads)


class ForestArguments(NamedTuple):
    source: Any
    source_row_bytes: Any
    #: The rows in all, and in each task.
    rows: Any
    row_block: Any
    #: The `ForestTables` and their lengths. `width` is the number of each leaf's weights.
    ordered_columns: Any
    ordered_count: Any
    set_columns: Any
    set_count: Any
    nodes: Any
    trees: Any
    tree_count: Any
    weights: Any
    width: Any
    #: Each thread's share of this memory holds a task's keys, and then `score_bytes` for each of its rows.
    scratch: Any
    scratch_bytes: Any
    score_bytes: Any
    #: What `ScoreRule` reads.
    targets: Any
    divisor: Any
    base: Any
    label_values: Any
    labels: Any
    scores: Any


@dataclass(frozen=True)
class ForestTask:
    source: DType
    rule: ScoreRule
    #: The rows in a panel. With 1, trees are interleaved.
    panel: int
    has_sets: bool
    has_one_weight: bool

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, task, thread, _) = module.function(name, TASK)
        arguments = ArgumentBuffer(buffer, frame, ForestArguments._fields)
        _, first, end = split_block(task, arguments["rows"], arguments["row_block"])
        block = _Block(self, arguments, arguments.address("scratch") + thread * arguments["scratch_bytes"])
        source, rows = arguments.address("source"), end - first
        for row in code.loop(0, rows):
            block.write_keys(source + (first + row) * arguments["source_row_bytes"], row)
        block.clear_scores()
        if self.panel == 1:
            block.vote_by_rows(rows)
        else:
            block.vote_by_panels(rows)
        for row in code.loop(0, rows):
            self.rule.write(arguments, block.scores_of(row), first + row)


class _Block:
    """Writes the code that takes a task's rows from features to combined votes.

    Any keys lead to some leaf, so the rows that fill up the last panel need no keys. A leaf's `column` makes a walk
    read a key that it ignores. That may lie among the scores, which follow the keys.
    """

    def __init__(self, task: ForestTask, arguments: ArgumentBuffer, scratch: IRValue) -> None:
        self.task, self.arguments, self.code, self.dtype = task, arguments, scratch.code, task.rule.dtype
        self.layout = node_type(self.dtype, task.has_sets)
        self.key, self.number = elements.STORED[key_type(self.dtype)], elements.STORED[self.dtype]
        self.nodes, self.trees = arguments.address("nodes"), arguments.address("trees")
        self.key_bytes = (arguments["ordered_count"] + arguments["set_count"]) * self.dtype.itemsize
        self.keys, self.scores = scratch, scratch + arguments["row_block"] * self.key_bytes
        self.score_bytes = arguments["score_bytes"]

    def scores_of(self, row: IRValue) -> IRValue:
        return self.scores + row * self.score_bytes

    def write_keys(self, features: IRValue, row: IRValue) -> None:
        code, arguments, size, panel = self.code, self.arguments, self.dtype.itemsize, self.task.panel
        into = self.keys + (row - row % panel) * self.key_bytes + row % panel * size
        columns, count = arguments.address("ordered_columns"), arguments["ordered_count"]
        for index in code.loop(0, count):
            column = columns + index * (2 * WORD)
            key = self._key(features, code.load(column), code.load(column + WORD).convert("trunc", self.key))
            code.store(into + index * (panel * size), key)
        if self.task.has_sets:
            columns = arguments.address("set_columns")
            for index in code.loop(0, arguments["set_count"]):
                column = columns + index * ((1 + SET_SIZE) * size)
                key = self._key(features, code.load(column, self.key).convert("sext", I64), self._highest_key)
                matches = code.load(column + size, self.key.times(SET_SIZE)).equals(key)
                bits = code.emit(I32, f"bitcast {matches} to i32").convert("zext", self.key)
                code.store(into + (count + index) * (panel * size), bits)

    def clear_scores(self) -> None:
        nothing = self.code.constant(float("nan") if self.task.rule.is_extreme else 0, self.number.times(VOTE_LANES))
        for offset in self.code.loop(
            0, self.arguments["row_block"] * self.score_bytes, VOTE_LANES * self.dtype.itemsize
        ):
            self.code.store(self.scores + offset, nothing)

    def vote_by_rows(self, rows: IRValue) -> None:
        code = self.code
        for first in code.loop(0, self.arguments["tree_count"], _WALKS):
            for row in code.loop(0, rows):
                roots = [self._tree(first + index)[0] for index in range(_WALKS)]
                for leaf in self._walk(roots, [self.keys + row * self.key_bytes] * _WALKS):
                    self._vote(leaf, self.scores_of(row))

    def vote_by_panels(self, rows: IRValue) -> None:
        code, panel, size = self.code, self.task.panel, self.dtype.itemsize
        leaves, lanes = code.allocate(I32.times(panel)), panel // _PANEL_VECTORS
        for tree in code.loop(0, self.arguments["tree_count"]):
            root, end = self._tree(tree)
            is_swept = (end > root) & (end - root <= _SWEPT_NODES_PER_LANE * lanes * self.layout.itemsize)
            for first in code.loop(0, rows, panel):
                keys = self.keys + first * self.key_bytes
                with code.when(is_swept):
                    for index, reached in enumerate(self._sweep(root, end, keys, lanes)):
                        code.store(leaves + index * lanes * 4, reached)
                with code.when(~is_swept):
                    for start in code.loop(0, panel, _WALKS):
                        own_keys = keys + start * size
                        ends = self._walk([root] * _WALKS, [own_keys + index * size for index in range(_WALKS)])
                        for index, leaf in enumerate(ends):
                            code.store(leaves + (start + index) * 4, leaf.convert("trunc", I32))
                for start in code.loop(0, panel, 4):
                    for index in range(4):
                        self._vote(self._offset(leaves + (start + index) * 4), self.scores_of(first + start + index))

    def _walk(self, roots: Sequence[IRValue], keys: Sequence[IRValue]) -> list[IRValue]:
        """The leaves that interleaved walks reach. Each has its root, and the address of its row's first key."""
        code = self.code
        walks = [code.variable(root) for root in roots]
        with code.repeat_while(lambda: reduce(operator.and_, (each.value for each in walks)) >= 0):
            for _ in range(2):
                for walk, row in zip(walks, keys, strict=True):
                    node = self.nodes + walk.value
                    goes_right = self._test(node, row, 1)
                    walk.value = self._offset(self._field(node, "left") + goes_right.convert("zext", I64) * 4)
        return [each.value for each in walks]

    def _sweep(self, root: IRValue, end: IRValue, keys: IRValue, lanes: int) -> list[IRValue]:
        """The leaves of a panel's rows, as vectors."""
        code = self.code
        positions = [code.variable(root.convert("trunc", I32).splat(lanes)) for _ in range(_PANEL_VECTORS)]
        for offset in code.loop(root, end, self.layout.itemsize):
            node, here = self.nodes + offset, offset.convert("trunc", I32).splat(lanes)
            left, right = (code.load(self._field(node, side), I32).splat(lanes) for side in ("left", "right"))
            tests = [
                self._test(node, keys + index * lanes * self.dtype.itemsize, lanes) for index in range(len(positions))
            ]
            for position, goes_right in zip(positions, tests, strict=True):
                position.value = code.select(
                    position.value.equals(here), code.select(goes_right, right, left), position.value
                )
        return [each.value for each in positions]

    def _test(self, node: IRValue, keys: IRValue, lanes: int) -> IRValue:
        code = self.code
        key = code.load(keys + self._offset(self._field(node, "column")), self.key.times(lanes))
        if self.task.has_sets:
            key &= code.load(self._field(node, "mask"), self.key)
        return key > code.load(self._field(node, "threshold"), self.key)

    def _vote(self, leaf: IRValue, scores: IRValue) -> None:
        code, node = self.code, self.nodes + leaf
        scores += self._offset(self._field(node, "column"))
        if self.task.has_one_weight:
            self._combine(scores, code.load(self._field(node, "threshold"), self.number))
            return
        weights = self.arguments.address("weights") + code.load(self._field(node, "threshold"), self.key)
        for offset in code.loop(0, self.arguments["width"] * self.dtype.itemsize, VOTE_LANES * self.dtype.itemsize):
            self._combine(scores + offset, code.load(weights + offset, self.number.times(VOTE_LANES)))

    def _combine(self, scores: IRValue, weights: IRValue) -> None:
        code, old = self.code, self.code.load(scores, weights.type)
        extreme = {"MIN": "minnum", "MAX": "maxnum"}.get(self.task.rule.aggregate)
        code.store(scores, code.intrinsic(extreme, old, weights) if extreme else old + weights)

    def _key(self, features: IRValue, feature: IRValue, for_nan: IRValue) -> IRValue:
        code, source = self.code, self.task.source
        x = code.load(features + feature * source.itemsize, elements.STORED[source])
        x = elements.cast(x, source, self.dtype)
        bits = x.convert("bitcast", self.key)
        sign = bits >> (self.key.bits - 1)
        return code.select(x.equals(x), (bits & self._highest_key ^ sign) - sign, for_nan)

    @property
    def _highest_key(self) -> IRValue:
        return self.code.constant(2 ** (self.key.bits - 1) - 1, self.key)

    def _tree(self, index: IRValue) -> tuple[IRValue, IRValue]:
        entry = self.trees + index * 8
        return self._offset(entry), self._offset(entry + 4)

    def _field(self, node: IRValue, name: str) -> IRValue:
        assert self.layout.fields is not None
        return node + self.layout.fields[name][1]

    def _offset(self, address: IRValue) -> IRValue:
        return self.code.load(address, I32).convert("sext", I64)
