"""Replaces each `Gradient` node by the nodes that compute it."""

from __future__ import annotations

from dataclasses import replace

from sardonyx.errors import ModelError
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.order import sort_nodes
from sardonyx.ops.optimizers.gradient import Gradient
from sardonyx.ops.registry import Registry
from sardonyx.transforms.autodiff.recording import alias, aside, record
from sardonyx.transforms.autodiff.reverse import gradients_of_sum
from sardonyx.transforms.inference import Inference
from sardonyx.transforms.pruning import prune


def expand_gradient_nodes(graph: Graph, registry: Registry) -> Graph:
    """A Gradient node names a part of the graph around it. That part is copied, fed and differentiated."""
    while waiting := _gradient_nodes(graph, registry):
        parts = ((node, _named_part(graph, node)) for node in waiting)
        innermost = next((each for each in parts if not _gradient_nodes(each[1], registry)), None)
        if innermost is None:
            raise ModelError(f"{waiting[0]} differentiates a value that depends on its own result")
        graph = _expand(graph, *innermost, registry)
    return graph


def _gradient_nodes(graph: Graph, registry: Registry) -> list[Node]:
    return [node for node in graph.nodes if node.domain == Gradient.domain and registry.find(node) is Gradient]


def _named_part(graph: Graph, node: Node) -> Graph:
    inputs, output = (*node.attributes["xs"], *node.attributes.get("zs", ())), node.attributes["y"]
    for name in (*inputs, output):
        if name not in graph.defined:
            raise ModelError(f"{node} names {name!r}, which the graph does not have")
    return prune(graph, inputs, [output])


def _expand(graph: Graph, node: Node, part: Graph, registry: Registry) -> Graph:
    b = record(graph, Inference(registry), node.inputs)
    with aside(b) as nodes:
        # Each gets a value of its own, as one tensor may be given for two variables.
        inputs = [b.Identity(b.value(name)) for name in node.inputs]
        wanted = {name: value for name, value in zip(node.outputs, inputs, strict=False) if name}
        grads = gradients_of_sum(b, b.inline(part, inputs)[0], list(wanted.values()))
        nodes.extend(alias(grad.name, name) for grad, name in zip(grads, wanted, strict=True))
    others = [each for each in graph.nodes if each is not node]
    return replace(graph, nodes=sort_nodes([*others, *nodes]), initializers={**b.constants, **graph.initializers})
