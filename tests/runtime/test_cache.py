"""The cache never gives a stale answer, and trouble with it costs time and nothing else."""

import errno
import logging
import os
import stat
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.codegen.tasks import LoopTask
from sardonyx.backends.cpu.target import host_target
from sardonyx.compiler.options import Tuning
from sardonyx.runtime.cache import DiskCache
from tests.cpu.plans import compiled, floats, model_of
from tests.support.matching import assert_same
from tests.support.oracle import onnxruntime_results

LAYER = """g (float[n, 200] x) => (y) <float scale = {3}> {
  p = MatMul(x, w)  q = Mul(p, scale)  y = LeakyRelu<alpha = 0.1>(q)
}"""
FEEDS = {"x": floats(3, 200)}
SCRIPT = """
import logging, sys, numpy as np, sardonyx as sx
logging.basicConfig(format="%(message)s", level="DEBUG", stream=sys.stdout)
print(sx.Evaluator(sys.argv[1]).run(None, {"x": np.float32([[1, 0, -2] * 60])})[0].astype(float).sum())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SARDONYX_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def is_loaded(caplog):
    """Checks an evaluator's result, and tells whether it came from the cache."""
    caplog.set_level(logging.DEBUG, "sardonyx")

    def run(evaluator, model, feeds=FEEDS):
        caplog.clear()
        assert_same(evaluator.run(None, feeds), onnxruntime_results(model, feeds), 1e-4, 1e-3)
        (source,) = {record.msg.split()[0] for record in caplog.records if record.levelno == logging.DEBUG}
        return source == "loaded"

    return run


def layer(text=LAYER):
    return model_of(text, w=floats(200, 300))


def test_an_artifact_serves_other_evaluators_and_other_sizes(is_loaded):
    assert not is_loaded(compiled(layer()), layer())
    assert is_loaded(compiled(layer()), layer(), {"x": floats(41, 200)})


def test_a_loaded_artifact_can_give_back_the_weight_that_it_replaced(is_loaded):
    is_loaded(compiled(layer()), layer())
    evaluator = compiled(layer())
    assert is_loaded(evaluator, layer())
    np.testing.assert_array_equal(evaluator.run(["w"], {})[0], floats(200, 300))


@pytest.mark.parametrize(("old", "new"), [("{3}", "{4}"), ("0.1", "0.2"), ("Mul(p", "Add(p"), ("(p, scale)", "(p, p)")])
def test_a_changed_model_is_compiled_again(old, new, is_loaded):
    is_loaded(compiled(layer()), layer())
    assert not is_loaded(compiled(changed := layer(LAYER.replace(old, new))), changed)


def test_a_change_within_a_long_attribute_is_noticed(is_loaded):
    for middle in (0.0, 1.0):
        numbers = [0.5] * 150 + [middle] + [0.5] * 149
        text = f"""g (float[n, 200] x) => (y) {{
          c = Constant<value_floats = {numbers}>()  p = MatMul(x, w)  y = Add(p, c)
        }}"""
        assert not is_loaded(compiled(layer(text)), layer(text))


def test_a_changed_function_is_compiled_again(is_loaded):
    for operator in ("Relu", "Neg"):
        function = f'<domain: "local", opset_import: ["" : 21]> f (a) => (b) {{ b = {operator}(a) }}'
        model = model_of(f"g (float[n, 200] x) => (y) {{ y = local.f(x) }} {function}")
        assert not is_loaded(compiled(model), model)


@pytest.mark.parametrize("is_external", [False, True])
def test_two_weights_that_are_swapped_in_place_are_noticed(is_external, tmp_path, is_loaded):
    """The file keeps its size, its times and the sum of its bytes."""
    onnx.save(layer(), path := tmp_path / "m.onnx", save_as_external_data=is_external, location="m.data")
    is_loaded(compiled(path), layer())
    changed = tmp_path / "m.data" if is_external else path
    status, data = changed.stat(), changed.read_bytes()
    first, second = (each.tobytes() for each in floats(200, 300)[77, 4:8].reshape(2, 2))
    with changed.open("r+b") as file:
        file.write(data.replace(first + second, second + first))
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not is_loaded(compiled(path), onnx.load(path))


@pytest.mark.parametrize(
    "options",
    [{"target": replace(host_target(), vector_registers=12)}, {"cores": 3}, {"tuning": Tuning(min_gemm_columns=999)}],
    ids=["processor", "threads", "tuning"],
)
def test_other_settings_are_compiled_again(options, is_loaded):
    is_loaded(compiled(layer(), cores=2), layer())
    assert not is_loaded(compiled(layer(), **{"cores": 2, **options}), layer())


def test_a_kernels_key_depends_on_the_processor():
    targets = host_target(), replace(host_target(), vector_registers=12)
    assert len({jit.object_code(LoopTask(), target)[0] for target in targets}) == 2


def test_a_custom_operator_is_never_cached():
    for factor in (2, 3):

        class Neg(sx.Operator):
            def decompose(self, b, x, factor=factor):
                return x * factor

        (y,) = sx.Evaluator(onnx.helper.make_node("Neg", ["x"], ["y"]), new_ops=[Neg]).run(None, FEEDS)
        np.testing.assert_array_equal(y, FEEDS["x"] * factor)


def test_graph_breaks_subgraphs_and_fallbacks_come_back(is_loaded):
    text = """g (float[n, 200] x, bool go) => (y, z) <float zero = {0}, int64 first = {0}> {
      column = Gather<axis = 1>(x, first)  keep = Greater(column, zero)  rows = Compress<axis = 0>(x, keep)
      y = MatMul(rows, w)
      z = If(go) <then_branch = t () => (float[n, 300] a) { a = MatMul(x, w) },
                  else_branch = e () => (float[n, 200] b) { b = Neg(x) }>
    }"""
    for rows in (9, 30):
        feeds = {"x": floats(rows, 200), "go": np.array(True)}
        assert is_loaded(sx.Evaluator(layer(text)), layer(text), feeds) == (rows == 30)


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_artifact_is_compiled_again(seed, folder, is_loaded):
    is_loaded(compiled(layer()), layer())
    (path,) = (folder / "artifacts").iterdir()
    data = bytearray(path.read_bytes())
    place = int(np.random.default_rng(seed).integers(5000 if seed % 2 else len(data)))
    if seed % 3:
        data[place] ^= 1
    path.write_bytes(data if seed % 3 else data[:place])
    assert not is_loaded(compiled(layer()), layer())
    assert is_loaded(compiled(layer()), layer())


def test_processes_share_it_and_rebuild_damaged_kernels(folder, tmp_path):
    text = "g (float[?, 180] x) => (y) { p = MatMul(x, w)  at = NonZero(p)  y = Mul(at, at) }"
    onnx.save(model_of(text, w=floats(180, 200)), path := tmp_path / "m.onnx")

    def run_processes(count):
        command = [sys.executable, "-c", SCRIPT, path]
        children = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(count)]
        outputs = [child.communicate()[0] for child in children]
        assert {float(output.split()[-1]) for output in outputs} == {sum(index**2 for index in range(200))}
        return outputs[0]

    run_processes(2)
    assert "compiling" not in run_processes(1)
    entries = {path: path.read_bytes() for path in (folder / "kernels").iterdir()}
    for index, (entry, data) in enumerate(entries.items()):
        entry.write_bytes(data[:-9] if index % 2 else data[:99] + bytes(len(data) - 99))
    for entry in (folder / "artifacts").iterdir():
        entry.unlink()
    assert "compiling" in run_processes(1)
    assert {path: path.read_bytes() for path in (folder / "kernels").iterdir()} == entries


def test_a_process_whose_artifact_is_cached_imports_no_compiler_and_no_other_operators(tmp_path):
    onnx.save(
        model_of("g (float[?, 180] x) => (y) { y = MatMul(x, w) }", w=floats(180, 200)), path := tmp_path / "m.onnx"
    )
    command = [sys.executable, "-c", f"{SCRIPT}print(*sys.modules)", path]
    first, second = (set(subprocess.check_output(command, text=True).split()) for _ in range(2))
    compiler = {"sardonyx.compiler.pipeline", "sardonyx.compiler.loop_ir.steps", "sardonyx.backends.cpu.linking"}
    assert compiler <= first and not compiler & second
    assert "sardonyx.ops.linear.matmul" in second and "sardonyx.ops.ml.trees" not in first | second


def test_an_entry_serves_only_its_own_key(folder):
    (cache := DiskCache("test", 1000)).write("a", b"code")
    (folder / "test" / "b").write_bytes((folder / "test" / "a").read_bytes())
    assert (cache.read("a"), cache.read("b")) == (b"code", None)


@pytest.mark.skipif(os.name != "posix", reason="it relies on permission bits")
def test_it_is_private(folder):
    (cache := DiskCache("test", 1000)).write("a", b"code")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder / "test", folder / "test" / "a")] == [0o700, 0o600]
    (folder / "test").chmod(0o777)
    assert cache.read("a") is None


def test_it_drops_what_was_unused_the_longest(folder):
    for age, key in enumerate("abc"):
        DiskCache("test", 9999).write(key, bytes(1000))
        os.utime(folder / "test" / key, (age, age))
    (cache := DiskCache("test", 2500)).read("a")
    cache.write("d", bytes(1000))
    cache.write("too large", bytes(3000))
    assert {path.name for path in (folder / "test").iterdir()} == {"a", "d"}


@pytest.mark.parametrize(("call", "code"), [("mkdir", errno.EROFS), ("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_disk_that_takes_nothing(call, code, folder, monkeypatch, is_loaded):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse)
        assert not is_loaded(compiled(layer()), layer())
    assert not list(folder.glob("*/*"))
