"""Small float models, and what ONNX Runtime's quantizers make of them.

Channel 0 of every activation is always zero. A huge weight that reads it changes nothing in the float model, but it
stretches the quantization step of its own layer, and of no other.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

CHANNELS, WIDTH, TOKENS = 8, 32, 50


class Network:
    def __init__(self, outlier):
        self.nodes, self.weights, self.outlier, self.generator = [], [], outlier, np.random.default_rng(0)

    def add(self, op_type, name, *inputs, **attributes):
        names = [each if isinstance(each, str) else f"{name}_{index}" for index, each in enumerate(inputs)]
        for each, value in zip(names, inputs, strict=True):
            if not isinstance(value, str):
                self.weights.append(numpy_helper.from_array(np.asarray(value, np.float32), each))
        self.nodes.append(helper.make_node(op_type, names, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def draw(self, *shape, scale=0.1):
        values = self.generator.standard_normal(shape) * scale
        values[0] = 0
        return values

    def weight(self, name, *shape, outlier=100):
        """Outputs by inputs."""
        values = self.draw(*shape, scale=(2 / np.prod(shape[1:])) ** 0.5)
        if name == self.outlier:
            values[1:, 0] = outlier * values.std()
        return values

    def model(self, given, outputs):
        declared = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in outputs]
        graph = helper.make_graph(
            self.nodes, "network", [helper.make_tensor_value_info(*given)], declared, self.weights
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def convolutional(outlier=None, normalized=False):
    """conv0 to conv4, of which conv1 is followed by a Clip and a MaxPool, and conv3 by a residual Add."""
    net = Network(outlier)

    def conv(index, x):
        name = f"conv{index}"
        x = net.add("Conv", name, x, net.weight(name, CHANNELS, CHANNELS, 3, 3), net.draw(CHANNELS), pads=[1] * 4)
        if not normalized:
            return x
        gain, bias, mean, variance = (net.draw(CHANNELS) for _ in range(4))
        return net.add("BatchNormalization", f"norm{index}", x, 1 + gain, bias, mean, 1 + variance)

    x = net.add("Relu", "relu0", conv(0, "x"))
    x = net.add("MaxPool", "pool", net.add("Clip", "clip1", conv(1, x), 0, 6), kernel_shape=[2, 2], strides=[2, 2])
    branch = conv(3, net.add("Relu", "relu2", conv(2, x)))
    x = net.add("Relu", "relu3", net.add("Add", "sum", x, branch))
    x = net.add("Flatten", "flat", net.add("Relu", "relu4", conv(4, x)))
    x = net.add("Gemm", "head", x, net.weight("head", 10, CHANNELS * 16), net.draw(10), transB=1)
    return net.model(("x", onnx.TensorProto.FLOAT, ["n", CHANNELS, 8, 8]), [(x, ["n", 10])])


def images(seed=0):
    x = np.random.default_rng(seed).standard_normal((4, CHANNELS, 8, 8), np.float32)
    x[:, 0] = 0
    return {"x": x}


def dense(outlier=None):
    """An embedding, then dense0 to dense4. dense2 is a Gemm; the others are a MatMul, with an Add for the bias."""
    net = Network(outlier)
    x = net.add("Gather", "embed", net.draw(WIDTH, TOKENS, scale=1).T, "ids")
    for index in range(5):
        weight, bias = net.weight(name := f"dense{index}", WIDTH, WIDTH), net.draw(WIDTH)
        if index == 2:
            y = net.add("Gemm", name, x, weight, bias, transB=1)
        else:
            y = net.add("Add", f"bias{index}", net.add("MatMul", name, x, weight.T), bias)
        x = net.add("Add", f"sum{index}", x, net.add("Relu" if index % 2 else "Tanh", f"act{index}", y))
    return net.model(("ids", onnx.TensorProto.INT64, ["n"]), [(x, ["n", WIDTH])])


def tokens(seed=0):
    return {"ids": np.random.default_rng(seed).integers(0, TOKENS, 24)}


def _through_files(tool, model, **options):
    with TemporaryDirectory() as folder:
        onnx.save(model, source := Path(folder, "source.onnx"))
        tool(source, result := Path(folder, "result.onnx"), **options)
        return onnx.load(result)


def preprocessed(model):
    return _through_files(quantization.quant_pre_process, model, skip_symbolic_shape=True)


def static(model, form, feeds, ranges=None, extra_options=None, **options):
    """`form` is "QDQ" or "QOperator". `ranges` replace what calibration finds for some values."""
    overrides = {
        name: [{"rmin": np.float32(low), "rmax": np.float32(high)}] for name, (low, high) in (ranges or {}).items()
    }
    batches = iter([feeds])
    return _through_files(
        quantization.quantize_static,
        model,
        calibration_data_reader=SimpleNamespace(get_next=lambda: next(batches, None)),
        quant_format=quantization.QuantFormat[form],
        extra_options={"TensorQuantOverrides": overrides, **(extra_options or {})},
        **options,
    )


def dynamic(model, only=None):
    """Unsigned weights, with which ONNX Runtime's products are exact on every processor."""
    return _through_files(
        quantization.quantize_dynamic, model, weight_type=quantization.QuantType.QUInt8, nodes_to_quantize=only
    )


def four_bit(model, only=None, form="QOperator"):
    others = [node.name for node in model.graph.node if only and node.name not in only]
    quantizer = MatMulNBitsQuantizer(
        onnx.ModelProto.FromString(model.SerializeToString()),
        block_size=16,
        nodes_to_exclude=others,
        quant_format=quantization.QuantFormat[form],
    )
    quantizer.process()
    return quantizer.model.model


def renamed(model, seed):
    """The same model with the names of its computed values shuffled, so that they mislead."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    outputs = {each.name for each in model.graph.output}
    names = [name for node in model.graph.node for name in node.output if name not in outputs]
    new = dict(zip(names, np.random.default_rng(seed).permutation(names).tolist(), strict=True))
    for node in model.graph.node:
        node.name = ""
        for each in (node.input, node.output):
            each[:] = [new.get(name, name) for name in each]
    del model.graph.value_info[:]
    return model
