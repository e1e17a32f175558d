"""A model's own functions."""

import numpy as np
import pytest

import sardonyx as sx
from tests.operators.sample import Draw
from tests.support.models import parse
from tests.support.text_models import assert_gives

X = Draw(47).floats(3, 5)


def function(text, overload=""):
    return f'<domain: "local", overload: "{overload}", opset_import: ["" : 21, "local" : 1]>\n{text}\n'


SCALE = function("Scale <by: float = 2.0> (x) => (y) { k = Constant<value_float: float = @by>() y = Mul(x, k) }")


def calling(nodes, *functions):
    return parse(f"g (float[n, 5] x) => (y) {{ {nodes} }}\n{''.join(functions)}")


def test_each_call_has_its_own_attributes_and_defaults(device):
    model = calling("k = local.Scale(x) b = local.Scale<by = 0.0>(x) c = local.Scale<by = 5.0>(k) y = Sum(b, c)", SCALE)
    assert_gives(model, {"x": X}, device, [X * 10])


@pytest.mark.parametrize(("attributes", "factor"), [("<outer = 3.0>", 9), ("", 4)])
def test_a_link_passes_through_nested_functions_or_leaves_the_inner_default(attributes, factor, device):
    twice = function(
        "Twice <outer> (y) => (x) { k = local.Scale<by: float = @outer>(y) x = local.Scale<by: float = @outer>(k) }"
    )
    assert_gives(calling(f"y = local.Twice{attributes}(x)", twice, SCALE), {"x": X}, device, [X * factor])


def test_a_link_to_nothing_leaves_the_operators_default(device):
    leaky = function("Leaky <slope> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }")
    assert_gives(calling("y = local.Leaky(x)", leaky), {"x": X}, device, [np.maximum(X, X * 0.01)])


POOL = function("Pool <size> (x) => (y) { y = MaxPool<kernel_shape: ints = @size>(x) }")


def test_a_call_in_a_body_may_link_an_attribute_that_its_operator_checks(device):
    """Both constant folding and differentiation ask whether such a call draws random numbers."""
    model = parse(
        """g (float[2, 1, 1, 3] x) => (float[2, 1, 1, 2] y) <float[1, 1, 3] k = {3, 1, 2}> {
            y = Scan<num_scan_inputs = 1, body = b (float[1, 1, 3] row) => (float[1, 1, 2] z) {
                p = local.Pool<size = [2]>(row) q = local.Pool<size = [2]>(k) z = Mul(p, q) }>(x) }
        """
        + POOL
    )
    feeds = {"x": np.float32([1, 2, 3, 4, 6, 5]).reshape(2, 1, 1, 3)}
    y, gradient = np.float32([6, 6, 18, 12]).reshape(2, 1, 1, 2), np.float32([0, 3, 2, 0, 5, 0]).reshape(2, 1, 1, 3)
    assert_gives(model, feeds, device, [y])
    assert_gives(sx.grad(model, "y", ["x"]), feeds, device, [y, gradient])


def test_overloads_are_distinct(device):
    functions = [
        function(f"F (x) => (y) {{ y = {op}(x) }}", name) for name, op in (("", "Relu"), ("a", "Neg"), ("b", "Exp"))
    ]
    model = calling("p = local.F:a(x) q = local.F(p) y = local.F:b(q)", *functions)
    assert_gives(model, {"x": X}, device, [np.exp(np.maximum(-X, 0))])


def test_links_reach_into_nested_subgraphs(device):
    repeat = function("""
    Repeat <times, by> (x) => (y) {
      trips = Constant<value_int: int = @times>()
      y = Loop(trips, "", x) <body = step (i, c, v) => (c, next) {
        next = If(c) <
          then_branch = a () => (t) { s = local.Scale<by: float = @by>(v) t = Add(s, x) },
          else_branch = b () => (t) { t = Identity(v) }>
      }>
    }""")
    model = calling("v = local.Repeat<times = 2, by = 3.0>(x) y = local.Repeat<times = 1, by = -2.0>(v)", repeat, SCALE)
    assert_gives(model, {"x": X}, device, [X * -13])


def test_a_linked_graph_reads_the_callers_scope(device):
    either = function("""
    Either <first> (flag, x) => (y) {
      y = If(flag) <then_branch: graph = @first, else_branch = b () => (t) { t = Neg(x) }>
    }""")
    nodes = "f = Constant<value = bool {1}>() e = Exp(x) y = local.Either<first = a () => (t) { t = Add(x, x) }>(f, e)"
    assert_gives(calling(nodes, either), {"x": X}, device, [X + X])


@pytest.mark.parametrize(
    ("arguments", "bounds"), [("x", (None, None)), ('x, "", one', (None, 1)), ("x, one", (1, None))]
)
def test_optional_inputs_may_be_absent(arguments, bounds, device):
    bound = function("Bound (x, low, high) => (y) { y = Clip(x, low, high) }")
    outer = function("Outer (x, low, high) => (y) { y = local.Bound(x, low, high) }")
    model = calling(f"one = Constant<value_float = 1.0>() y = local.Outer({arguments})", outer, bound)
    assert_gives(model, {"x": X}, device, [np.clip(X, *bounds)])


def test_outputs_may_be_left_out_or_be_inputs(device):
    three = function("Three (x) => (a, x, c) { a = Neg(x) c = Exp(x) }")
    assert_gives(calling('"", y = local.Three(x)', three), {"x": X}, device, [X])


def test_a_function_keeps_its_own_opset(device):
    old = '<domain: "local", opset_import: ["" : 11]> Old (x) => (y) { y = Softmax<axis = 0>(x) }'
    assert_gives(calling("y = local.Old(x)", old), {"x": X}, device, [np.exp(X) / np.exp(X).sum()])


@pytest.mark.parametrize(
    ("body", "call", "message"),
    [
        ("y = Neg(x)", "(x, x)", "it has 2 inputs, but the function has 1"),
        ("y = Nag(x)", "(x)", "unknown operator 'Nag'"),
        ("y = local.G(x)", "(x)", "F calls itself"),
        ("y = Add(x, outside)", "(outside)", "reads 'outside'"),
    ],
)
def test_errors(body, call, message, device):
    functions = function(f"F (x) => (y) {{ {body} }}"), function("G (x) => (y) { y = local.F(x) }")
    with pytest.raises(sx.Error, match=message):
        sx.Evaluator(calling(f"outside = Neg(x) y = local.F{call}", *functions), device).run(None, {"x": X})
