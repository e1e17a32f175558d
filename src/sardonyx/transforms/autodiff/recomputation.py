"""Selective activation checkpointing: the backward pass computes cheap values again, so that they need not be kept.

The *checkpoints* are the results of layers and of attention, and sums of those, such as the residual stream.
All else follows from the nearest checkpoints at little cost: normalizations, activation functions, rotary embeddings,
and attention's weights, which grow with the square of the length.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from sardonyx.ir.graph import Node
from sardonyx.ir.types import TensorType
from sardonyx.ops.optimizers.steps import DOMAIN
from sardonyx.transforms.inference import TypedBuilder

#: Parts of the names of the operators that are too costly to repeat.
_COSTLY = ("MatMul", "Gemm", "Einsum", "Conv", "Attend", "Attention", "RNN", "GRU", "LSTM")
#: Operators that make a checkpoint of one.
_PASSING_ON = ("Add", "Sum", "Identity", "Reshape")


def with_recomputation(
    b: TypedBuilder, forward: Sequence[Node], backward: Sequence[Node], active: Collection[str]
) -> list[Node]:
    """`backward`, with copies of the forward nodes that give what it reads, each just before its first reader."""
    checkpoints, recipes = set[str](), dict[str, Node]()
    for node in forward:
        if outputs := [name for name in node.outputs if name in active and isinstance(b.value(name).type, TensorType)]:
            if _is_costly(b, node) or (node.op_type in _PASSING_ON and not checkpoints.isdisjoint(node.inputs)):
                checkpoints.update(outputs)
            elif any(name in checkpoints or name in recipes for name in node.inputs):
                recipes.update(dict.fromkeys(outputs, node))

    nodes: list[Node] = []
    copies: dict[str, str] = {}

    def copy(node: Node) -> None:
        outputs = tuple(name and b.fresh_name(node.op_type) for name in node.outputs)
        for old, new in zip(node.outputs, outputs, strict=True):
            if old:
                copies[old] = b.declare(b.value(old).type, new).name
        nodes.append(replace(node, inputs=tuple(copies.get(name, name) for name in node.inputs), outputs=outputs))

    for node in backward:
        reads_only_shapes = node.op_type in ("Shape", "Size")
        waiting = [] if reads_only_shapes else [name for name in node.inputs if name in recipes]
        while waiting:
            if waiting[-1] in copies:
                waiting.pop()
            elif (recipe := recipes.get(waiting[-1])) is None:
                copies[waiting[-1]] = hidden = b.declare(b.value(waiting[-1]).type).name
                nodes.append(Node("OptimizationBarrier", (waiting[-1],), (hidden,), domain=DOMAIN))
            elif missing := [
                name for name in recipe.inputs if (name in recipes or name in checkpoints) and name not in copies
            ]:
                waiting += missing
            else:
                copy(recipe)
        inputs = (copies.get(name, name) if name in recipes else name for name in node.inputs)
        nodes.append(replace(node, inputs=tuple(inputs)))
    return nodes


def _is_costly(b: TypedBuilder, node: Node) -> bool:
    if node.subgraphs or b.inference.registry.is_random(node):
        return True
    return any(part in node.op_type for part in _COSTLY) and not _gives_scores(b, node)


def _gives_scores(b: TypedBuilder, node: Node) -> bool:
    """Whether the node multiplies stacks of queries and keys: its result has a column for each token."""
    if node.op_type != "MatMul":
        return False
    keys, scores = (getattr(b.value(name).type, "shape", None) for name in (node.inputs[1], node.outputs[0]))
    if keys is None or scores is None or len(keys) < 3:
        return False
    return not isinstance(scores[-1], int) or scores[-1] == scores[-2]
