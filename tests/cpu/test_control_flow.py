"""If and Loop in native code, judged by ONNX Runtime."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sardonyx as sx
from sardonyx.errors import LimitError, RunError, TimeLimitError, UnsupportedError
from tests.cpu.plans import compiled, floats, kinds, model_of
from tests.support.matching import assert_same
from tests.support.oracle import onnxruntime_results

TRUE, FALSE = np.array(True), np.array(False)


def check(model, *runs, evaluator=None):
    evaluator = evaluator or compiled(model)
    for feeds in runs:
        assert_same(evaluator.run(None, feeds), onnxruntime_results(model, feeds), 1e-4, 1e-5)
    return evaluator


def test_a_condition_from_data_is_one_native_step(specializations):
    model = model_of(
        """g (float[n, 8] x) => (y, z) {
        total = ReduceSum<keepdims = 0>(x)  zero = Constant<value_float = 0.0>()  is_positive = Greater(total, zero)
        y, z = If(is_positive)<
            then_branch = t () => (a, b) { p = MatMul(x, w)  a = Relu(p)  b = Identity(x) },
            else_branch = e () => (a, b) { a = Neg(x)  b = Softmax(x) }>}""",
        w=floats(8, 8),
    )
    evaluator = check(model, *({"x": sign * np.abs(floats(n, 8))} for n in (5, 9) for sign in (1, -1)))
    assert kinds(evaluator, {"x": (5, 8)})[-1] == "if"
    assert specializations() == 1


def test_what_one_branch_packs_is_packed_again_for_the_nodes_after_it():
    model = model_of("""g (bool c, float[9, 8] x, float[8, 300] v) => (y) {
        columns = Constant<value_ints = [0, 300, 1, 3]>()  start, end, axis, step = Split<num_outputs = 4>(columns)
        w = Slice(v, start, end, axis, step)
        a = If(c)<
            then_branch = t () => (a) { a = MatMul(x, w) },
            else_branch = e () => (a) { n = Neg(x)  a = MatMul(n, w) }>
        r = Relu(x)  b = MatMul(r, w)  y = Add(a, b) }""")
    check(model, *({"c": c, "x": floats(9, 8), "v": floats(8, 300, seed=int(c))} for c in (FALSE, TRUE, FALSE)))


def test_a_condition_from_shapes_is_a_guard(specializations):
    """So Phi-3 chooses between two rotary caches."""
    model = model_of(
        """g (int64[1, n] positions) => (y) {
        n = Size(positions)  limit = Constant<value_int = 40>()  is_long = Greater(n, limit)
        cache = If(is_long)<
            then_branch = t () => (a) { a = Identity(long) },
            else_branch = e () => (a) { a = Identity(short) }>
        y = Gather(cache, positions) }""",
        long=floats(100, 16),
        short=floats(40, 16),
    )
    evaluator = check(model, *({"positions": np.arange(n)[None]} for n in (5, 40, 41, 90, 7)))
    assert kinds(evaluator, {"positions": (1, 50)}) == ["loop"]
    assert specializations() == 2


def test_branches_that_differ_in_shape_are_compiled_one_at_a_time():
    """As in a merged decoder, with and without its cache."""
    model = model_of("""g (bool[1] cached, float[p, 4] past, float[n, 4] x) => (y, present) {
        present, scale = If(cached)<
            then_branch = t () => (a, b) { a = Concat<axis = 0>(past, x)  b = ReduceMax<keepdims = 0>(past) },
            else_branch = e () => (a, b) { a = Neg(x)  b = ReduceMax(x) }>
        y = Mul(present, scale) }""")
    runs = [(False, 0, 5), (True, 5, 1), (True, 6, 1), (False, 6, 1), (False, 2, 3)]
    check(model, *({"cached": np.array([c]), "past": floats(p, 4), "x": floats(n, 4)} for c, p, n in runs))


def test_a_large_if_on_an_input_compiles_only_the_branch_that_runs():
    chain = " ".join(f"a{index + 1} = Tanh(a{index})" for index in range(64))
    model = model_of(f"""g (bool c, float[n] a0) => (y) {{
        y = If(c)<then_branch = t () => (a64) {{ {chain} }}, else_branch = e () => (b) {{ b = Neg(a0) }}> }}""")
    evaluator = check(model, *({"c": c, "a0": floats(7)} for c in (FALSE, TRUE)))
    assert [step.kind for step in evaluator.profile({"c": FALSE, "a0": floats(7)}, 1)] == ["loop"]


def test_a_branch_need_not_fit_the_inputs_for_which_it_is_not_taken():
    """Silero VAD has a network for each sample rate, and squeezes an axis if that has length 1."""
    model = model_of(
        """g (float[b, n] x, int64 rate) => (y) {
        high = Constant<value_int = 16000>()  is_high = Equal(rate, high)
        y = If(is_high)<
            then_branch = t () => (a) {
                p = MatMul(x, wide)  b = Shape<end = 1>(x)  one = Constant<value_ints = [1]>()  is_one = Equal(b, one)
                q = If(is_one)<
                    then_branch = t () => (r) { r = Squeeze(p) },
                    else_branch = e () => (r) { r = Identity(p) }>
                a = Sigmoid(q) },
            else_branch = e () => (a) { a = MatMul(x, narrow) }>}""",
        wide=floats(16, 5),
        narrow=floats(8, 5),
    )
    check(model, *({"x": floats(b, n), "rate": np.array(n * 1000)} for b in (1, 3) for n in (16, 8)))
    with pytest.raises(sx.Error, match="MatMul"):
        sx.Evaluator(model).run(None, {"x": floats(3, 16), "rate": np.array(8000)})


def test_many_conditions_do_not_multiply_specializations_without_end():
    branches = "then_branch = t () => (a) { a = Concat<axis = 0>(x, x) }, else_branch = e () => (a) { a = Neg(x) }"
    numbers = range(6)
    inputs, outputs = (", ".join(f"{prefix}{each}" for each in numbers) for prefix in ("bool c", "y"))
    model = model_of(
        f"g (float[3] x, {inputs}) => ({outputs})"
        f"{{ {' '.join(f'y{each} = If(c{each})<{branches}>' for each in numbers)} }}"
    )
    runs = [{"x": floats(3), **{f"c{each}": np.array(each % step == 0) for each in numbers}} for step in (2, 3)]
    assert kinds(check(model, *runs, evaluator=sx.Evaluator(model)), runs[0]) == ["fallback"] * 2 + ["graph break"]


def test_only_the_branch_that_is_taken_can_trap():
    model = model_of("""g (bool c, float[4] x, int64 i) => (y) {
        y = If(c)<
            then_branch = t () => (a) { a = Gather(x, i) },
            else_branch = e () => (a) { a = ReduceSum<keepdims = 0>(x) }>}""")
    evaluator = check(model, {"c": FALSE, "x": floats(4), "i": np.array(9)})
    with pytest.raises(RunError, match=r"Gather.*9"):
        evaluator.run(None, {"c": TRUE, "x": floats(4), "i": np.array(9)})


def collatz(limit="limit"):
    """The path from x to 1: its last number, and every number on the way with its place."""
    return model_of(f"""g (int64 x, int64 limit, bool starts) => (last, path, places) {{
        one = Constant<value_int = 1>()  two = Constant<value_int = 2>()  three = Constant<value_int = 3>()
        last, path, places = Loop({limit}, starts, x)<
          body = b (int64 i, bool c, int64 old) => (goes_on, new, item, place) {{
            rest = Mod(old, two)  is_odd = Equal(rest, one)
            new = If(is_odd)<
                then_branch = t () => (a) {{ tripled = Mul(old, three)  a = Add(tripled, one) }},
                else_branch = e () => (a) {{ a = Div(old, two) }}>
            goes_on = Greater(new, one)  item = Identity(old)  place = Identity(i) }}> }}""")


@pytest.mark.parametrize("limit", ["limit", '""'])
def test_trip_counts_and_conditions_from_data(limit, specializations):
    runs = [(27, 1000), (27, 5), (2, 9), (6, 8), (7, 2**63 - 1)]
    feeds = [{"x": np.array(x), "limit": np.array(most), "starts": TRUE} for x, most in runs]
    evaluator = check(collatz(limit), *feeds)
    assert kinds(evaluator, feeds[0])[-1] == "while"
    assert specializations() == 1


@pytest.mark.parametrize(("limit", "starts"), [(0, TRUE), (-3, TRUE), (5, FALSE)])
def test_a_loop_that_never_runs(limit, starts):
    last, *stacks = compiled(collatz()).run(None, {"x": np.array(27), "limit": np.array(limit), "starts": starts})
    assert last == 27
    assert_same(stacks, [np.empty(0, np.int64)] * 2)


def test_a_trip_count_from_shapes_gives_outputs_of_known_shape():
    model = model_of(
        """g (float[n, b, 8] x, float[b, 8] first) => (last, y) {
        shape = Shape(x)  zero = Constant<value_int = 0>()  n = Gather(shape, zero)
        last, all = Loop(n, "", first)<body = b (int64 i, bool c, h) => (same, next, item) {
            same = Identity(c)  row = Gather(x, i)  p = MatMul(h, w)  s = Add(p, row)  next = Tanh(s)  item = Neg(h) }>
        y = Relu(all) }""",
        w=floats(8, 8) / 3,
    )
    evaluator = check(model, *({"x": floats(n, b, 8), "first": floats(b, 8)} for n, b in ((4, 3), (1, 3), (30, 600))))
    assert kinds(evaluator, {"x": (4, 3, 8), "first": (3, 8)})[-2:] == ["scan", "loop"]
    last, y = evaluator.run(None, {"x": floats(0, 3, 8), "first": floats(3, 8)})
    assert_same([last, y], [floats(3, 8), floats(0, 3, 8)])


ROWS = """g (int64 m, float[3, n] x) => (y) <int64[1] zero = {0}, int64[1] one = {1}, float none = {0}> {
    y = Loop(m, "", none)<body = b (int64 i, bool c, old) => (same, new) {
        same = Identity(c)  start = Unsqueeze(i, zero)  end = Add(start, one)  column = Slice(x, start, end, one)
        total = ReduceSum<keepdims = 0>(column)  doubled = Add(old, old)  new = Add(doubled, total) }> }"""


def test_a_body_may_slice_at_its_iteration():
    check(model_of(ROWS), *({"m": np.array(m), "x": floats(3, 7)} for m in (7, 2)))


@pytest.mark.traps
def test_such_a_slice_is_empty_beyond_the_end():
    check(model_of(ROWS), {"m": np.array(9), "x": floats(3, 7)}, evaluator=sx.Evaluator(model_of(ROWS)))


def test_nested_loops_with_states_that_swap_and_one_that_is_never_read():
    model = model_of("""g (int64 m, float[5] a, float[5] b) => (p, q, r) {
        p, q, r = Loop(m, "", a, b, a)<body = outer (int64 i, bool c, x, y, unread) => (same, y2, inner, doubled) {
            same = Identity(c)  y2 = Identity(y)  doubled = Add(x, x)
            inner = Loop(i, "", x)<body = inner (int64 j, bool d, z) => (still, next) {
                still = Identity(d)  next = Add(z, y) }> }> }""")
    check(model, *({"m": np.array(m), "a": floats(5), "b": floats(5, seed=1)} for m in (0, 1, 6)))


COUNTING = """g (float[k] x, float stop) => (y) {
    yes = Constant<value = bool {1}>()
    all = Loop("", yes)<body = b (int64 i, bool c) => (goes_on, item) {
        f = Cast<to = 1>(i)  item = Add(x, f)  goes_on = Less(f, stop) }>
    y = Neg(all) }"""


def test_the_capacity_of_scan_outputs_grows_as_needed_in_any_thread():
    evaluator, x = compiled(model_of(COUNTING)), floats(1000)

    def run(stop):
        (y,) = evaluator.run(None, {"x": x, "stop": np.float32(stop)})
        np.testing.assert_array_equal(y, -(x + np.arange(stop + 1, dtype=np.float32)[:, None]))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, (3, 1047, 1048, 1049, 3000, 0, 5000, 12)))


def test_the_capacity_stays_within_the_limit_on_memory():
    evaluator = sx.Evaluator(model_of(COUNTING), fallback=False, limits=sx.Limits(memory=1 << 20))
    assert evaluator.run(None, {"x": floats(10), "stop": np.float32(9999)})[0].shape == (10000, 10)
    with pytest.raises(LimitError, match="limit is 1,048,576"):
        evaluator.run(None, {"x": floats(10), "stop": np.float32(np.inf)})


ENDLESS = """g (float x, bool c) => (y) {
    y = Loop("", c, x)<body = b (int64 i, bool d, old) => (same, new) { same = Identity(d)  new = Neg(old) }> }"""


def test_a_time_limit_stops_an_endless_loop():
    evaluator = check(model_of(ENDLESS), {"x": np.array(1, "f"), "c": FALSE})
    with pytest.raises(TimeLimitError):
        evaluator.run(None, {"x": 1, "c": TRUE}, timeout=0.02)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends a signal")
def test_ctrl_c_stops_an_endless_loop():
    evaluator = check(model_of(ENDLESS), {"x": np.array(1, "f"), "c": FALSE})
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            evaluator.run(None, {"x": 1, "c": TRUE})
    finally:
        signal.signal(signal.SIGVTALRM, previous)


def test_a_state_that_grows_is_left_to_python():
    model = model_of("""g (int64 m, float[1] x) => (y) {
        y = Loop(m, "", x)<body = b (int64 i, bool c, old) => (same, new) {
            same = Identity(c)  new = Concat<axis = 0>(old, x) }> }""")
    check(model, feeds := {"m": np.array(4), "x": floats(1)}, evaluator=sx.Evaluator(model))
    with pytest.raises(UnsupportedError, match=r"Loop.*a changing state"):
        compiled(model).run(None, feeds)


def test_steps_inside_a_loop_share_memory():
    chain = " ".join(f"a{index + 1} = MatMul(a{index}, w)" for index in range(30))
    model = model_of(
        f"""g (int64 m, float[2000, 16] x) => (y) {{
        y = Loop(m, "", x)<body = b (int64 i, bool c, a0) => (same, a30) {{ same = Identity(c) {chain} }}> }}""",
        w=np.linalg.qr(floats(16, 16))[0],
    )
    evaluator = check(model, feeds := {"m": np.array(2), "x": floats(2000, 16)})
    assert evaluator.plan(feeds)[0].arena_bytes < 6 * feeds["x"].nbytes
