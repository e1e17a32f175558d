import onnx
import pytest

import sardonyx as sx
from sardonyx.comparison.engines import open_engine
from tests.random_graphs.generator import check, generate
from tests.random_graphs.thresholds import AS_LARGE


@pytest.mark.parametrize("seed", range(100))
def test_cpu_agrees_with_the_reference(seed):
    report = check(seed)
    assert report is None, report


@pytest.mark.parametrize("seed", range(100, 160))
def test_cpu_agrees_on_its_paths_for_large_tensors(seed):
    report = check(seed, **AS_LARGE)
    assert report is None, report


def test_graphs_are_valid_and_repeatable():
    for seed in range(100):
        model, _ = generate(seed)
        onnx.checker.check_model(model, full_check=True)
        assert model == generate(seed)[0]


def test_a_slightly_wrong_kernel_is_found():
    class Mul(sx.Operator):
        def reference(self, a, b):
            return a * b * 1.001 if a.dtype.kind == "f" else a * b

    engine = open_engine("reference", new_ops=[Mul])
    report = next(filter(None, (check(seed, engine) for seed in range(100))))
    assert "At fault: Mul node" in report
