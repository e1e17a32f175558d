"""Joins a model to a device."""

from __future__ import annotations

import pickle
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from sardonyx.backends import open_device
from sardonyx.backends.protocol import Executable, StepReport
from sardonyx.backends.tracing import Tracer
from sardonyx.bounded import BoundedDict
from sardonyx.compiler.options import Options, Precision
from sardonyx.errors import InputError, ModelError, ShapeError
from sardonyx.formats.feeds import conform, is_static, placeholder
from sardonyx.formats.load import Source, check_attributes, check_names
from sardonyx.formats.tables.frames import is_frame
from sardonyx.formats.tables.inputs import TableInputs
from sardonyx.host import collection_paused
from sardonyx.ir.builder import as_attribute
from sardonyx.ir.constants import Initializers
from sardonyx.ir.dtypes import STRING
from sardonyx.ir.graph import Graph
from sardonyx.ir.rename import resolve_links
from sardonyx.ir.types import UNKNOWN, OptionalType, SequenceType, TensorType, ValueType
from sardonyx.limits import Limits, exhausted, time_limit
from sardonyx.ops.operator import Operator
from sardonyx.shapes.interface import ValueInfo, describe_inputs, describe_outputs
from sardonyx.transforms.autodiff.loading import load_checked
from sardonyx.transforms.inference import Inference
from sardonyx.transforms.pruning import prune

_MOST_REQUESTS = 256
_ONLY_STR = frozenset((str,))


class Evaluator:
    """Runs a model.

    Args:
        model: a path (binary or ONNX text), bytes, or a `ModelProto`, `GraphProto`, `FunctionProto` or
            `NodeProto`.
        device: "cpu", which compiles, or "reference", which is plain NumPy.
        threads: how many threads "cpu" may use; by default, as many as the process has cores.
        opsets: opset versions by domain, for a graph or a node, which has none of its own.
        functions: `FunctionProto`s that the model may call, besides its own.
        new_ops: subclasses of `Operator`. They take the place of built-ins of the same name.
        verbose: 1 runs the nodes one by one and prints each; 2 also prints their results.
        limits: bounds on memory, nesting and the expansion of functions, in place of the default `Limits()`.
        fallback: whether "cpu" may run on NumPy what it cannot compile. If not, such a run raises an error.
        precision: "bfloat16" or "int8" lets "cpu" narrow the float32 weights and activations of convolutions and matrix
            products, which is faster and less accurate.
        options: for work on the compiler itself; see `sardonyx.compiler.options`.
    """

    def __init__(
        self,
        model: Source,
        device: str = "cpu",
        threads: int | None = None,
        opsets: Mapping[str, int] | None = None,
        functions: Iterable[onnx.FunctionProto] | None = None,
        new_ops: Iterable[type[Operator]] | None = None,
        verbose: int = 0,
        *,
        limits: Limits | None = None,
        fallback: bool = True,
        precision: Precision = "float32",
        options: Options | None = None,
    ) -> None:
        loaded, self._registry = load_checked(model, new_ops or (), limits, opsets, functions or ())
        self._graph, self._defaults = loaded.graph, loaded.defaults
        self._attribute_names = {*self._defaults, *(model.attribute if isinstance(model, onnx.FunctionProto) else ())}
        self._graph.initializers = Initializers.of(self._graph.initializers)
        self._device = open_device(
            device, self._registry, threads, fallback=fallback, precision=precision, options=options
        )
        if not isinstance(verbose, int):
            raise InputError(f"verbose must be 0, 1 or 2, not {verbose!r}")
        self._verbose = verbose
        self._metadata = loaded.metadata
        self._requests: BoundedDict[Any, _Request] = BoundedDict(_MOST_REQUESTS)

    @property
    def input_names(self) -> list[str]:
        """The inputs that must be fed."""
        return [name for name in self._graph.inputs if name not in self._graph.initializers]

    @property
    def output_names(self) -> list[str]:
        return list(self._graph.outputs)

    @cached_property
    def inputs(self) -> list[ValueInfo]:
        """The name, type and shape of each input that must be fed."""
        return describe_inputs(self._graph)

    @cached_property
    def outputs(self) -> list[ValueInfo]:
        """The name, type and shape of each output. Shape inference fills in what the model leaves open."""
        return describe_outputs(self._graph, self._registry)

    @property
    def metadata(self) -> dict[str, str]:
        """The model's `metadata_props`."""
        return dict(self._metadata)

    def run(
        self,
        output_names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        attributes: Mapping[str, Any] | None = None,
        intermediate: bool = False,
        *,
        timeout: float | None = None,
    ) -> Any:
        """The values named in `output_names`, as a list; None stands for the model's outputs.

        Any value of the graph can be asked for, and any can be fed in place of what the model would compute.
        With `intermediate`, the result is a dict of all values by name. `attributes` are those of a function.
        After `timeout` seconds the run is stopped with an error. `feeds` may also be a pandas, Polars or Arrow table.
        """
        if timeout is not None:
            with time_limit(timeout):
                return self.run(output_names, feeds, attributes, intermediate)
        if type(feeds) is not dict:
            feeds = self._by_name(feeds)
        try:
            request = self._request(output_names, feeds, attributes, intermediate)
            results = request.executable.run(request.inputs(feeds))
        except (MemoryError, RecursionError) as error:
            raise exhausted(error) from error
        return dict(zip(request.outputs, results, strict=True)) if intermediate else results

    def explain(self, feeds: Mapping[str, Any] | None = None) -> str:
        """`plan` as text: the steps, the nodes fused in each, where each runs, and the arena's size."""
        request, inputs = self._placeholders(feeds)
        return request.executable.explain(inputs)

    def plan(self, feeds: Mapping[str, Any] | None = None) -> list[StepReport]:
        """The steps that a run would take. Nothing is run.

        Only shapes count, so an input may be given as a tuple of sizes or a `TensorType`, or left out if the model
        declares all its sizes.
        """
        request, inputs = self._placeholders(feeds)
        return request.executable.plan(inputs)

    def profile(self, feeds: Mapping[str, Any], runs: int = 10) -> list[StepReport]:
        """The steps of the plan, each with its median time over `runs` runs after a first one."""
        if not isinstance(runs, int) or runs < 1:
            raise InputError(f"runs must be a whole number, at least 1, not {runs!r}")
        feeds = self._by_name(feeds)
        request = self._request(None, feeds, None, False)
        _, *timed = (request.executable.profile(request.inputs(feeds)) for _ in range(runs + 1))
        return [
            replace(same[0], seconds=statistics.median(step.seconds for step in same))
            for same in zip(*timed, strict=False)
        ]

    @cached_property
    def _table_inputs(self) -> TableInputs:
        return TableInputs(self._graph)

    def _by_name(self, feeds: Any) -> Any:
        return self._table_inputs.of_frame(feeds) if is_frame(feeds) else feeds

    def _placeholders(self, given: Mapping[str, Any] | None) -> tuple[_Request, list[Any]]:
        feeds = self._by_name(given) or {}
        if isinstance(feeds, Mapping):
            declared = {name: self._graph.types.get(name) for name in self.input_names if name not in feeds}
            feeds = {**feeds, **{name: each for name, each in declared.items() if is_static(each)}}
        request = self._request(None, feeds, None, False)
        return request, [placeholder(name, feeds.get(name), each) for name, each in request.declared.items()]

    def _request(
        self,
        output_names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        attributes: Mapping[str, Any] | None,
        intermediate: bool,
    ) -> _Request:
        try:
            if type(output_names) is str:
                raise TypeError
            key = (
                None if output_names is None else tuple(output_names),
                tuple(feeds.keys()),
                pickle.dumps(attributes) if attributes else None,  # Unlike repr, it tells all arrays apart.
                intermediate,
            )
            request = self._requests.get(key)
        except (TypeError, AttributeError) as error:
            raise InputError(
                "the outputs must be a list of names or None, and the feeds a dict by name, "
                f"not {output_names!r:.80} and {type(feeds).__name__}"
            ) from error
        if request is None:
            if attributes:
                check_attributes(self._graph, self._attribute_names, attributes)
            given = {name: as_attribute(value) for name, value in (attributes or {}).items()}
            graph = resolve_links(self._graph, {**self._defaults, **given})
            outputs = graph.outputs if output_names is None else tuple(output_names)
            if intermediate:
                computed = (name for node in graph.nodes for name in node.outputs if name)
                outputs = tuple(dict.fromkeys((*graph.initializers, *feeds, *computed)))
            with collection_paused():
                request = self._requests[key] = self._compile(graph, tuple(feeds), outputs)
        return request

    def _compile(self, graph: Graph, fed: Sequence[str], outputs: Sequence[str]) -> _Request:
        check_names(graph, (*fed, *outputs))
        part = prune(graph, fed, outputs)
        for name in part.captures:
            if not isinstance(graph.types.get(name), OptionalType):
                raise InputError(f"input {name!r} ({graph.types.get(name, UNKNOWN)}) is missing")
        types = _fed_types(graph, (*part.inputs, *part.captures), Inference(self._registry))
        executable = Tracer(self._device, part, self._verbose) if self._verbose else self._device.compile(part)
        return _Request(executable, types, outputs)


def _fed_types(graph: Graph, names: Sequence[str], inference: Inference) -> dict[str, ValueType]:
    """What values must be to stand in for `names`: as declared, or else of the element type that they replace."""
    types = {name: graph.types.get(name, UNKNOWN) for name in names}
    undeclared = [name for name, declared in types.items() if declared == UNKNOWN]
    inputs = [name for name in graph.inputs if name not in graph.initializers]
    if set(undeclared) <= set(inputs):
        return types
    try:
        inferred = inference.graph(prune(graph, inputs, undeclared))
    except (ModelError, ShapeError):
        return types  # Feeding a value is a way round a broken node before it.
    for name in undeclared:
        match inferred.get(name):
            case TensorType() as tensor:
                types[name] = TensorType(tensor.dtype)
            case SequenceType() as sequence:
                types[name] = sequence
    return types


class _Request:
    """The part of the model that one choice of fed and wanted names needs."""

    def __init__(self, executable: Executable, declared: Mapping[str, ValueType], outputs: Sequence[str]) -> None:
        self.executable, self.outputs, self.declared = executable, outputs, declared
        #: The dtype and shape that each input last had. Another array like it needs no second look.
        self._accepted: dict[str, Any] = dict.fromkeys(declared)

    def inputs(self, feeds: Mapping[str, Any]) -> list[Any]:
        values = []
        for name, accepted in self._accepted.items():
            value = feeds.get(name)
            if type(value) is not np.ndarray or (value.dtype, value.shape) != accepted or not value.flags.carray:
                value = conform(name, value, self.declared[name])
                if isinstance(value, np.ndarray):
                    self._accepted[name] = STRING if value.dtype.hasobject else value.dtype, value.shape
            elif accepted[0] is STRING and not _ONLY_STR.issuperset(map(type, value.flat)):
                value = conform(name, value, self.declared[name])
            values.append(value)
        return values
