"""Limits on memory, nesting, expansion and time, and Ctrl-C."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

import sardonyx as sx
from sardonyx.errors import LimitError, TimeLimitError
from sardonyx.host import available_cores, available_memory
from tests.support.command import run_command
from tests.support.matching import assert_same
from tests.support.models import parse

X = np.float32([1, -2])
MEGABYTE = sx.Limits(memory=1 << 20)
ENDLESS = """g (float[2] x) => (float[2] y) {{
    y{} = Loop("", "", x) <body = b (int64 i, bool c, float[2] s) => (bool c, float[2] s{}) {{}}>
}}"""


def calls(depth, width):
    """Each function calls the next `width` times, and the last is Neg."""
    functions = []
    for level in range(depth):
        callee = f"local.f{level + 1}" if level + 1 < depth else "Neg"
        body = " ".join(f"v{index + 1} = {callee}(v{index})" for index in range(width))
        functions.append(
            f'<domain: "local", opset_import: ["" : 21, "local" : 1]> f{level} (v0) => (v{width}) {{ {body} }}'
        )
    return parse("g (float[2] x) => (float[2] y) { y = local.f0(x) }" + "\n".join(functions))


def chain(op_type, length, *others):
    nodes = [helper.make_node(op_type, [f"v{index}", *others], [f"v{index + 1}"]) for index in range(length)]
    inputs = [helper.make_empty_tensor_value_info(name) for name in ("v0", *others)]
    return helper.make_graph(nodes, "chain", inputs, [helper.make_empty_tensor_value_info(f"v{length}")])


def test_nesting(device):
    assert_same(sx.Evaluator(calls(48, 1), device).run(None, {"x": X}), [-X])
    with pytest.raises(LimitError, match="more than 48 deep"):
        sx.Evaluator(calls(49, 1), device)
    assert_same(sx.Evaluator(calls(60, 1), device, limits=sx.Limits(nesting=60)).run(None, {"x": X}), [-X])
    with pytest.raises(LimitError, match="setrecursionlimit"):
        sx.Evaluator(calls(2000, 1), device, limits=sx.Limits(nesting=2000))


def test_nested_loops_take_no_exponential_time(device):
    body, depth = "y0 = Concat<axis = 0>(s0, x)", 24
    for level in range(depth):
        graph = f"b (int64 i{level}, bool c{level}, float[] s{level}) => (bool c{level}, float[] y{level}) {{ {body} }}"
        body = f'y{level + 1} = Loop(n, "", s{level + 1}) <body = {graph}>'
    model = parse(f"g (float[2] x, float[2] s{depth}, int64 n) => (float[] y{depth}) {{ {body} }}")
    assert_same(sx.Evaluator(model, device).run(None, {"x": X, f"s{depth}": X, "n": 1}), [np.tile(X, 2)])


def test_expansion(device):
    with pytest.raises(LimitError, match="expand to 2,199,023,255,550 nodes"):
        sx.Evaluator(calls(40, 2), device)
    with pytest.raises(LimitError, match="expand to 39 nodes"):
        sx.Evaluator(calls(3, 3), device, limits=sx.Limits(expansion=38))
    assert_same(sx.Evaluator(calls(3, 3), device, limits=sx.Limits(expansion=39)).run(None, {"x": X}), [-X])


@pytest.mark.parametrize(
    "body",
    [
        "a = Constant<value_ints = [1]>() column = Unsqueeze(x, a) y = Add(x, column)",
        "s = Constant<value_ints = [1000]>() y = Tile(x, s)",
        "s = Constant<value_ints = [1000, 1000]>() y = ConstantOfShape(s)",
        "s = Shape(x) t = Concat<axis = 0>(s, s) y = Expand(x, t)",
        "y = RandomNormal<shape = [1000, 1000]>()",
        "s = Constant<value_ints = [200]>() a = Tile(x, s) b = Sin(a) c = CumSum(b, k) y = Concat<axis = 0>(a, c)",
    ],
)
def test_memory(body, device):
    model = parse(f"g (float[N] x, int64 k = {{0}}) => (float[] y) {{ {body} }}")
    feeds = {"x": np.ones(600, np.float32)}
    with pytest.raises(LimitError, match="the limit is 1,048,576"):
        sx.Evaluator(model, device, limits=MEGABYTE).run(None, feeds)
    assert sx.Evaluator(model, device, limits=sx.Limits(memory=1 << 24)).run(None, feeds)[0].size > 200_000


def test_an_endless_loop_cannot_fill_memory(device):
    with pytest.raises(LimitError, match="scan outputs"):
        sx.Evaluator(parse(ENDLESS.format(", all", ", float[2] s")), device, limits=MEGABYTE).run(None, {"x": X})


@pytest.mark.parametrize("limit", [0, 1.5, "1 GB", None])
def test_a_bad_limit(limit):
    with pytest.raises(sx.Error, match="positive integer"):
        sx.Limits(memory=limit)


@pytest.fixture(params=["loop", "products"])
def long_run(request, device):
    """An evaluator with feeds that would keep it busy for minutes, at least."""
    if request.param == "loop":
        return sx.Evaluator(parse(ENDLESS.format("", "")), device), {"x": X}
    evaluator = sx.Evaluator(chain("MatMul", 400, "w"), device)
    evaluator.run(None, dict.fromkeys(("v0", "w"), np.eye(8, dtype=np.float32)))
    evaluator.run(None, small := dict.fromkeys(("v0", "w"), np.eye(9, dtype=np.float32)))
    request.addfinalizer(lambda: assert_same(evaluator.run(None, small, timeout=600), [small["w"]]))
    return evaluator, dict.fromkeys(("v0", "w"), np.eye(2500, dtype=np.float32))


def test_timeout(long_run):
    evaluator, feeds = long_run
    with pytest.raises(TimeLimitError, match=r"time limit of 0\.2 s"):
        evaluator.run(None, feeds, timeout=0.2)


SLOW = "c = Add(a, b)  d = Pow(c, b)  e = Sin(d)"
#: Each would take minutes, though it touches little memory or has few operations.
DECEPTIVE = {
    "sums of rows": f"{SLOW}  k = Constant<value_ints = [1]>()  y = ReduceSum(e, k)",
    "sums of columns": f"{SLOW}  k = Constant<value_ints = [0]>()  y = ReduceSum(e, k)",
    "one sum": f"{SLOW}  y = ReduceSum(e)",
    "a long scan": f"y = Scan<num_scan_inputs = 1, body = s (h, a) => (z) {{ {SLOW}  z = Add(h, e) }}>(b, a)",
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("body", DECEPTIVE.values(), ids=DECEPTIVE)
def test_compiled_code_stops_whatever_the_work_is(body, threads):
    evaluator = sx.Evaluator(
        parse(f"g (double[N, 1] a, double[M] b) => (y) {{ {body} }}"), threads=threads, fallback=False
    )
    feeds = {"a": np.full((100_000, 1), 0.3), "b": np.full(100_000, 0.7)}
    evaluator.plan(feeds)
    with pytest.raises(TimeLimitError):
        evaluator.run(None, feeds, timeout=0.05)
    small = {"a": feeds["a"][:3], "b": feeds["b"][:3]}
    assert np.isfinite(evaluator.run(None, small, timeout=600)[0]).all()


def test_a_time_limit_holds_on_any_thread(long_run):
    evaluator, feeds = long_run
    with ThreadPoolExecutor(1) as pool, pytest.raises(TimeLimitError):
        pool.submit(evaluator.run, None, feeds, timeout=0.2).result()


def test_timeout_on_the_command_line(tmp_path, capsys):
    (path := tmp_path / "endless.onnx").write_bytes(parse(ENDLESS.format("", "")).SerializeToString())
    status, _, message = run_command(capsys, "run", path, "--random", "--timeout", 0.1)
    assert (status, "time limit" in message) == (2, True)


def test_interrupt(long_run):
    evaluator, feeds = long_run
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            evaluator.run(None, feeds)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


def test_long_work_that_ends_in_time(device):
    identity = np.eye(1000, dtype=np.float32)
    assert_same(
        sx.Evaluator(chain("MatMul", 1, "w"), device).run(None, {"v0": identity, "w": identity}, timeout=600),
        [identity],
    )


def test_a_long_chain(device):
    assert_same(sx.Evaluator(chain("Neg", 5001), device).run(None, {"v0": X}), [-X])


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": "4096"},
        {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000", "memory/memory.limit_in_bytes": "4096"},
    ],
)
def test_control_groups(files, tmp_path):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert (available_cores(tmp_path), available_memory(tmp_path)) == (1, 4096)


def test_without_a_quota_affinity_decides(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5, 9}, raising=False)
    assert available_cores(tmp_path) == 3
