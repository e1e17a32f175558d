"""The standard's node cases, as models with plain Python values."""

import pickle
import tempfile
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper


class NodeCase(NamedTuple):
    name: str
    serialized: bytes
    feeds: dict
    expected: list
    rtol: float
    atol: float

    @property
    def model(self):
        return onnx.ModelProto.FromString(self.serialized)


@cache
def node_cases():
    """By name. Generating them takes onnx a while, so they are kept under build/."""
    versions = "-".join(library.__version__ for library in (onnx, np, ml_dtypes))  # All three compute expected values.
    store = Path(__file__).parents[2] / "build" / f"node-cases-{versions}.pickle"
    if not store.exists():
        store.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=store.parent, delete=False) as file:
            pickle.dump(_generate(), file)
        Path(file.name).replace(store)
    return pickle.loads(store.read_bytes())


def _generate():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    found = {}
    for case in cases:
        inputs, outputs = case.data_sets[0]
        feeds = {info.name: _plain(value) for info, value in zip(case.model.graph.input, inputs, strict=True)}
        name = case.name.removeprefix("test_")
        found[name] = NodeCase(name, case.model.SerializeToString(), feeds, _plain(outputs), case.rtol, case.atol)
    return found


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, dict):
        return value
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array
