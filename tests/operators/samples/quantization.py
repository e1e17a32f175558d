import numpy as np
from onnx import TensorProto

from tests.operators.sample import Draw, Fixed, Sample

draw = Draw(12)


def codes(*shape, dtype=np.uint8):
    return draw.integers(*shape, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max + 1, dtype=dtype)


def scales(*shape):
    return draw.floats(*shape, low=0.005, high=0.03)


def quantized(shape, parameters=(), dtype=np.uint8):
    return [codes(*shape, dtype=dtype), Fixed(scales(*parameters)), Fixed(codes(*parameters, dtype=dtype))]


GRANULARITIES = [
    ((), {}, np.uint8),
    ((1,), {}, np.int8),
    ((3,), {}, np.int8),
    ((2,), {"axis": -3}, np.uint16),
    ((2, 3, 3), {"axis": 2, "block_size": 8}, np.uint8),
]
result = [Fixed(np.array(0.2, np.float32)), Fixed(np.array(120, np.uint8))]
left, right, left_zero = codes(2, 3, 7), codes(7, 5, dtype=np.int8), codes(3)

SAMPLES = [
    *(
        Sample(
            "QuantizeLinear", [draw.floats(2, 3, 19), scales(*shape), codes(*shape, dtype=dtype)], attributes, opset=21
        )
        for shape, attributes, dtype in GRANULARITIES
    ),
    *(
        Sample(
            "DequantizeLinear",
            [codes(2, 3, 19, dtype=dtype), scales(*shape), codes(*shape, dtype=dtype)],
            attributes,
            opset=21,
        )
        for shape, attributes, dtype in GRANULARITIES
    ),
    Sample("QuantizeLinear", [np.float32([0.5, 1.5, 2.5, -np.inf, np.inf]), np.array(1, np.float32)], opset=10),
    Sample("QuantizeLinear", [draw.floats(), scales()], {"output_dtype": TensorProto.INT8}, opset=21),
    Sample("DequantizeLinear", [draw.integers(19, dtype=np.int32), scales()], opset=10),
    *(
        Sample("DynamicQuantizeLinear", [x], outputs=3, no_gradient="rounding passes gradients straight through")
        for x in (draw.floats(3, 19), draw.floats(19, low=1), np.zeros(3, np.float32), draw.floats())
    ),
    Sample("MatMulInteger", [codes(2, 3, 601), Fixed(codes(601, 19)), codes(), Fixed(codes(19))]),
    Sample("MatMulInteger", [codes(7), codes(2, 7, 5), None, codes()]),
    Sample("MatMulInteger", [codes(3, 7), codes(7)]),
    Sample(
        "MatMulInteger",
        [left, right, left_zero],
        expected=[(left.astype(np.int32) - left_zero[:, None]) @ right.astype(np.int32)],
    ),
    Sample("QLinearMatMul", [*quantized((2, 3, 7)), *quantized((7, 5), (5,)), *result]),
    Sample("QLinearMatMul", [*quantized((3, 7), (1,)), *quantized((7, 5), (1,)), *result], opset=10),
    Sample("ConvInteger", [codes(2, 4, 5, 7), codes(6, 2, 3, 2), codes(), codes()], {"group": 2, "pads": [1, 0, 2, 1]}),
    Sample("ConvInteger", [codes(1, 3, 9), codes(5, 3, 1)], {"strides": [2]}),
    Sample(
        "QLinearConv",
        [*quantized((2, 3, 5, 7)), *quantized((4, 3, 2, 3)), *result, draw.integers(4, high=999, dtype=np.int32)],
        {"auto_pad": "SAME_UPPER", "strides": [1, 2]},
    ),
    Sample(
        "QLinearConv",
        [*quantized((1, 3, 9)), codes(3, 1, 2), scales(3), np.full(3, 7, np.uint8), *result],
        {"group": 3, "dilations": [2]},
    ),
]
