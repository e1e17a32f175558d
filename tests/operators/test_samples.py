"""Each sample: the reference against an outside judge, then inference and the cpu device against the reference."""

from collections import defaultdict

import numpy as np
import pytest

import sardonyx as sx
from sardonyx.backends.cpu.target import host_target
from sardonyx.formats.load import load
from sardonyx.ops.registry import Registry
from sardonyx.testing import assert_device_checks, assert_reference_checks
from sardonyx.transforms.inference import Inference
from scripts.operator_table import operators_on_numpy
from tests.operators.sample import all_samples
from tests.support.matching import assert_describes
from tests.support.oracle import onnxruntime_results

pytestmark = pytest.mark.parametrize("sample", all_samples().values(), ids=all_samples())

TOLERANCES = {"float64": 1e-7, "float16": 2e-3, "bfloat16": 2e-2}

#: No kernel could take a node for these reasons.
INHERENT = ("empty", "object", "depends on data")


def reference(sample):
    return sx.Evaluator(sample.model(), "reference").run(None, sample.feeds)


def by_threshold(values):
    """The positions of the outputs that each threshold is for."""
    groups = defaultdict(list)
    for index, value in enumerate(values):
        groups[TOLERANCES.get(value.dtype.name, 2e-5) if isinstance(value, np.ndarray) else 2e-5].append(index)
    return groups.items()


def test_reference(sample):
    model = sample.model()
    expected = sample.expected or onnxruntime_results(model, sample.feeds)
    assert len(expected) == sample.outputs
    for threshold, outputs in by_threshold(expected):
        assert_reference_checks(
            "reference", model, sample.feeds, lambda *_: expected, threshold, outputs_to_check=outputs, exact_types=True
        )


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
def test_inference(sample, symbolic):
    graph = load(sample.model(symbolic)).graph
    types = Inference(Registry()).graph(graph)
    sizes = sample.sizes
    for name, value in zip(graph.outputs, reference(sample), strict=True):
        assert_describes(types[name], value, sizes)
        if isinstance(value, np.ndarray):
            assert types[name].dtype is not None


def test_it_is_compiled(sample):
    if any(value.dtype.hasobject for value in sample.feeds.values()):
        pytest.skip("strings are Python objects, which no kernel takes")
    for step in sx.Evaluator(sample.model()).plan(sample.feeds):
        if step.kind == "fallback" and not any(reason in step.reason for reason in INHERENT):
            assert step.nodes[0].op_type in operators_on_numpy(), step.reason


@pytest.mark.parametrize(("target", "symbolic"), [("host", False), ("host", True), ("avx2", False), ("baseline", True)])
def test_cpu(sample, target, symbolic, monkeypatch):
    if target == "avx2" and not host_target().has("avx2"):
        pytest.skip("this processor lacks AVX2")
    monkeypatch.setenv("SARDONYX_CPU_TARGET", target)
    for threshold, outputs in by_threshold(reference(sample)):
        assert_device_checks(["reference", "cpu"], sample.model(symbolic), sample.feeds, outputs, threshold=threshold)
