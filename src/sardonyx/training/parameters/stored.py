"""The tensors that a file stores, their uses, and edits that change which node reads which."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Node


class Use(NamedTuple):
    node: Node
    position: int

    @property
    def name(self) -> str:
        return self.node.inputs[self.position]


def stored_tensors(graph: Graph) -> dict[str, Array]:
    """The tensors that the graph itself holds, in initializers and in Constant nodes."""
    arrays = dict(graph.initializers)
    for node in graph.nodes:
        if (node.domain, node.op_type) == ("", "Constant") and "value" in node.attributes:
            arrays[node.outputs[0]] = node.attributes["value"]
    return arrays


def stored_floats(graph: Graph) -> dict[str, Array]:
    """The stored tensors that gradient descent could change."""
    arrays = stored_tensors(graph).items()
    return {name: array for name, array in arrays if dtypes.is_float(array.dtype) and array.itemsize > 1}


def producers_in(nodes: Iterable[Node]) -> dict[str, Node]:
    return {name: node for node in nodes for name in node.outputs if name}


def first_output(outputs: Iterable[str]) -> str:
    """What identifies a node, in a graph as in its proto. Node names are optional and need not be unique."""
    return next(filter(None, outputs), "")


def unused_name(wanted: str, taken: set[str]) -> str:
    """`wanted`, numbered if need be. The result is added to `taken`."""
    name, serial = wanted, 0
    while name in taken:
        name = f"{wanted}_{(serial := serial + 1)}"
    taken.add(name)
    return name


@dataclass
class Edit:
    """A change to the main graph that leaves its results the same. Export repeats it on the user's proto.

    Nodes are identified by their `first_output`.
    """

    #: New initializers. Each takes the place of the Identity node that gave its name, if there was one.
    tensors: dict[str, Array] = field(default_factory=dict)
    #: For each of those that is a copy, the tensor that it copies.
    origins: dict[str, str] = field(default_factory=dict)
    #: For a node, its new inputs.
    inputs: dict[str, list[str]] = field(default_factory=dict)
    #: For a node, the new nodes that follow it.
    insertions: dict[str, list[Node]] = field(default_factory=dict)

    def copy_tensor(self, name: str, origin: str, array: Array) -> None:
        self.tensors[name], self.origins[name] = array, origin

    def rewire(self, use: Use, name: str) -> None:
        """The position may lie one past the node's last input."""
        inputs = self.inputs.setdefault(first_output(use.node.outputs), list(use.node.inputs))
        inputs[use.position : use.position + 1] = [name]

    def applied_to(self, graph: Graph) -> Graph:
        return replace(graph, nodes=list(self._nodes(graph)), initializers={**graph.initializers, **self.tensors})

    def _nodes(self, graph: Graph) -> Iterator[Node]:
        for node in graph.nodes:
            key = first_output(node.outputs)
            if key not in self.tensors:
                yield replace(node, inputs=tuple(self.inputs[key])) if key in self.inputs else node
            yield from self.insertions.get(key, ())
