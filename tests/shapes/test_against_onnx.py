"""Seeded variants of every sample and node case, judged by onnx.shape_inference and by real runs."""

import random
import zlib

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import sardonyx as sx
from sardonyx.compat import shape_inference
from sardonyx.shapes.outline import tensor_part
from tests.operators.sample import all_samples
from tests.support.node_cases import node_cases

STRICTLY = {"check_type": True, "strict_mode": True}
#: Variants of one operator, at each of its versions.
ROUNDS = 12


def single_nodes():
    """By operator, models of one standard node. Small integer inputs are constants in every second one."""
    found = {}
    for sample in all_samples().values():
        if onnx.defs.has(sample.op_type, sample.domain):
            found.setdefault(sample.op_type, []).append(sample.model())
    for index, case in enumerate(node_cases().values()):
        model = case.model
        if len(model.graph.node) == 1 and "expanded" not in case.name:
            for declared in list(model.graph.input) if index % 2 else ():
                value = case.feeds[declared.name]
                if declared.type.HasField("tensor_type") and value.dtype == np.int64 and value.size < 20:
                    model.graph.initializer.append(numpy_helper.from_array(value, declared.name))
                    model.graph.input.remove(declared)
            for output in model.graph.output:
                output.ClearField("type")
            found.setdefault(model.graph.node[0].op_type, []).append(model)
    return found


MODELS = single_nodes()
VERSIONS = {}
for schema in onnx.defs.get_all_schemas_with_history():
    VERSIONS.setdefault(schema.name, []).append(schema)


def at_version(model, schema):
    """The model at an opset, without the inputs and attributes that it lacks; None if that leaves it malformed."""
    variant = onnx.ModelProto()
    variant.CopyFrom(model)
    node = variant.graph.node[0]
    for entry in variant.opset_import:
        if entry.domain == schema.domain:
            entry.version = schema.since_version
    for attribute in list(node.attribute):
        if attribute.type == attribute.GRAPH and schema.since_version != newest(schema):
            return None
        if attribute.name not in schema.attributes:
            node.attribute.remove(attribute)
    stored = {each.name: numpy_helper.to_array(each) for each in variant.graph.initializer}
    formals = max(VERSIONS[schema.name], key=lambda each: each.since_version).inputs
    for name, formal in list(zip(node.input, formals, strict=False))[schema.max_input :]:
        wanted = schema.attributes.get(formal.name)
        if name in stored and wanted and wanted.type.name == "INTS" and stored[name].size:
            node.attribute.append(helper.make_attribute(formal.name, stored[name].ravel().tolist()))
    del node.input[schema.max_input :], node.output[schema.max_output :], variant.graph.output[schema.max_output :]
    context = onnx.checker.C.CheckerContext()
    context.ir_version = variant.ir_version
    context.opset_imports = {entry.domain: entry.version for entry in variant.opset_import}
    try:
        onnx.checker.check_node(node, context)
    except onnx.checker.ValidationError:
        return None
    return variant


def newest(schema):
    return max(each.since_version for each in VERSIONS[schema.name])


def blur(model, generator):
    """Forget some sizes and ranks."""
    for declared in model.graph.input:
        tensor = tensor_part(declared.type)
        if generator.random() < 0.15:
            tensor.ClearField("shape")
        for axis, dim in enumerate(tensor.shape.dim):
            if (draw := generator.random()) < 0.2:
                dim.Clear()
            elif draw < 0.4:
                dim.dim_param = f"{declared.name}_{axis}"


def damage(model, generator):
    """Change one rank, size, element type or integer attribute."""
    numbers = [each for each in model.graph.node[0].attribute if each.type in (each.INT, each.INTS)]
    tensors = [each.type.tensor_type for each in model.graph.input if each.type.HasField("tensor_type")]
    if numbers and (not tensors or generator.random() < 0.3):
        attribute, value = generator.choice(numbers), generator.choice([-9, -1, 0, 9])
        if attribute.type == attribute.INT:
            attribute.i = value
        elif attribute.ints and generator.random() < 0.5:
            attribute.ints[generator.randrange(len(attribute.ints))] = value
        else:
            attribute.ints.append(1)
    elif tensors:
        tensor, change = generator.choice(tensors), generator.choice(["longer", "shorter", "size", "size", "type"])
        if change == "type":
            tensor.elem_type = generator.choice([onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL])
        elif change == "longer" or not tensor.shape.dim:
            tensor.shape.dim.add(dim_value=3)
        elif change == "shorter":
            del tensor.shape.dim[-1]
        else:
            generator.choice(tensor.shape.dim).dim_value += 2


def variants(op_type, change, rounds=ROUNDS):
    generator = random.Random(zlib.crc32(op_type.encode()))
    for schema in sorted(VERSIONS[op_type], key=lambda each: each.since_version):
        for _ in range(rounds):
            if not schema.deprecated and (variant := at_version(generator.choice(MODELS[op_type]), schema)):
                yield schema, variant, change, generator


def outcome(infer, model, error, **options):
    try:
        return infer(model, **options)
    except error as refusal:
        return refusal


def theirs(model):
    return outcome(onnx.shape_inference.infer_shapes, model, Exception, **STRICTLY)


def differences(ours, reference):
    """Where `ours` says less than `reference`, or something else."""
    for our, their in zip(ours.graph.output, reference.graph.output, strict=True):
        our, their = tensor_part(our.type), tensor_part(their.type)
        if their.elem_type and our.elem_type != their.elem_type:
            yield "element type"
        elif their.HasField("shape") and (not our.HasField("shape") or len(our.shape.dim) != len(their.shape.dim)):
            yield "rank"
        else:
            for a, b in zip(our.shape.dim, their.shape.dim, strict=False):
                if b.HasField("dim_value") and a != b:
                    yield "size"
                elif b.dim_param[:5] not in ("", "unk__") and a.dim_param.startswith("unk__"):
                    yield "name"


def show(model):
    def line(info):
        return f"{info.name}:{helper.printable_type(info.type) if info.type.HasField('tensor_type') else '?'}"

    graph = model.graph
    stored = [numpy_helper.to_array(each) for each in graph.initializer]
    return (
        f"{helper.printable_node(graph.node[0])[:200]} {[line(each) for each in graph.input]} "
        f"{[each.tolist() if each.size < 9 else each.shape for each in stored]}"
    )
