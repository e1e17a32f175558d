"""The standard's simple and light model cases, through the backend interface."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test
import pytest
from onnx import numpy_helper

from sardonyx.compat import backend
from tests.support.matching import assert_same

DATA = Path(onnx.backend.test.__file__).parent / "data"
SIMPLE = sorted(folder.name for folder in (DATA / "simple").iterdir())
LIGHT = sorted(path.stem.removeprefix("light_") for path in (DATA / "light").glob("*.onnx"))


def read_values(folder, stem, declared):
    values = []
    for index, each in enumerate(declared):
        data = (folder / f"{stem}_{index}.pb").read_bytes()
        if each.type.HasField("sequence_type"):
            values.append(numpy_helper.to_list(onnx.SequenceProto.FromString(data)))
        else:
            values.append(numpy_helper.to_array(onnx.TensorProto.FromString(data)))
    return values


@pytest.mark.parametrize("name", SIMPLE)
def test_simple(name, device):
    model, data = onnx.load(DATA / "simple" / name / "model.onnx"), DATA / "simple" / name / "test_data_set_0"
    held = {each.name for each in model.graph.initializer}
    inputs = read_values(data, "input", [each for each in model.graph.input if each.name not in held])
    results = backend.run_model(model, inputs, engine=device)
    assert_same(results, read_values(data, "output", model.graph.output), rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("name", LIGHT)
def test_light(name, device):
    """The stored outputs are for an input that counts up from 0 to 1."""
    model = onnx.load(DATA / "light" / f"light_{name}.onnx")
    prepared = backend.prepare(model, engine=device)
    (declared,) = (each for each in model.graph.input if each.name in prepared.evaluator.input_names)
    shape = [dim.dim_value for dim in declared.type.tensor_type.shape.dim]
    image = (np.arange(np.prod(shape)) / np.prod(shape)).astype(np.float32).reshape(shape)
    stated = json.loads((DATA / "real" / f"test_{name}" / "data.json").read_text())
    expected = read_values(DATA / "light", f"light_{name}_output", model.graph.output)
    assert_same(prepared.run([image]), expected, stated["rtol"], stated["atol"])
