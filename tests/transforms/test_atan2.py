"""PyTorch's spelling of atan2 has atan2's value at the origin."""

import itertools

import numpy as np
import pytest

import sardonyx as sx
from tests.support.models import parse

SPELLING = """zero = Constant<value_float = 0.0>()  pi = Constant<value_float = 3.1415927>()
  slope = Div(y, x)  angle = Atan(slope)  above = Greater(y, zero)  more = Add(angle, pi)  less = Sub(angle, pi)
  left = Where(above, more, less)  is_left = Less(x, zero)  z = Where(is_left, left, angle)"""
FORMS = {
    "plain": f"{{ {SPELLING} }}",
    "in a branch": f"""<bool yes = {{1}}> {{ z = If(yes) <
        then_branch = t () => (float[n] r) {{ {SPELLING.replace("z =", "r =")} }},
        else_branch = e () => (float[n] s) {{ s = Neg(x) }}> }}""",
    "in a function": f"""{{ z = local.f(y, x) }}
        <domain: "local", opset_import: ["" : 21]> f (y, x) => (z) {{ {SPELLING} }}""",
}
POINTS = [*itertools.product((0.0, -0.0), repeat=2), *itertools.product((2, -3), (1, -1, 0.0)), (0, 5), (np.nan, 1)]
FEEDS = dict(zip("yx", np.float32(POINTS).T, strict=True))


def model(form):
    return parse(f"g (float[n] y, float[n] x) => (float[n] z) {form}")


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_values(form, device):
    (z,), expected = sx.Evaluator(model(form), device).run(None, FEEDS), np.arctan2(FEEDS["y"], FEEDS["x"])
    np.testing.assert_allclose(z, expected, 1e-6)
    np.testing.assert_array_equal(np.signbit(z[:4]), np.signbit(expected[:4]))


def test_the_gradient_is_zero_there(device):
    feeds = {"y": np.float32([0, 3]), "x": np.float32([0, -4])}
    gradients = sx.Evaluator(sx.grad(model(FORMS["plain"]), "z", ["y", "x"]), device).run(["y_grad", "x_grad"], feeds)
    np.testing.assert_allclose(gradients, [[0, -4 / 25], [0, -3 / 25]], 1e-6)


@pytest.mark.parametrize(("old", "new"), [("3.1415927", "3.0"), ("Less(x, zero)", "Less(y, zero)")])
def test_what_only_looks_like_it_keeps_its_nan(old, new, device):
    (z,) = sx.Evaluator(model(FORMS["plain"].replace(old, new)), device).run(None, FEEDS)
    assert np.isnan(z[:4]).all()
