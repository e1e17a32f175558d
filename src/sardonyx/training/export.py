"""Writing the user's own model again, with new weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import onnx

from sardonyx.errors import UnsupportedError
from sardonyx.formats.container import SMALL_BYTES, ModelContainer, clear_data
from sardonyx.formats.load import ModelSource, path_of, read_proto
from sardonyx.formats.model_files import write_model
from sardonyx.formats.source_files import check_unchanged
from sardonyx.formats.tensors import TensorReader
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Model
from sardonyx.training.weights import stored_tensors


class Template:
    """The user's proto, without the tensors that training changes. It shares the others with `loaded`."""

    def __init__(self, source: ModelSource, loaded: Model, changing: Iterable[str]) -> None:
        changing = set(changing)
        container = ModelContainer(onnx.ModelProto())
        container.proto.CopyFrom(read_proto(source))
        for sparse in container.proto.graph.sparse_initializer:
            if sparse.values.name in changing:
                raise UnsupportedError(
                    f"{sparse.values.name!r} is stored as a sparse tensor: leave it out of trainable"
                )
        arrays = stored_tensors(loaded.graph)
        for name, tensor in _stored(container.proto):
            if name in changing:
                clear_data(tensor)
            elif name in arrays and arrays[name].nbytes >= SMALL_BYTES:
                container.put(tensor, arrays[name])
        container.gather(TensorReader(path_of(source)))
        check_unchanged(loaded.files)
        self._container = container.copy()

    def write(self, path: Path, changed: Mapping[str, Array], external: bool | None) -> None:
        container = self._container.copy()
        for name, tensor in _stored(container.proto):
            if name in changed:
                container.put(tensor, changed[name])
        write_model(path, container, external)


def _stored(proto: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """The places of `stored_tensors` in the proto."""
    yield from ((tensor.name, tensor) for tensor in proto.graph.initializer)
    for node in proto.graph.node:
        if node.op_type == "Constant" and node.domain in ("", "ai.onnx"):
            yield from ((node.output[0], attribute.t) for attribute in node.attribute if attribute.name == "value")
