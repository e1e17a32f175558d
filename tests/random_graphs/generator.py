"""A seed's graph and feeds."""

import numpy as np
from onnx import numpy_helper

from tests.random_graphs import arithmetic, control, layers, movement, rewritable
from tests.random_graphs.draft import FLOAT, HALF, Draft, names_read

STEPS = {**arithmetic.STEPS, **movement.STEPS, **layers.STEPS, **control.STEPS, **rewritable.STEPS}
#: Markers for missing data, and what a fault upstream leaves behind.
OUTLIERS = (-9999, 1e5, 1e7, 1e7, -1e7, 1e12, 1e20, np.nan, np.inf)


def generate(seed):
    """A model, and its feeds for each run. Whatever no node reads is an output, and so are some other values."""
    g = Draft(seed, STEPS)
    g.grow(g.between(2, 9))
    unread = g.scope.unread()
    return g.model([each for each in g.scope.computed() if each in unread or g.chance(0.1)]), g.feeds()


def generate_with_loss(seed):
    """As `generate`, but the only output is a loss. Third come the names of some values to differentiate it by."""
    g = Draft(seed, STEPS, finite=True)
    g.grow(g.between(1, 4))
    while not (variables := _variables(g, results := _float_results(g))):
        g.grow(1)
    terms = []
    for x in results:  # With random weights, because a plain sum hides much: that of a softmax is constant.
        weighted = g.combine("Mul", x, g.leaf(x.dtype, g.feedable(x.shape), constant=0))
        terms.append(g.add("ReduceSum", [weighted], (), keepdims=0))
    loss = g.combine("Sum", *(each if each.dtype == FLOAT else arithmetic.convert(g, each, FLOAT) for each in terms))
    return g.model([loss]), g.feeds(), [str(name) for name in g.random.permutation(variables)[: g.between(1, 3)]]


def _float_results(g):
    return [each for each in g.scope.unread() if each.dtype.kind == "f"][-2:]


def _variables(g, results):
    """The float inputs and weights that `results` are computed from."""
    needed = {each.name for each in results}
    for node in reversed(g.scope.nodes):
        if needed.intersection(node.output):
            needed |= names_read([node])
    weights = [each.name for each in g.scope.constants if _is_weight(numpy_helper.to_array(each))]
    inputs = [each.name for each, _ in g.inputs if each.dtype.kind == "f"]
    return [name for name in (*inputs, *weights) if name in needed]


def _is_weight(array):
    """Other constants hold round numbers. They are scales that must stay as they are, or lie right on a kink."""
    return array.dtype.kind == "f" and array.size > 1 and bool(np.any(array * 2 % 1))


def with_outliers(feeds, random):
    """A copy of `feeds` with one or two outliers in a large float input, or None if there is no such input."""
    sizes = {name: value.size for name, value in feeds.items() if value.dtype.kind == "f" and value.size > 1}
    if not sizes:
        return None
    name = random.choice(list(sizes), p=np.divide([*sizes.values()], sum(sizes.values())))
    values, outlier = feeds[name].copy(), random.choice(OUTLIERS)
    if values.dtype == HALF and np.isfinite(outlier):
        outlier = np.clip(outlier, -3e4, 3e4)
    values.flat[random.integers(values.size, size=random.integers(1, 3))] = outlier
    return {**feeds, str(name): values}
