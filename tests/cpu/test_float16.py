"""float16 on the cpu device: each operator computes in float32, and rounds once."""

from dataclasses import replace

import numpy as np
import pytest

import sardonyx as sx
from sardonyx.backends.cpu.target import host_target
from sardonyx.formats.load import load
from sardonyx.ops.registry import Registry
from sardonyx.testing import assert_device_checks
from sardonyx.transforms.inference import Inference
from tests.cpu.plans import compiled, fallbacks, floats, model_of, steps
from tests.operators.sample import Fixed, all_samples
from tests.support.matching import assert_same

pytestmark = pytest.mark.skipif(not host_target().converts_float16, reason="this processor cannot convert float16")

ALL = np.arange(2**16, dtype=np.uint16).view(np.float16)


def halved(given):
    if isinstance(given, Fixed):
        return Fixed(halved(given.array))
    with np.errstate(over="ignore"):
        return given.astype(np.float16) if isinstance(given, np.ndarray) and given.dtype == np.float32 else given


def in_halves():
    """For each operator, the first sample that is still valid with float16 in place of float32."""
    done = set()
    for name, sample in all_samples().items():
        if sample.op_type not in done and any(each.dtype == np.float32 for each in sample.feeds.values()):
            sample = replace(sample, inputs=[*map(halved, sample.inputs)])
            try:
                Inference(Registry()).graph(load(sample.model()).graph)
                sx.Evaluator(sample.model(), "reference").run(None, sample.feeds)
            except sx.Error:
                continue
            done.add(sample.op_type)
            yield pytest.param(sample, id=name)


@pytest.mark.parametrize("sample", [*in_halves()])
def test_operators(sample):
    assert_device_checks(["reference", "cpu"], sample.model(), sample.feeds, range(sample.outputs), threshold=2e-3)


def test_every_number_is_converted_exactly():
    text = "g (float16[N] x, float[M] near) => (y, z) { y = Cast<to = 1>(x)  z = Cast<to = 10>(near) }"
    finite = np.unique(ALL[np.isfinite(ALL)]).astype(np.float32)
    ties = (finite[:-1] + finite[1:]) / 2
    near = np.concatenate(
        [ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), np.float32([65519, 65520, np.nan])]
    )
    evaluator, feeds = compiled(model_of(text)), {"x": ALL, "near": near}
    with np.errstate(all="ignore"):
        np.testing.assert_equal(evaluator.run(None, feeds), [ALL.astype(np.float32), near.astype(np.float16)])
    assert not fallbacks(evaluator, feeds)


def test_a_double_is_rounded_once():
    x = np.array([1 + 2**-11 + 2**-40])
    for node in ("Cast<to = 10>(x)", "CastLike(x, like)"):
        model = model_of(f"g (double[1] x) => (y) {{ y = {node} }}", like=np.float16(0))
        assert sx.Evaluator(model).run(None, {"x": x})[0] == 1 + 2**-10


def test_fused_operators_still_round_in_between():
    text = "g (float16[N] x) => (y) { s = Add(x, big)  d = Sub(s, big)  y = Mul(d, x) }"
    evaluator, x = compiled(model_of(text, big=np.float16(100))), ALL[abs(ALL) < 200]
    np.testing.assert_array_equal(evaluator.run(None, {"x": x})[0], (x + 100 - 100) * x)
    assert len(steps(evaluator, {"x": x})) == 1


@pytest.mark.parametrize("target", ["host", "baseline"])
def test_a_layer(target, monkeypatch):
    monkeypatch.setenv("SARDONYX_CPU_TARGET", target)
    text = "g (int64[N] x) => (y) { e = Gather(table, x)  p = MatMul(e, w)  s = Add(p, e)  y = Softmax(s) }"
    model = model_of(text, table=halved(floats(50, 40)), w=halved(floats(40, 40) / 6))
    evaluator, feeds = sx.Evaluator(model), {"x": np.arange(-9, 9)}
    assert_same(evaluator.run(None, feeds), sx.Evaluator(model, "reference").run(None, feeds), 4e-3, 1e-5)
    assert bool(fallbacks(evaluator, feeds)) == (target == "baseline" and host_target().is_x86)
