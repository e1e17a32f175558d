"""`install()` and `python -m`, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import onnxruntime

import sardonyx

IS_THE_DROP_IN = """
import importlib.metadata, importlib.util, sys
assert importlib.util.find_spec("onnxruntime").origin == drop_in.__file__
assert importlib.metadata.version("onnxruntime") == drop_in.__version__
import onnxruntime.capi._pybind_state
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
assert onnxruntime is drop_in and drop_in.__spec__.name == "sardonyx.compat.onnxruntime"
assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.training")
assert onnxruntime.capi._pybind_state.NoSuchFile is NoSuchFile is drop_in.errors.NoSuchFile
"""


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120, **options)


def test_install_replaces_onnx_runtime_only_when_asked_and_keeps_its_tools():
    done = python(
        "-c",
        f"""
import sardonyx.compat.onnxruntime as drop_in
import onnxruntime as original
assert original.__file__ == {onnxruntime.__file__!r}
drop_in.install()
drop_in.install()
{IS_THE_DROP_IN}
from onnxruntime import datasets
assert datasets is importlib.import_module("onnxruntime.datasets")
assert onnxruntime.InferenceSession(datasets.get_example("sigmoid.onnx")).get_inputs()[0].shape == [3, 4, 5]
assert original.InferenceSession is not drop_in.InferenceSession
""",
    )
    assert done.returncode == 0, done.stderr


def test_install_works_without_onnx_runtime(tmp_path):
    """The process sees a copy of site-packages, made of links, that lacks ONNX Runtime."""
    for each in Path(onnxruntime.__file__).parents[1].iterdir():
        if not each.name.startswith("onnxruntime"):
            (tmp_path / each.name).symlink_to(each)
    script = f"""
import importlib.util, sardonyx.compat.onnxruntime as drop_in
assert importlib.util.find_spec("onnxruntime") is None
drop_in.install()
{IS_THE_DROP_IN}
assert "onnxruntime" in [each.name for each in importlib.metadata.distributions()]
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert TypeHelper.ort_type_to_onnx_type("tensor(float)") == 1 and "torch" not in sys.modules
"""
    path = os.pathsep.join(map(str, (Path(sardonyx.__file__).parents[1], tmp_path)))
    done = python("-S", "-c", script, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stderr


def test_a_script_or_a_module_runs_as_python_would_run_it(tmp_path):
    (tmp_path / "neighbour.py").write_text("import onnxruntime")
    (tmp_path / "script.py").write_text(
        "import sys, neighbour\nprint(__name__, neighbour.onnxruntime.__name__, *sys.argv[1:])\nsys.exit(3)"
    )
    for program, folder in (([tmp_path / "script.py"], None), (["-m", "script"], tmp_path)):
        done = python("-m", "sardonyx.compat.onnxruntime", *program, "-m", "--help", "--", "a", cwd=folder)
        assert (done.returncode, done.stdout) == (3, "__main__ sardonyx.compat.onnxruntime -m --help -- a\n"), (
            done.stderr
        )
