"""Branches and loops: their results, the scope of their subgraphs, and the soundness of their shapes."""

import re

import numpy as np
import pytest

import sardonyx as sx
from tests.operators.sample import Draw
from tests.support.matching import assert_same
from tests.support.models import parse
from tests.support.oracle import onnxruntime_results
from tests.support.text_models import assert_gives, inferred_types

draw = Draw(45)
TRUE, FALSE = np.array(True), np.array(False)

GROWING = """
g (int64 trips, bool go, float[n, 3] start, float[1, 3] row) => (last, sizes, sums) {
  last, sizes, sums = Loop(trips, go, start) <body = step (i, c, rows) => (c_out, longer, size, sum) {
    c_out = Identity(c)
    longer = Concat<axis = 0>(rows, row)
    size = Shape(longer)
    axes = Constant<value_ints = [0]>()
    sum = ReduceSum<keepdims = 0>(longer, axes)
  }>
}"""

NESTED = """
g (int64 trips, float[3] x) => (float[3] total, float[a, b, 3] history) <float[3] weight = {1, 2, 3}> {
  outer_value = Neg(x)
  total, history = Loop(trips, "", x) <
    body = outer (int64 i, bool c, float[3] v) => (bool c2, float[3] v2, float[b, 3] h) {
    c2 = Identity(c)
    step = Cast<to = 1>(i)
    v2, h = Loop(trips, c, v) <body = inner (int64 j, bool d, float[3] u) => (bool d2, float[3] u2, float[3] item) {
      d2 = Identity(d)
      is_early = Less(j, i)
      u2 = If(is_early) <
        then_branch = early () => (float[3] t) { m = Mul(weight, step) t = Add(u, m) },
        else_branch = late () => (float[3] t) { m = Mul(outer_value, weight) t = Sub(m, u) }>
      item = Sub(u2, v)
    }>
  }>
}"""


def shapes(text, **options):
    """The inferred types as text, with "?" for each size that only a run can tell."""
    types = inferred_types(parse(text, **options))
    return {name: re.sub(r"\?\d+", "?", str(each)) for name, each in types.items()}


@pytest.mark.parametrize("trips", [1, 2, 4])
def test_nested_subgraphs_see_every_outer_scope(trips, device):
    assert_gives(parse(NESTED), {"trips": np.array(trips), "x": draw.floats(3)}, device)


def test_outer_values_are_read_anew_in_each_run(device):
    evaluator, reference = sx.Evaluator(parse(NESTED), device), parse(NESTED)
    all_feeds = [{"trips": np.array(trips), "x": draw.floats(3)} for trips in (3, 2, 3)]
    for feeds, results in [(feeds, evaluator.run(None, feeds)) for feeds in all_feeds]:
        assert_same(results, onnxruntime_results(reference, feeds))


def test_carried_values_that_trade_places_keep_their_elements(device):
    model = parse("""
    g (int64 trips, float[19] a, float[19] b) => (x, y, olds, news) {
      x, y, olds, news = Loop(trips, "", a, b) <body = step (i, c, p, q) => (c, q, sum, p, sum) { sum = Add(p, q) }>
    }""")
    series = [draw.floats(19), draw.floats(19)]
    for _ in range(5):
        series.append(series[-2] + series[-1])
    feeds = {"trips": np.array(5), "a": series[0], "b": series[1]}
    assert_gives(model, feeds, device, [series[5], series[6], np.stack(series[:5]), np.stack(series[2:])])


def test_inner_names_hide_outer_ones(device):
    model = parse("""
    g (float[2] x, float[3, 2] rows) => (y, z, outer) <float w = {10}> {
      y, z = Scan(x, rows) <num_scan_inputs = 1, body = step (rows, x) => (next, item) <float w = {2}> {
        next = Add(rows, x)
        item = Mul(x, w)
      }>
      outer = Mul(x, w)
    }""")
    x, rows = draw.floats(2), draw.floats(3, 2)
    assert_gives(model, {"x": x, "rows": rows}, device, [x + rows.sum(0), rows * 2, x * 10])


@pytest.mark.parametrize("trips", [1, 3])
def test_carried_shapes_may_grow(trips, device):
    feeds = {"trips": np.array(trips), "go": TRUE, "start": draw.floats(2, 3), "row": draw.floats(1, 3)}
    rows = np.concatenate([feeds["start"], *[feeds["row"]] * trips])
    sizes = np.array([[3 + index, 3] for index in range(trips)])
    assert_gives(parse(GROWING), feeds, device, [rows, sizes, rows.cumsum(0)[2:]])


@pytest.mark.parametrize(("trips", "go"), [(0, True), (-2, True), (3, False)])
def test_a_loop_that_never_runs_gives_typed_empty_outputs(trips, go, device):
    feeds = {"trips": np.array(trips), "go": np.array(go), "start": draw.floats(2, 3), "row": draw.floats(1, 3)}
    assert_gives(parse(GROWING), feeds, device, [feeds["start"], np.empty((0, 2), np.int64), np.empty((0, 3), "f")])


@pytest.mark.parametrize(("controls", "last"), [('"", go', 16), ("trips, go", 16), ('trips, ""', 64), ('"", ""', 16)])
def test_what_ends_a_loop(controls, last, device):
    model = parse(f"""
    g (int64 trips, bool go, int32 start) => (last) <int32 limit = {{10}}> {{
      last = Loop({controls}, start) <body = step (i, c, v) => (small, twice) {{
        twice = Add(v, v)
        small = Less(twice, limit)
      }}>
    }}""")
    feeds = {"trips": np.array(6), "go": TRUE, "start": np.array(1, np.int32)}
    assert_gives(model, feeds, device, [np.array(last, np.int32)])


def test_a_changing_size_is_unknown_and_the_others_are_kept():
    types = shapes(GROWING)
    assert [types[name] for name in ("last", "sizes", "sums")] == ["float32[?, 3]", "int64[?, 2]", "float32[?, 3]"]


def test_a_change_that_takes_several_iterations_to_arrive_is_seen():
    types = shapes("""
    g (int64 trips, float[2] x) => (a, b, c) {
      a, b, c = Loop(trips, "", x, x, x) <body = step (i, go, p, q, r) => (go, q, r, s) { s = Concat<axis = 0>(r, r) }>
    }""")
    assert [types[name] for name in "abc"] == ["float32[?]"] * 3


def test_carried_values_are_not_taken_for_constants(device):
    model = parse("""
    g (int64 trips) => (size, filled) <int64[1] one = {1}, float[1] none = {0}> {
      size, filled = Loop(trips, "", one, none) <body = step (i, c, n, old) => (c, next, new) {
        next = Add(n, one)
        new = ConstantOfShape(n)
      }>
    }""")
    assert_gives(model, {"trips": np.array(3)}, device, [np.array([4]), np.zeros(3, "f")])


@pytest.mark.parametrize(("condition", "expected"), [("Identity(c)", "n"), ("Less(i, count)", "?")])
def test_the_trip_count_is_known_while_the_condition_stays_true(condition, expected):
    types = shapes(f"""
    g (float[n] x) => (y) <bool yes = {{1}}> {{
      count = Size(x)
      y = Loop(count, yes) <body = step (i, c) => (go, item) {{ go = {condition} item = Gather(x, i) }}>
    }}""")
    assert types["y"] == f"float32[{expected}]"


def test_a_stale_declaration_in_a_body_changes_nothing(device):
    model = parse("""
    g (int64 trips, float[n] x) => (y) {
      rows = Loop(trips, "") <body = step (int64 i, bool c) => (bool c, float[2] item) { item = Neg(x) }>
      y = Shape(rows)
    }""")
    assert_gives(model, {"trips": np.array(3), "x": draw.floats(5)}, device, [np.array([3, 5])])


BRANCHES = """
g (bool flag, float[n, 3] x, float[n, 5] wide) => (y) <bool yes = {{1}}> {{
  y = If({}) <then_branch = a () => (t) {{ t = Neg(x) }}, else_branch = b () => (t) {{ t = {} }}>
}}"""


@pytest.mark.parametrize(
    ("condition", "otherwise", "expected"),
    [
        ("flag", "Neg(wide)", "float32[n, ?]"),
        ("flag", "ReduceSum<keepdims = 0>(x)", "float32[...]"),
        ("flag", "Add(x, wide)", "float32[n, 3]"),
        ("yes", "Neg(wide)", "float32[n, 3]"),
    ],
)
def test_branches_are_joined(condition, otherwise, expected, device):
    text = BRANCHES.format(condition, otherwise)
    assert shapes(text)["y"] == expected
    feeds = {"flag": TRUE, "x": draw.floats(2, 3), "wide": draw.floats(2, 5)}
    assert_gives(parse(text), feeds, device, [-feeds["x"]])


def test_a_contradictory_branch_fails_when_it_is_taken(device):
    evaluator = sx.Evaluator(parse(BRANCHES.format("flag", "Add(x, wide)")), device)
    with pytest.raises(sx.Error, match="Add node"):
        evaluator.run(None, {"flag": FALSE, "x": draw.floats(2, 3), "wide": draw.floats(2, 5)})


def test_branches_must_agree_on_the_element_type():
    with pytest.raises(sx.Error, match="one element type"):
        shapes(BRANCHES.format("flag", "Shape(x)"))


SCAN = """
g (float[3] start, float[3, t] a, float[t, 2] b) => (float[3] last, sums, products) {
  last, sums, products = Scan(start, a, b) <
    num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
    scan_output_axes = [1, -2], scan_output_directions = [0, 1],
    body = step (float[3] s, float[3] p, float[2] q) => (float[3] next, float[3] sum, float[3, 2] product) {
      next = Add(s, p)
      sum = Identity(next)
      product = Einsum<equation = "i,j->ij">(next, q)
    }>
}"""


def test_scan_follows_its_axes_and_directions(device):
    assert_gives(parse(SCAN), {"start": draw.floats(3), "a": draw.floats(3, 5), "b": draw.floats(5, 2)}, device)
    assert shapes(SCAN)["products"] == "float32[3, t, 2]"


def test_scan_over_nothing(device):
    feeds = {"start": draw.floats(3), "a": draw.floats(3, 0), "b": draw.floats(0, 2)}
    assert_gives(parse(SCAN), feeds, device, [feeds["start"], np.empty((3, 0), "f"), np.empty((3, 0, 2), "f")])


@pytest.mark.parametrize("lengths", ["lengths", '""'])
@pytest.mark.parametrize("direction", [0, 1])
def test_scan_8_has_a_batch_axis_and_lengths(lengths, direction, device):
    text = f"""
    g (int64[3] lengths, float[3, 2] start, float[3, 5, 2] x, float[2] w) => (float[3, 2] last, float[3, 5, 2] sums) {{
      last, sums = Scan({lengths}, start, x) <num_scan_inputs = 1, directions = [{direction}],
        body = step (float[2] s, float[2] item) => (float[2] next, float[2] sum) {{
          next = Add(s, item)
          sum = Mul(next, w)
        }}>
    }}"""
    feeds = {"lengths": np.array([5, 1, 3]), "start": draw.floats(3, 2), "x": draw.floats(3, 5, 2), "w": draw.floats(2)}
    assert_gives(parse(text, opset=8), feeds, device)


def test_sequence_map_takes_sequences_tensors_and_outer_values(device):
    model = parse("""
    g (seq(float[?]) items, float[1] shift, float[1] scale) => (seq(float[?]) moved, seq(int64[1]) sizes) {
      moved, sizes = SequenceMap(items, shift) <
      body = each (float[?] item, float[1] by) => (float[?] y, int64[1] size) {
        sum = Add(item, by)
        y = Mul(sum, scale)
        size = Shape(item)
      }>
    }""")
    feeds = {"items": [draw.floats(size) for size in (3, 0, 19)], "shift": draw.floats(1), "scale": draw.floats(1)}
    assert_gives(model, feeds, device)
    assert_gives(model, {**feeds, "items": []}, device, [[], []])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("If(flags) <then_branch = a () => (x) {}, else_branch = b () => (x) {}>", "condition"),
        ("If(flags) <then_branch = a () => (x, x) {}, else_branch = b () => (x) {}>", "must have 1 outputs, but has 2"),
        ('Loop(two, "", x) <body = b (i, c) => (c, x) {}>', "must have 3 inputs, but has 2"),
        ('Loop(two, "") <body = b (i, c) => (c, r) { r = Range(i, two, one) }>', r"\[2\] at first, but \[1\]"),
        ("Scan(x, flags) <num_scan_inputs = 2, body = b (p, q) => (p) {}>", "scanned lengths"),
        ("Scan(x, x) <num_scan_inputs = 1, body = b (s, p) => (p) {}>", "must keep its shape"),
        ("Scan(x) <num_scan_inputs = 1, scan_input_axes = [1], body = b (p) => (p) {}>", "axis 1 is out of range"),
    ],
)
def test_errors(node, message, device):
    model = parse(f"g (bool[2] flags, float[3] x) => (y) <int64 two = {{2}}, int64 one = {{1}}> {{ y = {node} }}")
    with pytest.raises(sx.Error, match=message):
        sx.Evaluator(model, device).run(None, {"flags": draw.booleans(2), "x": draw.floats(3)})
