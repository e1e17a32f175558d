"""Loops whose operands have a small stride: the colours of pixels, and every other element."""

import numpy as np
import pytest

import sardonyx as sx
from sardonyx.backends.cpu.codegen.loops import LoopKernel
from tests.cpu.plans import compiled, floats, kinds, model_of
from tests.cpu.single_nodes import assert_identical, on_both_devices
from tests.cpu.stand_ins import recorded_kernels
from tests.cpu.test_targets import FOREIGN, assert_compiles, run_in_shape_of
from tests.operators.sample import Sample, fixed


def loop_kernels(kernels):
    return [kernel for kernel in kernels if isinstance(kernel, LoopKernel)]


@pytest.mark.parametrize(("channels", "dtype"), [(2, "f"), (3, "f"), (3, "B"), (4, "?"), (2, "d"), (3, "e")])
@pytest.mark.parametrize("pixels", [21, 131])
def test_channels_are_interleaved_in_registers(channels, dtype, pixels, monkeypatch):
    kernels, planar = recorded_kernels(monkeypatch), np.abs(floats(2, channels, pixels) * 9).astype("B").astype(dtype)
    for x in (planar, planar.transpose(0, 2, 1).copy()):
        model = Sample("Transpose", [x], {"perm": [0, 2, 1]}).model()
        assert_identical(compiled(model, cache=False).run(None, {"x0": x}), [x.transpose(0, 2, 1)])
    assert {kernel.interleaved for kernel in loop_kernels(kernels)} == {channels}


@pytest.mark.parametrize("dtype", "B?e")
def test_narrow_elements_are_transposed_in_registers(dtype, monkeypatch):
    kernels, x = recorded_kernels(monkeypatch), np.abs(floats(131, 50) * 2).astype("B").astype(dtype)
    assert_identical(compiled(Sample("Transpose", [x]).model(), cache=False).run(None, {"x0": x}), [x.T])
    assert any(operand.is_transposed for kernel in loop_kernels(kernels) for operand in kernel.operands)


def test_a_photo_is_normalized_in_one_loop_that_threads_share():
    text = """(uint8[n, h, w, 3] x) => (y) {
        f = Cast<to = 1>(x)  centred = Sub(f, mean)  y = Transpose<perm = [0, 3, 1, 2]>(centred)
    }"""
    evaluator, x = compiled(model_of(text, mean=floats(3)), threads=2), np.abs(floats(2, 201, 303, 3) * 50).astype("B")
    assert_identical(evaluator.run(None, {"x": x}), [(x - floats(3)).transpose(0, 3, 1, 2)])
    assert kinds(evaluator, {"x": x}) == ["loop"]


@pytest.mark.parametrize("dtype", "fB?d")
def test_every_other_element_is_read_up_to_the_last(dtype):
    for length in (9, 31, 32, 143):
        x = np.abs(floats(3, length) * 9).astype("B").astype(dtype)
        inputs = map(fixed, ([0], [length], [1], [2]))
        assert_identical(on_both_devices("Slice", x, *inputs, symbolic=length > 31)[0], [x[:, ::2]])


@pytest.mark.parametrize(
    "indices", [[1, 3, 5], [6, 3, 0], [2, 2], [[0, 1], [2, 3], [4, 5]], [[0, 1], [1, 2]], [0, 1, 3], [-1, -2]]
)
def test_constant_indices_whether_or_not_they_are_evenly_spaced(indices):
    x = floats(3, 7)
    assert_identical(*on_both_devices("Gather", x, fixed(indices), axis=1, symbolic=True))
    tuples, updates = np.reshape(indices, (*np.shape(indices), 1)), floats(*np.shape(indices), 3)
    for reduction in ("none", "add"):
        assert_identical(*on_both_devices("ScatterND", x.T.copy(), fixed(tuples), updates, reduction=reduction))


def test_constant_indices_are_checked_against_each_new_size():
    evaluator = compiled(Sample("Gather", [floats(6), fixed([1, 3, 5])]).model(symbolic=True))
    assert_identical(evaluator.run(None, {"x0": floats(6)}), [floats(6)[1::2]])
    with pytest.raises(sx.Error, match="5"):
        evaluator.run(None, {"x0": floats(5)})


def test_nearest_upsampling_is_one_copy():
    sample = Sample("Resize", [floats(2, 3, 5, 21), None, fixed([1, 1, 3, 2], "f")])
    evaluator = compiled(sample.model())
    assert_identical(evaluator.run(None, sample.feeds), [sample.inputs[0].repeat(3, 2).repeat(2, 3)])
    assert kinds(evaluator, sample.feeds) == ["loop"]


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_a_planar_image_is_pooled_without_a_transpose(op_type, stride, monkeypatch):
    kernels, attributes = (
        recorded_kernels(monkeypatch),
        {"kernel_shape": [5, 3], "strides": [1, stride], "pads": [2, 1, 1, 1]},
    )
    sample = Sample(op_type, [floats(1, 9, 20, 131)], attributes)
    results = compiled(sample.model(), cache=False).run(None, sample.feeds)
    assert not any(operand.is_transposed for kernel in loop_kernels(kernels) for operand in kernel.operands)
    np.testing.assert_allclose(results, on_both_devices(op_type, *sample.inputs, **attributes)[1], 1e-5, 1e-6)


@pytest.mark.parametrize("target", FOREIGN.values(), ids=FOREIGN)
def test_other_targets(target, monkeypatch):
    kernels = recorded_kernels(monkeypatch)
    body = """p = MaxPool<kernel_shape = [2], strides = [2]>(x)  e = GatherElements<axis = 2>(p, i)
        s = ScatterElements<axis = 2>(p, i, e)  y = Transpose<perm = [0, 2, 1]>(s)"""
    run_in_shape_of(target, body, {"x": floats(1, 3, 150), "i": np.arange(3 * 70).reshape(1, 3, 70) % 41})
    assert any(kernel.interleaved for kernel in loop_kernels(kernels))
    for kernel in loop_kernels(kernels):
        assert_compiles(kernel, target)
