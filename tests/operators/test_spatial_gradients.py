"""Gradients of windows: random settings against finite differences, and the places where those cannot judge."""

from dataclasses import replace

import numpy as np
import pytest

import sardonyx as sx
from tests.operators.samples.spatial import sample
from tests.operators.test_gradients import in_float64, real_outputs, variables, weighted
from tests.operators.test_spatial import line, ones, random_window
from tests.support.gradients import assert_matches_differences, gradient_values
from tests.support.matching import assert_same


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_random_windows(op_type, seed):
    case = in_float64(random_window(seed, op_type))
    if seed % 3 == 0:
        attributes = {name: value for name, value in case.attributes.items() if name != "pads"}
        case = replace(case, attributes={**attributes, "auto_pad": ("SAME_UPPER", "SAME_LOWER")[seed % 2]})
    names = variables(case)
    for symbolic in (False, True):
        model = weighted(case, real_outputs(case), symbolic)
        gradients = gradient_values(model, "total", names, case.feeds)
        assert_matches_differences(model, "total", case.feeds, dict(zip(names, gradients, strict=True)))


KINKS = {
    "a tie goes to the first": (sample("MaxPool", line(1, 1, 1), kernel_shape=[2]), "x0", line(1, 1, 0)),
    "the padding wins no tie": (sample("MaxPool", line(-np.inf, 0), kernel_shape=[2], pads=[1, 0]), "x0", line(1, 1)),
    "a tie in a large window": (sample("MaxPool", ones(1, 1, 31), kernel_shape=[30]), "x0", line(1, 1, *[0] * 29)),
    "a norm of zeros": (sample("LpPool", line(0, 0, 3, 4), kernel_shape=[2], strides=[2]), "x0", line(0, 0, 0.6, 0.8)),
    "offsets of zero can learn": (sample("DeformConv", line(1, 3, 7), line(1), line(0, 0, 0)), "x2", line(2, 4, -7)),
}


@pytest.mark.parametrize(("case", "name", "expected"), KINKS.values(), ids=KINKS)
def test_kink(case, name, expected, device):
    model = sx.grad(case.model(), "y0", [name])
    assert_same(sx.Evaluator(model, device).run([f"{name}_grad"], case.feeds), [expected])


def test_a_static_convolution_goes_back_by_one_product_for_each_input():
    case = sample("Conv", ones(2, 4, 8, 7), ones(6, 2, 3, 3), group=2, strides=[2, 2], pads=[1, 1, 1, 1])
    kinds = [node.op_type for node in sx.grad(case.model(), "y0", ["x0", "x1"]).graph.node]
    assert (kinds.count("Conv"), kinds.count("ConvTranspose"), kinds.count("Pad")) == (2, 1, 0)
