"""The attention kernels and the cache, against the reference and ONNX Runtime."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

import sardonyx as sx
from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.device import CpuDevice
from sardonyx.backends.cpu.routines.attention.tiled import TiledAttentionTask
from sardonyx.backends.cpu.target import host_target
from sardonyx.transforms.autodiff.loading import load_checked
from tests.cpu.plans import compiled, floats, kinds
from tests.cpu.stand_ins import PROCESSORS, recorded_kernels
from tests.support.matching import assert_same
from tests.support.models import parse
from tests.support.oracle import onnxruntime_results


def model_of(op_type, feeds, outputs=("y",), constants=(), **attributes):
    """One node. `feeds` are its inputs in order, with None for an absent one."""
    given = {name: value for name, value in feeds.items() if value is not None}
    node = helper.make_node(op_type, [name * (name in given) for name in feeds], outputs, **attributes)
    graph = helper.make_graph(
        [node],
        "attention",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for name, value in given.items()
            if name not in constants
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [onnx.numpy_helper.from_array(given[name], name) for name in constants],
    )
    opsets = helper.make_opsetid("", 25), helper.make_opsetid("com.microsoft", 1)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    return model, {name: value for name, value in given.items() if name not in constants}


def random_attention(seed):
    rng = np.random.default_rng(seed)
    batch, key_heads, group = rng.integers(1, 4, 3).tolist()
    queries, keys = int(rng.choice([1, 3, 5, 16, 37])), int(rng.choice([1, 7, 72, 73, 200]))
    size, value_size = [(8, 20), (32, 64), (72, 4)][seed % 3]
    shape = [each if rng.random() < 0.6 else 1 for each in (batch, key_heads * group, queries)] + [keys]
    mask = [None, floats(*shape) * 3, rng.random(shape) < 0.5][seed // 3 % 3]
    feeds = {
        "q": floats(batch, key_heads * group, queries, size) * 2,
        "k": floats(batch, key_heads, keys, size, seed=1),
        "v": floats(batch, key_heads, keys, value_size, seed=2),
        "mask": mask,
        "past_key": None,
        "past_value": None,
        "lengths": rng.integers(0, keys + 1, batch) if rng.random() < 0.3 else None,
    }
    options = {"is_causal": 1, "softcap": 2.5, "left_window_size": int(rng.integers(90)), "scale": 0.3}
    return model_of("Attention", feeds, **{name: value for name, value in options.items() if rng.random() < 0.4})


def assert_as_reference(model, feeds, **options):
    evaluator = compiled(model, **options)
    assert_same(evaluator.run(None, feeds), sx.Evaluator(model, "reference").run(None, feeds), 1e-4, 1e-5)
    assert "attention" in kinds(evaluator, feeds) and "gemm" not in kinds(evaluator, feeds)


@pytest.mark.parametrize("seed", range(27))
def test_random_attention(seed):
    assert_as_reference(*random_attention(seed))


@pytest.mark.parametrize("queries", [2, 45])
@pytest.mark.parametrize("processor", ["AVX-512", "ARM"])
def test_other_processors(processor, queries, monkeypatch):
    target, kernels = PROCESSORS[processor][0], recorded_kernels(monkeypatch)
    feeds = {
        "q": floats(1, 4, queries, 20),
        "k": floats(1, 2, 90, 20),
        "v": floats(1, 2, 90, 28),
        "m": floats(queries, 90),
    }
    shaped = replace(host_target(), vector_bytes=target.vector_bytes, vector_registers=target.vector_registers)
    assert_as_reference(*model_of("Attention", feeds, is_causal=1), target=shaped, cache=False)
    assert all(jit.compile_kernel(kernel, target) for kernel in [*kernels])


@pytest.mark.parametrize("queries", [1, 20])
def test_extreme_scores(queries):
    q, k, v = floats(1, 4, queries, 8), floats(1, 4, 150, 8, seed=1), floats(1, 4, 150, 8, seed=2)
    mask = np.ones((4, queries, 150), bool)
    q[0, 0] *= 1e4  # One key takes all the weight.
    k[0, 1, 100], k[0, 2, 3], mask[2, :, 3] = np.nan, np.nan, False  # One NaN is seen, and one hidden.
    mask[3, :, :140] = False  # Whole blocks and splits hold no key.
    assert_as_reference(*model_of("Attention", {"q": q, "k": k, "v": v, "mask": mask}))


@pytest.mark.parametrize("queries", [1, 40])
def test_the_result_does_not_depend_on_the_threads(queries):
    model, feeds = model_of(
        "Attention", {"q": floats(1, 6, queries, 64), "k": floats(1, 2, 900, 64), "v": floats(1, 2, 900, 64)}
    )
    assert_same(compiled(model, 1).run(None, feeds), compiled(model, 2).run(None, feeds), 0, 0)


@pytest.mark.parametrize("dtype", [bool, np.float32])
@pytest.mark.parametrize("is_neutral", [True, False])
def test_a_constant_mask_that_changes_nothing_is_not_read(dtype, is_neutral, monkeypatch):
    mask, kernels = np.full((9, 9), dtype is bool, dtype), recorded_kernels(monkeypatch)
    mask[8, 7] = (dtype is bool) == is_neutral
    feeds = {name: floats(1, 2, 9, 8, seed=seed) for seed, name in enumerate("qkv")}
    assert_as_reference(*model_of("Attention", {**feeds, "mask": mask}, constants=["mask"]), cache=False)
    (config,) = (kernel.config for kernel in kernels if isinstance(kernel, TiledAttentionTask))
    assert (config.bias_varies is None) == is_neutral


def decoder_step(new, length, past_key, past_value, total, **attributes):
    """A GroupQueryAttention that takes a cache to `length` tokens, of which `new` are new."""
    feeds = {
        "qkv": floats(1, new, 8 * 16, seed=length),
        "k": None,
        "v": None,
        "past_key": past_key,
        "past_value": past_value,
    }
    feeds |= {"last": np.int32([length - 1]), "total": np.array(total, np.int32)}
    feeds |= {"cos": np.cos(floats(64, 8)), "sin": np.sin(floats(64, 8))}
    attributes |= {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "domain": "com.microsoft"}
    return model_of("GroupQueryAttention", feeds, ["y", "key", "value"], ["total", "cos", "sin"], **attributes)


def test_a_cache_that_replaces_its_past_is_written_in_place():
    caches, expected = [np.full((1, 2, 32, 16), np.nan, "f") for _ in range(2)], [np.zeros((1, 2, 0, 16), "f")] * 2
    for new, length in ((9, 9), (1, 10), (5, 15), (1, 16)):
        y, *expected = onnxruntime_results(*decoder_step(new, length, *expected, length))
        model, feeds = decoder_step(new, length, *caches, 32)
        loaded, registry = load_checked(model)
        executable = CpuDevice(registry, fallback=False).compile(
            loaded.graph, {"key": "past_key", "value": "past_value"}
        )
        inputs = [feeds[name] for name in loaded.graph.inputs]
        ours = executable.run(inputs)[0]
        assert_same([ours, *(each[:, :, :length] for each in caches)], [y, *expected], 1e-5, 1e-5)
        assert all(np.isnan(each[:, :, length:]).all() for each in caches)
        assert [step.kind for step in executable.plan(inputs)].count("cache update in place") == 2


@pytest.mark.parametrize("new", [1, 6])
def test_a_float16_cache_stays_narrow(new):
    model, feeds = decoder_step(new, 9, *(floats(1, 2, 32, 16, seed=each).astype("e") for each in range(2)), 32)
    feeds["qkv"] = feeds["qkv"].astype("e")
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    expected = sx.Evaluator(model, "reference").run(None, feeds)
    loaded, registry = load_checked(model)
    executable = CpuDevice(registry, fallback=False).compile(loaded.graph, {"key": "past_key", "value": "past_value"})
    y, *caches = executable.run(inputs := [feeds[name] for name in loaded.graph.inputs])
    assert_same(
        [y, *(each[:, :, :9] for each in caches)], [expected[0], *(each[:, :, :9] for each in expected[1:])], 2e-3, 2e-3
    )
    assert [step.kind for step in executable.plan(inputs)].count("cache update in place") == 2


def test_a_plain_run_leaves_the_past_alone():
    model, feeds = decoder_step(2, 7, *(floats(1, 2, 12, 16, seed=each) for each in range(2)), 12)
    before = feeds["past_key"].copy()
    assert_as_reference(model, feeds)
    assert_same([feeds["past_key"]], [before], 0, 0)


@pytest.mark.parametrize("start", [-1, 7])
def test_rows_beyond_the_cache_are_refused(start):
    model, feeds = model_of(
        "TensorScatter", {"cache": floats(1, 2, 8, 4), "new": floats(1, 2, 2, 4), "at": np.array([start])}
    )
    with pytest.raises(sx.Error, match="write_indices"):
        compiled(model).run(None, feeds)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("capacity", [5, 8])
def test_a_sliding_cache_evicts_as_in_onnx_runtime(device, capacity):
    caches, length, evicted_at_once = [np.zeros((1, 2, capacity, 16), "f")] * 2, 0, capacity - 4
    for new in (3, 1, 11, 1, 1, 3):
        length += new
        model, feeds = decoder_step(new, length, *caches, length, local_window_size=5, sliding_window_cache=1)
        y, *expected = onnxruntime_results(model, feeds)
        ours, *caches = sx.Evaluator(model, device, fallback=False).run(None, feeds)
        used = length + evicted_at_once * (-max(length - capacity, 0) // evicted_at_once)
        assert_same(
            [ours, *(each[:, :, :used] for each in caches)], [y, *(each[:, :, :used] for each in expected)], 1e-5, 1e-5
        )


@pytest.mark.parametrize("last", [-2, 12])
def test_a_length_beyond_the_cache_is_refused(last):
    model, feeds = decoder_step(1, 7, floats(1, 2, 12, 16), floats(1, 2, 12, 16), 12)
    with pytest.raises(sx.Error, match="GroupQueryAttention"):
        compiled(model).run(None, feeds | {"last": np.int32([last])})


SCORES = "t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)  c = Constant<value_float = 4.0>()"
GUARD = "z = Constant<value_floats = [0.0]>()  n = IsNaN(p)  g = Where(n, z, p)  y = MatMul(g, v)"
SPELLINGS = {
    "divided": (f"{SCORES}  d = Div(s, c)  a = Add(d, m)  p = Softmax(a)  y = MatMul(p, v)", 17),
    "guarded": (f"{SCORES}  d = Mul(c, s)  a = Add(m, d)  p = Softmax(a)  {GUARD}", 17),
    "old Softmax": (f"{SCORES}  p = Softmax<axis = 3>(s)  y = MatMul(p, v)", 12),
    "rank 3": (
        "i = Constant<value_int = 0>()  q3 = Gather(q, i)  k3 = Gather(k, i)  v3 = Gather(v, i)  m3 = Gather(m, i)"
        "  t = Transpose<perm = [0, 2, 1]>(k3)  s = MatMul(q3, t)  a = Add(s, m3)  p = Softmax(a)  y = MatMul(p, v3)",
        17,
    ),
}
NEAR_MISSES = {
    "another axis": (f"{SCORES}  p = Softmax<axis = 2>(s)  y = MatMul(p, v)", 17),
    "a Softmax over several axes": (f"{SCORES}  p = Softmax<axis = 2>(s)  y = MatMul(p, v)", 12),
    "weights that are read again": (f"{SCORES}  p = Softmax(s)  o = MatMul(p, v)  r = ReduceMax(p)  y = Add(o, r)", 17),
    "values that broadcast": (f"{SCORES}  p = Softmax(s)  w = ReduceMax<axes = [0, 1]>(v)  y = MatMul(p, w)", 17),
    "a mask of a higher rank": (
        f"{SCORES}  i = Constant<value_ints = [0]>()  u = Unsqueeze(m, i)  a = Add(s, u)"
        "  p = Softmax(a)  y = MatMul(p, v)",
        17,
    ),
}


def spelled_out(body, opset, **feeds):
    inputs = ", ".join(f"float{list(value.shape)} {name}" for name, value in feeds.items())
    model = parse(f"({inputs}) => (y) {{ {body} }}", opset)
    evaluator = compiled(model)
    assert_same(evaluator.run(None, feeds), sx.Evaluator(model, "reference").run(None, feeds), 1e-4, 1e-5)
    return evaluator.plan(feeds)


@pytest.mark.parametrize("queries", [1, 19])
@pytest.mark.parametrize("name", SPELLINGS | NEAR_MISSES)
def test_attention_that_is_spelled_out(name, queries):
    q, k, v, m = floats(2, 3, queries, 8), floats(2, 3, 21, 8), floats(2, 3, 21, 12), floats(2, 1, queries, 21)
    m[1, 0, 0] = -np.inf
    plan = spelled_out(*(SPELLINGS | NEAR_MISSES)[name], q=q, k=k, v=v, m=m)
    if name in SPELLINGS:
        assert [[node.op_type for node in step.nodes] for step in plan if step.kind == "attention"] == [
            ["DotProductAttention"]
        ]


@pytest.mark.parametrize("queries", [1, 19])
@pytest.mark.parametrize(("axis", "copies"), [(2, 0), (1, 2)], ids=["consecutive heads", "alternating heads"])
def test_repeated_heads_are_not_copied(queries, axis, copies):
    wide = [2, 2, 2, 21, 8]
    wide[axis] = 3
    repeated = (f"{x}5 = Unsqueeze({x}0, axis)  {x}6 = Expand({x}5, wide)  {x} = Reshape({x}6, flat)" for x in "kv")
    body = f"""axis = Constant<value_ints = [{axis}]>()  wide = Constant<value_ints = {wide}>()
        flat = Constant<value_ints = [2, 6, 21, 8]>()  c = Constant<value_float = 0.3>()  {" ".join(repeated)}
        t = Transpose<perm = [0, 1, 3, 2]>(k)  u = Mul(t, c)  s = MatMul(q, u)  p = Softmax(s)  y = MatMul(p, v)"""
    plan = spelled_out(body, 17, q=floats(2, 6, queries, 8), k0=floats(2, 2, 21, 8), v0=floats(2, 2, 21, 8, seed=1))
    assert [step.kind for step in plan].index("attention") == copies
