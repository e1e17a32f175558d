"""Finding the definition for a node: among the user's operators, the model's functions, and the built-ins."""

from __future__ import annotations

import difflib
import importlib
import json
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from sardonyx.errors import InputError, LimitError, ModelError, UnsupportedError
from sardonyx.host import import_submodules
from sardonyx.ir.graph import Function, Graph, Link, Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.rename import resolve_links
from sardonyx.limits import Limits
from sardonyx.ops.functions import define_function
from sardonyx.ops.operator import Operator
from sardonyx.ops.schema import find_schema

Definition = TypeVar("Definition", bound=type[Operator])

_BUILT_IN: dict[tuple[str, str], type[Operator]] = {}
_EARLY: dict[tuple[str, str], type[Operator]] = {}
#: The built-ins that each module defines, so that a model imports only those that it uses. A script writes it.
INDEX = Path(__file__).with_name("index.json")
#: The domain of the operators that ONNX Runtime saves at its highest level of optimization.
_BLOCKED_LAYOUTS = "com.microsoft.nchwc"


def register(definition: Definition) -> Definition:
    """Class decorator that makes a definition a built-in."""
    key = definition.domain, definition.op_type
    assert key not in _BUILT_IN, f"{key} is defined twice"
    _BUILT_IN[key] = definition
    return definition


def register_early(definition: Definition) -> Definition:
    """Class decorator for what a standard operator's name means in the opsets before the standard had it."""
    _EARLY[definition.domain, definition.op_type] = definition
    return definition


@cache
def built_ins() -> Mapping[tuple[str, str], type[Operator]]:
    """Every built-in by domain and name. A new file of operators is found without being listed."""
    import_submodules("sardonyx.ops")
    return _BUILT_IN


def built_in(domain: str, op_type: str) -> type[Operator] | None:
    """One of `built_ins`. If the index lists it, only its own module is imported."""
    if module := _modules().get((domain, op_type)):
        _import_once(f"sardonyx.ops.{module}")
        if definition := _BUILT_IN.get((domain, op_type)):
            return definition
    return built_ins().get((domain, op_type))


_import_once = cache(importlib.import_module)


@cache
def _modules() -> Mapping[tuple[str, str], str]:
    index = json.loads(INDEX.read_bytes())
    return {name.rpartition(":")[::2]: module for module, names in index.items() for name in names}


def early_forms() -> Mapping[tuple[str, str], type[Operator]]:
    built_ins()
    return _EARLY


class _Extent(NamedTuple):
    """The node count and nesting depth of a graph with its subgraphs, once all function calls are inlined."""

    nodes: int
    depth: int


class Registry:
    """The operators that one model can use, and the limits that apply to it."""

    def __init__(
        self, functions: Iterable[Function] = (), custom: Iterable[type[Operator]] = (), limits: Limits | None = None
    ) -> None:
        self.limits = limits or Limits()
        self.functions = {(each.domain, each.name, each.overload): each for each in functions}
        self._own = {key: define_function(function) for key, function in self.functions.items()}
        self.has_custom_operators = False
        for definition in custom:
            self.has_custom_operators = True
            if not (isinstance(definition, type) and issubclass(definition, Operator)):
                raise InputError(f"new_ops takes subclasses of sardonyx.Operator, not {definition!r}")
            self._own[definition.domain, definition.op_type, ""] = definition
            self.functions.pop((definition.domain, definition.op_type, ""), None)

    def find(self, node: Node) -> type[Operator] | None:
        if own := self._own.get((node.domain, node.op_type, node.overload)):
            return own
        too_early = (
            find_schema(node.domain, node.op_type, node.version) is None
            and find_schema(node.domain, node.op_type, NEWEST.get(node.domain, 1)) is not None
        )
        return early_forms().get((node.domain, node.op_type)) if too_early else built_in(node.domain, node.op_type)

    def is_built_in(self, node: Node) -> bool:
        """Whether `node` has its standard meaning, which neither the user nor the model has replaced."""
        return self.find(node) is built_in(node.domain, node.op_type)

    def bind(self, node: Node) -> Operator:
        """The operator for `node`, with its attributes checked."""
        definition = self.find(node)
        if definition is None:
            raise UnsupportedError(f"{node}: {self._why_missing(node)}{self._hint(node)}")
        try:
            return definition(node)
        except ModelError as error:
            raise ModelError(f"{node}: {error}") from error

    def check(self, graph: Graph) -> None:
        """Refuse a graph in which any node, at any depth or in any function it calls, is unknown or malformed.

        The error names every operator that is missing. A graph that fails `check_extent` is refused too.
        """
        bodies = [function.body for function in self.check_extent(graph)]
        checked = set()
        refusals: dict[tuple[str, str], tuple[Node, str]] = {}
        for node in (node for top in (graph, *bodies) for each in top.walk() for node in each.nodes):
            if not node.attributes:  # Most nodes are like an earlier one in all but their names.
                form = (
                    node.op_type,
                    node.domain,
                    node.version,
                    node.overload,
                    len(node.inputs),
                    *map(bool, node.inputs + node.outputs),
                )
                if form in checked:
                    continue
                checked.add(form)
            if refusal := self._refusal(node):
                refusals.setdefault((node.domain, node.op_type), (node, refusal))
        if len(refusals) > 1:
            reasons = ";".join(f"\n  {refusal}" for _, refusal in refusals.values())
            raise UnsupportedError(f"the model uses {len(refusals)} operators that are not supported:{reasons}")
        for node, _ in refusals.values():
            self.bind(node)

    def _refusal(self, node: Node) -> str | None:
        """Why the node's operator, or this form of it, is not supported. A malformed node raises `ModelError`."""
        if self.find(node) is None:
            return f"{node}: {self._why_missing(node)}"
        # A linked attribute has no value to check until the function is called.
        if not any(isinstance(value, Link) for value in node.attributes.values()):
            try:
                self.bind(node)
            except UnsupportedError as error:
                return str(error)
        return None

    def check_extent(self, graph: Graph) -> list[Function]:
        """Check, without inlining, that `graph` stays within the limits. Returns the functions that it calls."""
        called: dict[Function, _Extent] = {}
        expanded = self._measure(graph, 0, (), called).nodes - sum(len(each.nodes) for each in graph.walk())
        if expanded > self.limits.expansion:
            raise LimitError(
                f"the model's functions expand to {expanded:,} nodes, "
                f"but the limit is {self.limits.expansion:,}; see Limits(expansion=...)"
            )
        return list(called)

    def _measure(
        self, graph: Graph, level: int, callers: tuple[Function, ...], known: dict[Function, _Extent]
    ) -> _Extent:
        """`graph` is nested `level` deep, inside `callers`. `known` caches the extent of each function."""
        self._check_nesting(level)
        nodes, depth = len(graph.nodes), 0
        for node in graph.nodes:
            inner = [self._measure(each, level + 1, callers, known) for each in node.subgraphs]
            if function := self.functions.get((node.domain, node.op_type, node.overload)):
                if function in callers:
                    raise ModelError(f"function {function.name} calls itself, which ONNX forbids")
                if function.body.captures:
                    name = function.body.captures[0]
                    raise ModelError(f"function {function.name} reads {name!r}, which is not one of its own values")
                if function not in known:
                    known[function] = self._measure(function.body, level + 1, (*callers, function), known)
                inner.append(known[function])
            for each in inner:
                nodes, depth = nodes + each.nodes, max(depth, each.depth + 1)
        self._check_nesting(level + depth)
        return _Extent(nodes, depth)

    def _check_nesting(self, depth: int) -> None:
        if depth > self.limits.nesting:
            raise LimitError(
                f"subgraphs and functions nest more than {self.limits.nesting} deep; see Limits(nesting=...)"
            )

    def is_random(self, node: Node) -> bool:
        """Whether `node`, or any node in its subgraphs or its function, may differ between runs."""
        operator, graphs = self.bind(node), [*node.subgraphs]
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            graphs.append(resolve_links(function.body, operator.attributes))
        return operator.is_random or any(self.is_random(each) for graph in graphs for each in graph.nodes)

    def _why_missing(self, node: Node) -> str:
        domain = node.domain or "ai.onnx"
        if (node.domain, node.op_type) in built_ins():
            return f"operator {node.op_type!r} does not exist yet in opset {node.version} of {domain}"
        if node.domain == _BLOCKED_LAYOUTS:
            return f"operator {node.op_type!r} of {domain} is for one processor (save at ORT_ENABLE_EXTENDED)"
        return f"unknown operator {node.op_type!r} in domain {domain}"

    def _hint(self, node: Node) -> str:
        """A guess at a misspelled name."""
        if (node.domain, node.op_type) in built_ins() or node.domain == _BLOCKED_LAYOUTS:
            return ""
        known = {key[1]: key[0] or "ai.onnx" for key in (*built_ins(), *self._own)}
        nearest = difflib.get_close_matches(node.op_type, known, 1)
        return f"; did you mean {nearest[0]!r} of {known[nearest[0]]}?" if nearest else ""
