"""What dynamic and 4-bit quantization, the optimizers and skl2onnx write, and the retired operators."""

from dataclasses import replace

import ml_dtypes
import numpy as np
from scipy.special import erf, expit

from tests.operators.sample import Draw, Sample, fixed
from tests.operators.samples.contrib import contrib

draw = Draw(151)
U8, I8, F32 = np.uint8, np.int8, np.float32


def rounding(sample):
    return replace(sample, no_gradient="it rounds its input")


def octets(*shape):
    return draw.integers(*shape, low=0, high=256, dtype=U8)


def weights(*shape):
    """Of seven bits, since with eight ONNX Runtime saturates on AVX2."""
    return fixed(draw.integers(*shape, low=-63, high=64, dtype=I8))


def scales(*shape):
    return fixed(draw.floats(*shape, low=0.004, high=0.02))


def zeros(*shape):
    return fixed(np.zeros(shape, I8))


def attention(mask=None, past=None, per_column=False, **attributes):
    grid = (54,) * per_column
    inputs = octets(2, 5, 11), weights(11, 54), draw.floats(54), scales(), scales(*grid), mask, fixed(121, U8)
    return contrib("QAttention", *inputs, zeros(*grid), past, num_heads=3, **attributes)


def embedding(segments, mask):
    tables = [fixed(octets(*shape)) for shape in ((23, 11), (7, 11), (3, 11), (11,), (11,))]
    columns = tables, [scales() for _ in tables], [fixed(octets()) for _ in tables]
    ids = [draw.integers(2, 5, low=0, high=high, dtype=np.int32) for high in (23, 3)]
    if not segments:
        ids[1] = columns[0][2] = columns[1][2] = columns[2][2] = None
    return contrib("QEmbedLayerNormalization", *ids, *tables, mask, *columns[1], *columns[2], outputs=2, epsilon=0.01)


def lstm(ways=1, lengths=None, full=False, per_column=False, **attributes):
    grid = (ways, 20) if per_column else (ways,)
    optional = draw.floats(ways, 3, 5), draw.floats(ways, 3, 5), draw.floats(ways, 15)
    inputs = (
        *(draw.floats(6, 3, 7), weights(ways, 7, 20), weights(ways, 5, 20), fixed(draw.floats(ways, 40) / 4)),
        *(None if lengths is None else np.int32(lengths), *(optional if full else [None] * 3)),
        *(scales(*grid), zeros(*grid), scales(*grid), zeros(*grid)),
    )
    return rounding(contrib("DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=5, **attributes))


def lookup(data, grid, zero_points=None, indices=((3, 0, -2), (1, 4, 1)), **attributes):
    inputs = fixed(data), np.array(indices), scales(*grid), None if zero_points is None else fixed(zero_points)
    return contrib("GatherBlockQuantized", *inputs, **{"block_size": 16, **attributes})


def nibbles(*shape, signed):
    low, dtype = (-8, ml_dtypes.int4) if signed else (0, ml_dtypes.uint4)
    return draw.integers(*shape, low=low, high=low + 16).astype(dtype)


def bnb4(depth, columns, quant_type):
    size = depth * columns
    inputs = draw.floats(2, 3, depth), fixed(octets((size + 1) // 2)), fixed(draw.floats(-(-size // 16)))
    return contrib("MatMulBnb4", *inputs, K=depth, N=columns, block_size=16, quant_type=quant_type)


def retired(op_type, *inputs, opset=7, outputs=1, **attributes):
    return Sample(op_type, list(inputs) or [draw.floats(2, 3, 5, 7)], attributes, opset, outputs)


def without_kernel(op_type, formula, *shapes, outputs=1, **attributes):
    """ONNX Runtime has these only for GPUs, so they are held to their documented formulas."""
    inputs = [draw.floats(*shape) for shape in shapes]
    results = formula(*(each.astype(np.float64) for each in inputs))
    sample = contrib(op_type, *inputs, outputs=outputs, **attributes)
    return replace(sample, expected=[each.astype(F32) for each in (results if outputs > 1 else [results])])


def group_norm(x, gamma, beta):
    """Three groups, with the channels last."""
    groups = x.reshape(len(x), -1, 3, x.shape[-1] // 3)
    standard = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    return standard.reshape(x.shape) * gamma + beta


def skip_group_norm(x, gamma, beta, skip, bias=0):
    total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
    return (y := group_norm(total, gamma, beta)) * expit(y), total


def split_gelu(x, bias):
    values, gates = np.split(x + bias, 2, axis=-1)
    return values * gates * (1 + erf(gates / np.sqrt(2))) / 2


def fast_gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def nhwc_conv(x, w, bias):
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[1:3], axis=(1, 2))[:, ::2]
    return np.einsum("nhwcij,mijc->nhwm", windows, w) + bias


IMAGE, CHANNELS = (2, 4, 5, 6), (6,)
WORDS = np.array([["", "a", "ab"], ["abc", "four", "naïve café, twice over"]], object)

SAMPLES = [
    rounding(contrib("DynamicQuantizeMatMul", draw.floats(2, 3, 19), weights(19, 5), scales())),
    rounding(contrib("DynamicQuantizeMatMul", draw.floats(3, 19), weights(19, 5), scales(5), zeros(5), draw.floats(5))),
    rounding(contrib("DynamicQuantizeMatMul", draw.floats(19), octets(19, 5), scales(1), octets(1))),
    contrib("MatMulIntegerToFloat", octets(2, 3, 19), weights(19, 5), scales(), scales(5), octets(), zeros(5)),
    contrib("MatMulIntegerToFloat", octets(3, 19), weights(19, 5), scales(1), scales(1), None, None, draw.floats(5)),
    contrib(
        "MatMulIntegerToFloat", octets(2, 3, 7), octets(2, 7, 5), scales(), scales(2, 1, 5), octets(), octets(2, 1, 5)
    ),
    contrib("MatMulIntegerToFloat", octets(2, 3, 19), weights(19, 5), scales(5), scales(), octets()),
    attention(),
    attention(np.int32([3, 5]), per_column=True, scale=0.2),
    attention(np.int32([[0] * 2 + [1] * 7, [1] * 9]), draw.floats(2, 2, 3, 4, 6), unidirectional=1, outputs=2),
    embedding(True, np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])),
    embedding(False, None),
    lstm(),
    lstm(2, full=True, per_column=True, direction="bidirectional"),
    lstm(2, [5, 2, 3], full=True, direction="bidirectional"),
    lstm(
        lengths=[6, 0, 1],
        direction="reverse",
        clip=0.7,
        activations=["HardSigmoid", "Tanh", "Softsign"],
        activation_alpha=[0.3],
        activation_beta=[0.4],
    ),
    lstm(input_forget=1),
    lookup(octets(5, 24), (5, 3)),
    lookup(octets(5, 20), (5, 3), octets(5, 2)),
    lookup(octets(5, 2, 20), (5, 2, 5), octets(5, 2, 2), bits=2, quantize_axis=-1),
    lookup(octets(5, 41), (5, 3), octets(5, 3), bits=8, indices=[5, 2, -6]),
    lookup(nibbles(5, 41, signed=True), (5, 3)),
    lookup(nibbles(5, 32, signed=False), (5, 2), indices=2),
    lookup(nibbles(37, 5, signed=False), (3, 5), nibbles(3, 5, signed=False), gather_axis=1, quantize_axis=0),
    lookup(nibbles(37, 3, signed=True), (3, 3), nibbles(3, 3, signed=True), [36, -21, 3], quantize_axis=0),
    lookup(draw.floats(5, 41).astype(ml_dtypes.float8_e4m3fn), (1, 3)),
    lookup(draw.floats(5, 6).astype(ml_dtypes.float4_e2m1fn), (5, 1), block_size=0),
    bnb4(32, 5, 0),
    bnb4(19, 7, 1),
    contrib("CDist", draw.floats(3, 19), draw.floats(5, 19), metric="sqeuclidean"),
    contrib("CDist", draw.floats(5, 3, dtype=np.float64), draw.floats(19, 3, dtype=np.float64), metric="euclidean"),
    contrib("MurmurHash3", WORDS, positive=0),
    contrib("MurmurHash3", draw.integers(2, 3, dtype=np.int32), seed=42),
    contrib("MurmurHash3", draw.integers(5), seed=-1),
    contrib("TransposeMatMul", draw.floats(2, 5, 3), draw.floats(7, 5), transA=1, transB=1, alpha=0.3),
    contrib(
        "FusedGemm",
        draw.floats(3, 5),
        draw.floats(5, 7),
        activation="ScaledTanh",
        activation_alpha=1.7,
        activation_beta=0.6,
    ),
    without_kernel("BiasAdd", lambda x, bias, skip: x + bias + skip, (2, 3, 5), (5,), (2, 3, 5)),
    without_kernel("BiasSplitGelu", split_gelu, (2, 3, 10), (10,)),
    without_kernel("GemmFastGelu", lambda x, w, bias: fast_gelu(x @ w + bias), (2, 3, 5), (5, 7), (7,)),
    without_kernel("NhwcConv", nhwc_conv, (2, 7, 5, 4), (6, 3, 2, 4), CHANNELS, strides=[2, 1]),
    without_kernel("GroupNorm", group_norm, IMAGE, CHANNELS, CHANNELS, groups=3, activation=0),
    without_kernel(
        "GroupNorm",
        lambda x, *rest: group_norm(x.transpose(0, 2, 3, 1), *rest).transpose(0, 3, 1, 2),
        *((2, 6, 4, 5), CHANNELS, CHANNELS),
        groups=3,
        activation=0,
        channels_last=0,
    ),
    *(
        without_kernel(
            "SkipGroupNorm", skip_group_norm, IMAGE, CHANNELS, CHANNELS, *rest, outputs=2, groups=3, activation=1
        )
        for rest in ([IMAGE], [(2, 6), CHANNELS])
    ),
    retired("Affine", alpha=0.3, beta=-1.5),
    retired("Scale", scale=0.3),
    retired("ScaledTanh", alpha=1.7, beta=0.6),
    retired("ParametricSoftplus", alpha=1.7, beta=-0.6),
    retired("ImageScaler", scale=0.25, bias=[-1.0, 0.5, 2.0]),
    retired("Crop", border=[1, 2, 3, 0]),
    retired("Crop", border=[2, 1, 0, 0], scale=[3, 4]),
    retired("DynamicSlice", draw.floats(3, 5, 7), fixed([1, -3]), fixed([9, -1]), fixed([2, 1]), opset=9),
    retired("DynamicSlice", draw.integers(3, 5), np.int32([1]), np.int32([2]), opset=9),
    retired("ThresholdedRelu", alpha=0.4),
    retired("MeanVarianceNormalization"),
    retired("MeanVarianceNormalization", across_channels=1, normalize_variance=0),
    retired("LayerNormalization", draw.floats(2, 3, 19), draw.floats(19), draw.floats(19), opset=11, outputs=3),
    retired("LayerNormalization", draw.floats(2, 3, 5), draw.floats(3, 5), opset=16, axis=1, epsilon=0.1),
    Sample("GridSample", [draw.floats(2, 2, 3, 4, 5), draw.floats(2, 2, 1, 3, 3) / 2], {"mode": "bilinear"}, 16),
]
