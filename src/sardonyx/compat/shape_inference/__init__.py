"""A drop-in for `onnx.shape_inference`, with its signatures, its conventions and its errors.

For dimensions that are expressions, use `sardonyx.infer_shapes`.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from sardonyx.compat.shape_inference._errors import InferenceError, ValidationError, raising
from sardonyx.compat.shape_inference._merging import bare_name, merge_into
from sardonyx.compat.shape_inference._strictness import check_opset_versions
from sardonyx.compat.shape_inference._walk import OnnxStyleInference
from sardonyx.formats.atomic import write_file
from sardonyx.formats.from_proto import read_opsets, read_type
from sardonyx.formats.load import read_proto
from sardonyx.formats.model_files import rewrite_model
from sardonyx.formats.to_proto import write_type
from sardonyx.ir import dims
from sardonyx.ir.graph import Graph
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.rename import rename_node, resolve_links
from sardonyx.ir.types import UNKNOWN, type_of
from sardonyx.ops.registry import Registry
from sardonyx.ops.schema import Schema
from sardonyx.shapes.outline import OutlineReader, declarations, size_names

__all__ = [
    "InferenceError",
    "ValidationError",
    "infer_function_output_types",
    "infer_node_outputs",
    "infer_shapes",
    "infer_shapes_path",
]


def infer_shapes(
    model: onnx.ModelProto | bytes, check_type: bool = False, strict_mode: bool = False, data_prop: bool = False
) -> onnx.ModelProto:
    """A copy of `model` with inferred types in its `value_info`.

    Args:
        model: the model, which is left as it is.
        check_type: refuse a node whose element types its schema does not allow.
        strict_mode: raise for a node that fails, instead of leaving its outputs without types.
        data_prop: follow the values of computed shapes.
    """
    if isinstance(model, bytes):
        proto = read_proto(model)
    elif isinstance(model, onnx.ModelProto):
        proto = onnx.ModelProto()
        proto.CopyFrom(model)
    else:
        hint = "; for a path use infer_shapes_path" if isinstance(model, str | os.PathLike) else ""
        raise TypeError(f"infer_shapes only accepts ModelProto or bytes, not {type(model).__name__}{hint}")
    _annotate(proto, None, check_type, strict_mode, data_prop)
    return proto


def infer_shapes_path(
    model_path: str | os.PathLike[str],
    output_path: str | os.PathLike[str] = "",
    check_type: bool = False,
    strict_mode: bool = False,
    data_prop: bool = False,
) -> None:
    """`infer_shapes` from file to file; by default the same one.

    External data stays where it is, but is copied for a new file beside links, which could not follow them.
    """
    for path in (model_path, output_path):
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"infer_shapes_path only accepts a path as a string or PathLike, not {type(path).__name__}")
    with raising(ValidationError):
        proto = read_proto(model_path)
    source, output = Path(model_path), Path(os.fspath(output_path) or model_path)
    _annotate(proto, source, check_type, strict_mode, data_prop)
    if output.parent.resolve() == source.parent.resolve():
        rewrite_model(output, proto, source)
    else:
        write_file(output, proto.SerializeToString())


def infer_node_outputs(
    schema: onnx.defs.OpSchema,
    node: onnx.NodeProto,
    input_types: Mapping[str, onnx.TypeProto],
    input_data: Mapping[str, onnx.TensorProto] | None = None,
    input_sparse_data: Mapping[str, onnx.SparseTensorProto] | None = None,
    opset_imports: Sequence[onnx.OperatorSetIdProto] | None = None,
    ir_version: int = onnx.IR_VERSION,
) -> dict[str, onnx.TypeProto]:
    """The types of the outputs of `node`, by name. `input_types` also has the outer values that subgraphs read."""
    for name in filter(None, node.input):
        if name not in input_types:
            raise KeyError(name)
    reader = OutlineReader({**NEWEST, schema.domain: schema.since_version, **read_opsets(opset_imports or ())})
    with dims.numbering(size_names(input_types.values())):
        with raising(ValidationError):
            types = {name: read_type(each, name) for name, each in input_types.items()}
            arrays = {name: reader.tensors.dense(each) for name, each in (input_data or {}).items()}
            arrays |= {name: reader.tensors.sparse(each) for name, each in (input_sparse_data or {}).items()}
            own = reader.node(node)
            own.domain, own.op_type, own.version = schema.domain, schema.name, schema.since_version
            rules = Schema(schema)
            rules.bind(own)
            rules.check_types([types.get(name) for name in own.inputs])
        types |= {name: type_of(array) for name, array in arrays.items() if name in own.inputs}
        walk = OnnxStyleInference(Registry(), literals=arrays)
        with raising(InferenceError):
            found = walk.graph(Graph([own], (), own.outputs), (), types)
        walk.raise_failures()
    return {name: write_type(each, bare_name) for name, each in found.items() if each != UNKNOWN}


def infer_function_output_types(
    function: onnx.FunctionProto, input_types: Sequence[onnx.TypeProto], attributes: Sequence[onnx.AttributeProto]
) -> list[onnx.TypeProto]:
    """The types of the outputs of `function`, called on these types. An empty type is an absent input."""
    reader = OutlineReader(read_opsets(function.opset_import))
    with dims.numbering(size_names(input_types)), raising(InferenceError):
        check_opset_versions(function.opset_import)
        definition = reader.function(function)
        given = {**definition.defaults, **{each.name: reader.attribute(each) for each in attributes}}
        body = resolve_links(definition.body, given)
        inputs = [read_type(each, "an input") for each in input_types]
        present = {name for name, each in zip(body.inputs, inputs, strict=False) if each != UNKNOWN}
        absent = dict.fromkeys(set(body.inputs) - present, "")
        body.nodes = [rename_node(node, absent, str) for node in body.nodes]
        walk = OnnxStyleInference(Registry(), checks_types=True, follows_values=True)
        found = walk.graph(body, inputs)
        walk.raise_failures()
    return [write_type(found.get(name, UNKNOWN), bare_name) for name in body.outputs]


def _annotate(proto: onnx.ModelProto, origin: Path | None, check_type: bool, strict: bool, data_prop: bool) -> None:
    taken = size_names(each.type for each in declarations(proto.graph))
    with dims.numbering(taken), raising(InferenceError):
        check_opset_versions([*proto.opset_import, *(each for own in proto.functions for each in own.opset_import)])
        reader = OutlineReader.of(proto, origin)
        model = reader.model(proto)
        for node in model.graph.nodes:
            if node.domain not in model.opsets:
                raise InferenceError(f"{node}: the model imports no opset for domain {node.domain!r}")
        registry = Registry(model.functions)
        with raising(ValidationError):
            registry.check_extent(model.graph)
        walk = OnnxStyleInference(registry, checks_types=check_type, follows_values=data_prop, protos=reader.protos)
        walk.graph(model.graph)
    if strict:
        walk.raise_failures()

    fresh = dims.fresh_names(taken)
    names: dict[dims.Dim, str] = {}

    def spell(dim: dims.Expression) -> str:
        if dim not in names:
            names[dim] = bare_name(dim) or next(fresh)
        return names[dim]

    def annotate(graph: Graph, given: Sequence[str]) -> None:
        target, types = reader.protos[graph], walk.found[graph]
        infos = {each.name: each for each in (*target.value_info, *target.input, *target.output)}

        def record(name: str) -> None:
            if types.get(name, UNKNOWN) != UNKNOWN:
                info = infos[name] if name in infos else target.value_info.add(name=name)
                merge_into(info.type, write_type(types[name], spell))

        for name in given:
            record(name)
        for node in graph.nodes:
            for subgraph in node.subgraphs:
                if subgraph in walk.found:
                    annotate(subgraph, subgraph.inputs)
            for name in node.outputs:
                record(name)

    annotate(model.graph, ())
