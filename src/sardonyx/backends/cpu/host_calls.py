"""Running a node on NumPy between native commands, on views of the run's memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sardonyx.backends.reference.nodes import NodeRunner
from sardonyx.ir.constants import Constant
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.types import type_of
from sardonyx.ops.operator import Operator
from sardonyx.runtime.artifact import HostStep, Placement
from sardonyx.runtime.guards import key_of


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


class HostCall:
    """A `HostStep` for one table.

    The node runner checks the inputs' types and the results' sizes, which takes longer than a small node does. So once
    a run has passed, later ones on inputs of the same shapes and types call the operator directly.
    """

    def __init__(self, step: HostStep, operator: Operator, runner: NodeRunner, words: Array) -> None:
        self._node, self._operator, self._runner = step.node, operator, runner
        self._may_keep_inputs = step.may_keep_inputs
        self._inputs = [(name, PlacedArray.read(each, words)) for name, each in step.inputs.items()]
        self._outputs = {name: PlacedArray.read(each, words) for name, each in step.outputs.items()}
        is_simple = operator.has("reference") and not (operator.grows or step.node.subgraphs)
        self._reference: Callable[..., Any] | None = (
            np.errstate(all="ignore")(operator.reference) if is_simple else None
        )
        self._only_output = step.node.outputs[0] if len(step.node.outputs) == 1 else None
        self._checked: Any = None

    def run(self, arrays: Sequence[Array], values: dict[str, Any]) -> str | None:
        """Writes the results to memory or to `values`. Gives None, or how a result differs from its inferred type."""
        views = []
        for name, placed in self._inputs:
            view = values[name] = placed.among(arrays).copy() if self._may_keep_inputs else placed.among(arrays)
            view.setflags(write=False)
            views.append(view)
        for name, result in self._results(values):
            if (placed_result := self._outputs.get(name)) is None:
                values[name] = _without_aliasing(views, result) if isinstance(result, np.ndarray) else result
                continue
            into = placed_result.among(arrays)
            if not isinstance(result, np.ndarray) or result.shape != into.shape or result.dtype != into.dtype:
                return f"{self._node} gives {type_of(result)}, but its shape rule says {type_of(into)}"
            into[...] = result
        return None

    def _results(self, values: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        inputs = [*map(values.get, self._node.inputs)]
        key = key_of(inputs)
        if key == self._checked and self._reference and self._only_output:
            try:
                result = self._reference(*inputs)
            except Exception:  # The node runner repeats the call, and raises an error that names the node.
                self._checked = None
            else:
                result = result[0] if type(result) is tuple else result
                return ((self._only_output, np.asarray(result) if isinstance(result, np.generic) else result),)
        results = self._runner.run(self._operator, {name: values[name] for name in self._node.reads})
        self._checked = key
        return results.items()


def _without_aliasing(views: Iterable[Array], result: Array) -> Array:
    """`result`, copied if it aliases one of `views`, whose memory later steps may overwrite."""
    is_borrowed = result.base is not None and any(np.may_share_memory(result, view) for view in views)
    return result.copy() if is_borrowed else result
