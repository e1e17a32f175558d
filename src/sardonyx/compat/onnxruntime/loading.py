"""From a path or bytes and `SessionOptions` to an evaluator."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import onnx

from sardonyx.compat.onnxruntime import errors
from sardonyx.compat.onnxruntime.environment import global_threads
from sardonyx.compat.onnxruntime.options import ModelEdits, SessionOptions
from sardonyx.errors import Error, ModelError, UnsupportedError
from sardonyx.evaluator import Evaluator
from sardonyx.formats.container import ModelContainer
from sardonyx.formats.external_data import is_external, location_of, tensors_in
from sardonyx.formats.load import Source
from sardonyx.formats.model_files import write_model
from sardonyx.formats.parsing import parse_bytes, parse_file
from sardonyx.formats.source_files import check_unchanged
from sardonyx.formats.tensors import TensorReader, byte_count
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import SourceFile
from sardonyx.ir.types import TensorType, type_of

#: Entries that would change a result, each with the one value that Sardonyx has.
_FIXED_ENTRIES = {
    "session.compile_only": "0",
    "session.gqa_value_layout": "BNSH",
    "session.load_model_format": "ONNX",
    "session.save_model_format": "ONNX",
    "session.set_denormal_as_zero": "0",
}
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class OpenedModel(NamedTuple):
    evaluator: Evaluator
    #: As the options changed it. It may lack its weights.
    proto: onnx.ModelProto
    #: None if the model was given as bytes.
    file: SourceFile | None


def open_model(source: str | bytes, options: SessionOptions) -> OpenedModel:
    _check_supported(source, options)
    folder = options._entries.get(_DATA_FOLDER)
    needs_weights = bool(options._edits or folder or options.optimized_model_filepath)
    proto, file = _parse(source, needs_weights)
    model: Source = source if isinstance(source, str) else proto
    try:
        if needs_weights:
            origin = Path(source) if isinstance(source, str) else Path(folder, "model.onnx") if folder else None
            model = _edit(proto, options._edits, origin)
        evaluator = Evaluator(model, threads=_threads(options))
        if isinstance(model, ModelContainer) and options.optimized_model_filepath:
            write_model(Path(options.optimized_model_filepath), model)
    except Error as error:
        is_invalid = isinstance(error, ModelError) or (isinstance(error, UnsupportedError) and _has_unknown_op(proto))
        raise (errors.InvalidGraph if is_invalid else errors.Fail)(str(error)) from error
    if options._load_is_canceled:
        raise errors.ModelLoadCanceled("loading the model was canceled")
    return OpenedModel(evaluator, proto, file)


def reopen_without_shapes(
    source: str | bytes, file: SourceFile | None, options: SessionOptions, names: Iterable[str]
) -> Evaluator:
    """An evaluator of the same model as before, in which the inputs `names` take any shape."""
    options = copy.copy(options)
    options.optimized_model_filepath = ""
    options._edits.shapeless_inputs.update(names)
    evaluator = open_model(source, options).evaluator
    check_unchanged([file] if file else [])
    return evaluator


def _check_supported(source: str | bytes, options: SessionOptions) -> None:
    for key, value in _FIXED_ENTRIES.items():
        if (given := options._entries.get(key) or value) != value:
            raise errors.NotImplemented(f"Sardonyx has {key} = {value!r} only, not {given!r}")
    for path in (source, options.optimized_model_filepath):
        if isinstance(path, str) and path.lower().endswith(".ort"):
            raise errors.NotImplemented(f"Sardonyx does not have the ORT format of {path!r}: use an .onnx file")


def _threads(options: SessionOptions) -> int | None:
    count = options.intra_op_num_threads if options.use_per_session_threads else global_threads()
    return count if count > 0 else None


def _parse(source: str | bytes, needs_weights: bool) -> tuple[onnx.ModelProto, SourceFile | None]:
    if isinstance(source, str) and not os.path.exists(source):
        raise errors.NoSuchFile(f"there is no file {source!r}")
    try:
        if isinstance(source, str):
            proto, _, file = parse_file(source, "inline" if needs_weights else "skip")
            return proto, file
        return parse_bytes(source, "the given data"), None
    except ModelError as error:
        raise (errors.InvalidProtobuf if source else errors.InvalidArgument)(str(error)) from error


def _has_unknown_op(model: onnx.ModelProto) -> bool:
    return any(not node.domain and not onnx.defs.has(node.op_type) for node in model.graph.node)


def _edit(proto: onnx.ModelProto, edits: ModelEdits, origin: Path | None) -> ModelContainer:
    """Changes `proto` in place, and reads the external data that the edits do not replace."""
    _override_dimensions(proto.graph, edits)
    container, reader = ModelContainer(proto), TensorReader(origin)
    initializers = {tensor.name: tensor for tensor in proto.graph.initializer}
    for name in edits.external_initializers:
        if name not in initializers or not is_external(initializers[name]):
            raise errors.Fail(f"the model has no initializer {name!r} with external data")
    for name, array in (edits.external_initializers | edits.initializers).items():
        if (tensor := initializers.get(name)) is not None:
            declared = TensorType(dtypes.from_code(tensor.data_type), tuple(tensor.dims))
            if type_of(array) != declared:
                raise errors.Fail(f"initializer {name!r} is {declared}, but the value for it is {type_of(array)}")
            container.put(tensor, array.copy())  # Compiled code assumes that weights never change.
    for tensor in tensors_in(proto) if edits.files else ():
        if is_external(tensor) and (data := edits.files.get(location_of(tensor))) is not None:
            container.put(tensor, _read_from(data, tensor))
    container.gather(reader)
    return container


def _read_from(file: Array, tensor: onnx.TensorProto) -> Array:
    offset = next((entry.value for entry in tensor.external_data if entry.key == "offset"), "0")
    if not offset.isdecimal():
        raise ModelError(f"the external data of tensor {tensor.name!r} has the offset {offset!r}")
    inline = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    return TensorReader().dense(inline, file[int(offset) :][: byte_count(tensor)].copy())


def _override_dimensions(graph: onnx.GraphProto, edits: ModelEdits) -> None:
    for value in graph.input:
        if value.name in edits.shapeless_inputs:
            value.type.tensor_type.ClearField("shape")
        for dim in value.type.tensor_type.shape.dim:
            sizes = {edits.sizes_by_name.get(dim.dim_param), edits.sizes_by_denotation.get(dim.denotation.lower())}
            for size in sizes:
                if size is not None:
                    if size < 0 or (dim.HasField("dim_value") and 0 <= dim.dim_value != size):
                        raise errors.Fail(f"a dimension of input {value.name!r} cannot be overridden with {size}")
                    dim.dim_value = size
