"""Steps that make the layers of networks: products, attention, convolution and pooling."""

import math

import numpy as np

from tests.random_graphs.arithmetic import activate, batch_normalize
from tests.random_graphs.draft import BOOL, FLOAT, HALF, INT32, INTEGERS, broadcast, derive, product, require, runs
from tests.random_graphs.movement import permute

MOST_MULTIPLICATIONS = 50_000_000


def weights(g, dtype, shape, terms):
    """Scaled so that a sum of `terms` products keeps its magnitude."""
    return g.leaf(dtype, shape, 1 / math.sqrt(max(runs(terms))), constant=0.75)


def epilogue(g, y):
    for _ in range(g.between(0, 3)):
        y = activate(g, y) if g.chance(0.4) else g.combine(g.pick(("Add", "Add", "Mul", "Sub")), y, g.partner(y))


def multiply(g, left, right):
    rows, columns = left.shape[-2:-1], right.shape[-1:] if right.rank > 1 else ()
    shape = (*broadcast(left.shape[:-2], right.shape[:-2]), *rows, *columns)
    require(max(runs(product([*shape, left.shape[-1]]))) <= MOST_MULTIPLICATIONS)
    return g.add("MatMul", [left, right], shape)


def swap_last(g, x):
    return permute(g, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def matrix_product(g):
    x = g.operand("f", least_rank=1)
    terms = x.shape[-1]
    batch = [g.pick((1, dim)) for dim in x.shape[g.between(0, x.rank) : -2]] if g.chance(0.3) else []
    fitting = [each for each in g.tensors if each.dtype == x.dtype and each.rank > 1 and terms in each.shape[-2:]]
    if fitting and g.chance(0.3):
        other = g.pick(fitting)
        y = multiply(g, x, other if other.shape[-2] == terms else swap_last(g, other))
    elif x.rank > 1 and g.chance(0.15):
        y = multiply(g, weights(g, x.dtype, [*batch, g.dim(), x.shape[-2]], x.shape[-2]), x)
    else:
        y = multiply(g, x, weights(g, x.dtype, [*batch, terms, g.dim()] if g.chance(0.9) else [terms], terms))
    epilogue(g, y)


def gemm(g):
    x = g.operand("f", rank=2)
    flip_x, flip_weights = g.chance(0.3), g.chance(0.5)
    (rows, terms), columns = x.shape[:: -1 if flip_x else 1], g.size()
    matrix = weights(g, x.dtype, (terms, columns)[:: -1 if flip_weights else 1], terms)
    bias = g.leaf(x.dtype, g.pick(([columns], [columns], [], [rows, 1], [rows, columns]))) if g.chance(0.7) else None
    factors = {"alpha": g.pick((1.0, 1.0, 0.5)), "beta": g.pick((1.0, 1.0, -2.0))}
    epilogue(g, g.add("Gemm", [x, matrix, bias], [rows, columns], transA=flip_x, transB=flip_weights, **factors))


def attention(g):
    x = g.operand("f", rank=3)
    source = x if g.chance(0.7) else g.input(x.dtype, [x.shape[0], g.dim(), g.size()])
    heads, width = g.between(1, 4), g.pick((3, 4, 8, 16, 20, 32, 64) if g.is_large else (1, 3, 4, 8))

    def project(tensor, order):
        y = multiply(g, tensor, weights(g, x.dtype, [tensor.shape[2], heads * width], tensor.shape[2]))
        y = g.combine("Add", y, g.leaf(x.dtype, [heads * width], constant=1)) if g.chance(0.5) else y
        return permute(g, g.add("Reshape", [y, g.ints([0, 0, heads, width])], [*y.shape[:2], heads, width]), order)

    query = project(x, [0, 2, 1, 3])
    key = project(source, [0, 2, 3, 1]) if g.chance(0.5) else swap_last(g, project(source, [0, 2, 1, 3]))
    if g.chance(0.3):
        scores = multiply(g, *(g.combine("Mul", each, g.constant(width**-0.25, x.dtype)) for each in (query, key)))
    else:
        scores = g.combine("Div", multiply(g, query, key), g.constant(width**0.5, x.dtype))
    shares = g.add("Softmax", [masked(g, scores) if g.chance(0.7) else scores], axis=-1)
    merged = permute(g, multiply(g, shares, project(source, [0, 2, 1, 3])), [0, 2, 1, 3])
    g.add("Reshape", [merged, g.ints([0, 0, -1])], [*x.shape[:2], heads * width])


def masked(g, scores):
    """Some rows are masked entirely."""
    shape = [g.pick((1, scores.shape[0])), 1, g.pick((1, scores.shape[2])), scores.shape[3]]
    low = g.pick((-np.inf, -np.inf, np.finfo(HALF if scores.dtype == HALF else FLOAT).min, -10000))
    if g.chance(0.4):
        return g.combine("Where", g.leaf(BOOL, shape), scores, g.constant(low, scores.dtype), dtype=scores.dtype)

    def draw(sizes):
        return np.where(g.random.random(sizes) < 0.7, 0, low).astype(scores.dtype)

    return g.combine("Add", scores, g.input(scores.dtype, shape, draw))


def image(g):
    """A float32 or float16 value of one to three spatial axes, with a static count of channels."""
    rank = g.pick((3, 3, 4, 4, 4, 4, 4, 5))
    fitting = [
        each
        for each in g.tensors
        if each.dtype == g.float_type and each.rank in (3, 4) and isinstance(each.shape[1], int)
    ]
    if fitting and g.chance(0.7):
        return fitting[-1]
    spatial = [g.dim() if g.chance(0.3) else g.between(3, 30 if g.is_large else 12) for _ in range(rank - 2)]
    return g.input(g.float_type, [g.pick((1, 1, 2, *g.symbols)), g.pick((g.size(), 4, 6, 8, 16)), *spatial])


def window(g, x, dilated=True):
    """The attributes of a sliding window, and for each axis its span, its stride and its padding."""
    count, shared = x.rank - 2, g.pick((1, 3, 3, 3, None, None))
    kernel = [shared or g.pick((1, 2, 3, 4, 5, 7)) for _ in range(count)]
    strides = [g.pick((1, 1, 1, 1, 1, 2, 2, 3))] * count if shared else [g.between(1, 3) for _ in kernel]
    dilations = [g.pick((1, 1, 1, 1, 1, 2, 3)) if dilated else 1 for _ in kernel]
    pads = [size // 2 for size in kernel] * 2 if g.chance(0.5) else [g.between(0, size - 1) for size in kernel * 2]
    axes = [((kernel[i] - 1) * dilations[i] + 1, strides[i], pads[i] + pads[i + count]) for i in range(count)]
    return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}, axes


def slide(x, axes):
    return [
        derive(lambda size, span, stride, padding: (size + padding - span) // stride + 1, dim, *axis)
        for dim, axis in zip(x.shape[2:], axes, strict=True)
    ]


def convolution(g):
    convolve(g, image(g), transposed=g.chance(0.25))


def convolve(g, x, transposed=False):
    attributes, axes = window(g, x)
    channels, kernel = x.shape[1], attributes["kernel_shape"]
    groups = g.pick((1, 1, channels, g.pick([each for each in range(1, 9) if channels % each == 0])))
    share, outputs = channels // groups, groups * (g.size() if groups == 1 else g.pick((1, 1, 1, 2, 3, 8)))
    if transposed:
        name, filter_shape = "ConvTranspose", [channels, outputs // groups, *kernel]
        attributes["output_padding"] = extra = [g.between(0, stride - 1) for stride in attributes["strides"]]
        spatial = [
            derive(lambda size, more, span, stride, padding: (size - 1) * stride + span - padding + more, *pair, *axis)
            for *pair, axis in zip(x.shape[2:], extra, axes, strict=True)
        ]
    else:
        name, filter_shape, spatial = "Conv", [outputs, share, *kernel], slide(x, axes)
    shape, terms = [x.shape[0], outputs, *spatial], share * math.prod(kernel)
    require(max(runs(product([*shape, terms]))) <= MOST_MULTIPLICATIONS)

    def draw(sizes):  # Always finite: whether padding is multiplied by a weight is not specified.
        return g.elements(x.dtype, sizes, terms**-0.5)

    filters = g.constant(draw(filter_shape)) if g.chance(0.85) else g.input(x.dtype, filter_shape, draw)
    bias = g.leaf(x.dtype, [outputs], constant=0.9) if g.chance(0.7) else None
    y = g.add(name, [x, filters, bias], shape, group=groups, **attributes)
    epilogue(g, batch_normalize(g, y) if g.chance(0.2) else y)


def integer_convolution(g):
    x = image(g)
    attributes, axes = window(g, x)
    groups = g.pick([1, *(each for each in range(1, 9) if x.shape[1] % each == 0)])
    filter_shape = [groups * g.size(), x.shape[1] // groups, *attributes["kernel_shape"]]
    shape = [x.shape[0], filter_shape[0], *slide(x, axes)]
    require(max(runs(product([*shape, *filter_shape[1:]]))) <= MOST_MULTIPLICATIONS)
    data_type, filter_type, span = g.pick(INTEGERS[:2]), g.pick(INTEGERS[:2]), g.pick((60, 256))

    def integers(dtype, sizes, span=256):
        def draw(sizes):
            return np.asarray(g.random.integers(-span // 2, span // 2, sizes) + 128 * (dtype.kind == "u"), dtype)

        is_constant = all(isinstance(size, int) for size in sizes) and g.chance(0.75)
        return g.constant(draw(sizes)) if is_constant else g.input(dtype, sizes, draw)

    data = g.input(data_type, x.shape, lambda sizes: g.random.integers(0, 256, sizes).astype(data_type))
    zeros = integers(data_type, []), integers(filter_type, g.pick(([], filter_shape[:1])), 8)
    inputs = [data, integers(filter_type, filter_shape, span), *zeros[: g.between(0, 2)]]
    g.add("Cast", [g.add("ConvInteger", inputs, shape, INT32, group=groups, **attributes)], None, FLOAT, to=1)


def recurrent_layer(g):
    x = g.operand("f", rank=3)
    require(x.dtype == FLOAT and isinstance(x.shape[2], int))
    (name, gates), hidden, layout = g.pick((("RNN", 1), ("GRU", 3), ("LSTM", 4))), g.size(), g.between(0, 1)
    direction = g.pick(("forward", "reverse", "bidirectional", "bidirectional"))
    ways, batch = 1 + (direction == "bidirectional"), x.shape[1 - layout]
    require(max(runs(product([*x.shape[:2], gates, hidden, hidden + x.shape[2]]))) <= MOST_MULTIPLICATIONS)
    require(max(runs(x.shape[layout])) <= 33)
    state = [batch, ways, hidden] if layout else [ways, batch, hidden]
    x = g.add("Tanh", [x])  # Saturated gates cancel, and leave results that are all rounding.
    # Weights are small, since large ones make a recurrence chaotic.
    inputs = [x, *(weights(g, FLOAT, [ways, gates * hidden, terms], 64 * terms) for terms in (x.shape[2], hidden))]
    if g.chance(0.3):
        inputs += [g.leaf(FLOAT, [ways, 2 * gates * hidden]), None, g.leaf(FLOAT, state)]
    outputs = [*x.shape[:2], ways, hidden] if layout else [x.shape[0], *state]
    more = {"linear_before_reset": g.between(0, 1)} if name == "GRU" else {}
    types = [(FLOAT, outputs), (FLOAT, state)]
    g.offer(*g.multiple(name, inputs, types, hidden_size=hidden, direction=direction, layout=layout, **more))


def pooling(g):
    x = image(g)
    if g.chance(0.2):
        g.add(g.pick(("GlobalAveragePool", "GlobalMaxPool")), [x], [*x.shape[:2], *[1] * (x.rank - 2)])
        return
    attributes, axes = window(g, x, dilated=all(min(runs(dim)) > 6 for dim in x.shape[2:]))  # No window is all padding.
    name, more = g.pick((("MaxPool", {}), ("AveragePool", {"count_include_pad": g.between(0, 1)})))
    g.add(name, [x], [*x.shape[:2], *slide(x, axes)], **attributes, **more)


def upsample(g):
    x = image(g)
    factor = g.between(2, 3)
    shape = [*x.shape[:2], *(derive(lambda size: size * factor, dim) for dim in x.shape[2:])]
    g.add("Resize", [x, None, g.constant([1, 1, *[factor] * (x.rank - 2)], FLOAT)], shape, mode="nearest")


#: Each step with its weight.
STEPS = {
    matrix_product: 8,
    gemm: 2,
    attention: 2,
    convolution: 7,
    integer_convolution: 1,
    recurrent_layer: 1.5,
    pooling: 3,
    upsample: 0.5,
}
