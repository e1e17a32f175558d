"""A feature whose package is missing names the extra that has it."""

import importlib
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

import sardonyx as sx
from sardonyx.formats.pictures import read_picture
from sardonyx.formats.tables.files import open_table
from sardonyx.training.data.tokens import TextEncoder, TextPreprocessing
from tests.support.trainable import perceptron

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def run(op_type, x, **attributes):
    return sx.Evaluator(make_node(op_type, ["x"], ["y"], **attributes)).run(None, {"x": x})


FEATURES = {
    "image": ("PIL", lambda: run("ImageDecoder", np.zeros(8, np.uint8))),
    "image, for a file": ("PIL", lambda: read_picture(Path("a.png"))),
    "tables, for Parquet": ("pyarrow", lambda: open_table(Path("a.parquet")).__enter__()),
    "tables, for a workbook": ("openpyxl", lambda: open_table(Path("a.xlsx")).__enter__()),
    "text": ("tokenizers", lambda: TextEncoder(TextPreprocessing("{}", 8), {})),
    "regex": ("re2", lambda: run("RegexFullMatch", np.array(["a"]), pattern="a+")),
    "onnxruntime": ("onnxruntime", lambda: sx.compare(perceptron(), None, ("reference", "onnxruntime"))),
    "mpi": ("mpi4py", lambda: sx.Trainer(perceptron(), distributed=True)),
    "testing": ("hypothesis", lambda: importlib.import_module("sardonyx.testing.strategies")),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_missing_extra_says_what_to_install(feature, monkeypatch):
    extra, (package, use) = feature.split(",")[0], FEATURES[feature]
    for name in {package, *(name for name in sys.modules if name.startswith(f"{package}."))}:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "sardonyx.testing.strategies", raising=False)
    with pytest.raises(ImportError if extra == "testing" else sx.Error, match=rf"pip install 'sardonyx\[{extra}\]'"):
        use()
    assert extra in PROJECT["optional-dependencies"]
