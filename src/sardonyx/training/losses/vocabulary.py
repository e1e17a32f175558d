"""A loss over a large vocabulary, computed for a few tokens at a time so that the logits are never held whole.

A Scan takes the last hidden states in chunks. Its body runs the output layer, the loss, and at once the backward pass
of both. What it keeps is the gradient of the hidden states, where the rest of the backward pass begins.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from sardonyx.ir import dims
from sardonyx.ir.builder import Value
from sardonyx.ir.dtypes import DType
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import TensorType
from sardonyx.ops.control.backward import split, write_body
from sardonyx.ops.gradients import is_continuous, or_zeros, zeros_like
from sardonyx.training.losses.base import Objective, widened
from sardonyx.training.network import Forward
from sardonyx.training.parameters.stored import producers_in
from sardonyx.transforms.autodiff.reverse import differentiate

_PRODUCTS = ("MatMul", "MatMulNBits", "MatMulBnb4", "MatMulInteger", "MatMulIntegerToFloat")
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Tanh", "Cast", "Identity")
#: Tokens in a chunk. Each chunk reads the output layer's weight and, if that is trained in full, rewrites its gradient.
_CHUNK, _CHUNK_IF_TRAINED = 64, 256


@dataclass(frozen=True)
class OutputLayer:
    """The nodes from the last hidden states to the logits. They treat each token by itself."""

    #: Its inputs are those states, of shape [batch, tokens, width]. It captures the weights.
    graph: Graph
    #: The values that depend on a trained weight.
    active: frozenset[str]
    #: The floating-point captures among them.
    trained: tuple[str, ...]


def output_layer(forward: Forward, logits: Value) -> OutputLayer | None:
    """None if the logits are not made by a matrix product, and element-wise operators after it."""
    b, producers = forward.b, producers_in(forward.b.nodes)
    nodes: set[Node] = set()
    states: dict[str, None] = {}
    waiting = [logits.name]
    while waiting:
        node = producers.get(name := waiting.pop())
        if node is None or _rank(b.value(name)) != 3 or b.value(name).dims != logits.dims:
            return None
        ranks = {each: _rank(b.value(each)) for each in node.reads}
        if node.op_type in _PRODUCTS and (ranks[node.inputs[1]] == 2 or node.op_type == "MatMulNBits"):
            states[node.inputs[0]] = None
        elif node.op_type in _ELEMENTWISE and set(ranks.values()) <= {0, 1, 3}:
            waiting += [each for each, rank in ranks.items() if rank == 3]
        else:
            return None
        nodes.add(node)
    active = {weight.name for weight in forward.weights}
    for node in b.nodes:
        if not active.isdisjoint(node.reads):
            active.update(node.outputs)
    graph = Graph([node for node in b.nodes if node in nodes], tuple(states), (logits.name,))
    trained = tuple(name for name in graph.captures if name in active and is_continuous(b.value(name).type))
    return OutputLayer(graph, frozenset(active), trained)


def in_chunks(
    forward: Forward,
    layer: OutputLayer,
    labels: Value,
    ignored: int,
    loss: Callable[[Value, Value], tuple[Value, Value]],
    dtype: DType,
) -> Objective:
    """`loss(logits, labels)` gives a chunk's total and terms. Outside training, the scores are the predicted labels."""
    b = forward.b
    trained = [b.value(name) for name in layer.trained if forward.is_training]
    is_large = any(each.rank > 1 and all(dims.at_most(_CHUNK, size) for size in each.dims) for each in trained)
    size = _CHUNK_IF_TRAINED if is_large else _CHUNK
    states = [_chunked(b.value(name), size, 0) for name in layer.graph.inputs]
    is_active = [forward.is_training and name in layer.active for name in layer.graph.inputs]
    labels = _chunked(labels, size, ignored)
    sums = [b.constant(0, dtype), b.constant(0, dtype), *(widened(zeros_like(each)) for each in trained)]

    def step(*given: Value) -> list[Value]:
        earlier, (chunk_labels,), chunk_states = split(given, len(sums), 1)
        (logits,) = b.inline(layer.graph, chunk_states)
        total, terms = loss(widened(logits), chunk_labels)
        variables = [*trained, *itertools.compress(chunk_states, is_active)]
        grads = map(or_zeros, differentiate(b, [total], [b.like(1, total)], variables), variables)
        shares, stacked = split([total, terms, *grads], len(sums))
        if not forward.is_training:
            stacked = [b.ArgMax(logits, axis=-1, keepdims=0)]
        return [*(old + b.cast(share, old.dtype) for old, share in zip(earlier, shares, strict=True)), *stacked]

    series = [labels, *states]
    body = write_body(b, [*(each.tensor.plain() for each in sums), *map(_chunk_type, series)], step)
    results = b.multi("Scan", *sums, *series, outputs=len(body.outputs), body=body, num_scan_inputs=len(series))
    total, terms, *rest = results
    if not forward.is_training:
        return Objective(total, terms, b.Reshape(rest[0], [-1]))
    return Objective(
        total, terms, labels, [*zip([*trained, *itertools.compress(states, is_active)], rest, strict=True)]
    )


def _chunked(x: Value, size: int, fill: int) -> Value:
    """[batch, tokens, ...] as [chunks, size, ...], with `fill` after the last token."""
    b = x.builder
    count, rest = b.size(x, 0) * b.size(x, 1), b.shape(x, 2)
    chunks = (count + (size - 1)) / size
    padded = b.Pad(b.Reshape(x, [count, rest], allowzero=1), [0, chunks * size - count], b.like(fill, x), [0])
    return b.Reshape(padded, [chunks, size, rest], allowzero=1)


def _chunk_type(series: Value) -> TensorType:
    return TensorType(series.dtype, series.dims[1:])


def _rank(value: Value) -> int | None:
    shape = getattr(value.type, "shape", None)
    return None if shape is None else len(shape)
