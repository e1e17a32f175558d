import math

import numpy as np
from onnx import TensorProto

from tests.operators.sample import Draw, Sample, fixed

draw = Draw(11)

DOMAINS = {
    (-2, 2): "Abs Neg Exp Erf Sin Cos Atan Sinh Cosh Tanh Asinh Ceil Floor Round Sign Relu Sigmoid Softplus Softsign",
    (-4, 4): "Mish Gelu HardSwish HardSigmoid Elu Selu Celu LeakyRelu ThresholdedRelu Shrink",
    (-0.9, 0.9): "Tan Asin Acos Atanh",
    (1.1, 4): "Sqrt Log Reciprocal Acosh",
}
SPECIAL = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan], np.float32)
cube, row, column = draw.floats(2, 3, 5), draw.floats(5), draw.floats(3, 1)
positive = draw.floats(3, 19, low=0.5)
small = draw.floats(19, low=-0.9)


def divisors(*shape, dtype=np.int64):
    return (draw.integers(*shape, low=1, high=6) * np.where(draw.booleans(*shape), 1, -1)).astype(dtype)


SAMPLES = [
    *(
        Sample(name, [draw.floats(3, 19, low=low, high=high)])
        for (low, high), names in DOMAINS.items()
        for name in names.split()
    ),
    Sample("Expm1", [small], opset=29, expected=[np.exp(small) - 1]),
    Sample("Log1p", [small], opset=29, expected=[np.log(1 + small)]),
    Sample("Erf", [draw.floats()], opset=9),
    Sample("Sigmoid", [draw.floats(0, 3)]),
    Sample("Tanh", [draw.floats(19, dtype=np.float16)]),
    *(Sample(name, [draw.integers(19, dtype=np.int32)]) for name in ("Abs", "Neg", "Sign", "Relu", "BitwiseNot")),
    Sample("Relu", [row], {"consumed_inputs": [0]}, opset=1, expected=[row * (row > 0)]),
    Sample("Gelu", [cube], {"approximate": "tanh"}),
    *(Sample(name, [cube], {"alpha": 0.7}) for name in ("Elu", "Celu", "LeakyRelu", "ThresholdedRelu")),
    Sample("Swish", [cube], {"alpha": 0.7}, opset=24),
    Sample("Selu", [cube], {"alpha": 0.7, "gamma": 1.5}, opset=7),
    Sample("HardSigmoid", [cube], {"alpha": 0.7, "beta": 0.2}),
    Sample("Shrink", [cube], {"bias": 0.25, "lambd": 0.75}),
    Sample("Shrink", [draw.integers(19, dtype=np.int32)], {"bias": 1.5, "lambd": 2.5}),
    Sample("SwiGLU", [row, row + 1], {"alpha": 0.5}, expected=[row * (row + 1) / (1 + np.exp(-row / 2))]),
    Sample(
        "GeGLU",
        [row, row + 1],
        opset=29,
        expected=[np.float32([x * (x + 1) * (1 + math.erf(x / 2**0.5)) / 2 for x in row])],
    ),
    Sample("PRelu", [cube, column]),
    Sample("PRelu", [cube, column[:, 0]], opset=6, expected=[np.where(cube < 0, cube * column, cube)]),
    *(Sample(name, [draw.floats(2, 1, 19), positive]) for name in ("Add", "Sub", "Mul", "Div")),
    *(Sample(name, [draw.integers(3, 19), divisors(19)]) for name in ("Add", "Sub", "Mul", "Div", "Mod")),
    Sample("Mul", [draw.floats(), draw.floats(0, 3)], opset=7),
    Sample("Mul", [draw.integers(19, low=0, high=255, dtype=np.uint8)] * 2),
    Sample("Div", [np.array([2**62 + 1, -(2**62) - 1]), np.array(3)]),
    Sample("Add", [cube, column[:, 0]], {"broadcast": 1, "axis": 1}, opset=6, expected=[cube + column]),
    Sample("Less", [cube, row], {"broadcast": 1}, opset=1, expected=[cube < row]),
    Sample("Mod", [draw.integers(19, dtype=np.int32), divisors(19, dtype=np.int32)], {"fmod": 1}),
    Sample("Mod", [draw.floats(19) * 3, positive], {"fmod": 1}),
    Sample("Mod", [cube, row], expected=[cube - np.floor(cube / row) * row]),
    Sample("Pow", [positive, draw.floats(19)]),
    *(Sample("Pow", [positive, fixed(power, np.float32)]) for power in (0, 1, 2, 3, -2, 0.5, -0.5, 1.7)),
    Sample("Pow", [row, fixed([[3]])]),
    Sample("Pow", [cube, draw.integers(5, low=0, high=4)]),
    Sample("Pow", [divisors(19), draw.integers(19, low=-2, high=5)]),
    Sample("Pow", [draw.integers(19, low=0, dtype=np.int32), fixed(1.5, np.float32)]),
    *(Sample(name, [cube, row, column]) for name in ("Max", "Min", "Sum", "Mean")),
    *(Sample(name, [row], opset=7) for name in ("Max", "Mean")),
    Sample("Min", [draw.integers(19), draw.integers()]),
    Sample("Clip", [cube, np.array(-1, np.float32), np.array(0.5, np.float32)]),
    Sample("Clip", [cube, np.array(1, np.float32), np.array(0.5, np.float32)]),
    Sample("Clip", [draw.integers(19), None, fixed(2)]),
    Sample("Clip", [cube], {"min": -0.5}, opset=7),
    Sample("Where", [draw.booleans(3, 1), cube, row]),
    Sample("Where", [draw.booleans(2), np.array(["a", "b"], object), np.array("c", object)]),
    *(
        Sample(name, [SPECIAL[:, None], SPECIAL])
        for name in ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
    ),
    Sample("Equal", [np.array(["a", "b"], object), np.array("b", object)]),
    Sample("IsNaN", [SPECIAL]),
    *(Sample("IsInf", [SPECIAL], {"detect_negative": a, "detect_positive": b}) for a in (0, 1) for b in (0, 1)),
    *(Sample(name, [draw.booleans(3, 1), draw.booleans(19)]) for name in ("And", "Or", "Xor")),
    Sample("Not", [draw.booleans(19)]),
    *(Sample(f"Bitwise{name}", [draw.integers(3, 1), draw.integers(19)]) for name in ("And", "Or", "Xor")),
    *(
        Sample("BitShift", [draw.integers(19, low=0, dtype=np.uint8), fixed(3, np.uint8)], {"direction": direction})
        for direction in ("LEFT", "RIGHT")
    ),
    *(Sample("Cast", [cube * 9], {"to": to}) for to in (TensorProto.INT32, TensorProto.DOUBLE, TensorProto.FLOAT)),
    *(Sample("Cast", [SPECIAL], {"to": to}) for to in (TensorProto.BOOL, TensorProto.STRING)),
    Sample("Cast", [row], {"to": TensorProto.STRING}),
    Sample("Cast", [np.array([200, -129, 2**62 + 1])], {"to": TensorProto.INT8}),
    Sample("Cast", [np.array(["-7", "9007199254740993"], object)], {"to": TensorProto.INT64}),
    Sample("Cast", [np.array(["1e-5", "+INF", "nan", "-3.5"], object)], {"to": TensorProto.FLOAT}),
    Sample("Cast", [row], {"to": "INT32"}, opset=1, expected=[row.astype(np.int32)]),
    Sample("CastLike", [draw.booleans(19), fixed([], np.float32)]),
    Sample("BitCast", [row], {"to": TensorProto.INT32}),
    Sample("Dropout", [cube], {"ratio": 0.3}, opset=10),
    Sample("Dropout", [cube, fixed(0.3, np.float32), fixed(False)], outputs=2),
    Sample("Dropout", [cube], outputs=2),
]
