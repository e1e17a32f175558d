"""Writing the user's own model again, with new weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx

from sardonyx.errors import UnsupportedError
from sardonyx.formats.container import SMALL_BYTES, ModelContainer, clear_data
from sardonyx.formats.tensors import TensorReader
from sardonyx.formats.to_proto import write_node
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Node
from sardonyx.training.network import Network
from sardonyx.training.parameters.recovery import Parameters
from sardonyx.training.parameters.stored import Edit, first_output
from sardonyx.training.rates import NEW_WEIGHTS
from sardonyx.transforms.lora.adapters import Branches
from sardonyx.transforms.scopes import Scope

#: For a model that has no standard operator until it gets adapters.
_ADAPTERS_OPSET = 13


class Template:
    """The user's proto, with each parameter in a tensor of its own. It shares its large tensors with the trainer."""

    def __init__(
        self,
        source: onnx.ModelProto,
        reader: TensorReader,
        arrays: Mapping[str, Array],
        parameters: Parameters,
        left_out: Collection[str],
    ) -> None:
        """`arrays` are the tensors of `source`, as loaded. Those that are `left_out` come from the network."""
        container = ModelContainer(onnx.ModelProto())
        container.proto.CopyFrom(source)
        self._nested = parameters.nested
        for name, tensor in self._stored(container.proto):
            if name in left_out:
                clear_data(tensor)
            elif name in arrays and arrays[name].nbytes >= SMALL_BYTES:
                container.put(tensor, arrays[name])
        for edit in parameters.edits:
            _apply(edit, container)
        metadata = container.proto.metadata_props
        for entry in [each for each in metadata if each.key == NEW_WEIGHTS]:  # Once trained, a head is no longer new.
            metadata.remove(entry)
        container.gather(reader)
        self._container = container.copy()

    def check_replaceable(self, names: Collection[str]) -> None:
        for sparse in self._container.proto.graph.sparse_initializer:
            if (name := sparse.values.name) in names:
                raise UnsupportedError(f"{name!r} is stored as a sparse tensor: leave it out of trainable")

    def filled(self, network: Network) -> ModelContainer:
        """The model with the network's present weights. Adapters are merged where they can be, and else added."""
        container, changed = self._container.copy(), network.changed_tensors()
        if adapters := network.adapters:
            changed |= adapters.merged_weights(network.parameters, network.weights)
        changed |= {name: each.evaluate() for name, each in network.parameters.packable.items() if name not in changed}
        for name, tensor in self._stored(container.proto):
            if name in changed:
                container.put(tensor, changed[name])
        if adapters:
            _add_branches(adapters.branches(only_unmerged=True), changed, container)
        return container

    def _stored(self, proto: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
        """The places of the stored tensors in the proto, by the trainer's names for them."""
        for scope, graph in _scopes(proto.graph):
            tensors = [(tensor.name, tensor) for tensor in graph.initializer]
            for node in graph.node:
                if node.op_type == "Constant" and node.domain in ("", "ai.onnx"):
                    tensors += [(node.output[0], each.t) for each in node.attribute if each.name == "value"]
            for name, tensor in tensors:
                if not scope or (scope, name) in self._nested:
                    yield self._nested.get((scope, name), name), tensor


def _apply(edit: Edit, container: ModelContainer) -> None:
    graph = container.proto.graph
    for position in reversed(range(len(graph.node))):
        key = first_output(graph.node[position].output)
        _insert_after(graph, position, edit.insertions.get(key, ()))
        if key in edit.inputs:
            graph.node[position].input[:] = edit.inputs[key]
        if key in edit.tensors:
            del graph.node[position]
    _add_initializers(edit.tensors, container)


def _add_branches(branches: Branches, values: Mapping[str, Array], container: ModelContainer) -> None:
    proto = container.proto
    for scope, graph in list(_scopes(proto.graph)):
        for position in reversed(range(len(graph.node))):
            if branch := branches.by_output.get((scope, first_output(graph.node[position].output))):
                graph.node[position].output[0] = branch.frozen_output
                _insert_after(graph, position, branch.nodes)
    _add_initializers({name: values[name] for name in branches.adapters} | branches.constants, container)
    if branches.by_output and not any(each.domain in ("", "ai.onnx") for each in proto.opset_import):
        proto.opset_import.add(domain="", version=_ADAPTERS_OPSET)


def _insert_after(graph: onnx.GraphProto, position: int, nodes: Sequence[Node]) -> None:
    for node in reversed(nodes):
        graph.node.insert(position + 1, write_node(node))


def _add_initializers(tensors: Mapping[str, Array], container: ModelContainer) -> None:
    graph = container.proto.graph
    for name, array in tensors.items():
        container.put(graph.initializer.add(name=name), array)
        if container.proto.ir_version < 4:  # Then every initializer must be an input too.
            graph.input.append(onnx.helper.make_tensor_value_info(name, dtypes.to_code(array.dtype), array.shape))


def _scopes(graph: onnx.GraphProto, scope: Scope = ()) -> Iterator[tuple[Scope, onnx.GraphProto]]:
    yield scope, graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _scopes(attribute.g, (*scope, first_output(node.output), attribute.name))
