"""The model as the trainer needs it: weights as inputs, functions inlined, and each layer in the right mode."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from sardonyx.errors import GradientError, InputError, UnsupportedError
from sardonyx.formats.alignment import Slabs
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Value
from sardonyx.ir.constants import Initializers
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.types import TensorType
from sardonyx.ops.gradients import is_continuous
from sardonyx.ops.optimizers.steps import DOMAIN
from sardonyx.training.adaptation import Adaptation
from sardonyx.training.decoder import Decoder
from sardonyx.training.parameters.nesting import without_tensors
from sardonyx.training.parameters.recovery import Parameters
from sardonyx.training.parameters.selection import Patterns, choose
from sardonyx.training.parameters.stored import stored_tensors
from sardonyx.transforms.autodiff.recording import alias, builder_for
from sardonyx.transforms.inference import Inference, TypedBuilder
from sardonyx.transforms.lora.packing import keep_int8_weights_packed
from sardonyx.transforms.patterns.attention import fuse_attention
from sardonyx.transforms.pruning import prune
from sardonyx.transforms.scopes import rewrite_scopes


@dataclass(frozen=True)
class Inheritance:
    """What a run that began with a version 1 checkpoint changed in the model, beyond the weights that it now trains."""

    #: The copies of weights that were trained apart, and so no longer follow them.
    untied: frozenset[str] = frozenset()
    #: The values of tensors that were trained, and now are not.
    frozen: Mapping[str, Array] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.untied or self.frozen)


@dataclass
class Forward:
    """One forward pass in a builder, ready for more nodes."""

    b: TypedBuilder
    inputs: list[Value]
    output: Value
    #: The inputs that hold the weights and the running statistics, by their names in the model.
    held: dict[str, Value]
    #: The uint32 input from which Dropout draws.
    key: Value
    #: Those of `held` that are trained.
    weights: list[Value]
    is_training: bool
    #: The running statistics after this batch.
    statistics: dict[str, Value] = field(default_factory=dict)


class Network:
    """Owns the arrays that training changes. Those of 16-bit floats are held, and updated, in float32."""

    def __init__(
        self,
        parameters: Parameters,
        inference: Inference,
        patterns: Patterns,
        inheritance: Inheritance,
        *,
        dropout: bool,
        update_statistics: bool,
        adapters: Adaptation | None,
        decoder: Decoder | None,
    ) -> None:
        self.parameters, self.patterns, self.inheritance = parameters, patterns, inheritance
        self.inference, self.dropout = inference, dropout
        self.adapters, self.decoder = adapters, decoder
        graph, stored = parameters.graph, parameters.tensors
        if adapters:
            graph = _with_exact_activations(adapters.branches().applied_to(graph))
        if decoder:
            graph = decoder.applied_to(graph)
        self.model_inputs, output = list(graph.inputs), graph.outputs[0]
        read = {output, *(name for node in graph.nodes for name in node.reads)}
        supplied = decoder.supplied if decoder else {}
        self.inputs = {name: supplied.get(name) or parameters.types[name] for name in graph.inputs if name in read}
        #: The inputs that every batch must hold.
        self.required = [name for name in self.inputs if name not in supplied]
        output_type = parameters.types[output]
        if not (isinstance(output_type, TensorType) and is_continuous(output_type)):
            raise GradientError(f"output {output!r} is {output_type}; choose a floating-point tensor with `output`")
        self.output_type = output_type
        #: The types that inputs of no declared rank have in a batch.
        self.ranked: dict[str, TensorType] = {}
        _check_modes(graph, dropout=dropout, update_statistics=update_statistics)

        trained = choose(parameters, patterns, inheritance.untied)
        running = list(_running_statistics(graph, stored, trained)) if update_statistics else []
        slabs = Slabs()
        self.weights = {name: _own_copy(slabs, stored[name]) for name in trained}
        self.statistics = {name: _own_copy(slabs, stored[name]) for name in running}
        #: The stored tensors that are computed from trained weights instead.
        self.views = {
            name: view
            for name, view in parameters.views.items()
            if view.weight in self.weights and name not in inheritance.untied
        }
        graph = without_tensors(graph, {*trained, *running, *self.views, *inheritance.frozen, *parameters.packable})
        initializers = {**graph.initializers, **self._as_stored(inheritance.frozen)}
        graph = replace(graph, inputs=tuple(self.inputs), initializers=initializers)
        self._graph = fuse_attention(graph, inference.registry)
        #: The trained weights that a body stores. A batch may take another branch, and leave them out.
        self.nested = self.weights.keys() & parameters.nested.values()
        if decoder:
            self._infer_output_type()

    def changed_tensors(self) -> dict[str, Array]:
        """The present value of every tensor that may differ from the file's, in the file's element type."""
        changed = self._as_stored({**self.inheritance.frozen, **self.weights, **self.statistics})
        return changed | {name: view.of_array(changed[view.weight]) for name, view in self.views.items()}

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the tensors that a checkpoint does not hold."""
        return self.fingerprint_without({*self.weights, *self.statistics, *self.inheritance.frozen})

    def fingerprint_without(self, held: Collection[str], version: int = 3) -> str:
        """A digest of the model's other tensors as they are now, in the order of their use and without their names.

        Shapes and indices are left out, since they differ between two exports of one network. `version` is that of
        the checkpoint format.
        """
        digest, graphs = hashlib.sha256(), list(self.parameters.graph.walk())
        stored = {name: array for graph in graphs for name, array in stored_tensors(graph).items()}
        stored |= self._as_stored({name: array for name, array in self.weights.items() if name not in held})
        copies = {name for name, view in self.views.items() if view.weight in held}
        names = dict.fromkeys(name for graph in graphs for node in graph.nodes for name in node.reads)
        if version == 2:  # Of the tensors of several bodies that share a name, it saw only the last.
            in_file = {name: own for (_, own), name in self.parameters.nested.items()}
            names = dict.fromkeys({in_file.get(name, name): name for name in names}.values())
        for name in names:
            array = stored.get(name)
            if array is None or name in held or name in copies:
                continue
            if name in self.parameters.packable:
                array = self.parameters.packable[name].evaluate()
            elif name in self.views:
                array = self.views[name].of_array(stored[self.views[name].weight])
            if dtypes.is_float(array.dtype) or (dtypes.is_integer(array.dtype) and array.itemsize < 8):
                digest.update(f"{dtypes.onnx_name(array.dtype)}{list(array.shape)}".encode())
                digest.update(np.ravel(array).view(np.uint8).data)
        return digest.hexdigest()

    def assume_ranks(self, ranks: Mapping[str, int]) -> None:
        """Give ranks to inputs that declare none, since gradient rules need them. The sizes stay open."""
        self.ranked = {
            name: TensorType(getattr(self.inputs[name], "dtype", None), tuple(dims.unknown(name) for _ in range(rank)))
            for name, rank in ranks.items()
        }
        self._infer_output_type()

    def _infer_output_type(self) -> None:
        output_type = self.forward(training=False).output.type
        assert isinstance(output_type, TensorType)
        self.output_type = output_type

    def forward(self, *, training: bool, any_rank: bool = False) -> Forward:
        """With `any_rank`, the inputs are as the model declares them, whatever ranks have been assumed."""
        graph = self._graph if any_rank else replace(self._graph, types={**self._graph.types, **self.ranked})
        b = builder_for(graph, self.inference)
        for name, constant in self.parameters.packable.items():
            b.declare(TensorType(constant.dtype, constant.shape), name)
        held = {}
        for name, array in (self.weights | self.statistics).items():
            stored = self.parameters.tensors[name].dtype
            held[name] = b.declare(TensorType(array.dtype, array.shape), name if stored == array.dtype else None)
            if stored != array.dtype:
                b.add(alias(b.cast(held[name], stored).name, name))
        for name, view in self.views.items():
            b.add(alias(view.of_value(b.value(view.weight)).name, name))
        inputs, key = [*map(b.value, self.inputs)], b.declare(TensorType(np.dtype(np.uint32), ()))
        forward = Forward(
            b, inputs, b.value(graph.outputs[0]), held, key, [held[name] for name in self.weights], training
        )
        for index, node in enumerate(self._graph.nodes):
            if (node.domain, node.op_type) == ("", "Dropout"):
                _dropout(forward, node, index, is_on=training and self.dropout)
            elif (node.domain, node.op_type) == ("", "BatchNormalization"):
                _batch_normalization(forward, node, is_on=training and bool(self.statistics))
            else:
                b.add(node)
        return forward

    def runnable(self, graph: Graph) -> Graph:
        """A graph that was built on `forward`, with the initializers that its builder only declared."""
        initializers = Initializers({**Initializers.of(graph.initializers).constants, **self.parameters.packable})
        graph = prune(replace(graph, initializers=initializers), graph.inputs, graph.outputs)
        return keep_int8_weights_packed(graph, self.inference.registry)

    def _as_stored(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: array.astype(self.parameters.tensors[name].dtype, copy=False) for name, array in arrays.items()}


def _own_copy(slabs: Slabs, array: Array) -> Array:
    return slabs.filled(array.shape, dtypes.working(array.dtype), array)


def _with_exact_activations(graph: Graph) -> Graph:
    """`accuracy_level` lets MatMulNBits round its input to int8. That noise would go into every gradient."""

    def exact(node: Node) -> Node:
        return (
            replace(node, attributes={**node.attributes, "accuracy_level": 0})
            if node.op_type == "MatMulNBits"
            else node
        )

    return rewrite_scopes(graph, lambda _, each: replace(each, nodes=list(map(exact, each.nodes))))


def _check_modes(graph: Graph, *, dropout: bool, update_statistics: bool) -> None:
    present = {node.op_type for node in graph.nodes if not node.domain}
    for option, is_on, op_type, fate in (
        ("dropout", dropout, "Dropout", "remove those"),
        ("update_statistics", update_statistics, "BatchNormalization", "fold those into the layers before them"),
    ):
        if is_on and op_type not in present:
            raise InputError(
                f"{option} would do nothing: the output depends on no {op_type} node in the main graph. Exporters "
                f"{fate}; leave {option} out, or export the model in training mode and without optimization"
            )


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
