"""What ONNX Runtime's quantizers and optimizers make of small networks runs here, compiled, as it does there."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import tensor_dtype_to_np_dtype
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model

import sardonyx as sx
from tests.standard.architectures import HEADS, NETWORKS, WIDTH
from tests.support.matching import assert_describes, relative_error
from tests.support.oracle import onnxruntime_results
from tests.support.text_models import inferred_types

# Each tool rewrites the file at `path`. Weights get seven bits, since with eight ONNX Runtime saturates on AVX2.


def dynamic(path, network, **options):
    extras = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(path, path, reduce_range=True, extra_options=extras, **options)


class Batches(quantization.CalibrationDataReader):
    def __init__(self, network):
        self.batches = (network.feeds(np.random.default_rng(seed)) for seed in range(3))

    def get_next(self):
        return next(self.batches, None)


def static(path, network, **options):
    quantization.quantize_static(path, path, Batches(network), **{"reduce_range": True, **options})


def four_bit(path, network, **options):
    tool = MatMulNBitsQuantizer(onnx.load(path), block_size=16, **options)
    tool.process()
    onnx.save(tool.model.model, path)


def bitsandbytes(path, network, quant_type):
    tool = MatMulBnb4Quantizer(onnx.load(path), quant_type, block_size=16)
    tool.process()
    onnx.save(tool.model.model, path)


def fused(path, network):
    optimize_model(str(path), "bert", HEADS, WIDTH, opt_level=0).save_model_to_file(str(path))


def at_opset_21(path, network):
    """The 4-bit quantizer declares that opset for int4, without converting the nodes."""
    onnx.save(onnx.version_converter.convert_version(onnx.load(path), 21), path)


def saved(path, network):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])


qoperator = partial(static, quant_format=QuantFormat.QOperator, activation_type=QuantType.QUInt8)
with_where = partial(qoperator, extra_options={"ForceQuantizeNoInputCheck": True})
contrib_qdq = partial(static, extra_options={"UseQDQContribOps": True})
sixteen_bit = {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt16}
lookups = partial(four_bit, op_types_to_quantize=("MatMul", "Gather"))

#: By a name that begins with the network's: the tools in order, and operators that they must have written.
CASES = {
    "convolutional-dynamic": ([partial(dynamic, weight_type=QuantType.QUInt8)], "ConvInteger"),
    "convolutional-saved": ([saved], "FusedConv QuickGelu"),
    "convolutional-qdq": ([partial(static, per_channel=True)], "QuantizeLinear"),
    "convolutional-qdq-saved": ([partial(static, activation_type=QuantType.QUInt8), saved], "QLinearAdd QGemm"),
    "convolutional-qdq-16": ([partial(contrib_qdq, per_channel=True, **sixteen_bit)], "QuantizeLinear"),
    "convolutional-qoperator": (
        [partial(qoperator, per_channel=True)],
        "QLinearAdd QLinearMul QLinearConcat QLinearSigmoid QLinearLeakyRelu QLinearAveragePool "
        "QLinearGlobalAveragePool QGemm",
    ),
    "perceptron-dynamic-saved": ([partial(dynamic, per_channel=True), saved], "DynamicQuantizeMatMul"),
    "perceptron-qoperator": ([with_where], "QGemm QLinearMatMul QLinearWhere QLinearSoftmax"),
    "perceptron-qdq-4": ([partial(contrib_qdq, weight_type=QuantType.QInt4, reduce_range=False)], "DequantizeLinear"),
    "perceptron-saved": ([saved], "FusedGemm"),
    "perceptron-4": ([partial(four_bit, is_symmetric=True)], "MatMulNBits"),
    "perceptron-4-qdq": ([partial(four_bit, quant_format=QuantFormat.QDQ)], "DequantizeLinear"),
    "perceptron-fp4": ([partial(bitsandbytes, quant_type=MatMulBnb4Quantizer.FP4)], "MatMulBnb4"),
    "encoder-saved": ([saved], "LayerNormalization BiasGelu"),
    "encoder-fused": ([fused], "EmbedLayerNormalization Attention SkipLayerNormalization BiasGelu"),
    "encoder-fused-dynamic": ([fused, dynamic], "QEmbedLayerNormalization QAttention"),
    "encoder-dynamic-saved": ([dynamic, saved], "MatMulIntegerToFloat DynamicQuantizeMatMul"),
    "encoder-4": ([at_opset_21, lookups], "MatMulNBits GatherBlockQuantized"),
    "encoder-fused-nf4": ([fused, partial(bitsandbytes, quant_type=MatMulBnb4Quantizer.NF4)], "MatMulBnb4"),
    "recurrent-dynamic": ([dynamic], "DynamicQuantizeLSTM"),
    "recurrent-dynamic-channels": ([partial(dynamic, per_channel=True), saved], "DynamicQuantizeLSTM"),
}


def feeds_for(model, network):
    """The transformers optimizer narrows the inputs to int32."""
    feeds = network.feeds(np.random.default_rng(0))
    dtypes = {each.name: tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type) for each in model.graph.input}
    return {name: feeds[name].astype(dtype) for name, dtype in dtypes.items()}


@pytest.mark.parametrize("name", CASES)
def test_what_the_tools_write(name, tmp_path):
    network, (tools, op_types) = NETWORKS[name.split("-")[0]], CASES[name]
    onnx.save(original := network.model(), path := tmp_path / "model.onnx")
    for tool in tools:
        tool(path, network)
    model = onnx.load(path)
    assert set(op_types.split()) <= {node.op_type for node in model.graph.node}

    feeds = feeds_for(model, network)
    (expected,), bound = onnxruntime_results(model, feeds), 1e-5
    if any(getattr(tool, "func", tool) in (static, dynamic) for tool in tools):
        # An activation that lies between two steps may round either way. Allow a part of what quantizing costs.
        bound += relative_error(expected, *onnxruntime_results(original, feeds_for(original, network))) / 4
    for evaluator in (sx.Evaluator(path, "reference"), sx.Evaluator(path, "cpu", fallback=False)):
        (result,) = evaluator.run(None, feeds)
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        assert relative_error(result, expected) <= bound
    inferred = inferred_types(model)["y"]
    assert inferred.shape is not None
    assert_describes(inferred, expected, {})
