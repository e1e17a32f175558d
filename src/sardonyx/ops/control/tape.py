"""The states that a Loop went through, which its gradient needs in reverse order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import INT64
from sardonyx.ir.types import SequenceType, TensorType, ValueType, either
from sardonyx.ops.control.backward import split, write_body

if TYPE_CHECKING:
    from sardonyx.ops.control.loop import Loop


class LoopTape:
    """A second run of a loop, which records its state before each iteration.

    A tensor is stacked or, if its shape changes, kept in a sequence. ONNX has no sequence of sequences, so
    to restore a sequence the loop is replayed up to that iteration. Few rules read one, and dead nodes are pruned.
    """

    def __init__(self, loop: Loop, b: Builder, controls: Sequence[Value | None]) -> None:
        self._loop, self._b = loop, b
        self._initial = [b.value(name) for name in loop.node.inputs[2:]]
        self._final_types = [b.value(name).type for name in loop.node.outputs]
        self.types = [self.covering_type(index) for index in range(len(self._initial))]
        tensors = [index for index, each in enumerate(self.types) if isinstance(each, TensorType)]
        self._stacked = [index for index in tensors if self._keeps_its_shape(index)]
        self._listed = [index for index in tensors if index not in self._stacked]
        lists = [b.SequenceEmpty(dtype=dtypes.to_code(self._initial[index].dtype)) for index in self._listed]

        def trip(iteration: Value, _: Value, *given: Value) -> list[Value]:
            state, (trips,), kept = split(given, len(self.types), 1)
            goes_on, *results = self.run_body(iteration, state)
            kept = [b.SequenceInsert(each, state[index]) for each, index in zip(kept, self._listed, strict=True)]
            return [goes_on, *results[: len(state)], trips + 1, *kept, *(state[index] for index in self._stacked)]

        list_types = [SequenceType(self.covering_type(index)) for index in self._listed]
        body = write_body(b, loop.body_types([*self.types, TensorType(INT64, ()), *list_types]), trip)
        results = b.multi("Loop", *controls, *self._initial, 0, *lists, outputs=len(body.outputs) - 1, body=body)
        self.final, (self.trips,), kept = split(results, len(self.types), 1)
        self._kept = dict(zip((*self._listed, *self._stacked), kept, strict=True))

    def covering_type(self, index: int) -> ValueType:
        """A type that holds for a carried value in every iteration."""
        return either([self._initial[index].type, self._final_types[index]], str(self._loop.node))

    def run_body(self, iteration: Value, state: Sequence[Value]) -> list[Value]:
        b, loop = self._b, self._loop
        true = b.constant(np.full(loop.control_shape(1), True))
        return b.inline(loop.body, [b.Reshape(iteration, list(loop.control_shape(0))), true, *state])

    def state_before(self, iteration: Value) -> list[Value]:
        b, count = self._b, len(self.types)
        state = self._initial.copy()
        if len(self._kept) < count:

            def replay(earlier: Value, _: Value, *given: Value) -> list[Value]:
                return self.run_body(earlier, given)[: count + 1]

            body = write_body(b, self._loop.body_types(self.types), replay)
            state = b.multi("Loop", iteration, np.array(True), *state, outputs=count, body=body)
        for index, kept in self._kept.items():
            state[index] = (b.Gather if index in self._stacked else b.SequenceAt)(kept, iteration)
        return [b.declare(self.covering_type(index), each.name) for index, each in enumerate(state)]

    def _keeps_its_shape(self, index: int) -> bool:
        initial = self._initial[index].tensor
        return initial.shape is not None and self.types[index] == initial
