"""The QOperator form. Weights have seven bits, since with eight ONNX Runtime saturates on AVX2.

No two scales have a simple ratio, so that no result lies halfway between two steps.
"""

from dataclasses import replace

import numpy as np

from tests.operators.sample import Draw, fixed
from tests.operators.samples.contrib import contrib

draw = Draw(150)
U8, I8 = np.uint8, np.int8


def grid(scale, zero_point, dtype=U8):
    return fixed(scale, np.float32), None if zero_point is None else fixed(zero_point, dtype)


def levels(*shape, dtype=U8):
    return draw.integers(*shape, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max + 1, dtype=dtype)


def tensor(*shape, scale=0.0313417, zero_point=101, dtype=U8):
    return levels(*shape, dtype=dtype), *grid(scale, zero_point, dtype)


def weights(*shape, channels=None):
    scale = draw.floats(*([channels] if channels else []), low=0.002, high=0.01)
    return fixed(draw.integers(*shape, low=-63, high=64, dtype=I8)), *grid(scale, np.zeros(scale.shape), I8)


def bias(*shape):
    return fixed(draw.integers(*shape, low=-5000, high=5000, dtype=np.int32))


def quantize(*parameters, **attributes):
    sample = contrib("QuantizeLinear", draw.floats(2, 3, 5), *parameters, **attributes)
    return replace(sample, no_gradient="its result is an integer")


def signed(*shape):
    return tensor(*shape, scale=0.0171293, zero_point=-9, dtype=I8)


OUT, SIGNED_OUT = grid(0.0473561, 110), grid(0.0291877, 7, I8)
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
OVERHANGING = {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}

SAMPLES = [
    quantize(*grid(0.013, 117)),
    quantize(fixed(0.013, np.float32)),
    quantize(*grid([1e-4, 5e-5, 2e-4], [0, -300, 7], np.int16), axis=1),
    quantize(*grid([1e-4, 5e-5], [30000, 7], np.uint16), axis=0),
    contrib("DequantizeLinear", *tensor(2, 3, 5)),
    contrib("DequantizeLinear", levels(2, 3, dtype=np.int16), *grid([0.1, 0.2, 0.3], [5, -7, 0], np.int16), axis=-1),
    contrib("DequantizeLinear", draw.integers(5, dtype=np.int32), fixed([0.1], np.float32)),
    contrib("QLinearAdd", *tensor(2, 3, 5), *tensor(3, 1, scale=0.0171293, zero_point=99), *OUT),
    contrib("QLinearAdd", *signed(5), *tensor(2, 1, zero_point=3, dtype=I8), *SIGNED_OUT),
    contrib("QLinearMul", *tensor(2, 3, 5), *tensor(scale=0.0171293, zero_point=99), *OUT),
    contrib("QLinearMul", *signed(2, 1, 5), *signed(3, 1), *SIGNED_OUT),
    contrib("QLinearSigmoid", *tensor(3, 19), *grid(1 / 256, 0)),
    contrib("QLinearSigmoid", *signed(3, 19), *grid(0.0041, -128, I8)),
    contrib("QLinearLeakyRelu", *tensor(3, 19), *OUT),
    contrib("QLinearLeakyRelu", *tensor(3, 19, zero_point=None, dtype=I8), *grid(0.0291877, None), alpha=0.3),
    contrib("QLinearSoftmax", *tensor(2, 3, 5), *grid(1 / 256, 0), opset=13),
    contrib("QLinearSoftmax", *signed(2, 3, 5), *grid(1 / 256, -128, I8), opset=17, axis=1),
    contrib("QLinearSoftmax", *tensor(2, 3, 5), *grid(1 / 256, 0), opset=11, axis=1),
    contrib("QLinearSoftmax", *tensor(2, 3, 5), *grid(1 / 256, 0), opset=11),
    contrib("QLinearWhere", draw.booleans(3, 1), *tensor(2, 3, 5), *tensor(5, scale=0.0171293), *OUT),
    contrib("QLinearConcat", *OUT, *tensor(2, 3, 5), levels(2, 1, 5), *OUT, *tensor(2, 4, 5, scale=0.0611), axis=-2),
    contrib("QLinearConcat", *SIGNED_OUT, *signed(3), axis=0),
    contrib("QGemm", *tensor(3, 19), *weights(19, 5)),
    contrib("QGemm", *tensor(3, 19), *weights(5, 19, channels=5), bias(5), *OUT, transB=1),
    contrib("QGemm", *signed(19, 3), *weights(19, 5, channels=5), bias(3, 1), *SIGNED_OUT, transA=1, alpha=0.7),
    contrib("QGemm", *tensor(3, 19), *tensor(19, 5, scale=0.003), bias(), alpha=2.0),
    contrib("QLinearConv", *tensor(2, 4, 7, 6), *weights(6, 2, 3, 2), *OUT, group=2, **WINDOW),
    contrib("QLinearConv", *tensor(2, 7, 6, 4), *weights(5, 4, 3, 2, channels=5), *OUT, bias(5), channels_last=1),
    contrib("QLinearGlobalAveragePool", *tensor(2, 3, 4, 5), *grid(0.0113, 90)),
    contrib("QLinearGlobalAveragePool", *signed(2, 4, 5, 3), *grid(0.0053, -20, I8), channels_last=1),
    contrib("QLinearAveragePool", *tensor(2, 3, 7, 6), *OUT, **WINDOW),
    contrib("QLinearAveragePool", *signed(2, 7, 6, 3), *SIGNED_OUT, channels_last=1, count_include_pad=1, **WINDOW),
    contrib("QLinearAveragePool", *tensor(2, 3, 8), *OUT, kernel_shape=[3], strides=[2], ceil_mode=1),
    contrib(
        "QLinearAveragePool", *tensor(2, 3, 8), *OUT, kernel_shape=[3], strides=[2], ceil_mode=1, count_include_pad=1
    ),
    contrib("QLinearAveragePool", *tensor(1, 2, 5, 6), *OUT, ceil_mode=1, count_include_pad=1, **OVERHANGING),
    contrib("NhwcMaxPool", levels(2, 7, 6, 3), **WINDOW),
    contrib("NhwcMaxPool", levels(2, 8, 3, dtype=I8), kernel_shape=[3], strides=[2], ceil_mode=1),
]
