"""Preparing a subgraph to be planned in line with the graph around it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from sardonyx.compiler.lowering.values import Values
from sardonyx.ir import dims
from sardonyx.ir.constants import Initializers
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.rename import rename_node
from sardonyx.ir.types import TensorType, Unknown, ValueType
from sardonyx.ops.operator import Operator
from sardonyx.ops.tensor.slices import Slice
from sardonyx.transforms.aliases import identity_node


def closed(graph: Graph, inputs: Sequence[str], values: Values) -> tuple[Graph, list[str]]:
    """`graph` with no captures, as rewrites need it, and the values to pass to it, starting with `inputs`.

    It holds the outer constants that it reads, and takes the other outer values as further inputs.
    """
    constants = values.constant_tensors(graph.captures)
    captured = [name for name in graph.captures if name not in constants]
    formal, actual = (*graph.inputs[: len(inputs)], *captured), [*inputs, *captured]
    own = Initializers.of(graph.initializers).constants
    constants.constants.update((name, each) for name, each in own.items() if name not in formal)
    types = {name: values.types[given] for name, given in zip(formal, actual, strict=True)}
    return replace(graph, inputs=formal, initializers=constants, types=types), actual


def inlined(
    graph: Graph, inputs: Sequence[str], outputs: Sequence[str], values: Values, fresh_name: Callable[[str], str]
) -> list[Node]:
    """The nodes of `graph`, renamed to compute `outputs` from `inputs`. Its constants are defined in `values`."""
    names = dict(zip(graph.inputs, inputs, strict=False))
    for name, constant in Initializers.of(graph.initializers).constants.items():
        if name not in names:
            names[name] = fresh_name(name)
            values.define(names[name], constant)
    wanted = dict(zip(graph.outputs, outputs, strict=True))
    nodes = []
    for node in graph.nodes:
        names.update((name, wanted.get(name) or fresh_name(name)) for name in node.outputs if name)
        nodes.append(renamed := rename_node(node, names, fresh_name))
        renamed.name = node.name or next(filter(None, node.outputs), "")
    pairs = zip((names.get(name, name) for name in graph.outputs), outputs, strict=True)
    return nodes + [identity_node(result, output) for result, output in pairs if output and result != output]


def slice_as_gather(operator: Operator, types: Mapping[str, ValueType]) -> Node | None:
    """For x[i : i + 1] in a loop, the same as a Gather, whose shape does not depend on i.

    Beyond the end of x the slice is empty. The Gather traps there, and the reference takes over.
    """
    node = operator.node
    if type(operator) is not Slice or operator.is_outdated:
        return None
    data, *parameters = (each if isinstance(each := types.get(name), TensorType) else None for name in node.inputs)
    try:
        cuts = operator.cuts(data, *parameters) if data else []
    except Unknown:
        return None
    match cuts:
        case [(axis, start, end, 1)] if end - start == 1 and dims.is_nonnegative(start):
            return Node("Gather", node.inputs[:2], node.outputs, {"axis": axis}, version=NEWEST[""], name=node.name)
    return None
