"""How a specialization's inputs and outputs pass between Python and native code, whatever their sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from sardonyx.ir.algebra import Expression, Symbol
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.types import TensorType
from sardonyx.runtime.artifact import Artifact, HostStep


class CallingConvention:
    """A run's *arrays* are the arena, the inputs, and the outputs that it allocates, in that order."""

    def __init__(
        self,
        artifact: Artifact,
        inputs: Sequence[str],
        outputs: Sequence[str],
        updates: Mapping[str, str],
        borrowed_outputs: bool,
    ) -> None:
        """`updates` maps outputs to the inputs that they overwrite. `borrowed_outputs` may be views of inputs."""
        self.outputs, self.borrowed_outputs = outputs, borrowed_outputs
        self.delivered = list(artifact.delivered.items())
        positions = {name: position for position, name in enumerate(inputs)}
        numbers = {name: outputs.index(name) for name in updates}
        #: Pairs of an output and the input that it overwrites, by position.
        self.updates = [(numbers[output], positions[name]) for output, name in updates.items()]
        #: Those that kernels do not write directly. Python copies them, all or none.
        self.copied_updates = [
            (output, position)
            for output, position in self.updates
            if artifact.delivered.get(outputs[output]) != 1 + position
        ]

        host_steps = [part for part in artifact.sequence if isinstance(part, HostStep)]
        read = {name for step in host_steps for name in step.node.reads if name not in step.inputs}
        read.update(outputs, artifact.rest.inputs if artifact.rest else (), artifact.measured.values())
        #: The inputs that Python passes on as they are, with their positions.
        self.python_inputs = [(name, position) for name, position in positions.items() if name in read]
        #: For each measured input of the graph after a break: its name, its source, and its symbols by position.
        self.measured = [
            (name, artifact.measured[name], _symbols(each))
            for name, each in (artifact.rest.types.items() if artifact.rest else ())
            if name in artifact.measured and isinstance(each, TensorType)
        ]
        are_distinct = len(set(outputs)) == len(outputs)
        own = {*artifact.delivered, *(name for step in host_steps for name in step.map_outputs)}
        own.update(each.name for each in artifact.bounded)
        #: Whether a result may share memory with an input, a weight or another result, and must then be copied.
        self.may_share_results = not borrowed_outputs and not (are_distinct and own.issuperset(outputs))
        #: Whether one native call does everything. If so, `pick_outputs` takes the outputs from the arrays.
        self.is_one_call = (
            len(artifact.sequence) == 1
            and len(artifact.readable) == len(inputs)
            and sorted(outputs) == sorted(artifact.delivered)
            and not (host_steps or artifact.rest or self.copied_updates)
        )
        self.pick_outputs = _picker([artifact.delivered[name] for name in outputs] if self.is_one_call else [])

        spans = [range(each.position + 1, each.position + 1 + each.rank) for each in artifact.allocations]
        self._shape_words = np.array([position for span in spans for position in span], np.intp)
        ends = np.cumsum([len(span) for span in spans]).tolist()
        self._allocations = [
            (slice(end - each.rank, end), each.dtype) for end, each in zip(ends, artifact.allocations, strict=True)
        ]

    def allocations(self, words: Array) -> list[tuple[list[int], DType]]:
        """The shape and type of each output array that a run allocates, given its table."""
        sizes = words[self._shape_words].tolist()
        return [(sizes[span], dtype) for span, dtype in self._allocations]


def _symbols(tensor: TensorType) -> list[tuple[int, str]]:
    atoms = (each.atom if isinstance(each, Expression) else None for each in tensor.elements())
    return [(position, atom.text) for position, atom in enumerate(atoms) if isinstance(atom, Symbol)]


def _picker(positions: Sequence[int]) -> Callable[[tuple[Array, ...]], Iterable[Array]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
