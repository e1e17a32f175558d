"""Kernels trust their strides, so a plan must never serve sizes that it does not fit."""

import numpy as np
import pytest

import sardonyx as sx
from tests.operators.sample import all_samples
from tests.support.matching import assert_same

STRIDED = ("Concat", "Conv", "Einsum", "Gather", "Gemm", "LayerNormalization", "MatMul", "Pad", "Scatter", "Where")
SAMPLES = {name: sample for name, sample in all_samples().items() if name.startswith(STRIDED) and name.endswith("-0")}


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_after_one_axis_changes_cpu_agrees_with_the_reference_or_both_refuse(sample):
    cpu, reference = (sx.Evaluator(sample.model(symbolic=True), device) for device in ("cpu", "reference"))
    assert_same(cpu.run(None, sample.feeds), reference.run(None, sample.feeds), 1e-4, 1e-4)
    for name, value in sample.feeds.items():
        for axis, size in enumerate(value.shape):
            for length in (1, size + 1) if size else ():
                feeds = {**sample.feeds, name: value.take(np.arange(length) % size, axis)}
                try:
                    expected = reference.run(None, feeds)
                except sx.Error:
                    with pytest.raises(sx.Error):
                        cpu.run(None, feeds)
                else:
                    assert_same(cpu.run(None, feeds), expected, 1e-4, 1e-4)
