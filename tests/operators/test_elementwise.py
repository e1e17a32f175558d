"""Corner cases of element-wise operators: extreme values, exact rounding, kinks, symbolic values and errors."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import sardonyx as sx
from sardonyx.backends.cpu.target import host_target
from sardonyx.ir import algebra, dims, dtypes
from sardonyx.ir.types import TensorType
from sardonyx.ops.elementwise.error_function import erf
from sardonyx.ops.elementwise.family import Unary
from sardonyx.ops.registry import Registry, built_ins
from sardonyx.transforms.inference import Inference, TypedBuilder
from tests.operators.sample import Sample, fixed
from tests.support.matching import assert_same

SIZES = [0, 1e-20, 1e-4, 0.5, 1, 1.0001, 3, 17, 50, 89, 200, 1e20, 3e38, np.inf, np.nan]
EXTREMES = np.float32([SIZES, np.negative(SIZES)]).ravel()
UNARY = sorted(name for (domain, name), each in built_ins().items() if not domain and issubclass(each, Unary))


def run(op_type, *inputs, device="reference", **attributes):
    sample = Sample(op_type, list(inputs), attributes, opset=attributes.pop("opset", 29))
    return sx.Evaluator(sample.model(), device).run(None, sample.feeds)[0]


@pytest.mark.parametrize("op_type", [*UNARY, "Sign", "Round"])
def test_float32_follows_float64_at_extremes(op_type, device):
    with np.errstate(over="ignore"):
        expected = run(op_type, EXTREMES.astype(np.float64)).astype(np.float32)
    assert_same(run(op_type, EXTREMES, device=device), expected, 1e-5, 1e-6 if op_type == "Gelu" else 1e-30)


@pytest.mark.parametrize("op_type", ["Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Mish"])
def test_composed_formulas_keep_float64_precision(op_type):
    x = np.linspace(-3, 3, 601)
    assert_same(run(op_type, x, device="cpu"), run(op_type, x), 1e-14, 0)


@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 3e-7), (np.float64, 5e-16)])
def test_erf_keeps_its_error_bound(dtype, bound):
    x = np.concatenate([np.linspace(-7, 7, 70001), np.geomspace(1e-30, 1, 1001), [np.inf, np.nan]]).astype(dtype)
    np.testing.assert_allclose(erf(x), [math.erf(each) for each in x], rtol=bound)


@pytest.mark.parametrize("power", [0, 1, 2, 3, 8, -1, -3, 0.5, -0.5])
def test_constant_exponents_mean_what_pow_does(power, device):
    with np.errstate(all="ignore"):
        expected = np.float32([each**power for each in EXTREMES.astype(np.longdouble)])
    assert_same(run("Pow", EXTREMES, fixed(power, np.float32), device=device), expected, 1e-6, 1e-37)


def test_large_integers_stay_exact(device):
    lowest = np.iinfo(np.int64).min
    assert run("Pow", np.array([3, -3]), np.array(39), device=device).tolist() == [3**39, -(3**39)]
    assert run("Div", np.array([lowest, lowest]), np.array([-1, 3]), device=device).tolist() == [lowest, -(2**63 // 3)]
    assert run("Pow", np.float32([-1]), np.array(2**24 + 1), device=device) == -1


def test_floored_remainders_follow_python(device):
    left, right = np.float32([[0], [-0.0], [6], [-7.5]]), np.float32([3, -3, np.inf, -np.inf])
    expected = np.float32([[float(x) % float(y) for y in right] for x in left[:, 0]])
    assert run("Mod", left, right, device=device).tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "float6_e3m2fn", "float4_e2m1fn"])
def test_casts_round_once_to_nearest_even(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    codes = np.arange(2 ** (ml_dtypes.finfo(dtype).bits - 1), dtype=f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        values = codes.view(dtype).astype(np.float64)
    values = values[np.isfinite(values)]
    ties, below = (values[:-1] + values[1:]) / 2, codes[: len(values) - 1]
    result = run("Cast", np.array([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)]), to=dtypes.to_code(dtype))
    np.testing.assert_array_equal(result.view(codes.dtype), [below, below + below % 2, below + 1])


def truncated(number, dtype):
    """What the manual promises, in Python's exact integers."""
    limits = np.iinfo(dtype)
    lowest = -(2**31) if limits.max < 2**31 else -(2**63)
    is_held = math.isfinite(number) and lowest <= int(number) < (3 * 2**63 if dtype == "uint64" else -lowest)
    return ((int(number) if is_held else lowest) - limits.min) % 2**limits.bits + limits.min


@pytest.mark.parametrize("source", ["float16", "float32", "float64"])
@pytest.mark.parametrize("target", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)])
def test_any_float_casts_to_one_integer(source, target, device):
    edges = [2.0**bits * factor for bits in (7, 8, 16, 31, 32, 63, 64) for factor in (1 - 2**-24, 1, 1.25, 1.5)]
    with np.errstate(over="ignore"):
        x = np.outer([1, -1], [0, 0.9, 1.5, 300.7, *edges, 2**31 + 0.5, 1e30, np.inf, np.nan]).ravel().astype(source)
    expected = [truncated(number, target) for number in x.tolist()]
    to = dtypes.to_code(np.dtype(target))
    assert run("Cast", x, to=to, device=device).tolist() == expected
    # Alone, a value takes other instructions, and no neighbour sends it down the careful path.
    evaluator = sx.Evaluator(Sample("Cast", [x[:1].reshape(())], {"to": to}).model(), device)
    assert [evaluator.run(None, {"x0": number})[0].item() for number in x] == expected


@pytest.mark.parametrize("source", ["float16", "float32", "float64"])
@pytest.mark.parametrize("target", ["int2", "uint2", "int4", "uint4"])
def test_floats_cast_to_the_narrowest_integers_as_in_ml_dtypes(source, target, device):
    dtype = np.dtype(getattr(ml_dtypes, target))
    x = np.array([*np.arange(-40, 40, 0.75), np.inf, -np.inf, np.nan], source)
    with np.errstate(invalid="ignore"):
        expected = x.astype(dtype)
    assert run("Cast", x, to=dtypes.to_code(dtype), device=device).tolist() == expected.tolist()


def test_operators_with_integer_results_truncate_as_cast_does(device):
    three = np.uint64([[3]])
    assert run("Gemm", three, three, alpha=-0.5, device=device).item() == 2**64 - 4
    assert run("Pow", np.int32([2, -8]), np.float32([40, 0.5]), device=device).tolist() == [-(2**31)] * 2


def test_the_root_of_negative_zero_is_positive(device):
    assert not np.signbit(run("Pow", np.float32([-0.0]), fixed(0.5, np.float32), device=device))


@pytest.mark.filterwarnings("error")
@pytest.mark.skipif(not host_target().is_x86, reason="the standard leaves the sign open, and ARM's maximum drops it")
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_relu_keeps_a_negative_zero(dtype, device):
    sample = Sample("Relu", [np.full(37, -0.0, dtype)])
    assert np.signbit(sx.Evaluator(sample.model(), device).run(None, sample.feeds)[0]).all()


def test_a_default_bound_beyond_float16_is_no_bound(device):
    assert run("Clip", np.float16([1, np.inf]), opset=6, min=2.0, device=device).tolist() == [2, np.inf]


def test_int64_rounds_once_to_bfloat16():
    tie = 2**60 + 2**52
    result = run("Cast", np.array([tie, tie + 1, -tie - 1]), to=TensorProto.BFLOAT16)
    assert result.astype(np.float64).tolist() == [2**60, 2**60 + 2**53, -(2**60) - 2**53]


@pytest.mark.parametrize(("mode", "expected"), [("up", [2, 2, 4]), ("down", [1, 1, 4]), ("nearest", [1, 2, 4])])
def test_powers_of_two_round_by_mode(mode, expected):
    result = run("Cast", np.float32([1.25, 1.5, 4, 0, np.inf]), to=TensorProto.FLOAT8E8M0, round_mode=mode)
    assert result.astype(np.float64).tolist() == [*expected, 2.0**-127, 2.0**127]


@pytest.mark.parametrize(("opset", "expected"), [(23, np.nan), (24, 240)])
def test_infinity_saturates_to_fnuz_only_since_opset_24(opset, expected):
    result = run("Cast", np.float32([np.inf]), to=TensorProto.FLOAT8E4M3FNUZ, opset=opset)
    np.testing.assert_equal(result.astype(np.float32), [expected])


@pytest.mark.torch
@pytest.mark.parametrize(
    ("op_type", "others", "function"),
    [
        ("Relu", [], lambda torch, x: x.relu()),
        ("Abs", [], lambda torch, x: x.abs()),
        ("LeakyRelu", [], lambda torch, x: torch.nn.functional.leaky_relu(x)),
        ("Selu", [], lambda torch, x: torch.selu(x)),
        ("HardSwish", [], lambda torch, x: torch.nn.functional.hardswish(x)),
        ("Clip", [-3, 1], lambda torch, x: x.clamp(-3, 1)),
        ("Max", [1], lambda torch, x: x.maximum(torch.tensor(1.0))),
        ("Pow", [0], lambda torch, x: x**0),
    ],
)
def test_gradients_at_kinks_are_pytorchs(op_type, others, function):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    x = torch.tensor([-3.0, 0, 1, 3], requires_grad=True)
    function(torch, x).sum().backward()
    sample = Sample(op_type, [x.detach().numpy(), *(fixed(each, np.float32) for each in others)])
    (result,) = sx.Evaluator(sx.grad(sample.model(), "y0", ["x0"]), "reference").run(["x0_grad"], sample.feeds)
    assert_same(result, x.grad.numpy())


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [*((name, {}) for name in ("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")), ("Mod", {"fmod": 1})],
)
def test_symbolic_arithmetic_matches_runs(op_type, attributes):
    n = dims.symbol("n")
    left, right = [[n], [n - 5], [-n], [-7]], [2, -3, n + 1]
    b = TypedBuilder(Inference(Registry()))
    result = b.op(op_type, *(b.declare(TensorType.holding(side)) for side in (left, right)), **attributes).tensor
    for size in range(9):
        at_size = np.vectorize(lambda dim, size=size: algebra.evaluate(dim, {"n": size}))
        expected = run(op_type, at_size(np.array(left, object)), at_size(np.array(right, object)), **attributes)
        np.testing.assert_array_equal(at_size(result.value), expected)


def test_symbolic_comparisons_decide_only_what_is_certain():
    n = dims.symbol("n")
    b = TypedBuilder(Inference(Registry()))
    shape = b.declare(TensorType.holding([n, -1, 4]))
    assert b.Cast(b.Where(b.Equal(shape, -1), 1, shape), to=TensorProto.INT32).tensor.elements() == (n, 1, 4)
    assert (shape >= 0).constant.tolist() == [True, False, True]
    assert (shape > 0).tensor.value is None
    assert b.Cast(shape, to=TensorProto.INT8).tensor.value is None


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Div", [np.array([1, 2]), np.array([1, 0])], {}, "zero"),
        ("Mod", [np.array([1, 2]), np.array(0)], {}, "zero"),
        ("Pow", [np.array([0]), np.array([-1])], {}, "negative power"),
        ("Add", [np.ones(2), np.ones(3)], {}, "2.*3"),
        ("Clip", [np.ones(2), np.ones(2)], {}, "bound must have one element"),
        ("PRelu", [np.ones(1), np.ones(3)], {}, "must broadcast to"),
        ("SwiGLU", [np.ones(1), np.ones(3)], {}, "1 and 3"),
        ("Gelu", [np.ones(1)], {"approximate": "fast"}, "'fast'"),
        ("Cast", [np.array(["ten"], object)], {"to": TensorProto.FLOAT}, "'ten'"),
        ("BitCast", [np.ones(2)], {"to": TensorProto.INT32}, "64 bits"),
    ],
)
def test_bad_input_is_named(op_type, inputs, attributes, message, device):
    with pytest.raises(sx.Error, match=message):
        run(op_type, *inputs, device=device, **attributes)
