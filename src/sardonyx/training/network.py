"""The model as the trainer needs it: weights as inputs, functions inlined, and each layer in the right mode."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from sardonyx.errors import GradientError, UnsupportedError
from sardonyx.formats.alignment import Slabs
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Value
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.types import TensorType, Unknown, ValueType
from sardonyx.ops.gradients import is_continuous
from sardonyx.ops.optimizers.steps import DOMAIN
from sardonyx.training.weights import choose, stored_constants
from sardonyx.transforms.autodiff.recording import alias, builder_for, expansion
from sardonyx.transforms.inference import Inference, TypedBuilder
from sardonyx.transforms.pruning import prune


@dataclass
class Forward:
    """One forward pass in a builder, ready for more nodes."""

    b: TypedBuilder
    output: Value
    #: The inputs that hold the weights and the running statistics, by their names in the model.
    held: dict[str, Value]
    #: The uint32 input from which Dropout draws.
    key: Value
    #: The running statistics after this batch.
    statistics: dict[str, Value] = field(default_factory=dict)


class Network:
    """Owns the arrays that training changes. Those of 16-bit floats are held, and updated, in float32."""

    def __init__(
        self,
        graph: Graph,
        inference: Inference,
        output: str,
        trainable: Iterable[str] | None,
        *,
        dropout: bool,
        update_statistics: bool,
    ) -> None:
        self.inference = inference
        self.dropout = dropout
        self.model_inputs = [name for name in graph.inputs if name not in graph.initializers]
        flat, types = _inline_functions(prune(graph, self.model_inputs, [output]), inference)
        read = {output, *(name for node in flat.nodes for name in node.reads)}
        self.inputs = {name: types[name] for name in self.model_inputs if name in read}
        output_type = types[output]
        if not (isinstance(output_type, TensorType) and is_continuous(output_type)):
            raise GradientError(f"output {output!r} is {output_type}; choose a floating-point tensor with `output`")
        self.output_type = output_type
        #: The types that inputs of no declared rank have in a batch.
        self.ranked: dict[str, TensorType] = {}

        stored = stored_constants(graph)
        trained = choose(flat, types, stored, trainable)
        running = list(_running_statistics(flat, stored, trained)) if update_statistics else []
        slabs = Slabs()
        self.weights = {name: _own_copy(slabs, stored[name]) for name in trained}
        self.statistics = {name: _own_copy(slabs, stored[name]) for name in running}
        self.stored_dtypes = {name: stored[name].dtype for name in (*trained, *running)}
        self._graph = replace(
            flat,
            inputs=tuple(self.inputs),
            nodes=[node for node in flat.nodes if node.outputs[0] not in self.stored_dtypes],
            initializers={name: each for name, each in flat.initializers.items() if name not in self.stored_dtypes},
        )

    def assume_ranks(self, ranks: Mapping[str, int]) -> None:
        """Give ranks to inputs that declare none, since gradient rules need them. The sizes stay open."""
        self.ranked = {
            name: TensorType(getattr(self.inputs[name], "dtype", None), tuple(dims.unknown(name) for _ in range(rank)))
            for name, rank in ranks.items()
        }
        output_type = self.forward(training=False).output.type
        assert isinstance(output_type, TensorType)
        self.output_type = output_type

    def forward(self, *, training: bool, any_rank: bool = False) -> Forward:
        """With `any_rank`, the inputs are as the model declares them, whatever ranks have been assumed."""
        graph = self._graph if any_rank else replace(self._graph, types={**self._graph.types, **self.ranked})
        b = builder_for(graph, self.inference)
        held = {}
        for name, array in (self.weights | self.statistics).items():
            stored = self.stored_dtypes[name]
            held[name] = b.declare(TensorType(array.dtype, array.shape), name if stored == array.dtype else None)
            if stored != array.dtype:
                b.add(alias(b.cast(held[name], stored).name, name))
        forward = Forward(b, b.value(self._graph.outputs[0]), held, b.declare(TensorType(np.dtype(np.uint32), ())))
        for index, node in enumerate(self._graph.nodes):
            if (node.domain, node.op_type) == ("", "Dropout"):
                _dropout(forward, node, index, is_on=training and self.dropout)
            elif (node.domain, node.op_type) == ("", "BatchNormalization"):
                _batch_normalization(forward, node, is_on=training and bool(self.statistics))
            else:
                b.add(node)
        return forward


def _own_copy(slabs: Slabs, array: Array) -> Array:
    return slabs.filled(array.shape, dtypes.working(array.dtype), array)


def _inline_functions(graph: Graph, inference: Inference) -> tuple[Graph, Mapping[str, ValueType]]:
    b = builder_for(graph, inference)

    def add(nodes: Iterable[Node]) -> None:
        for node in nodes:
            if (node.domain, node.op_type, node.overload) in inference.registry.functions:
                with suppress(Unknown):
                    add(expansion(b, inference.registry.bind(node)))
                    continue
            b.add(node)

    add(graph.nodes)
    return replace(graph, nodes=b.nodes, initializers=dict(b.constants)), b.types


def _running_statistics(graph: Graph, stored: Mapping[str, Array], trained: Iterable[str]) -> Iterator[str]:
    used = set(trained)
    for node in graph.nodes:
        if (node.domain, node.op_type) == ("", "BatchNormalization"):
            for name in node.inputs[3:]:
                if name not in stored or name in used:
                    raise UnsupportedError(f"{node} cannot update {name!r}, which is not a stored tensor of its own")
                used.add(name)
                yield name


def _dropout(forward: Forward, node: Node, salt: int, *, is_on: bool) -> None:
    b = forward.b
    x = b.value(node.inputs[0])
    if is_on:
        given = node.inputs[1] if len(node.inputs) > 1 else ""
        ratio = b.value(given) if given else b.constant(node.attributes.get("ratio", 0.5), np.float32)
        noise = b.op("KeyedUniformLike", x, forward.key, domain=DOMAIN, salt=salt)
        mask = noise >= b.cast(ratio, dtypes.FLOAT32)
        y = b.Where(mask, x * b.CastLike(1 / (1 - ratio), x), b.like(0, x))
    else:
        y, mask = x, b.Expand(np.array(True), b.shape(x))
    results = y, mask if node.version >= 10 else b.CastLike(mask, x)
    for result, name in zip(results, node.outputs, strict=False):
        if name:
            b.add(alias(result.name, name))


def _batch_normalization(forward: Forward, node: Node, *, is_on: bool) -> None:
    b = forward.b
    if not is_on and len(node.outputs) == 1 and node.version >= 7 and not node.attributes.get("training_mode"):
        b.add(node)
        return
    attributes = {name: node.attributes[name] for name in ("epsilon", "momentum") if name in node.attributes}
    updated = [b.fresh_name("statistic") for _ in range(2)] if is_on else []
    attributes["training_mode"] = int(is_on)
    b.add(replace(node, outputs=(node.outputs[0], *updated), attributes=attributes, version=NEWEST[""]))
    for old, new in zip(node.inputs[3:], updated, strict=False):
        forward.statistics[old] = b.cast(b.value(new), forward.held[old].dtype)
    for source, name in zip(updated or node.inputs[3:], node.outputs[1:], strict=False):
        if name:
            b.add(alias(source, name))
