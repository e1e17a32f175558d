"""The kernels of NonMaxSuppression: one that suppresses within each class of each image, and one that collects.

Candidates are sorted only as far as they are needed. Each is compared with the boxes kept so far, a vector at a time.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.arguments import TASK, WORD, ArgumentBuffer, Status, end_run, should_stop
from sardonyx.backends.cpu.codegen.builder import BIT, CACHE_LINE, FLOAT, I32, I64, Code, IRValue, Module, Type
from sardonyx.backends.cpu.codegen.ordering import Elements, float_key, in_order, set_lanes
from sardonyx.backends.cpu.codegen.tasks import split_block
from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.schedule.blocking import loop_blocks
from sardonyx.backends.cpu.schedule.calls import KernelCall, address, scratch_memory
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.ir import dims
from sardonyx.ir.dtypes import INT32, INT64
from sardonyx.ir.routines.selections import BoxSuppression

_FLOAT_BYTES, _INFINITY_BITS = 4, 0x7F800000
#: The cost of one box, in vector operations.
_BOX_COST = 8
#: Candidates between two looks at the clock, less one.
_POLL_MASK = 255


class _Box(NamedTuple):
    """One box, a vector of boxes, or an array for each field."""

    top: Any
    left: Any
    bottom: Any
    right: Any
    area: Any


@schedule_routine.register
def _schedule(routine: BoxSuppression, step: RoutineStep, context: Context) -> list[KernelCall]:
    (boxes, scores, *limits), (selected, count) = step.inputs, filter(None, step.outputs)
    assert boxes is not None and scores is not None
    images, classes, length = scores.shape
    kept, kept_counts = Tensor.fresh(INT32, scores.shape), Tensor.fresh(INT64, (images, classes))
    blocks = context.blocks(loop_blocks, images * classes, 1, (length + 1) * _BOX_COST, 0, 0)
    # Padded to a multiple of cache lines, with room for a vector after the last box.
    scratch, padded = scratch_memory(), (dims.ceil_divide(length, CACHE_LINE) + 1) * CACHE_LINE
    scratch_bytes = padded * (2 * WORD + len(_Box._fields) * _FLOAT_BYTES)
    most, iou_threshold, score_threshold = (address(each) if each else 0 for each in limits)
    arguments = SuppressionArguments(
        boxes=address(boxes),
        box_strides=tuple(stride * _FLOAT_BYTES for stride in boxes.strides),
        scores=address(scores),
        score_strides=tuple(stride * _FLOAT_BYTES for stride in scores.strides),
        most=most,
        iou_threshold=iou_threshold,
        score_threshold=score_threshold,
        rows=images * classes,
        row_block=blocks.rows,
        classes=classes,
        length=length,
        scratch=address(scratch),
        scratch_bytes=scratch_bytes,
        padded=padded,
        kept=address(kept),
        kept_counts=address(kept_counts),
        selected=address(selected),
        capacity=selected.shape[0],
        count=address(count),
    )
    between, memory = [kept.buffer, kept_counts.buffer], {scratch.buffer: scratch_bytes * context.machine.threads}
    task, reads, nodes = SuppressionTask(routine.is_centered), step.reads(), step.nodes
    return [
        KernelCall(task, blocks.tasks, arguments, reads, between, routine.name, scores.shape, nodes, scratch=memory),
        KernelCall(CollectionTask(), 1, arguments, [*reads, *between], step.writes(), "collect", (), nodes),
    ]


class SuppressionArguments(NamedTuple):
    #: Addresses, and strides in bytes. The scores of a class are contiguous.
    boxes: Any
    box_strides: Any
    scores: Any
    score_strides: Any
    #: The addresses of the optional inputs, or 0.
    most: Any
    iou_threshold: Any
    score_threshold: Any
    #: A row is one class of one image. These are the rows in all, in each task and in each image, and a row's boxes.
    rows: Any
    row_block: Any
    classes: Any
    length: Any
    #: Each thread has arrays of `padded` elements: the candidates, the sort's stack, and each field of the kept boxes.
    scratch: Any
    scratch_bytes: Any
    padded: Any
    #: For each row, the numbers of the boxes that it keeps, as `length` int32s, and how many those are.
    kept: Any
    kept_counts: Any
    selected: Any
    capacity: Any
    count: Any


@dataclass(frozen=True)
class SuppressionTask:
    is_centered: bool

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, task, thread, _) = module.function(name, TASK)
        arguments = ArgumentBuffer(buffer, frame, SuppressionArguments._fields)
        most, tolerated = _optional(arguments, "most", I64), _optional(arguments, "iou_threshold", FLOAT)
        padded, candidates = (
            arguments["padded"],
            Elements(arguments.address("scratch") + thread * arguments["scratch_bytes"]),
        )
        stack, fields = Elements(candidates.at(padded)), Elements(candidates.at(2 * padded), FLOAT)
        kept_boxes = _Box(*(Elements(fields.at(padded * each), FLOAT) for each in range(len(_Box._fields))))
        box_strides, score_strides = arguments.nested("box_strides"), arguments.nested("score_strides")
        for row in code.loop(*split_block(task, arguments["rows"], arguments["row_block"])[1:]):
            image, label = row // arguments["classes"], row % arguments["classes"]
            scores = Elements(arguments.address("scores") + image * score_strides[0] + label * score_strides[1], FLOAT)
            boxes = arguments.address("boxes") + image * box_strides[0]
            kept = Elements(Elements(arguments.address("kept"), I32).at(row * arguments["length"]), I32)
            count, tried = code.variable(0), code.variable(0)
            total = _list_candidates(arguments, scores, candidates)
            for entry in in_order(candidates, total, stack, IRValue.__lt__, lambda: count.value < most):  # noqa: B023
                box = self._box(boxes + (entry & 0xFFFFFFFF) * box_strides[1], box_strides[2])
                with code.when(~_is_suppressed(box, kept_boxes, count.value, tolerated)):
                    for field, value in zip(kept_boxes, box, strict=True):
                        field[count.value] = value
                    kept[count.value] = entry.convert("trunc", I32)
                    count.value += 1
                tried.value += 1
                with code.when((tried.value & _POLL_MASK).equals(0)), code.when(should_stop(frame)):
                    code.ret()
            Elements(arguments.address("kept_counts"))[row] = count.value

    def _box(self, start: IRValue, stride: IRValue) -> _Box:
        """A NaN among its numbers makes its area NaN, and then it neither suppresses nor is suppressed."""
        code = start.code
        a, b, c, d = (code.load(start + stride * each, FLOAT) for each in range(4))
        if self.is_centered:
            top, left, bottom, right = a - c * 0.5, b - d * 0.5, a + c * 0.5, b + d * 0.5
        else:
            top, left, bottom, right = code.minimum(a, c), code.minimum(b, d), code.maximum(c, a), code.maximum(d, b)
        return _Box(top, left, bottom, right, (bottom - top) * (right - left))


def _list_candidates(arguments: ArgumentBuffer, scores: Elements, candidates: Elements) -> IRValue:
    """Lists the boxes above the score threshold, as words that are less for a higher score, and then a lower number."""
    code, length = scores.start.code, arguments["length"]
    takes_all, threshold = arguments["score_threshold"].equals(0), _optional(arguments, "score_threshold", FLOAT)
    count, lanes = code.variable(0), 2 * code.target.lanes
    for start in code.loop(0, length, lanes):
        exists = code.first_lanes(length - start, lanes)
        for lane in set_lanes(
            exists & ((code.load(scores.at(start), FLOAT.times(lanes), exists) > threshold) | takes_all)
        ):
            key = float_key(scores[start + lane].convert("bitcast", I32), _INFINITY_BITS, -(2**31))
            candidates[count.value] = (~key).convert("sext", I64) << 32 | (start + lane)
            count.value += 1
    return count.value


def _is_suppressed(box: _Box, kept: _Box, count: IRValue, tolerated: IRValue) -> IRValue:
    """Whether the intersection over union with any of the first `count` boxes of `kept` is more than is tolerated."""
    code, lanes = count.code, count.code.target.lanes
    start, is_struck = code.variable(0), code.variable(code.constant(0, BIT))
    box = _Box(*(each.splat(lanes) for each in box))
    with code.repeat_while(lambda: (start.value < count) & ~is_struck.value):
        exists = code.first_lanes(count - start.value, lanes)
        other = _Box(*(code.load(each.at(start.value), FLOAT.times(lanes)) for each in kept))
        shared = _overlap(code, box.top, box.bottom, other.top, other.bottom) * _overlap(
            code, box.left, box.right, other.left, other.right
        )
        is_struck.value = code.any(exists & (shared / (box.area + other.area - shared) > tolerated))
        start.value += lanes
    return is_struck.value


def _overlap(code: Code, low: IRValue, high: IRValue, other_low: IRValue, other_high: IRValue) -> IRValue:
    return code.maximum(code.minimum(high, other_high) - code.maximum(low, other_low), 0.0)


@dataclass(frozen=True)
class CollectionTask:
    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, *_) = module.function(name, TASK)
        arguments = ArgumentBuffer(buffer, frame, SuppressionArguments._fields)
        tolerated = _optional(arguments, "iou_threshold", FLOAT)
        with code.when(~((tolerated >= 0.0) & (tolerated <= 1.0))):
            end_run(frame, Status.VALUE_OUT_OF_RANGE)
            code.ret()
        kept, selected = Elements(arguments.address("kept"), I32), Elements(arguments.address("selected"))
        count = code.variable(0)
        for row in code.loop(0, arguments["rows"]):
            image, label = row // arguments["classes"], row % arguments["classes"]
            in_row = Elements(arguments.address("kept_counts"))[row]
            with code.when(count.value + in_row > arguments["capacity"]):
                end_run(frame, Status.CAPACITY_EXCEEDED)
                code.ret()
            for index in code.loop(0, in_row):
                box = kept[row * arguments["length"] + index].convert("sext", I64)
                for column, value in enumerate((image, label, box)):
                    selected[count.value * 3 + column] = value
                count.value += 1
        code.store(arguments.address("count"), count.value)


def _optional(arguments: ArgumentBuffer, field: str, of: Type) -> IRValue:
    """The one element of an optional input, or 0."""
    code = arguments.start.code
    value = code.variable(code.constant(0, of))
    with code.when(arguments[field].differs(0)):
        value.value = code.load(arguments.address(field), of)
    return value.value
