"""When a graph is planned again, and when it must not be."""

import numpy as np
import pytest

import sardonyx as sx
from sardonyx.backends.cpu import jit
from tests.cpu.plans import assert_as_reference, compiled, fallbacks, floats, op_types
from tests.support.matching import assert_same
from tests.support.models import parse

ENCODER = """(float[batch, length, 24] x, float[batch, length] mask, float[24, 24] w, float[24] g) => (float[] y) {
    one = Constant<value_ints = [1]>()
    middle = Constant<value_ints = [1, 2]>()
    split = Constant<value_ints = [0, 0, 2, 12]>()
    projected = MatMul(x, w)
    heads = Reshape(projected, split)
    query = Transpose<perm = [0, 2, 1, 3]>(heads)
    key = Transpose<perm = [0, 2, 3, 1]>(heads)
    scores = MatMul(query, key)
    bias = Unsqueeze(mask, middle)
    masked = Add(scores, bias)
    weights = Softmax(masked)
    mixed = MatMul(weights, query)
    tokens = Transpose<perm = [0, 2, 1, 3]>(mixed)
    shape = Shape(x)
    merged = Reshape(tokens, shape)
    total = Add(merged, x)
    normal = LayerNormalization(total, g)
    y = ReduceMean(normal, one)
}"""


@pytest.mark.parametrize("first", [(2, 5), (1, 5), (3, 1), (1, 1), (4, 4)], ids=str)
def test_a_new_batch_size_or_length_plans_and_compiles_nothing(first, specializations):
    model = parse(ENCODER)
    evaluator = compiled(model)

    def run(*sizes):
        feeds = {"x": floats(*sizes, 24), "mask": floats(*sizes), "w": floats(24, 24) / 8, "g": floats(24)}
        assert_as_reference(evaluator, model, feeds)

    run(*first)
    before = specializations(), jit.loaded_kernels()
    for sizes in ((1, 1), (1, 16), (7, 1), (3, 37), (24, 24), (2, 131)):
        run(*sizes)
    assert (specializations(), jit.loaded_kernels()) == before


def test_a_new_image_size_plans_and_compiles_nothing(specializations):
    model = parse("""(float[batch, 3, height, width] x, float[5, 3, 3, 3] w) => (float[] y) {
        features = Conv<pads = [1, 1, 1, 1]>(x, w)
        active = Relu(features)
        pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(active)
        y = GlobalAveragePool(pooled)
    }""")
    evaluator, counts = compiled(model), set()
    for batch, height, width in ((1, 8, 8), (2, 9, 14), (3, 21, 6), (1, 1, 1)):
        assert_as_reference(evaluator, model, {"x": floats(batch, 3, height, width), "w": floats(5, 3, 3, 3)})
        counts.add((specializations(), jit.loaded_kernels()))
    assert len(counts) == 1


GUARDED = {
    "broadcasting": (
        "(float[a, b] x, float[c, d] z) => (float[] y) { y = Add(x, z) }",
        [((3, 3), (3, 3)), ((3, 5), (1, 5)), ((1, 1), (1, 1)), ((4, 1), (1, 9)), ((1, 7), (2, 7)), ((2, 9), (2, 9))],
    ),
    "empty axes": (
        "(float[a, b] x, float[b, c] z) => (float[] y) { y = MatMul(x, z) }",
        [((3, 5), (5, 7)), ((0, 5), (5, 7)), ((3, 0), (0, 7)), ((3, 5), (5, 0)), ((2, 9), (9, 11))],
    ),
    "a slice that is cut short": (
        """(float[a] x, float[b] z) => (float[] y) <int64[1] start = {2}, int64[1] end = {6}> {
            part = Slice(x, start, end)
            y = Concat<axis = 0>(part, z)
        }""",
        [((9,), (2,)), ((4,), (2,)), ((1,), (3,)), ((6,), (0,)), ((30,), (11,))],
    ),
    "a new rank": (
        "(float[] x, float[] z) => (float[] y) { y = Mul(x, z) }",
        [((3,), (3,)), ((2, 3), (3,)), ((), (4, 5)), ((7, 3), (3,)), ((9,), (9,))],
    ),
}


@pytest.mark.parametrize(("text", "shapes"), GUARDED.values(), ids=GUARDED)
def test_inputs_that_fail_a_guard_get_their_own_specialization_once(text, shapes, specializations):
    model = parse(text)
    evaluator = sx.Evaluator(model)
    runs = [{"x": floats(*x), "z": floats(*z, seed=1)} for x, z in shapes]
    for feeds in runs:
        assert_as_reference(evaluator, model, feeds)
    count = specializations()
    assert count > 1
    for feeds in reversed(runs):
        assert_as_reference(evaluator, model, feeds)
    assert specializations() == count


def test_a_shape_that_depends_on_data_breaks_the_graph(specializations):
    model = parse("""(float[n] x) => (float[] y) <float zero = {0}> {
        positive = Greater(x, zero)
        kept = Compress(x, positive)
        logs = Log(kept)
        y = Mul(logs, kept)
    }""")
    evaluator = sx.Evaluator(model, fallback=False)
    plan, profile = evaluator.plan({"x": (20,)}), evaluator.profile({"x": floats(20)}, 1)
    assert [step.kind for step in plan] == ["loop", "nonzero", "graph break"]
    assert [step.kind for step in profile] == ["loop", "nonzero", "loop"]
    assert op_types(plan[-1])[-2:] == op_types(profile[-1])[-2:] == ["Log", "Mul"]
    count = specializations(), jit.loaded_kernels()
    for size in (20, 9, 333):
        assert_as_reference(evaluator, model, {"x": floats(size, seed=1)})
    assert (specializations(), jit.loaded_kernels()) == count
    assert_as_reference(evaluator, model, {"x": -np.ones(4, np.float32)})


def test_what_has_no_kernel_falls_back_and_says_why():
    model = parse("(string[2] x) => (float[2] y) { moved = Transpose(x) read = Cast<to = 1>(moved) y = Exp(read) }")
    evaluator, feeds = sx.Evaluator(model), {"x": np.array(["1.5", "-2"], object)}
    assert [(op_types(step), "object" in step.reason) for step in fallbacks(evaluator, feeds)] == [
        (["Transpose"], True),
        (["Cast"], False),
    ]
    assert_as_reference(evaluator, model, feeds)


def test_a_loop_body_is_compiled_once_though_its_state_grows(specializations):
    model = parse("""(int64 trips, float[n] x) => (float[] y) {
        y = Loop(trips, "", x) <body = body (int64 trip, bool go, float[m] state) => (bool on, float[k] longer) {
            on = Identity(go)
            squashed = Tanh(state)
            longer = Concat<axis = 0>(squashed, x)
        }>
    }""")
    evaluator = sx.Evaluator(model)
    assert_as_reference(evaluator, model, {"trips": np.array(1), "x": floats(3)})
    assert specializations() == 2
    kernels = jit.loaded_kernels()
    assert_as_reference(evaluator, model, {"trips": np.array(40), "x": floats(5)})
    assert (specializations(), jit.loaded_kernels()) == (2, kernels)


def test_a_growing_sequence_is_not_copied_in_each_iteration():
    seen = []

    class SequenceLength(sx.Operator):
        def reference(self, sequence):
            seen.append(sequence[0])
            return np.array(len(sequence))

    model = parse("""(int64 trips, float[3] x) => (seq(float[3]) y, int64[n] counts) {
        empty = SequenceEmpty()
        last, y, counts = Loop(trips, "", x, empty) <body = body
            (int64 trip, bool go, float[3] state, seq(float[3]) items)
            => (bool on, float[3] doubled, seq(float[3]) longer, int64 count) {
            on = Identity(go)
            doubled = Add(state, state)
            longer = SequenceInsert(items, doubled)
            count = SequenceLength(longer)
        }>
    }""")
    x = floats(3)
    items, _ = sx.Evaluator(model, new_ops=[SequenceLength]).run(None, {"trips": np.array(6), "x": x})
    assert_same(items, [x * 2**power for power in range(1, 7)])
    assert len(seen) == 6
    assert all(np.shares_memory(seen[0], first) for first in seen)


def test_an_input_that_a_branch_returns_is_copied():
    model = parse("""(bool choice, float16[2] x) => (float16[2] y, float[2] z) {
        y, z = If(choice) <
            then_branch = one () => (float16[2] a, float[2] b) <float[2] b = {1, 2}> { a = Identity(x) },
            else_branch = other () => (float16[2] c, float[2] d) <float[2] d = {3, 4}> { c = Neg(x) }>
    }""")
    evaluator, feeds = sx.Evaluator(model), {"choice": np.array(True), "x": np.ones(2, np.float16)}
    for result in evaluator.run(None, feeds):
        result[:] = 7
    assert_same(evaluator.run(None, feeds), [np.ones(2, np.float16), np.array([1, 2], np.float32)])


def test_dynamic_quantization_of_images_of_any_size_is_planned_once(specializations):
    model = parse("(float[n, 16, h, w] x) => (y, scale, zero) { y, scale, zero = DynamicQuantizeLinear(x) }")
    evaluator = compiled(model)
    for height, width in ((5, 7), (100, 90), (400, 300)):
        assert_as_reference(evaluator, model, {"x": floats(2, 16, height, width)})
    assert specializations() == 1
