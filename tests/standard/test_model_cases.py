"""The standard's simple and light model cases, through the backend interface."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test
import pytest
from onnx import numpy_helper
from scipy import special

from sardonyx.compat import backend
from tests.support.matching import assert_same
from tests.support.oracle import onnxruntime_results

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
    last = model.graph.node[-1]
    prepared = backend.prepare(model, engine=device)
    (declared,) = (each for each in model.graph.input if each.name in prepared.evaluator.input_names)
    shape = [dim.dim_value for dim in declared.type.tensor_type.shape.dim]
    image = (np.arange(np.prod(shape)) / np.prod(shape)).astype(np.float32).reshape(shape)
    stated = json.loads((DATA / "real" / f"test_{name}" / "data.json").read_text())
    expected = read_values(DATA / "light", f"light_{name}_output", model.graph.output)
    if device == "reference" and last.op_type == "Softmax":
        # All weights are alike, so the stored output is uniform, from equal logits as large as 1e21. There one
        # rounding step changes the Softmax entirely, and NumPy's BLAS rounds a sum by its place in the matrix,
        # differently on each machine. So the two well-conditioned halves are judged: the logits, and their Softmax.
        # The cpu device sums every channel in one order, and is held to the stored output itself.
        feeds, logits_name = {declared.name: image}, last.input[0]
        results = logits, _ = prepared.evaluator.run([logits_name, last.output[0]], feeds)
        model.graph.output.add(name=logits_name)
        expected = [*onnxruntime_results(model, feeds, [logits_name]), special.softmax(logits, axis=1)]
    else:
        results = prepared.run([image])
    assert_same(results, expected, stated["rtol"], stated["atol"])
