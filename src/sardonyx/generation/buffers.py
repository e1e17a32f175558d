"""Turning a decoder's past and present tensors into buffers that it writes in place.

A buffer has spare rows, so its shape says nothing about the number of tokens. Two patterns can work with one:

- GroupQueryAttention, which learns the length from `seqlens_k`;
- `present = Concat(past, new)`, which becomes a TensorScatter into the buffer, and a view of its filled rows.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from sardonyx.generation.editing import Editor, is_standard
from sardonyx.generation.interface import Interface, State
from sardonyx.ir.builder import Value
from sardonyx.ir.dims import UNREACHABLE
from sardonyx.ir.dtypes import INT32, to_code
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.order import needed_nodes

#: Positions among GroupQueryAttention's inputs.
_PAST_KEY, _PAST_VALUE, _TOTAL_LENGTH, _BIAS = 3, 4, 6, 10


def find_appenders(graph: Graph, states: Collection[State]) -> dict[State, Node]:
    """For each state that can be a buffer, the one node that appends to it."""
    b = Editor(graph)
    found = {state: node for state in states if (node := _appender(b, state))}
    pasts = {state.past for state in found}
    return {  # Keys and values share one capacity.
        state: node
        for state, node in found.items()
        if not _is_grouped_query(node) or pasts.issuperset(node.inputs[_PAST_KEY : _PAST_VALUE + 1])
    }


def needs_only_lengths(graph: Graph, interface: Interface, appenders: Mapping[State, Node]) -> bool:
    """Whether no shape in the graph depends on the number of earlier tokens, once it works on buffers.

    That holds if GroupQueryAttention keeps all states that grow, and the mask is only ever summed.
    """
    attentions = set(appenders.values())
    growing = {state for state in interface.states if state.axis is not None}
    if growing != appenders.keys() or not all(map(_is_grouped_query, attentions)):
        return False
    if any(any(node.inputs[_BIAS : _BIAS + 1]) for node in attentions):
        return False
    nodes = [_with_input(node, _TOTAL_LENGTH, "") if node in attentions else node for node in graph.nodes]
    b = Editor(replace(graph, nodes=needed_nodes(nodes, graph.outputs)))
    return all(len(b.readers[state.past]) == 1 for state in appenders) and all(
        is_standard(node, "ReduceSum") and _axis_summed(b, node) in (1, -1) for node in b.readers[interface.mask or ""]
    )


def write_in_place(
    b: Editor, appenders: Mapping[State, Node], start: Value, end: Value, *, by_value: bool
) -> dict[State, str]:
    """Adds the graph's nodes to `b`, changed to write rows `start` to `end`. Returns each buffer's new value."""
    states = {state.past: state for state in appenders}
    written = {state: state.present for state in appenders}
    capacity = None
    for node in b.graph.nodes:
        state = next(filter(None, map(states.get, node.inputs)), None)
        if _is_grouped_query(node):
            # A cache that evicts could not go back to a shared prefix. The window itself is another attribute.
            attributes = {key: value for key, value in node.attributes.items() if key != "sliding_window_cache"}
            node = replace(node, attributes=attributes)
            if by_value and state:  # The total length only has to be a bound.
                if capacity is None:
                    capacity = b.cast(b.size(b.value(state.past), 2), INT32)
                node = _with_input(node, _TOTAL_LENGTH, capacity.name)
            b.add(node)
        elif state is None or state.axis is None:
            b.add(node)
        elif is_standard(node, "Shape"):
            shape = b.Concat(list(state.shape[: state.axis]), start, list(state.shape[state.axis + 1 :]), axis=0)
            bounds = [node.attributes.get("start", 0)], [node.attributes.get("end", UNREACHABLE)]
            b.define(node.outputs[0], b.Slice(shape, *bounds))
        else:
            buffer = b.TensorScatter(b.value(state.past), b.value(node.inputs[1]), start, axis=state.axis)
            b.define(node.outputs[0], b.Slice(buffer, [0], end, [state.axis]))
            written[state] = buffer.name
    return written


def _appender(b: Editor, state: State) -> Node | None:
    readers = [node for node in b.readers[state.past] if not is_standard(node, "Shape")]
    if state.axis is None or len(readers) != 1:
        return None
    node, present = readers[0], b.source(state.present)
    if is_standard(node, "Concat"):
        if (cast := b.made_by(present, "Cast")) and cast.attributes["to"] == to_code(state.dtype):
            present = cast.inputs[0]  # GPT-J and GPT-Neo cast their keys to the type that they already have.
        is_append = node.inputs[0] == state.past and len(node.inputs) == 2 and node.outputs[0] == present
        return node if is_append and node.attributes["axis"] % len(state.shape) == state.axis else None
    if not _is_grouped_query(node) or state.axis != 2:
        return None
    is_paired = (state.past, present) in zip(node.inputs[_PAST_KEY : _PAST_VALUE + 1], node.outputs[1:], strict=False)
    # Any other reader would see the spare rows.
    is_private = all(each.outputs == (state.present,) for each in (*b.readers[present], *b.readers[state.present]))
    return node if is_paired and is_private else None


def _is_grouped_query(node: Node) -> bool:
    return node.op_type == "GroupQueryAttention" and node.domain == "com.microsoft"


def _with_input(node: Node, position: int, name: str) -> Node:
    return replace(node, inputs=(*node.inputs[:position], name, *node.inputs[position + 1 :]))


def _axis_summed(b: Editor, node: Node) -> int | None:
    axes = (b.integer(node.inputs[1]),) if len(node.inputs) > 1 else node.attributes.get("axes", ())
    return axes[0] if len(axes) == 1 else None
