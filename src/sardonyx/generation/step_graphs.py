"""From an exported decoder to the graphs that generation runs.

Each takes the new tokens and the length of the sequence with them, and makes its own mask and positions. Its first
output is the last position's logits, as a float32 vector.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sardonyx.errors import ShapeError
from sardonyx.generation.buffers import find_appenders, needs_only_lengths, write_in_place
from sardonyx.generation.editing import Editor
from sardonyx.generation.interface import Interface, State
from sardonyx.generation.last_position import keep_last_position
from sardonyx.ir import dims
from sardonyx.ir.builder import Value
from sardonyx.ir.constants import Initializers
from sardonyx.ir.dtypes import FLOAT32, INT64
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import SMALL, UNKNOWN, TensorType
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference
from sardonyx.transforms.pruning import prune


class StepGraph(NamedTuple):
    """Inputs: tokens, length, the states that are passed, the buffers, `encoded`. Outputs: logits and the states."""

    graph: Graph
    updates: Mapping[str, str]
    #: Whether the length is a number, so that one binding serves all lengths. If not, it is an array so long.
    length_is_value: bool
    #: The inputs that come from the encoder, or from the first step's attention to it.
    encoded: tuple[str, ...]


def first_step(graph: Graph, interface: Interface, presents: Sequence[str]) -> Graph:
    """The graph for a step without a past. Inputs: tokens and the encoder's. Outputs: logits and `presents`."""
    b = Editor(_for_prompts(graph, interface, presents))
    tokens = b.declare(TensorType(INT64, (1, dims.symbol("tokens"))))
    _define_inputs(b, interface, tokens, b.constant([0], INT64), b.size(tokens, 1), length_is_value=False)
    for state in (*interface.states, *interface.cross_attention):
        b.constant(np.zeros(state.shape, state.dtype), name=state.past)
    if interface.switch:
        b.constant([False], name=interface.switch)
    b.nodes += b.graph.nodes
    return _finish(b, interface, [tokens.name, *_declare_encoded(b, interface.encoder_inputs)], presents)


def later_step(graph: Graph, interface: Interface, buffered: Collection[State], *, one_token: bool) -> StepGraph:
    """The graph for a step after any number of tokens. `buffered` are the states that it writes in place."""
    presents = [state.present for state in interface.states]
    graph = _pruned(graph, interface, presents) if one_token else _for_prompts(graph, interface, presents)
    appenders = find_appenders(graph, buffered)
    length_is_value = needs_only_lengths(graph, interface, appenders)

    b = Editor(graph)
    tokens = b.declare(TensorType(INT64, (1, 1 if one_token else dims.symbol("tokens"))))
    given = b.declare(TensorType(INT64, (1,) if length_is_value else (dims.symbol("length"),)))
    end = given if length_is_value else b.Shape(given)
    start = end - b.size(tokens, 1)
    _define_inputs(b, interface, tokens, start, end, length_is_value=length_is_value)
    if interface.switch:
        b.constant([True], name=interface.switch)
    written = write_in_place(b, appenders, start, end, by_value=length_is_value)

    passed = [state for state in interface.states if state not in buffered]
    for state in interface.states:
        rows = dims.symbol("capacity" if state in buffered else "start")
        shape = tuple(rows if axis == state.axis else size for axis, size in enumerate(state.shape))
        b.declare(TensorType(state.dtype, shape), state.past)
    encoded = _declare_encoded(b, [*interface.encoder_inputs, *(state.past for state in interface.cross_attention)])
    inputs = [tokens.name, given.name, *(state.past for state in (*passed, *buffered)), *encoded]
    updates = {written[state]: state.past for state in buffered}
    outputs = [*(state.present for state in passed), *updates]
    return StepGraph(_finish(b, interface, inputs, outputs), updates, length_is_value, tuple(encoded))


def accepts_chunks(step: StepGraph, registry: Registry) -> bool:
    """Whether the shapes in `step` fit for three tokens after two earlier ones."""
    sizes = {"tokens": 3, "start": 2, "length": 5, "capacity": 8}
    types = [step.graph.types.get(name, UNKNOWN) for name in step.graph.inputs]
    types = [
        each.with_shape(sizes.get(str(size), size) for size in each.shape)
        if isinstance(each, TensorType) and each.shape
        else each
        for each in types
    ]
    # Weights count as inputs, since reading one that is packed already would unpack it.
    constants = Initializers.of(step.graph.initializers).constants
    weights = {name: TensorType(each.dtype, each.shape) for name, each in constants.items() if each.size > SMALL}
    graph = prune(step.graph, [*step.graph.inputs, *weights], step.graph.outputs)
    try:
        Inference(registry).graph(graph, [*types, *weights.values()])
    except ShapeError:
        return False
    return True


def _pruned(graph: Graph, interface: Interface, presents: Sequence[str]) -> Graph:
    inputs = [name for name in graph.inputs if name not in graph.initializers]
    return prune(graph, inputs, [interface.logits, *presents])


def _for_prompts(graph: Graph, interface: Interface, presents: Sequence[str]) -> Graph:
    return keep_last_position(_pruned(graph, interface, presents), interface.tokens, interface.logits)


def _define_inputs(
    b: Editor, interface: Interface, tokens: Value, start: Value, end: Value, *, length_is_value: bool
) -> None:
    """Computes the decoder's own inputs for `tokens`, whose positions are `start` to `end`."""
    positions = start + b.Range(0, b.Squeeze(b.size(tokens, 1)), 1)
    position_shape = [1, 1] if interface.position_axes is None else [interface.position_axes, 1, 1]
    # A mask that is only summed may as well hold its sum.
    mask = b.Unsqueeze(end, [0]) if length_is_value else b.Expand([1], [1, end])
    for name, value in (
        (interface.tokens, tokens),
        (interface.mask, mask),
        (interface.positions, b.Expand(positions, position_shape)),
        (interface.cache_positions, positions),
        (interface.logits_to_keep, b.constant(1, INT64)),
    ):
        if name:
            declared = b.graph.types.get(name)
            dtype = declared.dtype if isinstance(declared, TensorType) and declared.dtype is not None else INT64
            b.define(name, value if dtype == INT64 else b.cast(value, dtype))


def _declare_encoded(b: Editor, names: Sequence[str]) -> Sequence[str]:
    """Gives the inputs that come from the encoder a batch of one."""
    for name in names:
        declared = b.graph.types.get(name)
        if isinstance(declared, TensorType) and declared.shape:
            b.declare(declared.with_shape((1, *declared.shape[1:])), name)
    return names


def _finish(b: Editor, interface: Interface, inputs: Sequence[str], states: Sequence[str]) -> Graph:
    last = b.Slice(b.value(interface.logits), [-1], [dims.UNREACHABLE], [-2])
    graph = b.edited(inputs, [b.cast(b.Reshape(last, [-1]), FLOAT32).name, *states])
    types = {name: graph.types[name] for name in inputs if name in graph.types}
    return replace(prune(graph, inputs, graph.outputs), types=types)
