"""The tensors that are stored inside the bodies of If, Loop and Scan nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TypeAlias

from sardonyx.ir.graph import Graph
from sardonyx.ir.rename import rename_node
from sardonyx.training.parameters.stored import first_output, stored_floats, unused_name
from sardonyx.transforms.scopes import Scope, rewrite_scopes, scopes

#: For each floating-point tensor of a body, by that body and its name there: its name in the trainer.
NestedNames: TypeAlias = Mapping[tuple[Scope, str], str]


def name_apart(graph: Graph) -> tuple[Graph, NestedNames]:
    """Two bodies may use one name for different tensors. Such a tensor gets its body's scope in front of its name."""
    counts = Counter(name for each in graph.walk() for name in each.defined)
    taken = set(counts)
    names = {
        (scope, name): unused_name("/".join((*scope, name)), taken) if counts[name] > 1 else name
        for scope, body in scopes(graph)
        if scope
        for name, array in stored_floats(body).items()
        if array.size and name not in body.inputs
    }

    def rename(scope: Scope, body: Graph) -> Graph:
        own = {name: names[scope, name] for name in body.defined if names.get((scope, name), name) != name}
        if not own:
            return body
        return replace(
            body,
            nodes=[rename_node(node, own, str) for node in body.nodes],
            outputs=tuple(own.get(name, name) for name in body.outputs),
            initializers={own.get(name, name): array for name, array in body.initializers.items()},
        )

    return (rewrite_scopes(graph, rename) if names else graph), names


def without_tensors(graph: Graph, names: Collection[str]) -> Graph:
    """`graph`, in which no scope stores these tensors any more. Whoever read them takes them from outside."""

    def remove(_: Scope, each: Graph) -> Graph:
        return replace(
            each,
            nodes=[node for node in each.nodes if first_output(node.outputs) not in names],
            initializers={name: array for name, array in each.initializers.items() if name not in names},
        )

    return rewrite_scopes(graph, remove)
