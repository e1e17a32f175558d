"""How onnx.reference classifies its operators, as far as that shows in class names, traces and errors."""

from collections.abc import Mapping

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

#: Operators whose class is named for the opset that it starts at, as "Clip_11" is.
_VERSIONS: Mapping[str, tuple[int, ...]] = {
    "ArgMax": (1, 12),
    "ArgMin": (1, 12),
    "Attention": (1, 23, 24, 25),
    "AveragePool": (1, 7, 11, 19),
    "BatchNormalization": (6, 9, 14),
    "Cast": (1, 19, 24),
    "CastLike": (15, 19),
    "CausalConvWithState": (27, 29),
    "Clip": (6, 11),
    "Constant": (1, 9, 11, 12),
    "DFT": (17, 20),
    "DequantizeLinear": (19, 21, 23, 25),
    "Dropout": (7, 12),
    "Gemm": (6, 7, 29),
    "GridSample": (16, 20),
    "HammingWindow": (17, 29),
    "MeanVarianceNormalization": (9, 13, 29),
    "Pad": (1, 2, 11, 18),
    "QuantizeLinear": (10, 19, 21, 23, 25),
    "RNN": (7, 14),
    "ReduceSum": (1, 13),
    "Reshape": (5, 14),
    "Shape": (1, 15),
    "Slice": (1, 10),
    "Split": (2, 11, 13, 18),
    "Squeeze": (1, 11, 13),
    "TopK": (1, 10, 11),
    "Unsqueeze": (1, 11, 13),
    **{f"Reduce{name}": (1, 18) for name in _REDUCTIONS},
}

#: The trace says "1 input" for these, and "1 inputs" for any other.
UNARY = frozenset(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Elu Erf Exp Expm1 Flatten Floor HardSigmoid Hardmax
    IsNaN LeakyRelu Log Log1p LogSoftmax LpNormalization Neg Not Reciprocal Relu Round Sigmoid Sign Sin Sinh Softmax
    Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""".split()  # noqa: SIM905
)

#: These alone refuse inputs of different element types.
BINARY = frozenset(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual MatMul Max Min
    Mul Or Sub Xor""".split()  # noqa: SIM905
)

#: These run as their function bodies, so that a user's own Tanh also serves inside Mish.
COMPOSED = frozenset(("Gelu", "GroupNormalization", "GroupedMatMul", "HardSwish", "Mish"))


def class_name(domain: str, op_type: str, version: int) -> str:
    starts = [start for start in _VERSIONS.get(op_type, ()) if start <= version and not domain]
    return f"{op_type}_{starts[-1]}" if starts else op_type
