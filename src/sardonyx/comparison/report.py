"""What a comparison found."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sardonyx.comparison.case import Case
from sardonyx.comparison.difference import Difference
from sardonyx.comparison.judge import Finding
from sardonyx.comparison.layers import QuantizedLayer, percent
from sardonyx.errors import InputError
from sardonyx.formats.writing import to_json, write_values
from sardonyx.ir.graph import Node


@dataclass(frozen=True)
class Row:
    """One value as the two sides computed it. The first side counts as expected."""

    name: str
    type: str
    #: The node that computes the value; beside a quantized model, the main node of its layer in the float model.
    node: str
    op_type: str
    difference: Difference
    #: "agrees", or why not: the "fault" itself, "inherited" from it, "differs" apart from it, or "rounding".
    status: str
    #: On each side, how many elements are NaN or infinite.
    non_finite: tuple[int, int]
    #: The value of a quantized model that was compared with the float model's `name`.
    counterpart: str | None = None


@dataclass(frozen=True)
class Fault:
    """The smallest part of the model that disagrees when both sides get identical inputs."""

    nodes: Sequence[Node]
    #: The side that is wrong, if the referee could tell.
    engine: str | None
    #: The largest error of each side against the float64 run, if there was one.
    errors: tuple[float, float] | None
    finding: Finding
    #: The part's outputs on the side that is not known to be wrong.
    expected: Sequence[Any]

    @property
    def case(self) -> Case:
        """The part as a model of its own, with its feeds."""
        return self.finding.trial.cases[1]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the part as ONNX test data, ready for a bug report. Of two models, the first goes to first/."""
        folder = Path(folder)
        first, second = self.finding.trial.cases
        if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
            raise InputError(f"{str(folder)!r} exists and is not an empty folder")
        second.save(folder)
        if first is not second:
            first.save(folder / "first")
        write_values(folder / "test_data_set_0", dict(zip(second.graph.outputs, self.expected, strict=True)))


@dataclass(frozen=True)
class Report:
    #: The names of the two sides.
    engines: tuple[str, str]
    #: The outputs of the untouched model.
    outputs: Sequence[Row]
    #: Every computed value, in order, from a second run that exposes them all.
    values: Sequence[Row]
    fault: Fault | None
    notes: Sequence[str] = ()
    #: Of a float model and its quantized form, the layers that add an error, the most harmful first.
    layers: Sequence[QuantizedLayer] = ()

    @property
    def agree(self) -> bool:
        return self.fault is None

    @property
    def first_non_finite(self) -> Row | None:
        """The first value that holds a NaN or an infinity, on either side."""
        return next((row for row in (*self.values, *self.outputs) if any(row.non_finite)), None)

    def summary(self) -> list[str]:
        """The verdict and its reasons, a sentence each."""
        lines = [f"{self.engines[0]} and {self.engines[1]} {'agree' if self.agree else 'differ'}."]
        if self.layers:
            lines += _explain(self.layers[0])
        elif fault := self.fault:
            shown = ", ".join(map(str, fault.nodes[:5])) + " and more" * (len(fault.nodes) > 5)
            lines.append(f"At fault{' together' * (len(fault.nodes) > 1)}: {shown}.")
            lines.append(f"On identical inputs, {fault.finding}.")
            if fault.errors:
                errors = zip(self.engines, fault.errors, strict=True)
                lines.append(f"Error against float64: {', '.join(f'{name} {error:.3g}' for name, error in errors)}.")
            lines.append(f"{fault.engine} is wrong." if fault.engine else "Which side is wrong cannot be told.")
        elif any(row.difference.differs for row in self.outputs):
            lines.append("The outputs are out of tolerance, but no more than the model amplifies rounding.")
        if row := self.first_non_finite:
            sides = " and ".join(name for name, count in zip(self.engines, row.non_finite, strict=True) if count)
            lines.append(f"The first NaN or infinity is in {row.name!r} ({row.op_type}), on {sides}.")
        return [*lines, *self.notes]

    def to_json(self) -> dict[str, Any]:
        """The report as strict JSON holds it: NaN and infinity are strings."""
        fault = self.fault and {
            "nodes": _nodes_to_json(self.fault.nodes),
            "engine": self.fault.engine,
            "errors": self.fault.errors,
            "message": str(self.fault.finding),
        }
        document = {
            "engines": self.engines,
            "agree": self.agree,
            "summary": self.summary(),
            "fault": fault,
            "first_non_finite": self.first_non_finite and self.first_non_finite.name,
            "outputs": [asdict(row) for row in self.outputs],
            "values": [asdict(row) for row in self.values],
            "layers": [_layer_to_json(layer) for layer in self.layers],
        }
        return dict(to_json(document))

    def __str__(self) -> str:
        return "\n".join(self.summary())


def _explain(worst: QuantizedLayer) -> list[str]:
    if not worst.impact:
        return ["No layer's quantization moves the outputs by itself."]
    cause = "" if worst.range_error is None else f"; its range alone would cost {percent(worst.range_error)}"
    return [
        f"Quantization hurts most in {worst}: alone, it moves {worst.output!r} by {percent(worst.impact)}.",
        f"On identical inputs, its result is off by {percent(worst.error)}{cause}.",
    ]


def _layer_to_json(layer: QuantizedLayer) -> dict[str, Any]:
    fields = "name", "operators", "impact", "output", "impacts", "error", "range_error", "values"
    return {
        **{name: getattr(layer, name) for name in fields},
        "nodes": _nodes_to_json(layer.nodes),
        "quantized_nodes": _nodes_to_json(layer.quantized_nodes),
    }


def _nodes_to_json(nodes: Sequence[Node]) -> list[dict[str, Any]]:
    return [{"name": node.name, "op_type": node.op_type, "outputs": node.outputs} for node in nodes]
