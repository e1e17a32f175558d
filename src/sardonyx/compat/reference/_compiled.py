"""Compiles each group of consecutive built-in nodes as one subgraph. The user's nodes run between those."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from sardonyx.backends.protocol import Device, Executable
from sardonyx.compat.reference._built_in import BuiltIn, core_value
from sardonyx.compat.reference._errors import OperatorError
from sardonyx.errors import ModelError, RunError, ShapeError
from sardonyx.formats.feeds import conform
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import UNKNOWN


class CompiledPlan:
    """The steps for one choice of wanted values and of constants."""

    def __init__(
        self, device: Device, nodes: Sequence[Any], constants: dict[str, Array], wanted: Collection[str] | None
    ) -> None:
        """`wanted` is None if every value is."""
        self.constants = constants
        self._steps: list[tuple[Sequence[Any], _CompiledSubgraph | None]] = []
        needed = None if wanted is None else set(wanted)
        is_graph = _assigns_once(nodes, constants)
        for is_compiled, group in itertools.groupby(reversed(nodes), lambda node: is_graph and _is_compilable(node)):
            members = [*group][::-1]
            subgraph = _CompiledSubgraph(device, members, constants, needed) if is_compiled else None
            self._steps.insert(0, (members, subgraph))
            if subgraph is None and any(node.need_context() for node in members):
                needed = None  # Such a node may read anything before it.
            elif needed is not None:
                needed.update(subgraph.reads if subgraph else (name for node in members for name in node.input))

    def run(self, results: dict[str, Any], run_node: Callable[[Any], None]) -> None:
        for members, subgraph in self._steps:
            if subgraph is None or not subgraph.run(results):
                for node in members:
                    run_node(node)


class _CompiledSubgraph:
    def __init__(
        self, device: Device, members: Sequence[BuiltIn], constants: dict[str, Array], needed: set[str] | None
    ) -> None:
        nodes = [
            each.core_node(each.input, {name: getattr(each, name) for name in each.attributes_names_})
            for each in members
        ]
        self._outputs = tuple(
            name for node in nodes for name in node.outputs if name and (needed is None or name in needed)
        )
        self.reads = Graph(nodes, (), ()).captures
        self._inputs = tuple(name for name in self.reads if name not in constants)
        held = {name: core_value(constants[name]) for name in self.reads if name in constants}
        self._executable: Executable | None = None
        with suppress(ModelError, ShapeError):
            self._executable = device.compile(Graph(nodes, self._inputs, self._outputs, held))

    def run(self, results: dict[str, Any]) -> bool:
        """False if the device refuses the graph. It is stricter than the nodes, which then run one by one."""
        if self._executable is None or any(results.get(name) is None for name in self._inputs):
            return False
        try:
            outputs = self._executable.run([conform(name, core_value(results[name]), UNKNOWN) for name in self._inputs])
        except (ModelError, ShapeError):
            return False
        except RunError as cause:
            raise OperatorError(str(cause)) from cause
        results.update(zip(self._outputs, outputs, strict=True))
        return True


def _assigns_once(nodes: Sequence[Any], constants: Collection[str]) -> bool:
    """Whether no node writes to a name that is in use already. Node by node that works; in a graph it cannot."""
    used = set(constants)
    for node in nodes:
        used.update(node.input)
        if not used.isdisjoint(filter(None, node.output)):
            return False
        used.update(node.output)
    return True


def _is_compilable(node: Any) -> bool:
    """Whether the node, and every node in its subgraphs, is a built-in itself and has fixed attributes."""
    if type(node).__base__ is not BuiltIn or node.has_linked_attribute:
        return False
    bodies = (getattr(getattr(node, name), "rt_nodes_", ()) for name in node.attributes_names_)
    return all(_is_compilable(inner) for body in bodies for inner in body)
