"""Steps that put a random graph inside Scan, Loop or If, and one with a size that depends on data.

A body may read any outer value, and hold such steps too.
"""

import numpy as np

from tests.random_graphs import arithmetic
from tests.random_graphs.arithmetic import activate, convert, reduce
from tests.random_graphs.draft import BOOL, FLOAT, INT64, Size, require, runs
from tests.random_graphs.layers import multiply, weights
from tests.random_graphs.movement import replaced

MOST_DEPTH = 3
MOST_ITERATIONS = 9


def mix(g):
    """Brings in another of the body's own values, mostly one of its inputs."""
    x, computed = g.operand("f"), g.scope.computed() if g.chance(0.7) else ()
    other = g.pick([each for each in g.scope.tensors if each.dtype == x.dtype and each not in (x, *computed)])
    g.combine(g.pick(("Add", "Add", "Mul", "Sub")), *g.pick(((x, other), (other, x))))


def square_product(g):
    x = g.operand("f", least_rank=1)
    multiply(g, x, weights(g, x.dtype, x.shape[-1:] * 2, x.shape[-1]))


#: What recurrent cells are made of. These mostly keep shapes, so that much of a body can be fused.
CELL_STEPS = {
    square_product: 2,
    arithmetic.unary: 2,
    arithmetic.special_operand: 1,
    arithmetic.softmax: 3,
    arithmetic.layer_normalization: 2,
    arithmetic.reduction: 2,
}


def fill_body(g):
    depth = len(g.scopes) - 1
    require(depth == 1 or (depth <= MOST_DEPTH and g.chance(0.4)))
    if g.chance(0.5):
        g.grow(g.between(1, 4))
        return
    for _ in range(g.between(1, 2)):
        g.attempt(CELL_STEPS)
        for _ in range(g.pick((0, 1, 1, 2))):
            g.attempt({mix: 1})
    require(g.scope.computed())


def alike(x, among):
    return [each for each in among if (each.dtype, each.shape) == (x.dtype, x.shape)]


def shaped_like(g, x):
    """A value of the current body with the type and shape of `x`. Where it can, it depends on the newest one."""
    newest = g.scope.computed()[-1]
    if g.chance(0.15):  # As it came in, or another state, or a capture. Only a node can give out an outer value.
        chosen = g.pick(alike(x, g.tensors) or [x])
        return chosen if chosen in g.scope.tensors and g.chance(0.7) else g.add("Identity", [chosen])
    if (fitting := alike(x, g.scope.computed())) and g.chance(0.8 if newest in fitting else 0.3):
        return fitting[-1] if g.chance(0.7) else g.pick(fitting)
    y = newest if newest.dtype.kind == "f" else convert(g, newest, FLOAT)
    if y.rank > x.rank:
        y = reduce(g, "Mean", y, list(range(y.rank - x.rank)), keep=False)
    if axes := [axis for axis, dim in enumerate(y.shape) if dim not in (1, x.shape[axis - y.rank])]:
        y = reduce(g, g.pick(("Mean", "Max")), y, axes)
    y = y if y.dtype == x.dtype else convert(g, y, x.dtype)
    y = g.combine(g.pick(("Add", "Add", "Mul", "Sub")), *g.pick(((x, y), (y, x))))
    return activate(g, y) if y.dtype.kind == "f" and g.chance(0.2) else y


def initial_states(g, x, count):
    """Mostly of the type and shape of `x`, so that they mix. Two may start from the same value."""

    def initial():
        if (fitting := alike(x, g.tensors)) and g.chance(0.5):
            return g.pick(fitting)
        return g.leaf(x.dtype, g.feedable(x.shape), constant=0.3) if g.chance(0.85) else g.operand(g.pick("fi"))

    return [initial() for _ in range(count)]


def scan_outputs(g, states, least):
    """What the body would otherwise lose, and any of its values: a state, an input, or one that is stacked already."""
    chosen = [each for each in g.scope.unread() if each not in states][-2:]
    inputs = [each for each in g.scope.tensors if each not in g.scope.computed()]
    for _ in range(max(g.pick((0, 1, 1, 2)), least - len(chosen))):
        x = g.pick(g.pick((inputs, inputs, g.scope.tensors, [*states, *chosen] or inputs)))
        chosen.append(g.add("Identity", [x]) if g.chance(0.5) else x)
    return chosen


def stacked(x, length, axis=0):
    return x.dtype, (*x.shape[:axis], length, *x.shape[axis:])


def shuffled(g, tensors):
    return [tensors[index] for index in g.random.permutation(len(tensors))]


def scan(g):
    x = g.operand("f", least_rank=g.pick((1, 2, 2, 2)))
    axis = g.pick([axis for axis, dim in enumerate(x.shape) if max(runs(dim)) <= MOST_ITERATIONS])
    length, scanned = x.shape[axis], [(x, axis)]
    if g.chance(0.3):
        other = g.pick([each for each in g.tensors if length in each.shape])
        scanned.append((other, other.shape.index(length)))
    slices = [g.variable(each.dtype, replaced(each.shape, axis)) for each, axis in scanned]
    initial = initial_states(g, slices[0], g.pick((0, 1, 1, 1, 2, 2, 3)))
    states = [g.variable(each.dtype, each.shape) for each in initial]
    with g.nested(slices + states if g.chance(0.7) else states + slices) as body:
        fill_body(g)
        following = [shaped_like(g, each) for each in states]
        items = scan_outputs(g, following, least=not states)
    item_axes = [g.pick((0, 0, g.between(0, each.rank))) for each in items]
    results = g.multiple(
        "Scan",
        [*initial, *(each for each, _ in scanned)],
        [*((each.dtype, each.shape) for each in states), *map(stacked, items, [length] * len(items), item_axes)],
        body=g.graph(body, states + slices, following + items),
        num_scan_inputs=len(scanned),
        scan_input_axes=[axis - g.pick((0, each.rank)) for each, axis in scanned],
        scan_input_directions=[g.pick((0, 0, 1)) for _ in scanned],
        scan_output_axes=item_axes or None,
        scan_output_directions=[g.pick((0, 0, 1)) for _ in items] or None,
    )
    g.offer(*shuffled(g, results))


def size_of(g, x, axis):
    return g.helper("Gather", [g.helper("Shape", [x], INT64, [x.rank]), g.ints(axis)], INT64, ())


def scalar(g, value, dtype):
    """Stored or fed."""
    return g.constant(value, dtype) if g.chance(0.5) else g.input(dtype, (), lambda _: np.asarray(value, dtype))


def starts_positive(g, x):
    first = g.helper("Gather", [g.helper("Reshape", [x, g.ints([-1])], x.dtype, [1]), g.ints(0)], x.dtype, ())
    return g.helper("Greater", [first, g.constant(0, x.dtype)], BOOL, ())


def loop(g):
    """It ends at its trip count, at a condition on its counter, or at one on its data."""
    x = g.operand("f")
    walks_rows = x.rank > 0 and max(runs(x.shape[0])) <= MOST_ITERATIONS and g.chance(0.4)
    trips = x.shape[0] if walks_rows else g.pick((0, 1, 2, 2, 3, 3, 4))
    ending = g.pick(("count", "count", "counter", "data"))
    count = size_of(g, x, 0) if walks_rows else scalar(g, trips, INT64)
    limit = g.pick((None, g.ints(100))) if ending == "counter" else count
    starts = None if ending == "count" and g.chance(0.5) else scalar(g, trips != 0, BOOL)
    initial = initial_states(g, g.variable(x.dtype, x.shape[walks_rows:]), g.pick((1, 1, 2, 3)))
    counter, condition = g.variable(INT64, ()), g.variable(BOOL, ())
    states = [g.variable(each.dtype, each.shape) for each in initial]
    with g.nested([counter, *states]) as body:
        if walks_rows:
            g.add("Gather", [x, counter], x.shape[1:])
        elif g.chance(0.3):
            g.combine("Add", states[-1], convert(g, counter, states[-1].dtype))
        fill_body(g)
        following = [shaped_like(g, each) for each in states]
        items = scan_outputs(g, following, least=0) if trips != 0 and ending != "data" else []
        if ending == "counter":
            goes_on = g.helper("Less", [g.helper("Add", [counter, g.ints(1)], INT64, ()), count], BOOL, ())
        else:
            goes_on = starts_positive(g, following[0]) if ending == "data" else condition
    results = g.multiple(
        "Loop",
        [limit, starts, *initial],
        [*((each.dtype, each.shape) for each in states), *(stacked(each, trips) for each in items)],
        body=g.graph(body, [counter, condition, *states], [goes_on, *following, *items]),
    )
    g.offer(*shuffled(g, results))


def branch(g):
    """The condition is stored, fed, read from a shape, or computed from data."""
    patterns = [g.operand("f") for _ in range(g.pick((1, 1, 2)))]
    x = patterns[0]
    if (axes := [axis for axis, dim in enumerate(x.shape) if isinstance(dim, Size)]) and g.chance(0.4):
        condition = g.helper("Equal", [size_of(g, x, g.pick(axes)), g.ints(1)], BOOL, ())
    else:
        condition = starts_positive(g, x) if g.chance(0.3) else g.leaf(BOOL, (), constant=0.25)
    branches, first_name, last_name = {}, g.name_counts["t"], 0
    for attribute in ("then_branch", "else_branch"):
        g.name_counts["t"] = first_name  # Both use the same names, for different values.
        with g.nested() as body:
            fill_body(g)
            results = [shaped_like(g, each) for each in patterns]
        branches[attribute], last_name = g.graph(body, [], results), max(last_name, g.name_counts["t"])
    g.name_counts["t"] = last_name
    g.offer(*g.multiple("If", [condition], [(each.dtype, each.shape) for each in patterns], **branches))


def selection(g):
    """Picks slices by a mask, perhaps none, and sums what is computed from them, which gives a known shape again."""
    require(len(g.scopes) == 1 or g.chance(0.2))
    x = g.operand("f", least_rank=1)
    axis, written = g.axis(x)
    mask, unknown = g.input(BOOL, x.shape[axis : axis + 1]), x.shape  # Helpers' shapes are never declared.
    if g.chance(0.5):
        kept = g.helper("Compress", [x, mask], x.dtype, unknown, axis=written)
    else:
        places = g.helper("Reshape", [g.helper("NonZero", [mask], INT64, [1]), g.ints([-1])], INT64, [1])
        kept = g.helper("Gather", [x, places], x.dtype, unknown, axis=written)
    kept = g.helper(g.pick(("Tanh", "Neg", "Relu")), [kept], x.dtype, unknown)
    g.add("ReduceSum", [kept, g.ints([axis])], replaced(x.shape, axis, 1))


#: Each step with its weight.
STEPS = {scan: 20, loop: 10, branch: 8, selection: 4}
