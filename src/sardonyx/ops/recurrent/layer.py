"""What RNN, GRU and LSTM share: directions, layouts, sequence lengths and the loop over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sardonyx.errors import ModelError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.building import along, indices_along
from sardonyx.ops.checks import require_positive
from sardonyx.ops.composite import Composite, Sizes, bounded, check_counts
from sardonyx.ops.recurrent.arithmetic import Activation, Arithmetic, OnArrays, OnValues, read_activations

#: For each direction of a layer, whether it runs backwards.
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class CellWeights(NamedTuple):
    """The weights of one direction, as arrays or as graph values."""

    #: R, transposed.
    recurrence: Any
    input_bias: Any
    recurrence_bias: Any
    peepholes: Any


class RecurrentCell(NamedTuple):
    #: What is added to the projected input, for all steps at once.
    bias: Any
    #: `step(projected input, *states)` gives the next states, the hidden one first.
    step: Callable[..., Sequence[Any]]


class Layer(Composite):
    """A subclass gives the equations of its cell. The input is projected for all steps in one matrix product.

    A sequence's states stop changing after its length, and its outputs there are zero. As in ONNX Runtime, the final
    states of a sequence whose given length is 0 are zero too.
    """

    since = 7
    gates: ClassVar[int]
    states: ClassVar[int] = 1
    default_activations: ClassVar[tuple[str, ...]]
    hidden_size: int | None
    direction: str
    layout: int = 0
    clip: float | None
    activations: tuple[str, ...] | None
    activation_alpha: tuple[float, ...] | None
    activation_beta: tuple[float, ...] | None

    def cell(self, arithmetic: Arithmetic, weights: CellWeights, activations: Sequence[Activation]) -> RecurrentCell:
        raise NotImplementedError

    def gate(self, arithmetic: Arithmetic, activation: Activation, x: Any) -> Any:
        return arithmetic.activate(activation, x if self.clip is None else arithmetic.clip(x, self.clip))

    def validate(self) -> None:
        self.directions = _DIRECTIONS[self.choice("direction", _DIRECTIONS)]
        self.choice("layout", ("0", "1"))
        require_positive(self, "hidden_size", "clip")
        count = len(self.default_activations)
        names = self.activations or self.default_activations * len(self.directions)
        # RNN's schema has a default for two directions, which files repeat for one.
        if len(names) not in (count * len(self.directions), 2 * count):
            raise ModelError(f"a {self.direction} layer takes {count} activations each way, but has {list(names)}")
        functions = read_activations(names, self.activation_alpha or (), self.activation_beta or ())
        #: The activations of each direction.
        self.functions = functions[:count], functions[count:]

    def upgrade(self, b: Builder, *inputs: Value | None) -> tuple[Value, ...]:
        attributes = dict(self.attributes)
        del attributes["output_sequence"]  # It only said whether Y may be left out.
        return tuple(b.multi(self.op_type, *inputs, outputs=len(self.node.outputs), **attributes))

    def infer(self, *inputs: Any) -> tuple[TensorType, ...]:
        x, projection, recurrence, bias, lengths, *initial, peepholes = self._all_inputs(inputs)
        sizes, directions = Sizes(self), len(self.directions)
        if self.hidden_size is not None:
            sizes["hidden size"] = self.hidden_size
        sizes.match("X", x, *(("batch", "sequence") if self.layout else ("sequence", "batch")), "input size")
        sizes.match("R", recurrence, directions, "gates * hidden size", "hidden size")
        hidden = sizes["hidden size"]
        sizes["gates * hidden size"] = self.gates * hidden
        sizes.match("W", projection, directions, self.gates * hidden, "input size")
        sizes.match("B", bias, directions, 2 * self.gates * hidden)
        sizes.match("sequence_lens", lengths, "batch")
        sizes.match("P", peepholes, directions, 3 * hidden)
        state = ("batch", directions, hidden) if self.layout else (directions, "batch", hidden)
        for name, tensor in zip(("initial_h", "initial_c"), initial, strict=False):
            sizes.match(name, tensor, *state)
        every_step = ("batch", "sequence", directions, hidden) if self.layout else ("sequence", *state)
        return x.with_shape(sizes.shape(*every_step)), *[x.with_shape(sizes.shape(*state))] * self.states

    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        self.infer(*(None if each is None else TensorType(each.dtype, each.shape) for each in inputs))
        widened = [None if each is None else dtypes.widen(each) for each in inputs]
        x, projection, recurrence, bias, lengths, *initial, peepholes = self._all_inputs(widened)
        if self.layout:
            x, *initial = (None if each is None else each.swapaxes(0, 1) for each in (x, *initial))
        (steps, batch, width), hidden = x.shape, recurrence.shape[2]
        if lengths is not None:
            check_counts("sequence_lens", lengths, steps)
        outputs = np.zeros((steps, len(self.directions), batch, hidden), x.dtype)
        finals = np.zeros((self.states, *outputs.shape[1:]), x.dtype)
        for way, backwards in enumerate(self.directions):
            biases = np.zeros((2, self.gates * hidden), x.dtype) if bias is None else bias[way].reshape(2, -1)
            weights = CellWeights(
                recurrence[way].T, biases[0], biases[1], None if peepholes is None else peepholes[way]
            )
            cell = self.cell(OnArrays(), weights, self.functions[way])
            projected = x.reshape(steps * batch, width) @ projection[way].T + cell.bias
            states: Sequence[Array] = [finals[0, way] if each is None else each[way] for each in initial]
            for time in range(steps)[:: -1 if backwards else 1]:
                advanced = cell.step(projected[time * batch : (time + 1) * batch], *states)
                if lengths is None:
                    states, outputs[time, way] = advanced, advanced[0]
                else:
                    active = (time < lengths)[:, None]
                    states = [np.where(active, new, old) for new, old in zip(advanced, states, strict=True)]
                    outputs[time, way] = np.where(active, advanced[0], 0)
            finals[:, way] = states if lengths is None else np.where((lengths > 0)[:, None], states, 0)
        if self.layout:
            outputs, finals = outputs.transpose(2, 0, 1, 3), finals.swapaxes(1, 2)
        return tuple(each.astype(inputs[0].dtype, copy=False) for each in (outputs, *finals))

    def build(self, b: Builder, *inputs: Value | None) -> tuple[Value, ...]:
        x, projection, recurrence, bias, lengths, *initial, peepholes = self._all_inputs(inputs)
        if self.layout:
            x = b.Transpose(x, perm=[1, 0, 2])
        zeros = b.Expand(b.like(0, x), [b.size(x, 1), b.size(recurrence, 2)])
        if bias is None:
            bias = b.Expand(b.like(0, x), [len(self.directions), b.size(recurrence, 1) * 2])
        if lengths is not None:
            lengths = b.Unsqueeze(bounded(b, "sequence_lens", lengths, b.size(x, 0)), [1])
        arithmetic, results = OnValues(b), []
        for way, backwards in enumerate(self.directions):
            input_bias, recurrence_bias = arithmetic.split(b.Gather(bias, way), 2)
            own_peepholes = None if peepholes is None else b.Gather(peepholes, way)
            weights = CellWeights(b.Transpose(b.Gather(recurrence, way)), input_bias, recurrence_bias, own_peepholes)
            cell = self.cell(arithmetic, weights, self.functions[way])
            projected = x @ b.Transpose(b.Gather(projection, way)) + cell.bias
            states = [zeros if each is None else b.Gather(each, way, axis=self.layout) for each in initial]
            results.append(scan_steps(b, cell.step, projected, states, lengths, backwards))
        outputs, *finals = stack_directions(b, results)
        if self.layout:
            return b.Transpose(outputs, perm=[2, 0, 1, 3]), *(b.Transpose(each, perm=[1, 0, 2]) for each in finals)
        return outputs, *finals

    def _all_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        """X, W, R, B, the lengths, one initial value for each state, and the peepholes; None where absent."""
        return [*inputs, *[None] * (6 + self.states - len(inputs))]


def stack_directions(b: Builder, results: Sequence[Sequence[Value]]) -> tuple[Value, ...]:
    """The results of all directions, whose axis comes second in Y and first in the final states."""
    return tuple(b.Concat(*(b.Unsqueeze(each, [-3]) for each in ways), axis=-3) for ways in zip(*results, strict=True))


def scan_steps(
    b: Builder,
    advance: Callable[..., Sequence[Value]],
    projected: Value,
    initial: list[Value],
    lengths: Value | None,
    backwards: bool,
    extras: Sequence[Value] = (),
) -> list[Value]:
    """One direction's outputs at every step, and then its final states.

    `advance` gets a step of `projected`, the states, and a step of each of `extras`.
    """
    sequences = [projected, *extras]
    if lengths is not None:
        sequences.append(along(b, indices_along(b, projected, 0), 2) < lengths)

    def step(*values: Value) -> list[Value]:
        states, (now, *others) = values[: len(initial)], values[len(initial) :]
        advanced = advance(now, *states, *others[: len(extras)])
        if lengths is not None:
            advanced = [b.Where(others[-1], new, old) for new, old in zip(advanced, states, strict=True)]
        return [*advanced, advanced[0]]

    types = [*(each.tensor.plain() for each in initial), *(each.tensor.with_shape(each.dims[1:]) for each in sequences)]
    *finals, outputs = b.multi(
        "Scan",
        *initial,
        *sequences,
        outputs=len(initial) + 1,
        body=b.subgraph(types, step),
        num_scan_inputs=len(sequences),
        scan_input_directions=[backwards] * len(sequences),
        scan_output_directions=[backwards],
    )
    if lengths is None:
        return [outputs, *finals]
    return [b.Where(sequences[-1], outputs, 0.0), *(b.Where(lengths > 0, each, 0.0) for each in finals)]
