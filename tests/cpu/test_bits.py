"""Shifts, integer division and powers, packed codes and the smallest element types. Compiled, they must be exact."""

import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype as code_of

import sardonyx as sx
from sardonyx.ir.narrow import BYTE_CODED
from sardonyx.ops.elementwise.conversion import bit_width
from tests.cpu.plans import compiled, floats, model_of
from tests.cpu.single_nodes import assert_identical, on_both_devices
from tests.operators.sample import Sample, fixed

SMALL_TYPES = sorted(BYTE_CODED, key=str)
each_small_type = pytest.mark.parametrize("dtype", SMALL_TYPES, ids=str)


def all_values(dtype):
    return np.arange(2 ** bit_width(dtype), dtype=np.uint8).view(dtype)


def hard_floats(dtype, source):
    """The values of `dtype`, the midpoints between them, their neighbours in `source`, and what is out of range."""
    values = all_values(dtype).astype(source)
    values = np.unique(values[np.isfinite(values)])
    beyond = values[-1] * np.linspace(1, 1.9, 145, dtype=source)
    special = np.array([0, np.inf, np.nan, 1e-42, 3e38], source)
    points = np.concatenate([values, values[:-1] / 2 + values[1:] / 2, beyond, [values[0] - 1], special])
    points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return np.concatenate([points, -points])


@each_small_type
def test_every_code_is_decoded(dtype):
    assert_identical(*on_both_devices("Cast", all_values(dtype), to=code_of(np.dtype("f")), opset=29))


@each_small_type
@pytest.mark.parametrize(("source", "saturate", "round_mode"), [("f", 1, "up"), ("f", 0, "down"), ("d", 0, "nearest")])
def test_floats_are_encoded(dtype, source, saturate, round_mode):
    attributes = {"to": code_of(dtype), "saturate": saturate, "round_mode": round_mode}
    assert_identical(*on_both_devices("Cast", hard_floats(dtype, source), opset=29, **attributes))


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2", "int4"])
def test_other_types_are_encoded(name):
    numbers = np.concatenate([np.arange(-600, 600), [2**40, -(2**62)]])
    for x in (numbers, numbers > 0, np.array([np.inf, -np.inf, 1.3], "e"), all_values(np.dtype("float8_e4m3fn"))):
        assert_identical(*on_both_devices("Cast", x, to=code_of(np.dtype(name)), opset=23))


@pytest.mark.parametrize("name", ["float8_e5m2", "int4"])
def test_small_types_are_moved_also_by_cached_code(name):
    dtype, text = np.dtype(name), "(x) => (y) { t = Transpose(x)  y = Pad(t, pads, fill) }"
    model, x = model_of(text, pads=np.array([1, 0, 0, 2]), fill=np.array(-3).astype(dtype)), floats(9, 3).astype(dtype)
    expected = np.pad(x.T.astype("f"), [(1, 0), (0, 2)], constant_values=-3).astype(dtype)
    for _ in range(2):
        assert_identical(compiled(model).run(None, {"x": x}), [expected])


def test_bit_casts_of_float16_keep_their_bits():
    bits = np.arange(2**16, dtype=np.uint16)
    for x, target in ((bits, "e"), (bits.view("e"), "H")):
        model = Sample("BitCast", [x], {"to": code_of(np.dtype(target))}).model()
        assert sx.Evaluator(model).run(None, {"x0": x})[0].tobytes() == bits.tobytes()


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_shifts_by_any_count(dtype, direction):
    x = np.array([[np.iinfo(dtype).min], [np.iinfo(dtype).max], [5]], dtype)
    assert_identical(*on_both_devices("BitShift", x, np.arange(-2, 70).astype(dtype), direction=direction))


@pytest.mark.parametrize(
    ("base", "exponent"), [("int32", "int64"), ("int64", "int8"), ("int64", "uint64"), ("int32", "f")]
)
def test_powers_of_integers(base, exponent):
    x, powers = np.array([[-7], [-1], [1], [2], [3]], base), np.append(np.arange(-3, 70), -128).astype(exponent)
    assert_identical(*on_both_devices("Pow", x, powers))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32"])
@pytest.mark.parametrize("op_type", ["Div", "Mod"])
def test_a_division_through_floats_is_exact(op_type, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    drawn = np.random.default_rng(0).integers(low, high, 99) >> np.arange(99) % (8 * np.dtype(dtype).itemsize)
    numbers = np.concatenate([[low, low + 1, -1, 1, 3, high - 1, high], drawn]).astype(dtype)
    assert_identical(*on_both_devices(op_type, numbers[:, None], numbers[numbers != 0]))


def test_zero_to_a_negative_power_is_an_error():
    sample = Sample("Pow", [np.array([2, 0]), np.array([3, -1])])
    with pytest.raises(sx.Error, match="0 is raised to a negative power"):
        compiled(sample.model()).run(None, sample.feeds)


@pytest.mark.parametrize("bias", [2.0, 1.5])
def test_shrink_of_integers(bias):
    for x in (np.arange(-128, 128).astype("b"), np.array([-(2**62) - 1, -3, 0, 2, 2**62 + 1])):
        assert_identical(*on_both_devices("Shrink", x, bias=bias, lambd=1.5))


@pytest.mark.parametrize(
    ("layout", "storage"),
    [
        ({"bits": 3}, "B"),
        ({"bits": 4}, "I"),
        ({"radix": 3, "group_size": 5}, "I"),
        ({"radix": 251, "group_size": 7}, "B"),
        ({"radix": 5, "group_size": 27}, "I"),
    ],
)
def test_codes_are_packed_and_unpacked(layout, storage):
    codes = np.random.default_rng(0).integers(0, layout.get("radix") or 2 ** layout["bits"], (2, 59, 3), np.uint8)
    attributes = {"axis": 1, "opset": 29, **layout}
    (words,), expected = on_both_devices("Pack", codes, output_type=code_of(np.dtype(storage)), **attributes)
    assert_identical([words], expected)
    assert_identical(on_both_devices("Unpack", words, fixed(59), **attributes)[0], [codes])


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64", "float32", "float64"])
def test_a_scattered_mean_does_not_overflow(dtype):
    limits = np.iinfo(dtype) if "int" in dtype else np.finfo(dtype)
    random, choices = np.random.default_rng(0), np.array([limits.min, limits.max, limits.max, 0, 3], dtype)
    inputs = random.choice(choices, (9, 4)), random.integers(0, 9, (20, 4)), random.choice(choices, (20, 4))
    assert_identical(*on_both_devices("ScatterElements", *inputs, reduction="mean", opset=29))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_booleans_are_scattered_in_order(reduction):
    inputs = floats(3, 20) > 0, np.random.default_rng(0).integers(-20, 20, (3, 45)), floats(3, 45) > 0
    assert_identical(*on_both_devices("ScatterElements", *inputs, axis=1, reduction=reduction))
