"""The wheel holds the whole package, and works by itself."""

import configparser
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import sardonyx as sx
from tests.generation.small_models import write_genai
from tests.support.models import parse

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in paths}


def test_it_holds_the_package_and_nothing_else(installed):
    (metadata,) = installed.glob("*.dist-info")
    assert {path.name for path in installed.iterdir()} == {"sardonyx", metadata.name}
    assert files_of(installed / "sardonyx") == files_of(ROOT / "src/sardonyx")
    assert {"py.typed", "comparison/page.html", "ops/quantization/codebooks.json"} <= files_of(installed / "sardonyx")
    assert {"licenses/LICENSE", "licenses/NOTICE", "entry_points.txt"} <= files_of(metadata)


def test_it_trains_and_runs_with_no_compiler_and_no_extra(installed, tmp_path):
    program = f"""
import sys
sys.path.insert(0, {str(installed)!r})
sys.modules.update(dict.fromkeys(["PIL", "hypothesis", "mpi4py", "onnxruntime", "re2", "scipy", "sympy", "torch"]))
sys.modules.update(dict.fromkeys(["huggingface_hub", "jinja2", "openpyxl", "pandas", "pyarrow", "tokenizers"]))
import numpy as np, onnx.parser, sardonyx as sx, sardonyx.testing, sardonyx.cli
assert sx.__file__.startswith(sys.path[0])
model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["" : 21]>
    line (float[n, 2] x) => (float[n, 1] y) <float[2, 1] w = {{0.5, 0.25}}> {{ y = MatMul(x, w) }}''')
trainer = sx.Trainer(model, "mse", sx.optim.SGD(0.5))
for _ in range(30):
    trainer.step({{"x": np.eye(2)}}, np.array([[2.0], [3.0]]))
trainer.export("trained.onnx")
print(round(sx.Evaluator("trained.onnx").run(None, {{"x": [[1, 10]]}})[0].item()))
"""
    environment = {"PATH": str(tmp_path), "SARDONYX_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment).strip() == b"32"


@pytest.fixture
def command(installed, tmp_path):
    """Runs the wheel's entry point in `tmp_path`, as an installer's script would, and gives its output."""
    points = configparser.ConfigParser()
    points.read(installed.glob("*.dist-info/entry_points.txt"))
    module, function = points["console_scripts"]["sardonyx"].split(":")
    script = f"import sys, {module} as entry; assert entry.__file__.startswith({str(installed)!r}); entry.{function}()"
    environment = {"PATH": str(tmp_path), "PYTHONPATH": str(installed), "PYTHONUTF8": "1"}
    environment["SARDONYX_CACHE_DIR"] = str(installed.parent / "cache")
    return lambda *arguments: subprocess.check_output(
        [sys.executable, "-c", script, *map(str, arguments)], cwd=tmp_path, env=environment
    ).decode()


def test_its_command_trains_and_runs(command, tmp_path):
    model = parse("(float[n, 2] x) => (float[n, 1] y) <float[2, 1] w = {0.5, 0.25}> { y = MatMul(x, w) }")
    onnx.save(model, tmp_path / "line.onnx")
    np.savez(tmp_path / "data.npz", x=np.eye(2, dtype=np.float32), target=np.array([[2], [3]], np.float32))
    np.save(tmp_path / "x.npy", np.array([[1, 10]], np.float32))
    options = "--loss", "mse", "--optimizer", "sgd", "--lr", 0.5, "--epochs", 30
    command("train", "line.onnx", "data.npz", *options, "-o", "trained.onnx")
    command("run", "trained.onnx", "--input", "x=x.npy", "--save", "y.npy")
    assert np.load(tmp_path / "y.npy").item() == pytest.approx(32, abs=0.01)


def test_its_command_generates(command, tmp_path):
    expected = sx.Generator(write_genai(tmp_path / "small")).chat([{"role": "user", "content": "Hi"}], 8)
    assert command("generate", "small", "Hi", "--max-new-tokens", 8) == f"{expected}\n" != "\n"
