"""Each sample: the reference against an outside judge, then inference and the cpu device against the reference."""

import numpy as np
import pytest

import sardonyx as sx
from sardonyx.graph.load import load
from sardonyx.ops.registry import Registry
from sardonyx.passes.inference import Inference
from tests.operators.sample import all_samples
from tests.support.matching import assert_describes, assert_same
from tests.support.oracle import onnxruntime_results

pytestmark = pytest.mark.parametrize("sample", all_samples().values(), ids=all_samples())

TOLERANCES = {"float64": 1e-7, "float16": 2e-3, "bfloat16": 2e-2}


def reference(sample):
    return sx.Evaluator(sample.model(), "reference").run(None, sample.feeds)


def assert_close(results, expected):
    for result, value in zip(results, expected, strict=True):
        tolerance = TOLERANCES.get(value.dtype.name, 2e-5) if isinstance(value, np.ndarray) else 2e-5
        assert_same(result, value, tolerance, tolerance)


def test_reference(sample):
    assert_close(reference(sample), sample.expected or onnxruntime_results(sample.model(), sample.feeds))


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
def test_inference(sample, symbolic):
    graph = load(sample.model(symbolic)).graph
    types = Inference(Registry()).graph(graph)
    sizes = sample.sizes
    for name, value in zip(graph.outputs, reference(sample), strict=True):
        assert_describes(types[name], value, sizes)
        if isinstance(value, np.ndarray):
            assert types[name].dtype is not None


@pytest.mark.parametrize(("target", "symbolic"), [("host", False), ("host", True), ("avx2", False), ("baseline", True)])
def test_cpu(sample, target, symbolic, monkeypatch):
    monkeypatch.setenv("SARDONYX_CPU_TARGET", target)
    assert_close(sx.Evaluator(sample.model(symbolic), "cpu").run(None, sample.feeds), reference(sample))
