"""The base classes of operators written in the manner of onnx.reference."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import onnx

from sardonyx.compat.reference._attributes import OnnxType, RefAttrName, SparseTensor, read_attribute
from sardonyx.compat.reference._errors import (
    RuntimeContextError,
    RuntimeImplementationError,
    RuntimeTypeError,
    error,
)
from sardonyx.errors import Error
from sardonyx.formats.from_proto import ProtoReader
from sardonyx.ir.opsets import NEWEST
from sardonyx.ops.schema import find_schema

__all__ = [
    "OnnxType",
    "OpFunction",
    "OpRun",
    "OpRunExpand",
    "RefAttrName",
    "RuntimeContextError",
    "RuntimeImplementationError",
    "RuntimeTypeError",
    "SparseTensor",
]


class OpRun(abc.ABC):
    """One node, ready to run. A subclass is named like its operator, sets `op_domain`, and defines `_run`.

    The node's attributes become fields, and keyword arguments of `_run`. Those that it lacks get their defaults
    from `op_schema`, or from the standard's schema of the same name.
    """

    op_domain: ClassVar[str] = ""

    def __init__(self, onnx_node: onnx.NodeProto, run_params: dict[str, Any], schema: Any = None) -> None:
        if not isinstance(run_params, dict):
            raise error(TypeError, f"run_params must be a dictionary, not {type(run_params).__name__}")
        for key, kind in (("opsets", RuntimeError), ("new_ops", RuntimeError), ("log", KeyError)):
            if key not in run_params:
                raise error(kind, f"run_params must have the key {key!r}, but has {sorted(run_params)}")
        self.onnx_node = onnx_node
        self.run_params = run_params
        self._schema = self._find_schema() if schema is None else schema
        self.has_subgraph = self.has_linked_attribute = False
        self.attributes_names_: set[str] = set()
        for attribute in onnx_node.attribute:
            self._load(attribute.name, attribute)
        for name, formal in self._formal_attributes().items():
            if not hasattr(self, name):
                if getattr(formal, "required", True):
                    raise error(RuntimeError, f"{self._describe()}: attribute {name!r} is required")
                self._load(name, formal.default_value)

    @property
    def input(self) -> Sequence[str]:
        return self.onnx_node.input

    @property
    def output(self) -> Sequence[str]:
        return self.onnx_node.output

    @property
    def op_type(self) -> str:
        return self.onnx_node.op_type

    @property
    def domain(self) -> str:
        return self.onnx_node.domain

    def need_context(self) -> bool:
        """Whether `_run` wants `context`, the dict of all values so far, as a node with subgraphs does."""
        return False

    @abc.abstractmethod
    def _run(self, *args: Any, **kwargs: Any) -> Any:
        """The outputs as a tuple, from the inputs and the attributes."""
        raise error(NotImplementedError, f"class {type(self).__name__!r} must define _run")

    def run(
        self,
        *args: Any,
        linked_attributes: Mapping[str, Any] | None = None,
        context: dict[str, Any] | None = None,
        bindings: Any = None,
    ) -> tuple[Any, ...]:
        """The node's outputs. `linked_attributes` are the attributes of the function that the node is in."""
        if self.need_context() != (context is not None):
            raise error(RuntimeError, f"{self._describe()} {'needs a' if context is None else 'takes no'} context")
        keywords = self._attribute_values(linked_attributes)
        if self.has_subgraph:
            keywords["attributes"] = linked_attributes
        if context is not None:
            keywords["context"] = context
        if bindings is not None and (self.has_subgraph or isinstance(self, OpFunction)):
            keywords["bindings"] = bindings
        self._log("-- begin %s.run(%s)", type(self).__name__, self._count_inputs(len(args)))
        try:
            results = self._run(*args, **keywords)
        except (TypeError, AttributeError) as cause:
            if isinstance(cause, Error):
                raise
            given = f"inputs of types {[type(each).__name__ for each in args]} and attributes {sorted(keywords)}"
            raise error(TypeError, f"{self._describe()} failed on {given}: {cause}") from cause
        results = self._check_and_fix_outputs(results)
        self._log("-- done %s.run -> %d outputs", type(self).__name__, len(results))
        return results

    @classmethod
    def infer_name(cls) -> tuple[str, int]:
        """The operator and the opset that the class's name stands for, as in "Clip_11"."""
        name, _, version = cls.__name__.rpartition("_")
        return (name, int(version)) if name and version.isdecimal() else (cls.__name__, NEWEST.get(cls.op_domain, 1))

    @classmethod
    def make_node(cls, n_inputs: int | None = None, n_outputs: int | None = None, **kwargs: Any) -> onnx.NodeProto:
        """A node of this operator with the attributes `kwargs`, and by default the fewest inputs and outputs."""
        schema = cls._class_schema()
        fewest_inputs, fewest_outputs = (schema.min_input, schema.min_output) if schema else (1, 1)
        inputs = [f"x{index}" for index in range(fewest_inputs if n_inputs is None else n_inputs)]
        outputs = [f"y{index}" for index in range(fewest_outputs if n_outputs is None else n_outputs)]
        return onnx.helper.make_node(cls.infer_name()[0], inputs, outputs, domain=cls.op_domain or None, **kwargs)

    @classmethod
    def create(cls, n_inputs: int | None = None, n_outputs: int | None = None, verbose: int = 0, **kwargs: Any) -> Self:
        """An instance outside any graph, with the attributes `kwargs`."""

        def log(pattern: str, *args: Any) -> None:
            if verbose > 1:
                print(pattern % args)

        run_params = {"verbose": verbose, "log": log, "new_ops": None, "opsets": {"": NEWEST[""]}}
        return cls(cls.make_node(n_inputs, n_outputs, **kwargs), run_params)

    @classmethod
    def eval(cls, *args: Any, n_outputs: int | None = None, verbose: int = 0, **kwargs: Any) -> Any:
        """Run the operator once. A single output is returned as it is, and several as a tuple."""
        results = cls.create(len(args), n_outputs, verbose, **kwargs).run(*args)
        return results[0] if len(results) == 1 else results

    @staticmethod
    def implicit_inputs(graph: onnx.GraphProto) -> list[str]:
        """The names that `graph` reads from the scopes around it."""
        if not isinstance(graph, onnx.GraphProto):
            raise error(TypeError, f"a GraphProto is expected, not {type(graph).__name__}")
        return list(ProtoReader(NEWEST).graph(graph).captures)

    def __str__(self) -> str:
        fields = (
            f"    {name}={value},"
            for name, value in sorted(vars(self).items())
            if name[0].islower() and not name.endswith("_") and name != "onnx_node"
        )
        return "\n".join((f"{type(self).__name__}(", f"    op_type={self.op_type}", *fields, ")"))

    def _log(self, pattern: str, *args: Any) -> None:
        self.run_params["log"](pattern, *args)

    def _describe(self) -> str:
        name = repr(self.onnx_node.name) if self.onnx_node.name else f"with outputs {list(self.output)}"
        return f"{self.op_type} node {name}"

    def _count_inputs(self, count: int) -> str:
        return f"{count} inputs"

    @classmethod
    def _class_schema(cls) -> Any:
        if hasattr(cls, "op_schema"):
            return cls.op_schema
        found = find_schema(cls.op_domain, *cls.infer_name())
        return found and found.source

    def _find_schema(self) -> Any:
        """A user's operator in a domain of its own still gets the defaults of a standard one of that name."""
        if (own := self._class_schema()) is not None or hasattr(self, "op_schema"):
            return own
        found = (find_schema(domain, self.op_type, newest) for domain, newest in NEWEST.items())
        return next((each.source for each in found if each), None)

    def _formal_attributes(self) -> Mapping[str, Any]:
        # Constant's attributes are alternatives, so that one which is absent has no value at all.
        return self._schema.attributes if self._schema and self.op_type != "Constant" else {}

    def _load(self, name: str, proto: onnx.AttributeProto) -> None:
        value = self._read(proto)
        setattr(self, name, value)
        self.attributes_names_.add(name)
        self.has_linked_attribute |= isinstance(value, RefAttrName) or getattr(value, "has_linked_attribute", False)
        if proto.type == onnx.AttributeProto.GRAPH:
            self.has_subgraph = True
            setattr(self, f"_run_{name}", partial(run_nested, value))

    def _read(self, proto: onnx.AttributeProto) -> Any:
        is_undefined = not proto.type or (proto.type == onnx.AttributeProto.TENSOR and not proto.t.data_type)
        return None if is_undefined and not proto.ref_attr_name else read_attribute(proto, self._subgraph_evaluator)

    def _subgraph_evaluator(self, graph: onnx.GraphProto) -> Any:
        from sardonyx.compat.reference.reference_evaluator import ReferenceEvaluator  # It imports this module.

        return self.run_params.get("evaluator_cls", ReferenceEvaluator)(
            graph,
            opsets=self.run_params["opsets"],
            verbose=max(0, self.run_params.get("verbose", 0) - 2),
            new_ops=list((self.run_params["new_ops"] or {}).values()),
            functions=list(self.run_params.get("existing_functions", {}).values()),
        )

    def _attribute_values(self, linked: Mapping[str, Any] | None) -> dict[str, Any]:
        if self.has_linked_attribute != (linked is not None):
            state = "linked attributes, but was given no" if linked is None else "no linked attribute, but was given"
            raise error(ValueError, f"{self._describe()} has {state} values for them")
        values = {name: getattr(self, name) for name in self.attributes_names_}
        if linked is not None:
            for name, link in values.items():
                if isinstance(link, RefAttrName):
                    if link.name not in linked:
                        raise error(
                            ValueError, f"{self._describe()}: {name!r} is linked to {link.name!r}, which has no value"
                        )
                    values[name] = linked[link.name]
                    if values[name] is None and (formal := self._formal_attributes().get(name)):
                        values[name] = self._read(formal.default_value)
        return values

    def _check_and_fix_outputs(self, res: Any) -> tuple[Any, ...]:
        """The results of `_run`, with arrays in place of scalars."""
        source = f"Method '_run' of class {type(self).__name__!r}"
        if not isinstance(res, tuple):
            raise error(TypeError, f"{source} does not return a tuple but {type(res).__name__}: write `return (y,)`")
        if not res:
            raise error(ValueError, f"{source} does not return any result")
        results = tuple(np.asarray(each) if np.isscalar(each) else each for each in res)
        for index, each in enumerate(results):
            if not (isinstance(each, np.ndarray | list | dict) or hasattr(each, "todense")):
                raise error(
                    TypeError,
                    f"{source} returns an unexpected type, {type(each).__name__}, as output {index}; "
                    "an ONNX value is an array, a list or a dict",
                )
        return results


class OpRunExpand(OpRun):
    """In `new_ops`, a subclass named like a standard operator makes that run as its function body."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        raise error(RuntimeError, f"{cls.__name__} only marks an operator for expansion, and has no instances")

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        raise error(RuntimeError, f"{type(self).__name__} only marks an operator for expansion")


class OpFunction(OpRun):
    """A call of a function, which the evaluator `impl` runs."""

    def __init__(self, onnx_node: onnx.NodeProto, run_params: dict[str, Any], impl: Any = None) -> None:
        super().__init__(onnx_node, run_params)
        self.impl_ = impl

    def _find_schema(self) -> Any:
        found = find_schema(self.domain, self.op_type, self.run_params["opsets"].get(self.domain, 1))
        return found and found.source

    def _function(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        return self.impl_

    def _run(self, *inputs: Any, bindings: Any = None, **given: Any) -> tuple[Any, ...]:
        if self.has_subgraph:
            given.pop("attributes", None)
        function = self._function(inputs, given)
        if len(inputs) > len(function.input_names):
            raise error(
                RuntimeError,
                f"{self._describe()} has {len(inputs)} inputs, but its function takes {function.input_names}",
            )
        attributes = dict.fromkeys((*function.attributes_, *given))
        attributes |= {each.name: self._read(each) for each in function.proto_.attribute_proto}
        attributes |= {name: value for name, value in given.items() if value is not None}
        feeds = dict.fromkeys(function.input_names) | dict(zip(function.input_names, inputs, strict=False))
        return tuple(run_nested(function, feeds, attributes, bindings))

    def _check_and_fix_outputs(self, res: Any) -> tuple[Any, ...]:
        """The nodes of the body have checked their own."""
        return tuple(res)


def run_nested(
    evaluator: Any, context: dict[str, Any] | None, attributes: Mapping[str, Any] | None = None, bindings: Any = None
) -> Any:
    """Run a subgraph or a function as part of an outer run, whose symbolic dimensions it shares."""
    checking = {} if bindings is None else {"check_shape_annotations": True, "_bindings": bindings}
    return evaluator.run(None, context or {}, attributes=attributes, **checking)
