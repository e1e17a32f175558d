"""The reverse walk on whole graphs: control flow, functions, broadcasting, second derivatives, errors."""

import re

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.ir import dims
from tests.support.gradients import assert_matches_differences, gradient_values
from tests.support.matching import assert_same
from tests.support.oracle import onnxruntime_results
from tests.support.trainable import text_model

BRANCH = """y = If (c) <then_branch = a () => (T[] p) { q = Mul(x, w) p = Sin(q) },
                        else_branch = b () => (T[] p) { p = Mul(x, x) }>"""
BODIES = {
    "then": f"c = Constant<value = bool {{1}}>() {BRANCH}",
    "data decides": f"s = ReduceSum<keepdims = 0>(x) t = ReduceSum<keepdims = 0>(w) c = Less(s, t) {BRANCH}",
    "data decides otherwise": f"s = ReduceSum<keepdims = 0>(x) t = ReduceSum<keepdims = 0>(w) c = Less(t, s) {BRANCH}",
    "scan": """h, z = Scan (w, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
        body = b (T[3] s, T[3] e) => (T[3] n, T[3] o) { m = Mul(s, e) a = Add(m, w) n = Tanh(a) o = Mul(n, s) }>
        p = MatMul(z, x) y = Mul(p, h)""",
    "loop": """n = Constant<value = int64 {4}>() c = Constant<value = bool {1}>()
        h, z = Loop (n, c, w) <body = b (int64 i, bool go, T[3] s) => (bool on, T[3] t, T[3] o) {
            e = Gather(x, i) m = Mul(s, e) a = Add(m, w) t = Tanh(a) o = Mul(t, s) on = Identity(go) }>
        p = Mul(z, x) y = Mul(p, h)""",
    "loop that stops itself": """c = Constant<value = bool {1}>() two = Constant<value = int64 {2}>()
        y = Loop ("", c, x) <body = b (int64 i, bool go, T[4, 3] s) => (bool on, T[4, 3] t) {
            m = Mul(s, w) t = Sin(m) on = Less(i, two) }>""",
    "loop that never runs": """n = Constant<value = int64 {0}>() c = Constant<value = bool {1}>()
        y = Loop (n, c, x) <body = b (int64 i, bool go, T[4, 3] s) => (bool on, T[4, 3] t) {
            t = Mul(s, w) on = Identity(go) }>""",
    "growing state": """n = Constant<value = int64 {3}>() c = Constant<value = bool {1}>()
        y = Loop (n, c, x) <body = b (int64 i, bool go, T[?, 3] s) => (bool on, T[?, 3] t) {
            m = Mul(s, w) u = Sin(m) t = Concat<axis = 0>(u, x) on = Identity(go) }>""",
    "carried sequence": """n = Constant<value = int64 {3}>() c = Constant<value = bool {1}>() f = SequenceConstruct(x)
        all = Loop (n, c, f) <body = b (int64 i, bool go, seq(T[4, 3]) s) => (bool on, seq(T[4, 3]) t) {
            l = SequenceAt(s, i) m = Mul(l, w) u = Sin(m) t = SequenceInsert(s, u) on = Identity(go) }>
        j = ConcatFromSequence<axis = 0>(all) y = Mul(j, j)""",
    "nested": f"""n = Constant<value = int64 {{3}}>() go = Constant<value = bool {{1}}>()
        k = Constant<value = int64 {{1}}>()
        y = Loop (n, go, x) <body = l (int64 i, bool g, T[4, 3] s) => (bool on, T[4, 3] t) {{
            c = Equal(i, k) {BRANCH.replace("y =", "f =")} t = Mul(s, f) on = Identity(g) }}>""",
    "sequence map": """s = SplitToSequence(x)
        m = SequenceMap (s, w) <body = b (T[1, 3] e, T[3] v) => (T[1, 3] o) { p = Mul(e, v) q = Add(p, w) o = Sin(q) }>
        j = ConcatFromSequence<axis = 0>(m) y = Mul(j, x)""",
    "function": "y = local.Gate(x, w)",
}
FUNCTION = '<domain: "local", opset_import: ["" : 21]> Gate (a, b) => (c) { m = Mul(a, b) c = Softmax<axis = 0>(m) }'


def case(body, dtype):
    text = f"(T[4, 3] x, T[3] w) => (T[?, 3] out) {{ {body} out = Cos(y) }} {FUNCTION}"
    generator = np.random.default_rng(3)
    feeds = {"x": generator.normal(size=(4, 3)).astype(dtype), "w": generator.normal(size=3).astype(dtype)}
    return text_model(text.replace("T[", "double[" if dtype == np.float64 else "float[")), feeds


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_first_and_second_derivatives(body):
    model, feeds = case(body, np.float64)
    for output in ("out", "x_grad"):
        gradients = dict(zip(feeds, gradient_values(model, output, list(feeds), feeds), strict=True))
        assert_matches_differences(model, output, feeds, gradients)
        model = sx.grad(model, output, ["x"]) if output == "out" else None


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_onnxruntime_runs_the_result(body, device):
    model, feeds = case(body, np.float32)
    model = sx.grad(model, "out", ["x", "w"])
    onnx.checker.check_model(model, full_check=True)
    assert not model.functions
    assert_same(sx.Evaluator(model, device).run(None, feeds), onnxruntime_results(model, feeds), 1e-4, 1e-5)


@pytest.mark.parametrize("declared", ["[a, b] x, double[c, d]", "[] x, double[]"])
@pytest.mark.parametrize("shapes", [((1, 3), (2, 3)), ((2, 1), (1, 3)), ((2, 3), (2, 3)), ((1, 3), (0, 1))])
def test_broadcasting_that_only_the_run_decides(declared, shapes, device):
    model = text_model(f"(double{declared} w) => (double[] y) {{ y = Mul(x, w) }}")
    x, w = (np.arange(1.0, 1 + np.prod(shape)).reshape(shape) for shape in shapes)
    (actual,) = gradient_values(model, "y", ["x"], {"x": x, "w": w}, device)
    ones = tuple(axis for axis in range(2) if x.shape[axis] == 1)
    assert_same(actual, np.broadcast_arrays(x, w)[1].sum(ones, keepdims=True))


def test_small_weights_are_not_taken_for_constants():
    model = text_model("(float[2] x) => (float[2] y) { s = Mul(w, w) y = Mul(s, x) }", w=np.float32([2, 3]))
    twice = sx.grad(sx.grad(model, "y", ["w"]), "w_grad", ["w"])
    results = sx.Evaluator(twice).run(["w_grad", "w_grad_grad"], {"x": np.float32([5, 7])})
    assert_same(results, [np.float32([20, 42]), np.float32([10, 14])])


def test_quantization_is_passed_straight_through():
    nodes = "q = QuantizeLinear(x, s) t = Transpose(q) d = DequantizeLinear(t, s) y = Mul(d, d)"
    model = text_model(f"(float[2] x) => (float[2] y) {{ {nodes} }}", s=np.float32(0.5))
    assert_same(gradient_values(model, "y", ["x"], {"x": np.float32([1.1, 2.4])}), [np.float32([2, 5])])


def test_integer_arithmetic_is_no_silent_zero():
    nodes = "q = QuantizeLinear(x, s) m = MatMulInteger(q, q) y = Cast<to = 1>(m)"
    model = text_model(f"(float[1, 1] x) => (float[1, 1] y) {{ {nodes} }}", s=np.float32(0.5))
    assert_same(gradient_values(model, "y", ["x"], {"x": np.float32([[1.4]])}), [np.float32([[2 * 3 / 0.5]])])


def test_a_missing_rule_matters_only_on_the_path():
    class Opaque(sx.Operator):
        domain = "local"

        def reference(self, x):
            return x

        def infer(self, x):
            return x.plain()

    model = text_model("(float[2] x, float[2] w) => (float[2] y) { [here] o = local.Opaque(x) y = Mul(o, w) }")
    assert sx.grad(model, "y", ["w"], new_ops=[Opaque]).graph.output[-1].name == "w_grad"
    with pytest.raises(sx.Error, match=r"Opaque node 'here'.*neither a gradient rule"):
        sx.grad(model, "y", ["x"], new_ops=[Opaque])


@pytest.mark.parametrize(("name", "message"), [("i", "floating-point"), ("xx", "did you mean 'x'")])
def test_bad_names(name, message):
    with pytest.raises(sx.Error, match=message):
        sx.grad(text_model("(float[2] x, int64 i) => (float y) { y = Gather(x, i) }"), "y", [name])


def test_gradient_nodes_at_other_values_and_of_each_other(device):
    model = text_model("""(float x, float v) => (float first, float second) {
        second = ai.onnx.preview.training.Gradient<xs = ["x"], y = "own">(v)
        s = Mul(x, x) y = Mul(s, x)
        own = ai.onnx.preview.training.Gradient<xs = ["x"], y = "y">(x)
        first = ai.onnx.preview.training.Gradient<xs = ["s"], zs = ["x"], y = "y">(v, v) }""")
    results = sx.Evaluator(model, device).run(["own", "first", "second"], {"x": np.float32(2), "v": np.float32(5)})
    assert [float(each) for each in results] == [12, 5, 30]


@pytest.mark.parametrize("pattern", ["unk__{}", "?{}"])
def test_a_named_size_is_never_taken_for_an_anonymous_one(pattern):
    model = text_model("(float[n] a, float[?] b) => (float[n] y) { y = Add(a, b) }")
    upcoming = int(re.sub(r"\D", "", str(dims.unknown("a probe")))) + 1
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = pattern.format(upcoming)
    assert_same(gradient_values(model, "y", ["b"], {"a": [1, 2, 3], "b": [1]}), [np.float32([3])])


def test_a_sparse_constant_is_written_back_as_one():
    model = text_model("(float[3] x) => (float[3] y) { y = Mul(x, c) }")
    stored = map(onnx.numpy_helper.from_array, (np.float32([5]), np.int64([1])))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"]))
    model.graph.node[0].attribute.append(
        onnx.helper.make_attribute("sparse_value", onnx.helper.make_sparse_tensor(*stored, [3]))
    )
    onnx.checker.check_model(sx.grad(model, "y", ["x"]))
    assert_same(gradient_values(model, "y", ["x"], {"x": [1, 2, 3]}), [np.float32([0, 5, 0])])


def test_two_sizes_named_minus_one_may_differ():
    model = text_model("(float[n] a, float[n] b) => (float[?] y) { y = Add(a, b) }")
    for each in model.graph.input:
        each.type.tensor_type.shape.dim[0].dim_param = "-1"
    assert_same(gradient_values(model, "y", ["b"], {"a": [1, 2, 3], "b": [1]}), [np.float32([3])])
