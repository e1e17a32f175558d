"""Seeded variants of every sample and node case, at every version, judged by onnx.shape_inference."""

import os
import random
import re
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

#: onnx takes an unknown rank or size for a wrong one here, and so refuses valid nodes.
REFUSES_THE_UNKNOWN = {"FlexAttention", "Resize", "STFT", "StringNormalizer"}
#: onnx keeps a size that a run may change: by broadcasting in Einsum, along a sliced axis, in a carried sequence.
OVERCLAIMS = {"Einsum", "Loop", "Slice"}
#: Variants of one operator, at each of its versions.
ROUNDS = int(os.environ.get("SARDONYX_SHAPE_ROUNDS", 4))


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
    """Forget some sizes and ranks, and name others. Gives the sizes by name."""
    sizes = {}
    for declared in model.graph.input:
        tensor = tensor_part(declared.type)
        if generator.random() < 0.15:
            tensor.ClearField("shape")
        for axis, dim in enumerate(tensor.shape.dim):
            if (draw := generator.random()) < 0.2:
                dim.Clear()
            elif draw < 0.4 and dim.HasField("dim_value"):
                sizes[f"{declared.name}_{axis}"] = dim.dim_value
                dim.dim_param = f"{declared.name}_{axis}"
    return sizes


def damage(model, generator):
    """Change one rank, size, element type or attribute."""
    texts = [each for each in model.graph.node[0].attribute if each.type == each.STRING]
    numbers = [each for each in model.graph.node[0].attribute if each.type in (each.INT, each.INTS)]
    tensors = [each.type.tensor_type for each in model.graph.input if each.type.HasField("tensor_type")]
    if texts and generator.random() < 0.2:
        generator.choice(texts).s += b"?"
    elif numbers and (not tensors or generator.random() < 0.3):
        attribute, value = generator.choice(numbers), generator.choice([-9, -1, 0, 9, 2**62])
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
            dim = generator.choice(tensor.shape.dim)
            dim.dim_value = generator.choice([0, dim.dim_value + 2, dim.dim_value + 2, 2 * 10**9, 2**63 - 1])


def variants(op_type):
    generator = random.Random(zlib.crc32(op_type.encode()))
    for schema in sorted(VERSIONS[op_type], key=lambda each: each.since_version):
        for _ in range(ROUNDS):
            if not schema.deprecated and (variant := at_version(generator.choice(MODELS[op_type]), schema)):
                yield variant, generator


def strictly(module, model):
    """The inferred types of the outputs, or the refusal."""
    try:
        inferred = module.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, ValueError) as refusal:  # onnx has both.
        return refusal
    return [tensor_part(each.type) for each in inferred.graph.output]


def claims(tensors):
    """What is said about each output, by place. A generated name says nothing."""
    found = {}
    for index, tensor in enumerate(tensors):
        if tensor.elem_type:
            found[index, "type"] = tensor.elem_type
        if tensor.HasField("shape"):
            found[index, "rank"] = len(tensor.shape.dim)
        for axis, dim in enumerate(tensor.shape.dim):
            if dim.HasField("dim_value") or dim.dim_param[:5] not in ("", "unk__"):
                found[index, axis] = dim.dim_param or dim.dim_value
    return found


def show(model):
    return f"{model.opset_import[-1].version}: {onnx.printer.to_text(model.graph)[:600]}"


@pytest.mark.parametrize("op_type", sorted(MODELS))
def test_what_onnx_rejects_is_rejected(op_type):
    for model, generator in variants(op_type):
        damage(model, generator)
        ours, theirs = strictly(shape_inference, model), strictly(onnx.shape_inference, model)
        # onnx infers this operator through a function body, and trips over faults of that body.
        if isinstance(theirs, Exception) and not re.search(
            r"VarianceNormalization.*op_type:(Add|Pow|Constant)", str(theirs)
        ):
            assert isinstance(ours, sx.Error), f"{theirs}\n{show(model)}"


@pytest.mark.parametrize("op_type", sorted(MODELS))
def test_partly_unknown_shapes_are_sound_and_as_precise_as_onnx(op_type):
    for model, generator in variants(op_type):
        exact = [strictly(module, model) for module in (shape_inference, onnx.shape_inference)]
        assert isinstance(exact[0], list | sx.Error), show(model)
        if any(isinstance(each, Exception) for each in exact):
            continue  # The older version does not take these types or shapes.
        truth, their_truth = map(claims, exact)
        sizes = blur(model, generator)
        ours, theirs = strictly(shape_inference, model), strictly(onnx.shape_inference, model)
        assert not isinstance(ours, Exception), show(model)
        ours = claims(ours)
        for place in ours.keys() & truth.keys():
            assert sizes.get(ours[place], ours[place]) == truth[place], show(model)
        if isinstance(theirs, Exception):
            assert op_type in REFUSES_THE_UNKNOWN, f"{theirs}\n{show(model)}"
            continue
        if any(truth[place] != their_truth[place] for place in truth.keys() & their_truth.keys()):
            continue  # The operators' own tests hold exact shapes to real runs, and onnx gets a few of them wrong.
        for place, claim in claims(theirs).items():
            is_true = sizes.get(claim, claim) == their_truth.get(place)
            if is_true and (op_type not in OVERCLAIMS or place[1] == "type"):
                assert place in ours, f"onnx says {claim} of {place}\n{show(model)}"
