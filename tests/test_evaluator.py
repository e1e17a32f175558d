"""Looking inside a model, the forms that a model may take, and who owns which array."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import sardonyx as sx
from sardonyx.ir.primitives import Map
from tests.support.matching import assert_same
from tests.support.models import parse
from tests.support.text_models import inferred_types

X, W = np.float32([[1, -2, 3], [-4, 5, -6]]), np.float32([1, 2, 3])
CHAIN = "g (float[n, 3] x) => (y) <float[3] w = {1, 2, 3}> { product = Mul(x, w) kept = Relu(product) y = Neg(kept) }"
VALUES = {"x": X, "w": W, "product": X * W, "kept": np.maximum(X * W, 0), "y": -np.maximum(X * W, 0)}


def test_any_value_by_name(device):
    names = ["kept", "w", "x", "product"]
    assert_same(sx.Evaluator(parse(CHAIN), device).run(names, {"x": X}), [VALUES[name] for name in names])


def test_all_values(device):
    values = sx.Evaluator(parse(CHAIN), device).run(None, {"x": X}, intermediate=True)
    assert values.keys() == VALUES.keys()
    assert_same([values[name] for name in VALUES], list(VALUES.values()))


def test_a_fed_value_replaces_an_intermediate_or_a_weight(device):
    evaluator = sx.Evaluator(parse(CHAIN), device)
    assert_same(evaluator.run(None, {"product": X}), [-np.maximum(X, 0)])
    assert_same(evaluator.run(["product"], {"x": X, "w": -W}), [-X * W])
    assert_same(evaluator.run(None, {"x": X}), [VALUES["y"]])


def test_a_misspelt_name_gets_a_hint(device):
    with pytest.raises(sx.Error, match="did you mean 'product'"):
        sx.Evaluator(parse(CHAIN), device).run(["prodcut"], {"x": X})


def test_a_bare_graph_and_a_bare_node(device):
    assert_same(sx.Evaluator(parse(CHAIN).graph, device).run(None, {"x": X}), [VALUES["y"]])
    node = helper.make_node("Clip", ["x"], ["y"], min=0.0)
    assert_same(sx.Evaluator(node, device, opsets={"": 6}).run(None, {"x": X}), [np.maximum(X, 0)])


def test_a_bare_function_takes_attributes(device):
    function = onnx.parser.parse_function(
        '<domain: "local", opset_import: ["" : 21]> F <order> (x) => (y) { y = Transpose<perm: ints = @order>(x) }'
    )
    evaluator = sx.Evaluator(function, device)
    for order in ((0, 1), (1, 0)):
        assert_same(evaluator.run(None, {"x": X}, {"order": order}), [X.transpose(order)])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["flat", "coordinates"])
def test_a_sparse_initializer(indices, device):
    model = parse("g (float[2, 3] x) => (y) { y = Add(x, w) }")
    parts = numpy_helper.from_array(np.float32([7, 9]), "w"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert_same(sx.Evaluator(model, device).run(None, {"x": X}), [X + np.float32([[0, 7, 0], [0, 0, 9]])])


class Square(sx.Operator):
    domain = "local"
    factor = 1.0

    def reference(self, x):
        return self.factor * x * x

    def infer(self, x):
        return x.plain()

    def lower(self, x):
        return Map.of(lambda element: self.factor * element * element, x)

    def gradient(self, b, back, x):
        return back.grad * x * (2 * self.factor)


def test_a_custom_operator(device):
    model = parse("g (float[n, 3] x) => (y) { a = Neg(x) b = local.Square<factor = 3.0>(a) y = Add(b, x) }")
    evaluator = sx.Evaluator(sx.grad(model, "y", ["x"], new_ops=[Square]), device, new_ops=[Square])
    assert_same(evaluator.run(None, {"x": X}), [3 * X * X + X, 6 * X + 1])
    assert str(inferred_types(model, [Square])["y"]) == "float32[n, 3]"


def test_results_are_the_callers_own(device):
    model = parse("""
    g (float[2, 3] x, bool flag) => (x, w, same, a, b, view, c, d) <float[3] w = {1, 2, 3}> {
      same = Identity(x)
      a = Neg(x)
      b = Identity(a)
      view = Flatten<axis = 0>(a)
      c, d = If(flag) <then_branch = yes () => (a, w) {}, else_branch = no () => (x, w) {}>
    }""")
    before, feeds = model.SerializeToString(), {"x": X.copy(), "flag": np.array(True)}
    expected = [X, W, X, -X, -X, -X.reshape(1, 6), -X, W]
    evaluator = sx.Evaluator(model, device)
    first, second = evaluator.run(None, feeds), evaluator.run(None, feeds)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations([feeds["x"], *first, *second], 2))
    for result in first:
        result[...] = 0
    assert_same([second, evaluator.run(None, feeds)], [expected, expected])
    assert feeds["x"].flags.writeable
    assert model.SerializeToString() == before


def test_attributes_that_print_alike_are_told_apart(device):
    constant = onnx.helper.make_node("Constant", [], ["y"])
    constant.attribute.add(name="value", ref_attr_name="table", type=onnx.AttributeProto.TENSOR)
    function = onnx.helper.make_function(
        "local", "f", [], ["y"], [constant], [onnx.helper.make_opsetid("", 21)], ["table"]
    )
    evaluator = sx.Evaluator(function, device)
    for middle in (1, 2):
        table = np.pad([middle], 1000)
        assert_same(evaluator.run(None, {}, {"table": table}), [table])


def test_a_lone_function_has_its_default_attributes(device):
    function = onnx.parser.parse_function("""<domain: "local", opset_import: ["" : 21]>
        f <slope: float = 0.5, order> (x) => (y) { t = Transpose<perm: ints = @order>(x)
                                                   y = LeakyRelu<alpha: float = @slope>(t) }""")
    evaluator = sx.Evaluator(function, device)
    assert_same(evaluator.run(None, {"x": X}), [np.where(X < 0, X / 2, X).T])
    assert_same(evaluator.run(None, {"x": X}, {"slope": np.float32(1), "order": [0, 1]}), [X])


def test_a_fed_initializer_gets_its_element_type(device):
    assert_same(sx.Evaluator(parse(CHAIN), device).run(["product"], {"x": X, "w": [2.0, 2, 2]}), [X * 2])


@pytest.mark.parametrize(
    "model",
    [
        helper.make_node("Relu", ["x"], ["x"]),
        parse("g (float[1] x, float[1] z) => (y) { x = Neg(z) y = Relu(x) }"),
        parse("g (float[1] z) => (y) <float[1] x = {3}> { x = Neg(z) y = Relu(x) }"),
    ],
)
def test_a_value_cannot_be_both_given_and_computed(model):
    with pytest.raises(sx.Error, match="computes 'x', which is already an input or an initializer"):
        sx.Evaluator(model)


@pytest.mark.parametrize("argument", ["opsets", "functions", "new_ops", "verbose", "threads", "limits"])
def test_an_argument_of_the_wrong_type_is_named(argument):
    with pytest.raises(sx.Error, match=f"{argument} must be"):
        sx.Evaluator(parse(CHAIN), **{argument: 1.5})


def test_a_fed_intermediate_gets_the_element_type_that_it_replaces(device):
    evaluator = sx.Evaluator(parse(CHAIN), device)
    assert_same(evaluator.run(None, {"product": X.astype(np.float64)}), [-np.maximum(X, 0)])
    with pytest.raises(sx.Error, match="'product' must be float32"):
        evaluator.run(None, {"product": ["text"]})
    model = parse("g (float[3] x) => (y) { s = SequenceConstruct(x) y = ConcatFromSequence<axis = 0>(s) }")
    assert_same(sx.Evaluator(model, device).run(None, {"s": [W.astype(np.float64)]}), [W])


def test_a_fed_intermediate_bypasses_a_broken_node(device):
    model = parse("g (float[2] a, float[3] b) => (y) { sum = Add(a, b) y = Neg(sum) }")
    assert_same(sx.Evaluator(model, device).run(None, {"sum": X}), [-X])


def test_a_misspelt_attribute_gets_a_hint():
    function = onnx.parser.parse_function("""<domain: "local", opset_import: ["" : 21]>
        f <slope: float = 0.5, unused> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }""")
    evaluator = sx.Evaluator(function, "reference")
    assert_same(evaluator.run(None, {"x": X}, {"slope": 1.0, "unused": 3}), [X])
    with pytest.raises(sx.Error, match="no attribute named 'slop'; did you mean 'slope'"):
        evaluator.run(None, {"x": X}, {"slop": 1.0})
    with pytest.raises(sx.Error, match="attributes must be a dict"):
        evaluator.run(None, {"x": X}, True)
