"""A language model as it is trained: on whole sequences, and so with an empty cache of keys and values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sardonyx.errors import InputError, UnsupportedError
from sardonyx.formats.feeds import as_array
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import TensorType, ValueType, static
from sardonyx.transforms.autodiff.recording import alias

TOKENS, MASK, _POSITIONS = "input_ids", "attention_mask", "position_ids"
#: In a merged Optimum export, the condition of an If whose other branch is the decoder without a cache.
_SWITCH = "use_cache_branch"


def has_cache(graph: Graph) -> bool:
    return TOKENS in graph.inputs and any(map(_is_past, graph.inputs))


class Decoder:
    """Supplies the inputs that follow from the tokens: the cache, and by default the mask and the positions."""

    def __init__(self, graph: Graph, head_size: int | None) -> None:
        self.tokens = TOKENS if TOKENS in graph.inputs or not graph.inputs else graph.inputs[0]
        declared = graph.types.get(self.tokens)
        if not (isinstance(declared, TensorType) and declared.shape and len(declared.shape) == 2):
            raise InputError(
                f"a language model takes tokens of shape [batch, length] in {TOKENS!r} or in its first input, "
                f"but {self.tokens!r} is {declared}"
            )
        self._cache = {name for name in graph.inputs if _is_past(name)}
        #: Feeds that are dropped. A model that takes no mask is causal, and does not see padding on the right.
        self._unused = self._cache | ({MASK} - set(graph.inputs)) | {_SWITCH}
        read = {name for node in self._without_cache(graph).nodes for name in node.reads}
        #: The types of the inputs that need not be fed.
        self.supplied: dict[str, TensorType] = {}
        for name in graph.inputs:
            own = graph.types.get(name)
            if isinstance(own, TensorType) and name in (MASK, _POSITIONS) and len(own.shape or ()) == 2:
                self.supplied[name] = own.with_shape(declared.shape)
            elif isinstance(own, TensorType) and name in self._cache and name in read:
                self.supplied[name] = _emptied(name, own, declared, head_size)

    def applied_to(self, graph: Graph) -> Graph:
        return replace(self._without_cache(graph), types={**graph.types, **self.supplied})

    def completed(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.tokens not in feeds or (tokens := as_array(self.tokens, feeds[self.tokens])).ndim != 2:
            return feeds  # The check of the inputs will say what is wrong.
        for name in self._cache.intersection(feeds):
            if np.size(feeds[name]):
                raise InputError(f"training reads whole sequences, so leave out {name!r}, or feed it with no tokens")
        if MASK in self._unused and MASK in feeds and (np.diff(as_array(MASK, feeds[MASK]).astype(int)) > 0).any():
            raise InputError(f"the model takes no {MASK}, so its padding must be on the right")
        given = {name: value for name, value in feeds.items() if name not in self._unused}
        return {name: self._default(name, tokens) for name in self.supplied if name not in given} | given

    def _default(self, name: str, tokens: Array) -> Array:
        declared = self.supplied[name]
        if name == _POSITIONS:
            return np.tile(np.arange(tokens.shape[1], dtype=declared.dtype), (len(tokens), 1))
        return np.ones(tokens.shape if name == MASK else (len(tokens), *map(static, declared.dims[1:])), declared.dtype)

    def _without_cache(self, graph: Graph) -> Graph:
        nodes, initializers = list[Node](), dict(graph.initializers)
        for node in graph.nodes:
            if node.op_type == "If" and node.inputs == (_SWITCH,):
                branch = node.attributes["else_branch"]
                pairs = zip(branch.outputs, node.outputs, strict=True)
                nodes += [*branch.nodes, *(alias(inner, outer) for inner, outer in pairs if inner != outer)]
                initializers |= branch.initializers
            elif node.op_type == "GroupQueryAttention" and self._cache.issuperset(node.inputs[3:5]):
                attributes = {key: value for key, value in node.attributes.items() if key != "sliding_window_cache"}
                nodes.append(replace(node, inputs=(*node.inputs[:3], "", "", *node.inputs[5:]), attributes=attributes))
            elif (
                node.op_type == "Concat"
                and node.inputs[0] in self._cache
                and _open_axes(graph.types.get(node.inputs[0]))
            ):
                nodes.append(replace(node, inputs=node.inputs[1:]))
            else:
                nodes.append(node)
        return replace(graph, nodes=nodes, initializers=initializers)


def _is_past(name: str) -> bool:
    return name.startswith("past")


def _open_axes(past: ValueType | None) -> int:
    """Besides that of the batch. A cache has one, for the tokens; a recurrent layer's state has none."""
    return sum(not isinstance(size, int) for size in (getattr(past, "shape", None) or ())[1:])


def _emptied(name: str, past: TensorType, tokens: TensorType, head_size: int | None) -> TensorType:
    if head_size and _open_axes(past) > 1:
        past = past.with_shape((*past.dims[:-1], head_size))
    sizes = (past.shape or ())[1:]
    if _open_axes(past) > 1 or not sizes:
        raise UnsupportedError(f"the model's input {name!r} is {past}, which does not show what an empty cache is")
    return past.with_shape((tokens.dims[0], *(size if isinstance(size, int) else 0 for size in sizes)))
