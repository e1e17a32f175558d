"""The equations of one step, for each kind of recurrent layer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from sardonyx.ops.recurrent.arithmetic import Activation, Arithmetic
from sardonyx.ops.recurrent.layer import CellWeights, Layer, RecurrentCell
from sardonyx.ops.registry import register


@register
class RNN(Layer):
    gates = 1
    default_activations = ("Tanh",)

    def cell(self, arithmetic: Arithmetic, weights: CellWeights, activations: Sequence[Activation]) -> RecurrentCell:
        def step(projected: Any, hidden: Any) -> list[Any]:
            return [self.gate(arithmetic, activations[0], projected + hidden @ weights.recurrence)]

        return RecurrentCell(weights.input_bias + weights.recurrence_bias, step)


@register
class GRU(Layer):
    gates = 3
    default_activations = ("Sigmoid", "Tanh")
    linear_before_reset: int = 0

    def cell(self, arithmetic: Arithmetic, weights: CellWeights, activations: Sequence[Activation]) -> RecurrentCell:
        gate, propose = (partial(self.gate, arithmetic, each) for each in activations)
        if not self.linear_before_reset:
            *for_gates, for_candidate = arithmetic.split(weights.recurrence, 3)
            for_both = arithmetic.join(*for_gates)

        def step(projected: Any, hidden: Any) -> list[Any]:
            update, reset, candidate = arithmetic.split(projected, 3)
            if self.linear_before_reset:
                recalled = arithmetic.split(hidden @ weights.recurrence + weights.recurrence_bias, 3)
                memory = gate(reset + recalled[1]) * recalled[2]
            else:
                recalled = arithmetic.split(hidden @ for_both, 2)
                memory = (gate(reset + recalled[1]) * hidden) @ for_candidate
            keep = gate(update + recalled[0])
            return [(1 - keep) * propose(candidate + memory) + keep * hidden]

        bias = weights.input_bias
        return RecurrentCell(bias if self.linear_before_reset else bias + weights.recurrence_bias, step)


@register
class LSTM(Layer):
    """As in ONNX Runtime, `clip` bounds what goes into the four gates, and not the cell's state."""

    gates = 4
    states = 2
    default_activations = ("Sigmoid", "Tanh", "Tanh")
    input_forget: int

    def cell(self, arithmetic: Arithmetic, weights: CellWeights, activations: Sequence[Activation]) -> RecurrentCell:
        peepholes = None if weights.peepholes is None else arithmetic.split(weights.peepholes, 3)

        def step(projected: Any, hidden: Any, memory: Any) -> list[Any]:
            return self.advance(arithmetic, activations, peepholes, projected + hidden @ weights.recurrence, memory)

        return RecurrentCell(weights.input_bias + weights.recurrence_bias, step)

    def advance(
        self,
        arithmetic: Arithmetic,
        activations: Sequence[Activation],
        peepholes: Sequence[Any] | None,
        gate_inputs: Any,
        memory: Any,
    ) -> list[Any]:
        """The next hidden state and memory. `gate_inputs` has the input, output, forget and candidate gate's."""
        sums = arithmetic.split(gate_inputs, 4)

        def gate(at: int, seen: Any) -> Any:
            total = sums[at] if peepholes is None else sums[at] + peepholes[at] * seen
            return self.gate(arithmetic, activations[0], total)

        admit = gate(0, memory)
        retain = 1 - admit if self.input_forget else gate(2, memory)
        memory = retain * memory + admit * self.gate(arithmetic, activations[1], sums[3])
        return [gate(1, memory) * arithmetic.activate(activations[2], memory), memory]
