"""The LSTM that `quantize_dynamic` writes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.types import TensorType
from sardonyx.ops.building import along, indices_along, total
from sardonyx.ops.composite import Sizes, bounded, rank_of
from sardonyx.ops.contrib.base import Contrib
from sardonyx.ops.contrib.dynamic import Quantized, integer_product, quantize_dynamically
from sardonyx.ops.recurrent.arithmetic import OnValues
from sardonyx.ops.recurrent.cells import LSTM
from sardonyx.ops.recurrent.layer import scan_steps, stack_directions
from sardonyx.ops.registry import register


@register
class DynamicQuantizeLSTM(Contrib):
    """An LSTM whose weights are quantized and transposed, with a scale for each direction or for each column.

    The input is quantized once, and the hidden state at every step. All rows of the batch share one range, so which
    rows and steps count towards it shows in the result. Those are the ones that count in ONNX Runtime on one thread.
    """

    input_names = (
        *("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"),
        *("W_scale", "W_zero_point", "R_scale", "R_zero_point"),
    )
    optional_inputs = input_names[3:8]
    integer_inputs = ("W", "R", "sequence_lens", "W_zero_point", "R_zero_point")
    output_names = ("Y", "Y_h", "Y_c")
    hidden_size: int | None = None
    direction: str | None = None
    input_forget: int | None = None
    clip: float | None = None
    activations: tuple[str, ...] | None = None
    activation_alpha: tuple[float, ...] | None = None
    activation_beta: tuple[float, ...] | None = None

    def validate(self) -> None:
        super().validate()
        self.layer = LSTM(
            replace(self.node, op_type="LSTM", domain="", version=NEWEST[""], inputs=self.node.inputs[:8])
        )

    def infer(self, x: TensorType, *inputs: Any) -> tuple[TensorType, ...]:
        sizes, directions, matrices = Sizes(self), len(self.layer.directions), []
        for name, weights in zip("WR", inputs, strict=False):
            sizes.match(name, weights, directions, f"rows of {name}", "columns")
            matrices.append(x.with_shape(sizes.shape(directions, "columns", f"rows of {name}")))
        for name, parameter in zip(self.input_names[8:], inputs[7:], strict=True):
            sizes.match(name, parameter, *((directions, "columns") if rank_of(parameter) == 2 else (directions,)))
        return self.layer.infer(x, *matrices, *inputs[2:7])

    def build(self, b: Builder, *inputs: Any) -> tuple[Value, ...]:
        x, w, r, bias, lengths, *initial, peepholes, w_scale, w_zero, r_scale, r_zero = inputs
        if lengths is not None:
            lengths = bounded(b, "sequence_lens", lengths, b.size(x, 0))
            x = b.Where(_times(b, x) < b.ReduceMax(lengths), x, 0.0)
        quantized, zeros = quantize_dynamically(b, x), b.Expand(b.like(0, x), [b.size(x, 1), b.size(r, 1)])
        results = []
        for way in range(len(self.layer.directions)):
            projection, recurrence = (
                Quantized(*(b.Gather(part, way) for part in parts))
                for parts in ((w, w_scale, w_zero), (r, r_scale, r_zero))
            )
            biases = None if bias is None else total(OnValues(b).split(b.Gather(bias, way), 2))
            projected = integer_product(b, quantized, projection, biases)
            states = [zeros if each is None else b.Gather(each, way) for each in initial]
            results.append(self.build_direction(b, way, projected, recurrence, peepholes, states, lengths))
        return stack_directions(b, results)

    def build_direction(
        self,
        b: Builder,
        way: int,
        projected: Value,
        recurrence: Quantized,
        peepholes: Value | None,
        states: list[Value],
        lengths: Value | None,
    ) -> list[Value]:
        """The outputs at every step, and then the final states."""
        arithmetic, backwards = OnValues(b), self.layer.directions[way]
        own_peepholes = None if peepholes is None else arithmetic.split(b.Gather(peepholes, way), 3)

        def step(now: Value, hidden: Value, memory: Value, is_live: Value | None = None) -> list[Value]:
            rows = quantize_dynamically(b, hidden if is_live is None else b.Where(is_live, hidden, 0.0))
            sums = now + integer_product(b, rows, recurrence)
            return self.layer.advance(arithmetic, self.layer.functions[way], own_peepholes, sums, memory)

        if lengths is None:
            return scan_steps(b, step, projected, states, None, backwards)

        def oriented(steps: Value) -> Value:
            """In either direction, all sequences take their first step together."""
            return b.ReverseSequence(steps, lengths) if backwards else steps

        # ONNX Runtime reads the hidden state back from Y, if there is one, where it is zero after a sequence's end.
        column = b.Unsqueeze(lengths, [1])
        is_live = [_times(b, projected) <= column] if self.wants(0) else []
        outputs, *finals = scan_steps(b, step, oriented(projected), states, column, False, is_live)
        return [oriented(outputs), *finals]


def _times(b: Builder, steps: Value) -> Value:
    return along(b, indices_along(b, steps, 0), 2)
