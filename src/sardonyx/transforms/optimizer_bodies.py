"""Function bodies for the `sardonyx.training` operators, so that any ONNX runtime can run them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx
from onnx import helper, numpy_helper

from sardonyx.errors import UnsupportedError
from sardonyx.formats.from_proto import ProtoReader
from sardonyx.formats.load import ModelSource, read_proto
from sardonyx.formats.to_proto import write_node
from sardonyx.ir.graph import Node
from sardonyx.ir.types import UNKNOWN
from sardonyx.ops.optimizers.extensions import DOMAIN
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference, TypedBuilder

#: The bodies take any float type through CastLike, which came with this opset.
_FIRST_OPSET = 15
_FIRST_IR_WITH_OVERLOADS = 10


def with_optimizer_bodies(model: ModelSource) -> onnx.ModelProto:
    """A copy of `model` that defines each of its `sardonyx.training` nodes in standard operators.

    A function cannot ask whether an input is absent, so every form of a node gets an overload of its own.
    """
    result = onnx.ModelProto()
    result.CopyFrom(read_proto(model))
    defined = {(function.name, function.overload) for function in result.functions if function.domain == DOMAIN}
    nodes = [node for node in _walk(result.graph.node) if node.domain == DOMAIN]
    nodes = [node for node in nodes if (node.op_type, node.overload) not in defined]
    if not nodes:
        return result
    opset = next((each.version for each in result.opset_import if each.domain in ("", "ai.onnx")), None)
    if opset is None:
        result.opset_import.append(helper.make_opsetid("", opset := _FIRST_OPSET))
    if opset < _FIRST_OPSET:
        raise UnsupportedError(f"optimizer bodies need opset {_FIRST_OPSET} or newer, but the model has {opset}")
    result.ir_version = max(result.ir_version, _FIRST_IR_WITH_OVERLOADS)
    for proto in nodes:
        while proto.input and not proto.input[-1]:
            proto.input.pop()
        attributes = {each.name: ProtoReader({}).attribute(each) for each in proto.attribute}
        node = Node(proto.op_type, tuple(proto.input), tuple(proto.output), attributes, DOMAIN, name=proto.name)
        settings = (f"{name}={value}" for name, value in sorted(attributes.items()))
        proto.overload = ",".join((f"{len(node.inputs)}to{len(node.outputs)}", *settings))
        if (node.op_type, proto.overload) not in defined:
            defined.add((node.op_type, proto.overload))
            result.functions.append(_function(node, proto.overload, opset))
    return result


def _walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _walk(attribute.g.node)


def _function(node: Node, overload: str, opset: int) -> onnx.FunctionProto:
    registry = Registry()
    operator, b = registry.bind(node), TypedBuilder(Inference(registry))
    inputs = [b.declare(UNKNOWN, name) for name in operator.input_names[: len(node.inputs)]]
    body = b.finish(inputs, [b.Identity(value) for value in operator.expand(b, inputs)])
    constants = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
        for name, array in body.initializers.items()
    ]
    nodes = [*constants, *map(write_node, body.nodes)]
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_function(
        DOMAIN, node.op_type, body.inputs, body.outputs, nodes, opsets, list(node.attributes), overload=overload
    )
