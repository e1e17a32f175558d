"""The evaluator: one `OpRun` for each node, run in the order of the proto."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx.model_container import ModelContainer

from sardonyx.backends import open_device
from sardonyx.bounded import BoundedDict
from sardonyx.compat.reference import _conventions, _sources
from sardonyx.compat.reference._built_in import REGISTRY, is_built_in
from sardonyx.compat.reference._compiled import CompiledPlan
from sardonyx.compat.reference._errors import RuntimeContextError, error, onnx_classes
from sardonyx.compat.reference._trace import show
from sardonyx.compat.reference.op_run import OpFunction, OpRunExpand
from sardonyx.compat.reference.ops import OpFunctionContextDependant, load_op
from sardonyx.compat.reference.shape_annotation_checker import SymbolBindings, check_value_against_type
from sardonyx.formats.tensors import TensorReader
from sardonyx.ir.dtypes import Array
from sardonyx.ir.opsets import NEWEST

__all__ = ["ReferenceEvaluator"]


class ReferenceEvaluator:
    """Runs a model, a graph, a function or a node, as onnx's class of this name does.

    Args:
        proto: a proto, a `ModelContainer`, a path or bytes.
        opsets: opset versions by domain, which a graph needs.
        functions: `FunctionProto`s, or evaluators of them, for anything but a model.
        verbose: 2 prints the nodes, 3 also the range of each value, 4 its first elements, 11 each call.
        new_ops: subclasses of `OpRun`, this package's or onnx's. They take the place of built-ins.
        check_shape_annotations: check every value against its declared type.
        device: with "cpu", consecutive built-in nodes are compiled, unless the run is traced or checked.
    """

    def __init__(
        self,
        proto: Any,
        opsets: dict[str, int] | None = None,
        functions: Sequence[Any] | None = None,
        verbose: int = 0,
        new_ops: Iterable[type] | None = None,
        check_shape_annotations: bool = False,
        device: str = "reference",
    ) -> None:
        self.container_ = proto if isinstance(proto, ModelContainer) else None
        self.proto_ = proto = _sources.proto_of(proto.model_proto if self.container_ else proto)
        self.opsets_ = _sources.opsets_of(proto, opsets)
        self.verbose = verbose
        self.check_shape_annotations_ = check_shape_annotations
        self.new_ops_ = _sources.classes_by_name(new_ops or ())
        self.device = device
        self._device = None if device == "reference" else open_device(device, REGISTRY)
        self._plans: BoundedDict[Any, CompiledPlan] = BoundedDict(256)
        self._expiring: tuple[list[Any], list[set[str]]] = [], []
        if isinstance(proto, onnx.ModelProto):
            if functions is not None:
                raise error(ValueError, "functions must be None for a ModelProto, which has its own")
            functions = proto.functions
        self._read_structure(proto.graph if isinstance(proto, onnx.ModelProto) else proto)
        self._load_functions(functions or ())
        self._init()

    @property
    def input_names(self) -> list[str]:
        return self.input_names_

    @property
    def input_types(self) -> list[onnx.TypeProto] | None:
        return self.input_types_

    @property
    def output_names(self) -> list[str]:
        return self.output_names_

    @property
    def output_types(self) -> list[onnx.TypeProto] | None:
        return self.output_types_

    @property
    def opsets(self) -> dict[str, int]:
        return self.opsets_

    @property
    def has_linked_attribute(self) -> bool:
        """Whether any node takes an attribute from an enclosing function."""
        return any(node.has_linked_attribute for node in self.rt_nodes_)

    def __str__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.input_names)}) -> {', '.join(self.output_names)}"

    def get_result_types(self, name: str, exc: bool = True) -> onnx.TypeProto | None:
        """The declared type of a value. Without one, an error if `exc`, and otherwise None."""
        if self.all_types_ is None or (exc and name not in self.all_types_):
            raise error(RuntimeError, f"no type is declared for {name!r}; shape inference can add one")
        return self.all_types_.get(name)

    def retrieve_external_data(self, initializer: onnx.TensorProto) -> Array:
        """A tensor that the `ModelContainer` holds outside the proto."""
        location = next((entry.value for entry in initializer.external_data if entry.key == "location"), "")
        if self.container_ is None or not self.container_.is_in_memory_external_initializer(location):
            raise error(
                RuntimeError,
                f"external data {location!r} of {initializer.name!r} is not loaded: pass a path or a ModelContainer",
            )
        return self.container_[location]

    def run(
        self,
        output_names: Sequence[str] | None,
        feed_inputs: Mapping[str, Any],
        attributes: Mapping[str, Any] | None = None,
        intermediate: bool = False,
        check_shape_annotations: bool | None = None,
        _bindings: SymbolBindings | None = None,
    ) -> Any:
        """The values in `output_names` (None: the outputs) as a list, or with `intermediate` all in a dict.

        A function needs `attributes`, even if empty. `check_shape_annotations` overrides the constructor's.
        """
        if isinstance(self.proto_, onnx.FunctionProto) and attributes is None:
            raise error(TypeError, f"function {self.proto_.name!r} needs `attributes`; pass {{}} if it has none")
        wanted = self.output_names if output_names is None else output_names
        checks = self.check_shape_annotations_ if check_shape_annotations is None else check_shape_annotations
        bindings = _bindings or (SymbolBindings() if checks else None)

        results = {"": None, **self.rt_inits_, **feed_inputs}
        if self.verbose:
            for mark, values in (("C", self.rt_inits_), ("I", feed_inputs)):
                for name, value in values.items():
                    self._log(2, " +%s %s: %s", mark, name, value)
        if bindings is not None:
            for name, value in results.items():
                self._check(name, value, bindings)

        run_node = partial(self._run_node, results, attributes, bindings)
        if self._device is None or self.verbose > 1 or bindings is not None:
            for node, expired in zip(self.rt_nodes_, self._expiry(), strict=True):
                run_node(node)
                for name in () if intermediate else expired.difference(wanted):
                    results.pop(name, None)
        else:
            self._plan(None if intermediate else tuple(wanted), feed_inputs).run(results, run_node)

        if intermediate:
            return results
        for name in wanted:
            if name not in results:
                raise error(RuntimeError, f"Unable to find output name {name!r} in {sorted(results)}")
        return [_writable(results[name]) for name in wanted]

    def _read_structure(self, body: onnx.GraphProto | onnx.FunctionProto | onnx.NodeProto) -> None:
        self.onnx_graph_ = body if isinstance(body, onnx.GraphProto) else None
        self.attributes_ = list(body.attribute) if isinstance(body, onnx.FunctionProto) else []
        self.nodes_: Sequence[onnx.NodeProto] = [body] if isinstance(body, onnx.NodeProto) else body.node
        self.inits_: list[onnx.TensorProto | onnx.SparseTensorProto] = []
        self.input_types_: list[onnx.TypeProto] | None = None
        self.output_types_: list[onnx.TypeProto] | None = None
        self.all_types_: dict[str, onnx.TypeProto] | None = None
        if isinstance(body, onnx.GraphProto):
            self.input_names_, self.output_names_ = ([each.name for each in side] for side in (body.input, body.output))
            self.input_types_, self.output_types_ = ([each.type for each in side] for side in (body.input, body.output))
            self.inits_ = [*body.initializer, *body.sparse_initializer]
            self.all_types_ = {each.name: each.type for each in (*body.input, *body.value_info, *body.output)}
        else:
            self.input_names_, self.output_names_ = list(body.input), list(body.output)
            if isinstance(body, onnx.FunctionProto):
                self.all_types_ = {each.name: each.type for each in body.value_info}

    @property
    def _nested(self) -> Callable[..., ReferenceEvaluator]:
        """Makes the evaluators of functions and subgraphs. A subclass need not know of `device` unless it is used."""
        return type(self) if self._device is None else partial(type(self), device=self.device)

    def _load_functions(self, functions: Sequence[Any]) -> None:
        # As in onnx.reference, a function ignores the user's replacements of built-ins, but sees new operators.
        added = [each for key, each in self.new_ops_.items() if not is_built_in(*key)]
        extras = {"new_ops": added} if added else {}
        self.functions_: dict[tuple[str, ...], Any] = {}
        for key, function in _sources.callees_first(functions):
            if isinstance(function, onnx.FunctionProto):
                known = list(self.functions_.values())
                function = self._nested(function, verbose=self.verbose, functions=known, **extras)
            self.functions_[key] = function

    def _init(self) -> None:
        self.rt_inits_: dict[str, Any] = {}
        for tensor in self.inits_:
            if isinstance(tensor, onnx.SparseTensorProto):
                self.rt_inits_[tensor.values.name] = TensorReader().sparse(tensor)
            else:
                is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
                read = self.retrieve_external_data if is_external else TensorReader().dense
                self.rt_inits_[tensor.name] = read(tensor)
        run_params = {
            "log": partial(self._log, 10),
            "opsets": self.opsets,
            "verbose": self.verbose,
            "new_ops": self.new_ops_,
            "existing_functions": dict(self.functions_),
            "evaluator_cls": self._nested,
        }
        self.rt_nodes_: list[Any] = []
        for node in self.nodes_:
            definition = self._load_impl(node)
            try:
                self.rt_nodes_.append(definition(node, run_params))
            except TypeError as cause:
                raise error(TypeError, f"cannot make a {node.op_type} node from {definition!r}: {cause}") from cause

    def _load_impl(self, node: onnx.NodeProto, input_types: Sequence[onnx.TypeProto] | None = None) -> Any:
        """What makes the `OpRun` for `node`: the user's class, a function, or a built-in."""
        if node.domain not in self.opsets:
            raise error(RuntimeError, f"domain {node.domain!r} of {node.op_type} is not among the opsets {self.opsets}")
        domain, version = "" if node.domain == "ai.onnx" else node.domain, self.opsets[node.domain]
        own = self.new_ops_.get((node.domain, node.op_type))
        if own is not None and not issubclass(own, (OpRunExpand, *onnx_classes("OpRunExpand"))):
            return own
        is_known = is_built_in(domain, node.op_type)
        function = self.functions_.get(_sources.function_key(node.domain, node.op_type, node.overload))
        if own is None and function is not None and not (is_known and domain in NEWEST):
            return load_op(domain, node.op_type, custom=function)
        if not is_known and domain not in NEWEST:
            raise error(
                NotImplementedError,
                f"{node.op_type!r} of domain {domain!r} is unknown; known functions: {sorted(self.functions_)}",
            )

        def make_evaluator(body: onnx.FunctionProto) -> ReferenceEvaluator:
            return self._nested(body, new_ops=list(self.new_ops_.values()))

        is_composed = not domain and node.op_type in _conventions.COMPOSED and any(not key[0] for key in self.new_ops_)
        try:
            return load_op(
                domain,
                node.op_type,
                version,
                node=node,
                input_types=input_types,
                expand=own is not None or is_composed,
                evaluator_cls=make_evaluator,
            )
        except RuntimeContextError:
            return partial(OpFunctionContextDependant, make_evaluator=make_evaluator)

    def _run_node(
        self, results: dict[str, Any], attributes: Mapping[str, Any] | None, bindings: SymbolBindings | None, node: Any
    ) -> None:
        self._log(1, "%s(%s) -> %s", node.op_type, node.input, node.output)
        try:
            inputs = [results[name] for name in node.input]
        except KeyError as missing:
            raise error(
                RuntimeError, f"Unable to find input {missing} of {node.op_type} in {sorted(results)}"
            ) from None
        # A class may replace `run` with one that takes the inputs alone, so it gets no keyword that it has no use for.
        keywords: dict[str, Any] = {}
        if node.has_linked_attribute and attributes:
            keywords["linked_attributes"] = attributes
        if node.need_context():
            keywords["context"] = results
        if bindings is not None and (node.need_context() or isinstance(node, OpFunction)):
            keywords["bindings"] = bindings
        for name, value in zip(node.output, node.run(*inputs, **keywords), strict=False):
            if name:
                self._log(2, " + %s: %s", name, value)
                results[name] = value
                if bindings is not None:
                    self._check(name, value, bindings)

    def _expiry(self) -> list[set[str]]:
        """For each node, the values that no later node can read. Dropping them lets their memory be used again."""
        nodes, expiry = self._expiring
        if nodes != self.rt_nodes_:
            nodes, later = list(self.rt_nodes_), {""}
            expiry = [set() for _ in nodes]
            for node, expired in zip(reversed(nodes), reversed(expiry), strict=True):
                expired.update({*node.input, *node.output} - later)
                later |= expired
                if node.need_context():
                    break
            self._expiring = nodes, expiry
        return expiry

    def _plan(self, wanted: tuple[str, ...] | None, feeds: Mapping[str, Any]) -> CompiledPlan:
        """Users replace entries of `rt_inits_` and `rt_nodes_` between runs, so a plan holds for these objects only."""
        assert self._device is not None
        constants = {name: array for name, array in self.rt_inits_.items() if name not in feeds}
        key = wanted, tuple(constants), tuple(self.rt_nodes_)
        plan = self._plans.get(key)
        if plan is None or any(array is not plan.constants[name] for name, array in constants.items()):
            plan = self._plans[key] = CompiledPlan(self._device, self.rt_nodes_, constants, wanted)
        return plan

    def _check(self, name: str, value: Any, bindings: SymbolBindings) -> None:
        check_value_against_type((self.all_types_ or {}).get(name), value, bindings, name)

    def _log(self, level: int, pattern: str, *args: Any) -> None:
        if level < self.verbose:
            print(pattern % tuple(show(each, self.verbose) for each in args))


def _writable(value: Any) -> Any:
    """A result that the caller may change, where it would be a weight or a broadcast view."""
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value
