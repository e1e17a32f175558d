"""Writing the user's own model again, with new weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import onnx

from sardonyx.errors import UnsupportedError
from sardonyx.formats.container import SMALL_BYTES, ModelContainer, clear_data
from sardonyx.formats.model_files import write_model
from sardonyx.formats.tensors import TensorReader
from sardonyx.formats.to_proto import write_node
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array
from sardonyx.training.parameters.stored import Edit, first_output
from sardonyx.training.rates import NEW_WEIGHTS


class Template:
    """The user's proto, with each parameter in a tensor of its own. It shares its large tensors with the trainer."""

    def __init__(
        self,
        source: onnx.ModelProto,
        reader: TensorReader,
        arrays: Mapping[str, Array],
        edits: Collection[Edit],
        left_out: Collection[str],
    ) -> None:
        """`arrays` are the tensors of `source`, as loaded. Each `write` must be given those that are `left_out`."""
        container = ModelContainer(onnx.ModelProto())
        container.proto.CopyFrom(source)
        for name, tensor in _stored(container.proto):
            if name in left_out:
                clear_data(tensor)
            elif name in arrays and arrays[name].nbytes >= SMALL_BYTES:
                container.put(tensor, arrays[name])
        for edit in edits:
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

    def write(self, path: Path, changed: Mapping[str, Array], external: bool | None) -> None:
        container = self._container.copy()
        for name, tensor in _stored(container.proto):
            if name in changed:
                container.put(tensor, changed[name])
        write_model(path, container, external)


def _apply(edit: Edit, container: ModelContainer) -> None:
    graph = container.proto.graph
    for position in reversed(range(len(graph.node))):
        key = first_output(graph.node[position].output)
        for node in reversed(edit.insertions.get(key, ())):
            graph.node.insert(position + 1, write_node(node))
        if key in edit.inputs:
            graph.node[position].input[:] = edit.inputs[key]
        if key in edit.tensors:
            del graph.node[position]
    for name, array in edit.tensors.items():
        container.put(graph.initializer.add(name=name), array)
        if container.proto.ir_version < 4:  # Then every initializer must be an input too.
            graph.input.append(onnx.helper.make_tensor_value_info(name, dtypes.to_code(array.dtype), array.shape))


def _stored(proto: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """The places of `stored_tensors` in the proto."""
    yield from ((tensor.name, tensor) for tensor in proto.graph.initializer)
    for node in proto.graph.node:
        if node.op_type == "Constant" and node.domain in ("", "ai.onnx"):
            yield from ((node.output[0], attribute.t) for attribute in node.attribute if attribute.name == "value")
