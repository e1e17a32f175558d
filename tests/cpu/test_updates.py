"""Outputs that overwrite inputs. Every node must see the old elements."""

from contextlib import suppress

import numpy as np
import pytest

import sardonyx as sx
from sardonyx.backends import open_device
from sardonyx.errors import TimeLimitError
from sardonyx.formats.load import load
from sardonyx.limits import time_limit
from sardonyx.ops.registry import Registry
from tests.cpu.plans import floats
from tests.support.matching import assert_same
from tests.support.models import parse

BODIES = {
    "element by element": "p = Add(a, b)  q = Mul(a, b)  y = Sub(a, b)",
    "a swap": "p = Identity(b)  q = Identity(a)  y = Neg(a)",
    "transposed": "t = Transpose(a)  p = Add(t, b)  q = Add(t, a)  y = Identity(t)",
    "a later reader": "p = Neg(a)  q = MatMul(p, a)  y = MatMul(q, b)",
    "a row broadcast over itself": "i = Constant<value_int = 0>()  y = Gather(a, i)  p = Add(a, y)  q = Sub(b, y)",
    "after a reduction": "y = ReduceSum(a)  p = Div(a, y)  q = Softmax(b)",
    "one that is unchanged": "p = Identity(a)  q = Add(a, b)  y = Identity(b)",
    "a constant": "s = Shape(a)  p = ConstantOfShape(s)  q = Add(a, b)  y = Identity(a)",
    "a sequence of the old value": "y = SequenceConstruct(a, b)  p = Neg(a)  q = Neg(b)",
    "filled by several steps": "t, y = Split<num_outputs = 2>(a)  p = Concat<axis = 0>(y, t)  q = Add(p, b)",
    "a plan that splits": "z = NonZero(a)  y = Neg(z)  p = Add(a, b)  q = Neg(a)",
}


def compiled(device, body, outputs="p, q, y", limits=None):
    graph = load(parse(f"(float[n, n] a, float[n, n] b) => ({outputs}) {{ {body} }}")).graph
    return open_device(device, Registry(limits=limits), fallback="Sequence" in body or "NonZero" in body).compile(
        graph, {"p": "a", "q": "b"}
    )


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_inputs_are_overwritten_with_the_results(body):
    executable = compiled("cpu", body)
    for size in (3, 37):
        a, b = floats(2, size, size)
        expected = compiled("reference", body).run([a.copy(), b.copy()])
        results = executable.run([a, b])
        assert results[0] is a and results[1] is b
        assert_same(results, expected, 1e-4, 1e-3)


def test_an_element_wise_update_needs_no_second_array():
    executable = compiled("cpu", "q = Mul(a, b)  p = Add(a, q)", "p, q", limits=sx.Limits(memory=10_000))
    a, b = floats(2, 99, 99)
    expected = a + a * b
    executable.run([a, b])
    np.testing.assert_array_equal(a, expected)


def test_a_run_that_fails_leaves_its_inputs_as_they_were(device):
    executable = compiled(device, "p = Neg(a)  q = Neg(b)  i = Cast<to = 7>(a)  y = Gather(b, i)")
    a, b = np.full((2, 3, 3), 5, np.float32)
    with pytest.raises(sx.Error, match="Gather"):
        executable.run([a, b])
    assert (a == 5).all() and (b == 5).all()


@pytest.mark.parametrize("seconds", [0.001, 0.02, 0.1])
def test_a_stop_never_leaves_an_update_half_done(seconds):
    """However the time limit falls, the update has happened as a whole or not at all."""
    executable = compiled(
        "cpu", "y = MatMul(a, b)  s = Cast<to = 11>(a)  t = Pow(s, s)  p = Cast<to = 1>(t)  q = Add(b, y)"
    )
    executable.run([*np.ones((2, 3, 3), np.float32)])
    a, b = np.full((2, 1200, 1200), 2, np.float32)
    with suppress(TimeLimitError), time_limit(seconds):
        executable.run([a, b])
    assert (np.unique(a).tolist(), np.unique(b).tolist()) in (([2], [2]), ([4], [4802]))


def test_held_inputs_are_updated_whatever_the_size_of_the_others(device):
    graph = load(parse("(float[n] x, float[1] sum) => (new) { t = ReduceSum(x)  new = Add(sum, t) }")).graph
    total = np.zeros(1, np.float32)
    run = open_device(device, Registry(), None).compile(graph, {"new": "sum"}).holding([total])
    for size in (3, 0, 5, 3):
        run([np.ones(2 * size, np.float32)[::2]])
    assert total == 11
