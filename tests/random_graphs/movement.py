"""Steps that rearrange elements."""

import operator

from tests.random_graphs.draft import INT32, INT64, derive, product, require, runs

FAR = 2**63 - 1


def replaced(shape, axis, *dims):
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def permute(g, x, order):
    return g.add("Transpose", [x], [x.shape[axis] for axis in order], perm=order)


def transpose(g):
    x = g.operand(least_rank=2)
    permute(g, x, [int(axis) for axis in g.random.permutation(x.rank)])


def merge_axes(g):
    x = g.operand(least_rank=2)
    start = g.between(0, x.rank - 2)
    stop = g.between(start + 2, x.rank)
    written = g.shape_value([*x.shape[:start], -1, *x.shape[stop:]], x)
    g.add("Reshape", [x, written], [*x.shape[:start], product(x.shape[start:stop]), *x.shape[stop:]])


def split_axis(g):
    x = g.operand(least_rank=1)
    axis, _ = g.axis(x)
    factor = g.pick([each for each in range(2, 17) if all(size % each == 0 for size in runs(x.shape[axis]))])
    rest = derive(operator.floordiv, x.shape[axis], factor)
    dims, written = g.pick((((factor, rest), (factor, -1)), ((rest, factor), (-1, factor))))
    g.add(
        "Reshape", [x, g.shape_value([*[0] * axis, *written, *x.shape[axis + 1 :]], x)], replaced(x.shape, axis, *dims)
    )


def reshape_across(g):
    """The same sizes in another order, which no strides can express after a transpose."""
    x = g.operand(least_rank=2)
    shape = [x.shape[axis] for axis in g.random.permutation(x.rank)]
    g.add("Reshape", [x, g.shape_value(shape, x)], shape)


def flatten(g):
    x = g.operand()
    axis = g.between(0, x.rank)
    g.add("Flatten", [x], [product(x.shape[:axis]), product(x.shape[axis:])], axis=axis)


def unit_axis(g):
    x = g.operand()
    if 1 in x.shape and g.chance(0.7):
        axis = x.shape.index(1)
        g.add("Squeeze", [x, g.ints([axis])], replaced(x.shape, axis))
    else:
        axis = g.between(0, x.rank)
        g.add("Unsqueeze", [x, g.ints([axis])], [*x.shape[:axis], 1, *x.shape[axis:]])


def expand(g):
    x = g.operand()
    shape = [g.size() if dim == 1 else dim for dim in (*[1] * g.between(0, 1), *x.shape)]
    g.add("Expand", [x, g.shape_value(shape, x)], shape)


def tile(g):
    x = g.operand(least_rank=1)
    repeats = [g.pick((1, 1, 2, 3)) for _ in x.shape]
    g.add("Tile", [x, g.ints(repeats)], [derive(operator.mul, *pair) for pair in zip(x.shape, repeats, strict=True)])


def slice_axes(g):
    x = g.operand(least_rank=1)
    shape, entries = list(x.shape), []
    for axis in g.random.permutation(x.rank)[: g.between(1, 2)]:
        step, least = g.pick((1, 1, 1, 2, 3, -1, -1, -2)), min(runs(shape[axis]))
        ends = (0, FAR) if step > 0 else (-1, -FAR)
        start, stop = (g.pick((end, g.between(-least, least - 1))) for end in ends)
        shape[axis] = derive(lambda size, taken=slice(start, stop, step): len(range(size)[taken]), shape[axis])
        entries.append((start, stop, axis - g.pick((0, x.rank)), step))
    g.add("Slice", [x, *map(g.ints, zip(*entries, strict=True))], shape)


def split(g):
    x = g.operand(least_rank=1)
    axis, written = g.axis(x)
    require(isinstance(size := x.shape[axis], int) and size > 1)
    sizes = [first := g.pick((size // 2, g.between(1, size - 1))), size - first]
    types = [(x.dtype, replaced(x.shape, axis, each)) for each in sizes]
    g.offer(*g.multiple("Split", [x, g.ints(sizes)], types, axis=written))


def concatenate(g):
    x = g.operand(least_rank=1)
    axis, written = g.axis(x)
    fitting = [
        each
        for each in g.tensors
        if (each.dtype, each.rank, replaced(each.shape, axis)) == (x.dtype, x.rank, replaced(x.shape, axis))
    ]
    parts = [
        g.pick(fitting) if g.chance(0.6) else g.leaf(x.dtype, replaced(x.shape, axis, g.dim()))
        for _ in range(g.between(1, 3))
    ]
    parts.insert(g.between(0, len(parts)), x)
    total = derive(lambda *sizes: sum(sizes), *(each.shape[axis] for each in parts))
    g.add("Concat", parts, replaced(x.shape, axis, total), axis=written)


def pad(g):
    x = g.operand("fiu", least_rank=1)
    mode = g.pick(("constant", "constant", "constant", "edge", "reflect", "wrap"))
    amounts = []
    for dim in x.shape:
        most = min(3, min(runs(dim)) - 1) if mode in ("reflect", "wrap") else 3
        least = -1 if mode == "constant" and min(runs(dim)) > 2 else 0
        amounts.append((g.between(least, most), g.between(least, most)) if g.chance(0.5) else (0, 0))
    shape = [derive(operator.add, dim, sum(pair)) for dim, pair in zip(x.shape, amounts, strict=True)]
    value = g.constant(g.pick((0, 3)), x.dtype) if mode == "constant" and g.chance(0.5) else None
    g.add("Pad", [x, g.ints([pair[side] for side in (0, 1) for pair in amounts]), value], shape, mode=mode)


def indices(g, length, shape):
    """Fed or constant, negative ones among them."""
    dtype, least = g.pick((INT64, INT64, INT32)), min(runs(length))

    def draw(sizes):
        return g.random.integers(-least, least, tuple(sizes)).astype(dtype)

    is_static = all(isinstance(dim, int) for dim in shape)
    return g.constant(draw(shape), dtype) if is_static and g.chance(0.5) else g.input(dtype, shape, draw)


def gather(g):
    x = g.operand(least_rank=1)
    axis, written = g.axis(x)
    chosen = indices(g, x.shape[axis], [g.dim() for _ in range(g.between(0, 2))])
    g.add("Gather", [x, chosen], replaced(x.shape, axis, *chosen.shape), axis=written)


def gather_elements(g):
    x = g.operand(least_rank=1)
    axis, written = g.axis(x)
    chosen = indices(g, x.shape[axis], replaced(x.shape, axis, g.pick((1, 2, 5))))
    g.add("GatherElements", [x, chosen], chosen.shape, axis=written)


def scatter_rows(g):
    """Often into a table of equal rows, as for an embedding's gradient. Rows may be hit more than once."""
    updates = g.operand("f", least_rank=2)
    leading, length = g.between(1, updates.rank - 1), g.pick((3, 40, 150))
    shape = (length, *updates.shape[leading:])
    if g.chance(0.8):
        row = g.leaf(updates.dtype, g.pick(((), shape[1:])))
        data = g.helper("Expand", [row, g.shape_value(shape, updates)], updates.dtype, shape)
    else:
        data = g.leaf(updates.dtype, shape)
    rows = g.input(INT64, (*updates.shape[:leading], 1), lambda sizes: g.random.integers(-length, length, sizes))
    g.add("ScatterND", [data, rows, updates], reduction=g.pick(("add", "add", "mul", "max", "min")))


def top(g):
    x = g.operand("fiu", least_rank=1)
    axis, written = g.axis(x)
    count = g.between(1, min(runs(x.shape[axis])))
    shape = replaced(x.shape, axis, count)
    values, places = g.multiple(
        "TopK", [x, g.ints([count])], [(x.dtype, shape), (INT64, shape)], axis=written, largest=g.between(0, 1)
    )
    is_exact = x.dtype.kind != "f" or x in dict(g.inputs)  # Among many computed floats, a last bit reorders some.
    g.offer(*[places] * is_exact, values)


def triangle(g):
    g.add("Trilu", [g.operand("f", least_rank=2), g.ints(g.between(-2, 2))], upper=g.between(0, 1))


#: Each step with its weight.
STEPS = {
    transpose: 6,
    merge_axes: 2,
    split_axis: 3,
    reshape_across: 1,
    flatten: 1,
    unit_axis: 2,
    expand: 1.5,
    tile: 0.5,
    slice_axes: 6,
    split: 1.5,
    concatenate: 3,
    pad: 2,
    gather: 2.5,
    gather_elements: 0.5,
    scatter_rows: 1.5,
    top: 1,
    triangle: 0.5,
}
