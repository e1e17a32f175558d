"""TopK's kernel, against a stable sort in Python."""

import numpy as np
import pytest

from tests.cpu.plans import compiled, fallbacks, floats, model_of
from tests.support.oracle import onnxruntime_results

NAMES = {"float32": "float", "float64": "double"}


def top_k(dtype, count, **attributes):
    written = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    text = f"g ({NAMES.get(dtype, dtype)}[A, B] x) => (y, i) {{ y, i = TopK<{written}>(x, k) }}"
    return model_of(text, k=np.array([count]))


def extremes(dtype):
    if dtype not in NAMES:
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    return np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, np.finfo(dtype).smallest_subnormal], dtype)


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
)
@pytest.mark.parametrize("largest", [0, 1])
def test_ties_and_extremes(dtype, largest):
    random, sign = np.random.default_rng(0), -1 if largest else 1
    for count in (1, 2, 7, 70):
        evaluator = compiled(top_k(dtype, count, largest=largest))
        for length in (count, count + 1, count + 32, 333):
            x = random.integers(-60, 60, (3, length)).astype(dtype)
            x = np.where(random.random(x.shape) < [[0], [0.05], [1]], random.choice(extremes(dtype), x.shape), x)
            keys = [[(sign, 0) if each != each else (0, sign * each) for each in row] for row in x.tolist()]
            values, places = evaluator.run(None, {"x": x})
            assert places.tolist() == [sorted(range(length), key=row.__getitem__)[:count] for row in keys]
            assert values.tobytes() == np.take_along_axis(x, places, 1).tobytes()
        assert not fallbacks(evaluator, {"x": x})


@pytest.mark.parametrize("axis", [0, 1])
def test_threads_share_rows_in_any_order(axis):
    x = floats(400, 500)
    x[:100], x[100:200] = np.sort(x[:100]), np.sort(x[100:200])[:, ::-1]
    model = top_k("float32", 40, axis=axis)
    np.testing.assert_equal(compiled(model, threads=2).run(None, {"x": x}), onnxruntime_results(model, {"x": x}))
