"""The FFT kernel, against NumPy in float64."""

import numpy as np
import pytest

from tests.cpu.plans import assert_as_reference, compiled, floats, kinds, model_of
from tests.cpu.single_nodes import on_both_devices
from tests.operators.sample import fixed
from tests.support.matching import assert_same, relative_error
from tests.support.oracle import onnxruntime_results

#: The parts of the input's numbers, the attributes, and NumPy's function.
FORMS = {
    "complex": (2, "inverse = 0", np.fft.fft),
    "inverse": (2, "inverse = 1", np.fft.ifft),
    "real": (1, "inverse = 0", np.fft.fft),
    "inverse of real": (1, "inverse = 1", np.fft.ifft),
    "one-sided": (1, "onesided = 1", np.fft.rfft),
    "inverse of one-sided": (2, "onesided = 1, inverse = 1", np.fft.irfft),
}


def true(function, x, length):
    result = function(x.astype("d") @ np.array([1, 1j]) if x.shape[-1] == 2 else x[..., 0].astype("d"), length)
    return result[..., None] if function is np.fft.irfft else np.stack([result.real, result.imag], -1)


@pytest.mark.parametrize("form", FORMS)
def test_one_kernel_takes_any_length(form):
    parts, attributes, function = FORMS[form]
    text = f"""(float[m, samples, {parts}] x, float[n] like) => (y) {{
        length = Size(like)
        y = DFT<{attributes}>(x, length)
    }}"""
    evaluator = compiled(model_of(text))
    for length in (*range(2, 70), 211, 400, 441, 1024, 2310, 4099):
        x = floats(19, max(length + length % 5 - 2, 2), parts)  # Some are cut, and some are padded.
        (y,) = evaluator.run(None, {"x": x, "like": np.empty(length, "f")})
        assert relative_error(y, true(function, x, length)) < 1e-6, length


@pytest.mark.parametrize(
    ("form", "signals", "length", "dtype"),
    [
        ("one-sided", 9, 400, "float32"),
        ("one-sided", 3, 2, "float32"),
        ("real", 1, 2 * 101, "float64"),
        ("inverse of real", 17, 12, "float32"),
        ("inverse of one-sided", 5, 2 * 13, "float64"),
        ("inverse of one-sided", 1, 4096, "float32"),
        ("complex", 2, 1, "float32"),
        ("complex", 2, 3 << 15, "float64"),
    ],
)
def test_static_lengths(form, signals, length, dtype):
    parts, attributes, function = FORMS[form]
    element = {"float32": "float", "float64": "double"}[dtype]
    text = f"({element}[{signals}, {length}, {parts}] x) => (y) {{ y = DFT<{attributes}>(x, length) }}"
    x = floats(signals, length, parts).astype(dtype)
    (y,) = compiled(model_of(text, length=np.array(length))).run(None, {"x": x})
    assert relative_error(y, true(function, x, length)) < 8 * np.finfo(dtype).eps


def test_two_dimensions():
    text = "(float[2, 6, 10, 2] x) => (y) { rows = DFT(x)  y = DFT(rows, , axis) }"
    x = floats(2, 6, 10, 2)
    (y,) = compiled(model_of(text, axis=np.array(1))).run(None, {"x": x})
    np.testing.assert_allclose(y @ [1, 1j], np.fft.fft2(x @ [1, 1j]), atol=2e-5)


@pytest.mark.parametrize("length", [9, 12])
def test_signals_stay_apart_and_real_bins_have_a_positive_zero(length):
    x = floats(5, length, 1)
    x[1, 3], x[2] = np.nan, x[2] * 1e30
    (y,), (expected,) = on_both_devices("DFT", x, onesided=1)
    assert_same(y[[0, 3, 4]], expected[[0, 3, 4]], atol=1e-5)
    assert y[[0, 3, 4]][:, [0, -1 if length % 2 == 0 else 0], 1].tobytes() == bytes(3 * 2 * 4)


def test_a_spectrogram_is_one_step_that_threads_share():
    model = model_of("(float[b, n, 1] x) => (y) { y = STFT(x, step, window) }", step=np.array(160), window=floats(512))
    evaluator, feeds = compiled(model, threads=2), {"x": floats(2, 20000, 1)}
    assert kinds(evaluator, feeds) == ["fft"]
    assert relative_error(evaluator.run(None, feeds)[0], onnxruntime_results(model, feeds)[0]) < 1e-6


def test_a_window_multiplies_both_parts_of_a_complex_signal():
    assert_same(*on_both_devices("STFT", floats(2, 50, 2), fixed(3), floats(7), onesided=0), atol=1e-5)


@pytest.mark.parametrize(
    "window", ["HannWindow<periodic = 0>", "HammingWindow", "BlackmanWindow<output_datatype = 11>"]
)
def test_a_window_as_long_as_an_input_is_compiled(window):
    model = model_of(f"(float[n] x) => (y) {{ size = Size(x)  y = {window}(size) }}")
    for length in (2, 37):
        assert_as_reference(compiled(model), model, {"x": floats(length)}, 1e-7, 1e-15)
