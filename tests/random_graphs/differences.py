"""Holds a gradient graph to finite differences. Both devices run the same graph, so only this finds a wrong rule."""

import numpy as np
from onnx import helper, numpy_helper

import sardonyx as sx
from sardonyx.comparison.case import Case
from tests.random_graphs.treatments import InFloat64, treated

#: A long step suffers from curvature and kinks, and a short one from rounding. One that agrees is enough.
STEPS = (1e-6, 1e-4, 1e-8)
#: Gradient rules hold their constants in float32.
RTOL = 1e-5
#: Beside a larger value, a step is lost in rounding, as under a mask, or crosses many stairs of a Round.
MAX_MAGNITUDE = 1e8


@np.errstate(all="ignore")
def check_gradients(model, gradients, feeds, random):
    """How many of `gradients` were confirmed, and what is wrong with another, if anything. They are by variable.

    Each variable moves in a random direction, in float64. Where the loss or the gradient is not finite, or the slopes
    to either side or for different steps differ, there is no derivative to compare with.
    """
    model, feeds = _with_fed(model, feeds, gradients)
    loss = treated(Case(model, feeds), InFloat64())
    (centre,), confirmed = loss(feeds), 0
    for name, gradient in gradients.items():
        direction = random.standard_normal(gradient.shape)
        claimed, scale = np.sum(gradient * direction), np.linalg.norm(gradient)
        if not np.isfinite([centre, scale]).all():
            continue
        slopes = []
        for step in STEPS:
            ahead, behind = (loss({**feeds, name: np.asarray(feeds[name] + h * direction)})[0] for h in (step, -step))
            if not np.isfinite([ahead, behind]).all():
                break
            slopes.append(slope := (ahead - behind) / (2 * step))
            doubt = (abs(ahead - 2 * centre + behind) + 1e-14 * (1 + abs(centre))) / step
            if abs(claimed - slope) <= RTOL * scale + doubt:
                confirmed += doubt < 1e-3 * scale
                break
        else:
            if np.isclose(slopes[0], slopes[1:], 1e-2).any() and _largest_value(model, feeds) < MAX_MAGNITUDE:
                return (
                    confirmed,
                    f"along a random direction of {name!r}, the gradient is {claimed} and the slope {slope}",
                )
    return confirmed, None


def _largest_value(model, feeds):
    values = sx.Evaluator(model, "reference").run(None, feeds, intermediate=True).values()
    return max(np.abs(each[np.isfinite(each)]).max(initial=0) for each in values if each.dtype.kind == "f")


def _with_fed(model, feeds, names):
    """With inputs in place of the initializers among `names`."""
    model, feeds = type(model).FromString(model.SerializeToString()), dict(feeds)
    for stored in [each for each in model.graph.initializer if each.name in names]:
        feeds[stored.name] = numpy_helper.to_array(stored)
        model.graph.input.append(helper.make_tensor_value_info(stored.name, stored.data_type, stored.dims))
        model.graph.initializer.remove(stored)
    return model, feeds
