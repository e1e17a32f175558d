"""Steps that compute element by element, or along axes. None makes a result that the standard leaves open."""

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from tests.random_graphs.draft import BOOL, DOUBLE, FLOAT, HALF, INT32, INT64, INTEGERS, require

ACTIVATIONS = [
    *((name, {}) for name in ("Relu", "Relu", "Relu", "Sigmoid", "Tanh", "Erf", "Gelu", "HardSwish", "Softplus")),
    ("Gelu", {"approximate": "tanh"}),
    ("LeakyRelu", {"alpha": 0.2}),
    ("HardSigmoid", {"alpha": 0.3}),
    ("Elu", {"alpha": 0.7}),
]
FUNCTIONS = ["Neg", "Abs", "Exp", "Sin", "Cos", "Softsign", "Floor", "Ceil", "Round", "Sign", "Identity"]
REDUCTIONS = ["Sum", "Sum", "Mean", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"]
#: Compilers have shortcuts for these. LLVM turns a power of 2, 4, 0.5 or 10 into a call of another function.
SPECIAL_FLOATS = (*(0, 1, 2, 0.5, -1) * 3, -0.0, -0.5, -2, 3, 4, 10)


def activate(g, x):
    name, attributes = g.pick(ACTIVATIONS)
    return g.add(name, [x], **attributes)


def unary(g):
    x = g.operand("f")
    activate(g, x) if g.chance(0.5) else g.add(g.pick(FUNCTIONS), [x])


def partial_function(g):
    """Mostly inside the domain; outside it, the result is NaN."""
    x = g.operand("f")
    if not (g.has_specials and g.chance(0.3)):
        x = g.combine("Add", g.add("Abs", [x]), g.constant(0.25, x.dtype))
    if g.chance(0.3):
        g.combine("Pow", x, g.constant(g.pick((2, 3, 0.5, -1, -0.5, 1.7)), x.dtype))
    else:
        g.add(g.pick(("Sqrt", "Log", "Reciprocal")), [x])


def binary(g):
    x = g.operand("fiu")
    names = ["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", *["Div"] * (x.dtype.kind == "f")]
    g.combine(g.pick(names), *g.pick(((x, y := g.partner(x)), (y, x))))


def special_constant(g, x, values):
    """Mostly a single number; sometimes a row, of one number or of several."""
    shape = g.pick(((), (), (), (1,) * min(x.rank, 1), [dim for dim in x.shape[-1:] if isinstance(dim, int)]))
    return g.constant(g.random.choice(values, shape) if g.chance(0.3) else np.full(shape, g.pick(values)), x.dtype)


def special_operand(g):
    """A stored number that invites a shortcut, on either side."""
    x, is_left = g.operand("fiu"), g.chance(0.5)
    name = g.pick(("Add", "Sub", "Mul", "Div", "Pow", "Pow", "Max", "Min", "Mod", "Less", "GreaterOrEqual"))
    if x.dtype.kind == "f":
        values = SPECIAL_FLOATS
        if name == "Pow" and g.chance(0.3):  # A negative base has a power only if the exponent is whole.
            x = g.add("Round" if is_left else "Abs", [x])
    else:  # Nothing may divide by zero, as a negative power of it would.
        divides = name in ("Div", "Mod")
        values = [1, 2, *[0] * (not divides), *[-1] * (x.dtype.kind == "i" and name != "Pow")]
        require(not (is_left and (divides or name == "Pow")) and (name != "Pow" or x.dtype in (INT32, INT64)))
    operands = [x, special_constant(g, x, values)][:: -1 if is_left else 1]
    dtype = BOOL if name in ("Less", "GreaterOrEqual") else x.dtype
    g.combine(name, *operands, dtype=dtype, **({"fmod": 1} if name == "Mod" else {}))


def fan_out(g):
    """One value goes through other steps, and is then read again, as in a residual connection."""
    x = g.operand("f")
    g.grow(g.between(1, 2))
    y = g.operand("f")
    require(y.dtype == x.dtype)
    g.combine(g.pick(("Add", "Add", "Mul", "Sub", "Max")), *g.pick(((x, y), (y, x))))


def variadic(g):
    x = g.operand("f")
    g.combine(g.pick(("Sum", "Mean", "Max", "Min")), x, *(g.partner(x) for _ in range(g.between(0, 3))))


def clip(g):
    x = g.operand("f")
    g.add("Clip", [x, *(g.constant(bound, x.dtype) if g.chance(0.8) else None for bound in (g.pick((0, -0.7)), 1.3))])


def integer_arithmetic(g):
    x = g.operand("iu")
    divisor = g.constant(g.pick((2, 3, 7, -3) if x.dtype.kind == "i" else (2, 3, 7)), x.dtype)
    match g.between(0, 3):
        case 0:
            g.combine("Div", x, divisor)
        case 1:
            g.combine("Mod", x, divisor, fmod=g.between(0, 1))
        case 2:
            g.combine(g.pick(("BitwiseAnd", "BitwiseOr", "BitwiseXor")), x, g.partner(x))
        case _:
            g.add(g.pick(("Neg", "Abs", "Sign") if x.dtype.kind == "i" else ("BitwiseNot",)), [x])


def comparison(g):
    """Two computed floats are equal only by the luck of rounding, so Equal is for integers."""
    x = g.operand("fiu")
    names = ["Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
    name = g.pick([*names, "IsNaN", "IsInf"] if x.dtype.kind == "f" else [*names, "Equal"])
    condition = g.combine(name, x, *([] if name.startswith("Is") else [g.partner(x)]), dtype=BOOL)
    if g.chance(0.6):
        g.combine("Where", condition, x, g.partner(x), dtype=x.dtype)


def logic(g):
    x = g.operand("b")
    g.add("Not", [x]) if g.chance(0.3) else g.combine(g.pick(("And", "Or", "Xor")), x, g.partner(x))


def select(g):
    x = g.operand("fiu")
    g.combine("Where", g.partner(x, BOOL), g.partner(x), x, dtype=x.dtype)


def cast(g):
    convert(g, g.operand(), g.pick((FLOAT, FLOAT, g.float_type, HALF, DOUBLE, INT32, INT64, BOOL, g.pick(INTEGERS))))


def convert(g, x, dtype):
    if x.dtype.kind == "f" and dtype.kind in "iu":  # A float that the integer cannot hold has no defined result.
        x = g.combine("Where", g.add("IsNaN", [x], dtype=BOOL), g.constant(0, x.dtype), x, dtype=x.dtype)
        x = g.add("Clip", [x, g.constant(-100 if dtype.kind == "i" else 0, x.dtype), g.constant(100, x.dtype)])
    return g.add("Cast", [x], dtype=dtype, to=np_dtype_to_tensor_dtype(dtype))


def reduce(g, name, x, axes, keep=True):
    shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape) if keep or axis not in axes]
    written = None if len(axes) == x.rank and g.chance(0.5) else g.ints([a - g.pick((0, x.rank)) for a in axes])
    return g.add(f"Reduce{name}", [x, written], shape, keepdims=int(keep))


def reduction(g):
    x = g.operand("fi", least_rank=1)
    require(x.dtype.kind == "f" or x.dtype.itemsize >= 4)
    axes = [int(axis) for axis in g.random.permutation(x.rank)[: g.pick((1, 1, g.between(1, x.rank)))]]
    result = reduce(g, g.pick(REDUCTIONS if x.dtype.kind == "f" else ("Sum", "Max", "Min")), x, axes, g.chance(0.6))
    if g.chance(0.4) and result.rank == x.rank:
        g.combine(g.pick(("Sub", "Mul", "Add")), x, result)


def position(g):
    x = g.operand("f", least_rank=1)
    require(not g.has_specials)
    (axis, written), keep = g.axis(x), g.between(0, 1)
    shape = [*x.shape[:axis], *[1] * keep, *x.shape[axis + 1 :]]
    g.add(
        g.pick(("ArgMax", "ArgMin")), [x], shape, INT64, axis=written, keepdims=keep, select_last_index=g.between(0, 1)
    )


def running_sum(g):
    x = g.operand("f", least_rank=1)
    g.add("CumSum", [x, g.ints(g.axis(x)[1])], exclusive=g.between(0, 1), reverse=g.between(0, 1))


def softmax(g):
    x = g.operand("f", least_rank=1)
    axis, written = g.axis(x)
    if g.chance(0.7):
        g.add(g.pick(("Softmax", "Softmax", "LogSoftmax")), [x], axis=written)
    else:
        powers = g.add("Exp", [g.combine("Sub", x, reduce(g, "Max", x, [axis]))])
        g.combine("Div", powers, reduce(g, "Sum", powers, [axis]))


def layer_normalization(g):
    x = g.operand("f", least_rank=1)
    axis, written = g.axis(x)
    scale, bias = (g.leaf(x.dtype, x.shape[axis:], constant=0.9) for _ in range(2))
    if x.dtype != DOUBLE and g.chance(0.5):
        g.add("LayerNormalization", [x, scale, bias if g.chance(0.7) else None], axis=written)
        return
    axes = list(range(axis, x.rank))
    centred = g.combine("Sub", x, reduce(g, "Mean", x, axes)) if g.chance(0.7) else x
    squares = g.combine("Pow", centred, g.constant(2, x.dtype)) if g.chance(0.5) else g.combine("Mul", centred, centred)
    deviation = g.add("Sqrt", [g.combine("Add", reduce(g, "Mean", squares, axes), g.constant(1e-5, x.dtype))])
    g.combine("Add", g.combine("Mul", g.combine("Div", centred, deviation), scale), bias)


def batch_normalize(g, x):
    require(isinstance(channels := x.shape[1], int))
    scale, bias, mean = (g.leaf(x.dtype, [channels], constant=1) for _ in range(3))
    return g.add("BatchNormalization", [x, scale, bias, mean, g.constant(g.random.uniform(0.5, 2, channels), x.dtype)])


def channel_normalization(g):
    x = g.operand("f", least_rank=3)
    if g.chance(0.5):
        batch_normalize(g, x)
    else:
        g.add("InstanceNormalization", [x, *(g.leaf(x.dtype, x.shape[1:2], constant=0.9) for _ in range(2))])


def spelled_gelu(g):
    x = g.operand("f")
    error = g.add("Erf", [g.combine("Div", x, g.constant(np.sqrt(2), x.dtype))])
    g.combine("Mul", g.combine("Mul", x, g.combine("Add", error, g.constant(1, x.dtype))), g.constant(0.5, x.dtype))


#: Each step with its weight.
STEPS = {
    unary: 8,
    partial_function: 2,
    binary: 12,
    special_operand: 12,
    fan_out: 5,
    variadic: 1,
    clip: 1,
    integer_arithmetic: 2,
    comparison: 3,
    logic: 1,
    select: 1,
    cast: 3,
    reduction: 7,
    position: 1,
    running_sum: 0.5,
    softmax: 3,
    layer_normalization: 3,
    channel_normalization: 1,
    spelled_gelu: 0.5,
}
