"""Running a node on NumPy between native commands, on views of the run's memory."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sardonyx.backends.reference.nodes import NodeRunner
from sardonyx.ir.constants import Constant
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.types import type_of
from sardonyx.ops.elementwise.cast import Cast
from sardonyx.ops.operator import Operator
from sardonyx.ops.tensor.shapes import Identity, Rearrangement
from sardonyx.runtime.artifact import HostStep, Placement
from sardonyx.runtime.guards import key_of

#: Keeping views keeps their arena alive, so that is done only up to this many bytes.
_SMALL_ARENA = 1 << 18
#: How many combinations of input shapes a step remembers. A text has any number of tokens.
_MAX_KEYS = 1024


class PlacedArray(NamedTuple):
    """A `Placement` with its offset, shape and strides read from a table."""

    shape: tuple[int, ...]
    dtype: DType
    memory: int | Array
    offset: int
    strides: tuple[int, ...]

    @staticmethod
    def read(placement: Placement, words: Array) -> PlacedArray:
        dtype, rank, position, where = placement
        offset, *numbers = words[position : position + 1 + 2 * rank].tolist()
        shape, strides = tuple(numbers[:rank]), tuple(numbers[rank:])
        if 0 in shape:
            return PlacedArray(shape, dtype, np.empty(0, np.uint8), 0, (0,) * rank)
        memory = words if where is None else where
        memory = np.asarray(memory.evaluate(), order="C") if isinstance(memory, Constant) else memory
        return PlacedArray(shape, dtype, memory, offset, strides)

    def among(self, arrays: Sequence[Array]) -> Array:
        """The array, given those of a run."""
        shape, dtype, memory, offset, strides = self
        return np.ndarray(shape, dtype, arrays[memory] if isinstance(memory, int) else memory, offset, strides)


class _Views(NamedTuple):
    """A step's inputs and outputs in one run's memory, by name."""

    arena: Array | None
    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]


class HostCall:
    """A `HostStep` for one table.

    The node runner checks the inputs' types and the results' sizes, which takes longer than a small node does. So once
    a run has passed, later ones on inputs of the same shapes and types call the operator directly.
    """

    def __init__(
        self, step: HostStep, operator: Operator, runner: NodeRunner, words: Array, constants: Container[str]
    ) -> None:
        self._step, self._operator, self._runner, self._constants = step, operator, runner, constants
        self._names, self._first_output = step.node.inputs, step.node.outputs[0]
        self._inputs, self._outputs = (
            {name: PlacedArray.read(each, words) for name, each in side.items()} for side in (step.inputs, step.outputs)
        )
        self._varies = any(name not in step.inputs and name not in constants for name in step.node.reads)
        #: Whether the node has been seen to pass its input on. Converters put such nodes after string labels.
        self._is_alias = False
        self._views = _Views(None, {}, {})
        #: What to call, by the shapes and types of inputs that have passed.
        self._direct: dict[Any, Callable[..., Any]] = {}

    def run(self, arrays: Sequence[Array], values: dict[str, Any]) -> str | None:
        """Writes the results to memory or to `values`. Gives None, or how a result differs from its inferred type."""
        if self._is_alias:
            values[self._first_output] = values[self._names[0]]
            return None
        arena, views, outputs = self._views
        if arena is not arrays[0]:
            _, views, outputs = self._views_among(arrays)
        values |= views
        inputs = [*map(values.get, self._names)]
        key = key_of(inputs) if self._varies else None
        try:
            result = self._direct[key](*inputs)
        except Exception:  # Either the key is new, or the node runner raises an error that names the node.
            return self._run_checked(views, outputs, values, key)
        if type(result) is not np.ndarray:
            result = result[0] if type(result) is tuple else result
            result = np.asarray(result) if isinstance(result, np.generic) else result
        if not outputs:
            is_exposed = views and isinstance(result, np.ndarray)
            values[self._first_output] = _without_aliasing(views.values(), result) if is_exposed else result
            return None
        return self._write(result, outputs[self._first_output])

    def _views_among(self, arrays: Sequence[Array]) -> _Views:
        """Views of a small arena are kept, since the next run nearly always has the same one."""
        copies = self._step.may_keep_inputs and len(self._step.map_outputs) < len(self._step.node.outputs)
        inputs = {
            name: each.among(arrays).copy() if copies else each.among(arrays) for name, each in self._inputs.items()
        }
        for view in inputs.values():
            view.setflags(write=False)
        views = _Views(arrays[0], inputs, {name: each.among(arrays) for name, each in self._outputs.items()})
        placed = (*self._inputs.values(), *self._outputs.values())
        in_other_arrays = any(isinstance(each.memory, int) and each.memory > 0 for each in placed)
        if len(arrays[0]) <= _SMALL_ARENA and not (copies or in_other_arrays):
            self._views = views
        return views

    def _run_checked(
        self, views: Mapping[str, Array], outputs: Mapping[str, Array], values: dict[str, Any], key: Any
    ) -> str | None:
        reads = {name: values[name] for name in self._step.node.reads}
        results = self._runner.run(self._operator, reads)
        first = results.get(self._first_output)
        if type(self._operator) in (Identity, Cast) and not (views or outputs):
            self._is_alias = first is reads[self._names[0]]
        if len(self._direct) < _MAX_KEYS and (direct := self._direct_call(reads.values(), first)):
            self._direct[key] = direct
        for name, result in results.items():
            if (into := outputs.get(name)) is None:
                values[name] = _without_aliasing(views.values(), result) if isinstance(result, np.ndarray) else result
            elif mismatch := self._write(result, into):
                return mismatch
        return None

    def _write(self, result: Any, into: Array) -> str | None:
        if not isinstance(result, np.ndarray) or result.shape != into.shape or result.dtype != into.dtype:
            return f"{self._step.node} gives {type_of(result)}, but its shape rule says {type_of(into)}"
        into[...] = result
        return None

    def _direct_call(self, inputs: Iterable[Any], result: Any) -> Callable[..., Any] | None:
        """The quickest way to the node's one output, for values like the `inputs` that have just given `result`."""
        operator, node = self._operator, self._step.node
        if len(node.outputs) > 1 or node.subgraphs or not operator.has("reference"):
            return None
        if operator.grows and not self._outputs:  # Each run must check the size of its result.
            return None
        if isinstance(operator, Rearrangement) and all(name in self._constants for name in node.reads[1:]):
            shape = result.shape
            return lambda data, *_: data.reshape(shape)
        reference: Callable[..., Any] = operator.reference
        # Silencing NumPy's warnings takes as long as a lookup does, and operators on strings and maps raise none.
        has_objects = any(isinstance(each, np.ndarray) and each.dtype.hasobject for each in (*inputs, result))
        if has_objects or self._step.map_outputs:
            return reference
        return np.errstate(all="ignore")(reference)


def _without_aliasing(views: Iterable[Array], result: Array) -> Array:
    """`result`, copied if it aliases one of `views`, whose memory later steps may overwrite."""
    is_borrowed = result.base is not None and any(np.may_share_memory(result, view) for view in views)
    return result.copy() if is_borrowed else result
