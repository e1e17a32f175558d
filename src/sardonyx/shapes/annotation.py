"""`sx.infer_shapes`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import onnx

from sardonyx.formats.load import ModelSource, check_closed, path_of, read_proto
from sardonyx.formats.to_proto import write_type
from sardonyx.ir import dims
from sardonyx.ir.graph import Graph, Model
from sardonyx.ir.opsets import check_opsets
from sardonyx.ir.types import UNKNOWN, TensorType, ValueType, type_of
from sardonyx.ops.registry import Registry
from sardonyx.shapes.inputs import InputShapes, declare_inputs, input_types
from sardonyx.shapes.outline import OutlineReader, declarations, size_names, tensor_part
from sardonyx.shapes.spelling import Speller
from sardonyx.shapes.survey import Survey

#: In the model's `metadata_props`, this prefix plus the name of a data-dependent size maps to its node.
ORIGIN_KEY = "sardonyx.size."


def infer_shapes(model: ModelSource, input_shapes: InputShapes | None = None) -> onnx.ModelProto:
    """A copy of `model` with the type and shape of every value, in subgraphs too.

    A dimension is a number, or an expression of the inputs' dimensions such as `past + sequence`. One that depends
    on data gets a symbol named after its node. Weights are never read, and external ones need not be present.

    Args:
        model: a path, bytes or a `ModelProto`, which is left as it is.
        input_shapes: shapes that replace the declared ones, as in `{"x": ["batch", 3, 224, 224]}`, and sizes for
            named dimensions, as in `{"batch": 8}`.

    Raises:
        ShapeError: the shapes contradict each other. The message says where each came from.
    """
    with analysis(model, input_shapes) as result:
        return result.proto


@dataclass(frozen=True)
class Analysis:
    """An annotated proto, with the model and the inference that produced it."""

    proto: onnx.ModelProto
    model: Model
    survey: Survey
    speller: Speller


@contextmanager
def analysis(source: ModelSource, input_shapes: InputShapes | None = None) -> Iterator[Analysis]:
    """Only inside the block may rules be applied to the types that were found: see `dims.numbering`."""
    proto = read_proto(source)
    if proto is source:
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
    declare_inputs(proto.graph, input_shapes or {})
    # Symbols from an earlier `infer_shapes` are generated again, so their names do not count as taken.
    earlier = {each.key.removeprefix(ORIGIN_KEY) for each in proto.metadata_props if each.key.startswith(ORIGIN_KEY)}
    taken = size_names(each.type for each in declarations(proto.graph)) - earlier
    taken |= size_names(each.type for each in proto.graph.input)
    with dims.numbering(taken):
        reader = OutlineReader.of(proto, path_of(source))
        check_opsets(reader.opsets)
        model = reader.model(proto)
        graph = model.graph
        check_closed(graph)
        registry = Registry(model.functions)
        registry.check_extent(graph)
        given = input_types(proto.graph)
        if proto.ir_version < 4:  # Every initializer had to be an input then, and none was meant to be fed.
            given |= {name: type_of(array) for name, array in graph.initializers.items()}
        # Declarations were written for the declared inputs, and may not hold for others.
        trusts = not input_shapes
        survey = Survey(registry, trusts_bodies=trusts)
        survey.graph(graph, [given[name] for name in graph.inputs])

        speller = Speller(taken)
        writer = _Annotator(speller, trusts, _behind_unknown_operators(graph, registry))
        for each in survey.walked(graph):
            writer.annotate(reader.protos[each], each, survey.found[each], is_nested=each is not graph)
        kept = {each.key: each.value for each in proto.metadata_props if not each.key.startswith(ORIGIN_KEY)}
        onnx.helper.set_model_props(proto, kept | {ORIGIN_KEY + name: text for name, text in speller.origins.items()})
        yield Analysis(proto, model, survey, speller)


def _behind_unknown_operators(graph: Graph, registry: Registry, outer: frozenset[str] = frozenset()) -> set[str]:
    """The values, in subgraphs too, that depend on an operator which `registry` lacks."""
    found = set(outer)
    for node in graph.nodes:
        is_behind = registry.find(node) is None or not found.isdisjoint(node.reads)
        for subgraph in node.subgraphs:
            given = found.intersection(subgraph.captures).union(subgraph.inputs if is_behind else ())
            found |= _behind_unknown_operators(subgraph, registry, frozenset(given))
            is_behind = is_behind or not found.isdisjoint(subgraph.outputs)
        if is_behind:
            found.update(node.outputs)
    return found


class _Annotator:
    """Writes inferred types into graph protos."""

    def __init__(self, speller: Speller, trusts: bool, unverifiable: set[str]) -> None:
        """The values in `unverifiable` keep a declared shape where none is inferred."""
        self._unverifiable = unverifiable
        self._speller = speller
        self._trusts = trusts
        self._written: dict[TensorType, onnx.TypeProto] = {}

    def annotate(self, proto: onnx.GraphProto, graph: Graph, types: dict[str, ValueType], is_nested: bool) -> None:
        notes = {each.name: each for each in proto.value_info if each.doc_string or each.metadata_props}
        del proto.value_info[:]
        outputs = set(graph.outputs)
        for node in graph.nodes:
            for name in node.outputs:
                if name and types[name] != UNKNOWN and name not in outputs:
                    info = proto.value_info.add(name=name)
                    if name in notes:
                        info.CopyFrom(notes[name])
                    info.type.CopyFrom(self._type(types[name]))
        for info in (*(proto.input if is_nested else ()), *proto.output):
            self._redeclare(info, types.get(info.name, UNKNOWN))

    def _redeclare(self, info: onnx.ValueInfoProto, inferred: ValueType) -> None:
        """Replace the type of a graph's input or output. A declared element type stays if none is inferred.

        A declared shape goes, since no run checks it, unless it is all that is known about an unknown operator.
        """
        old = tensor_part(info.type)
        if old.HasField("shape") and info.name not in self._unverifiable:
            old.ClearField("shape")
        if not self._trusts:
            for dim in old.shape.dim:
                dim.ClearField("value")
        if inferred == UNKNOWN:
            return
        written = onnx.TypeProto(denotation=info.type.denotation or None)
        written.MergeFrom(self._type(inferred))
        new = tensor_part(written)
        if old.elem_type and not new.elem_type:
            new.elem_type = old.elem_type
        if old.HasField("shape") and not new.HasField("shape") and isinstance(inferred, TensorType):
            new.shape.CopyFrom(old.shape)
        info.type.CopyFrom(written)

    def _type(self, value_type: ValueType) -> onnx.TypeProto:
        if not isinstance(value_type, TensorType):
            # One name for the items of a sequence would claim that they are all of one size.
            return write_type(value_type, lambda dim: self._speller(dim) if dims.is_determined(dim) else None)
        if (written := self._written.get(value_type)) is None:
            written = self._written[value_type] = write_type(value_type, self._speller)
        return written
