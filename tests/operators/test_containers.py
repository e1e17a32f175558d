"""Sequences and optionals."""

import numpy as np
import pytest

import sardonyx as sx
from tests.operators.sample import Draw
from tests.support.gradients import assert_matches_differences, gradient_values
from tests.support.models import parse
from tests.support.text_models import assert_gives, inferred_types

draw = Draw(46)

EDITS = """
g (double[2, n] a, double[2, 1] b, double[2, 3] c, int64 at) => (double[2, ?] joined, double[2, ?] taken, int64 count) {
  pair = SequenceConstruct(a, b)
  three = SequenceInsert(pair, c, at)
  four = SequenceInsert(three, a)
  fewer = SequenceErase(four, at)
  joined = ConcatFromSequence<axis = -1>(fewer)
  taken = SequenceAt(four, at)
  count = SequenceLength(fewer)
  both = Concat<axis = 1>(joined, taken)
  running = CumSum(both, axis)
  total = Mul(running, running)
}""".replace("count) {", "count) <int64 axis = {1}> {")

COLLECTING = """
g (int64 trips, float[n, 3] x) => (float[?, n, 3] stacked) {
  none = SequenceEmpty()
  all, last = Loop(trips, "", none, x) <
    body = step (int64 i, bool c, seq(float) items, float[n, 3] v) => (bool c2, seq(float) more, float[n, 3] next) {
      c2 = Identity(c)
      more = SequenceInsert(items, v)
      next = Tanh(v)
    }>
  stacked = ConcatFromSequence<axis = 0, new_axis = 1>(all)
}"""


def edit_feeds(at):
    return {
        "at": np.array(at),
        **{name: draw.floats(2, n, dtype=float) for name, n in zip("abc", (5, 1, 3), strict=True)},
    }


@pytest.mark.parametrize("at", [-2, -1, 0, 1, 2])
def test_positions(at, device):
    assert_gives(parse(EDITS), edit_feeds(at), device)


@pytest.mark.parametrize("at", [-3, 3])
def test_a_position_out_of_range_is_refused(at, device):
    with pytest.raises(sx.Error, match=f"position {at} is out of range for a sequence of 2"):
        sx.Evaluator(parse(EDITS), device).run(None, edit_feeds(at))


def test_known_positions_keep_each_items_own_shape():
    types = inferred_types(
        parse(EDITS.replace(", int64 at)", ")").replace("<int64 axis", "<int64 at = {1}, int64 axis"))
    )
    assert (str(types["joined"]), str(types["taken"])) == ("float64[2, 2*n + 1]", "float64[2, 3]")
    assert types["count"].ints() == (3,)


def test_two_items_of_one_sequence_need_not_have_one_shape():
    types = inferred_types(
        parse("""
        g (float[2] a, float[3] b, int64 i, int64 j) => (x, y) {
          both = SequenceConstruct(a, b)
          x = SequenceAt(both, i)
          y = SequenceAt(both, j)
        }""")
    )
    assert types["x"].shape != types["y"].shape


def test_a_loop_collects_a_sequence(device):
    assert_gives(parse(COLLECTING), {"trips": np.array(4), "x": draw.floats(2, 3)}, device)
    assert str(inferred_types(parse(COLLECTING))["stacked"]).endswith(", n, 3]")


def test_an_empty_sequence_cannot_be_joined(device):
    with pytest.raises(sx.Error, match="the sequence is empty"):
        sx.Evaluator(parse(COLLECTING), device).run(None, {"trips": np.array(0), "x": draw.floats(2, 3)})


def assert_gradients(model, feeds, names, device):
    gradients = gradient_values(model, "total", names, feeds, device)
    assert_matches_differences(model, "total", feeds, dict(zip(names, gradients, strict=True)))


@pytest.mark.parametrize("at", [-2, -1, 0, 2])
def test_gradients_pass_through_edits(at, device):
    assert_gradients(parse(EDITS), edit_feeds(at), ["a", "b", "c"], device)


@pytest.mark.parametrize(
    ("split", "join"),
    [("<axis = 1, keepdims = 0>(x)", "<axis = -2, new_axis = 1>"), ("<axis = -1>(x, two)", "<axis = 1>")],
)
def test_gradients_pass_through_splits(split, join, device):
    model = parse(f"""
    g (double[3, n] x) => (total) <int64 two = {{2}}, int64 zero = {{0}}> {{
      parts = SplitToSequence{split}
      most = SequenceErase(parts)
      joined = ConcatFromSequence{join}(most)
      running = CumSum(joined, zero)
      total = Mul(running, running)
    }}""")
    assert_gradients(model, {"x": draw.floats(3, 5, dtype=float)}, ["x"], device)


@pytest.mark.parametrize("given", [True, False])
def test_an_optional_input_may_be_left_out(given, device):
    model = parse("""
    g (float[3] x, optional(float[3]) bias) => (float[3] y) {
      has = OptionalHasElement(bias)
      y = If(has) <
        then_branch = a () => (float[3] t) { b = OptionalGetElement(bias) t = Add(x, b) },
        else_branch = b () => (float[3] t) { t = Neg(x) }>
    }""")
    x, bias = draw.floats(3), draw.floats(3)
    assert_gives(model, {"x": x, "bias": bias} if given else {"x": x}, device, [x + bias if given else -x])


def test_an_empty_optional_has_no_element(device):
    model = parse("g (optional(float[3]) x) => (y) { y = OptionalGetElement(x) }")
    with pytest.raises(sx.Error, match="the optional is empty"):
        sx.Evaluator(model, device).run(None, {"x": None})
