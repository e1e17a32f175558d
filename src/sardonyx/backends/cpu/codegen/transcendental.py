"""exp, log, erf, tanh, sigmoid, sin and cos of float32 vectors, inline. NaN and infinities come out as in C.

The listed coefficients are minimax fits of the relative error. Each function is within 1e-6 of the true value,
relatively, with or without fused multiply-add. A subnormal result may be off by one more unit in its last place.

exp, expm1, tanh, sin and cos of float64 are inline too, and within 1e-15.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from sardonyx.backends.cpu.codegen.builder import DOUBLE, FLOAT, I32, I64, IRValue, Type

#: exp(r) for |r| <= ln(2) / 2, lowest power first.
_EXP = (1, 1, 0.50000001, 0.166665189, 0.0416662058, 0.00836888791, 0.00139504884)
#: r coth(r / 2) on the same range, in powers of r^2.
_R_COTH = (2, 0.166666248, -0.00276680917)
#: f(x) / x as a ratio of polynomials in x^2, and the point from which f is 1 in float32.
_ERF = (
    (1.12837915, 0.187899849, 0.0524799819, 0.00367401954, 0.000285676279, 2.10825771e-06),
    (1.0, 0.49985478, 0.113129841, 0.0147850723, 0.00114552147, 3.87317634e-05),
    3.9192,
)
_TANH = (
    (1.0, 0.13381027, 0.00349558968, 2.06091063e-05, 1.33546915e-08),
    (1.0, 0.467143426, 0.0258769882, 0.000328563729, 7.77657126e-07),
    9.0109,
)
#: ln(2) in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
#: pi / 2 in two parts, in float64, for arguments up to `_MAX_RADIANS`. The last term is the error of math.pi / 2.
_HALF_PI_HIGH, _MAX_RADIANS = round(math.pi * 2**31) / 2**32, 2**20
_HALF_PI = _HALF_PI_HIGH, math.pi / 2 - _HALF_PI_HIGH + 6.123233995736766e-17
#: The same in three parts, for a result in float64. The products of the first two with a quadrant's number are exact.
_WIDE_HALF_PI = 1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21
#: Adding this rounds a float, or a double, to an integer, which is then found in its lowest bits.
_ROUNDER, _WIDE_ROUNDER = 1.5 * 2**23, 1.5 * 2**52
#: The exponent bias of float32, and the argument below which exp rounds to 0.
_BIAS, _UNDERFLOW = 127, -103.98
_BELOW_ONE = 1 - 2**-24
#: The same for float64. The Taylor series of expm1(r) / r serves for |r| <= ln(2) / 2.
_WIDE_BIAS, _WIDE_UNDERFLOW = 1023, -745.14
_WIDE_LN2 = 0.6931471803691238, 1.9082149292705877e-10
_WIDE_EXPM1 = [1 / math.factorial(power) for power in range(1, 14)]


def exp(x: IRValue) -> IRValue:
    if x.type.element == "double":
        return _wide_exp(x)
    # Masked attention scores are this low. Avoid computing their underflow, which is slow on many processors.
    underflows = x < _UNDERFLOW
    exponent, rest = _reduced(x.code.minimum(x.code.select(underflows, 0, x), 89), 2 * _BIAS)
    # The power of two is applied in two halves, each a normal number, so overflow and underflow happen as they should.
    half = (exponent << 22) & -(1 << 23)
    first, second = (part.convert("bitcast", FLOAT) for part in (half, (exponent << 23) - half))
    return x.code.select(underflows, 0, _polynomial(rest, _EXP) * first * second)


def exp_of_negative(x: IRValue) -> IRValue:
    """For x <= 0, as in softmax. Nothing overflows, so one power of two is enough.

    It is made 2^32 too large, so that it is never subnormal, and the polynomial is scaled down to match.
    """
    underflows, step = x < _UNDERFLOW, 32
    exponent, rest = _reduced(x.code.select(underflows, 0, x), _BIAS + step)
    power = (exponent << 23).convert("bitcast", FLOAT)
    return x.code.select(underflows, 0, _polynomial(rest, [each / 2**step for each in _EXP]) * power)


def sigmoid(x: IRValue) -> IRValue:
    """1 / (1 + exp(-x)), for exp(r) = (c + r) / (c - r) with c = r coth(r / 2). One division serves both fractions.

    c is even, so it takes half the terms of exp. A result under 1e-38 is zero.
    """
    code = x.code
    exponent, rest = _reduced(code.minimum(code.maximum(-x, -80), 89), _BIAS)
    even, power = _horner(rest * rest, _R_COTH), (exponent << 23).convert("bitcast", FLOAT)
    return (even - rest) / code.intrinsic("fmuladd", even + rest, power, even - rest)


def _reduced(x: IRValue, bias: int) -> tuple[IRValue, IRValue]:
    """Range reduction, x = n ln(2) + r. Returns an integer whose lowest bits are n + bias, and r."""
    code = x.code
    shifted = code.intrinsic("fmuladd", x, 1 / math.log(2), _ROUNDER + bias)
    steps = shifted - (_ROUNDER + bias)
    rest = code.intrinsic("fmuladd", steps, -_LN2_LOW, code.intrinsic("fmuladd", steps, -_LN2_HIGH, x))
    return shifted.convert("bitcast", I32), rest


def expm1(x: IRValue) -> IRValue:
    if x.type.element == "double":
        return _wide_expm1(x)
    series = x * _polynomial(x, [1 / math.factorial(power) for power in range(1, 9)])
    return x.code.select(x.code.intrinsic("fabs", x) < 0.5, series, exp(x) - 1)


def log(x: IRValue) -> IRValue:
    code = x.code
    is_subnormal = x < 2.0**-126
    # x = 2^exponent * mantissa, with the mantissa between sqrt(1/2) and sqrt(2).
    root_half = 0x3F3504F3
    bits = code.select(is_subnormal, x * 2.0**24, x).convert("bitcast", I32) - root_half
    exponent = (bits >> 23).convert("sitofp", FLOAT)
    exponent = code.select(is_subnormal, exponent - 24, exponent)
    mantissa = ((bits & 0x7FFFFF) + root_half).convert("bitcast", FLOAT)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / power for power in range(1, 11, 2)])
    result = code.intrinsic("fmuladd", exponent, math.log(2), series)
    result = code.select(x < 0, math.nan, code.select(x.equals(0), -math.inf, result))
    return code.select(x < math.inf, result, x)


def log1p(x: IRValue) -> IRValue:
    total = x + 1
    lost = (x - (total - 1)) / total
    return x.code.intrinsic("copysign", log(total) + x.code.select(lost.equals(lost), lost, 0), x)


def erf(x: IRValue) -> IRValue:
    return _saturating_odd(x, *_ERF)


def tanh(x: IRValue) -> IRValue:
    return _wide_tanh(x) if x.type.element == "double" else _saturating_odd(x, *_TANH)


def sin(x: IRValue) -> IRValue:
    return _shifted_sine(x, 0, "sin")


def cos(x: IRValue) -> IRValue:
    return _shifted_sine(x, 1, "cos")


INLINE: dict[str, Callable[[IRValue], IRValue]] = {
    function.__name__: function for function in (exp, expm1, log, log1p, erf, tanh, sigmoid, sin, cos)
}
INLINE_IN_DOUBLE = frozenset(("exp", "expm1", "tanh", "sin", "cos"))


def _wide_exp(x: IRValue) -> IRValue:
    underflows = x < _WIDE_UNDERFLOW
    rest, first, second = _wide_reduced(x.code.select(underflows, 0, x))
    return x.code.select(underflows, 0, (rest + 1) * first * second)


def _wide_expm1(x: IRValue) -> IRValue:
    rest, first, second = _wide_reduced(x.code.maximum(x, -40))
    scale = first * second
    result = x.code.select(x > 40, (rest + 1) * first * second, x.code.intrinsic("fmuladd", rest, scale, scale - 1))
    return x.code.intrinsic("copysign", result, x)


def _wide_tanh(x: IRValue) -> IRValue:
    code = x.code
    shrunk = _wide_expm1(code.intrinsic("fabs", x) * -2)
    return code.intrinsic("copysign", shrunk / (shrunk + 2), x)


def _wide_reduced(x: IRValue) -> tuple[IRValue, IRValue, IRValue]:
    """For x = n ln(2) + r, not below the underflow: expm1(r), and two normal numbers whose product is 2^n."""
    code, rest = x.code, x.code.minimum(x, 710)
    shifted = code.intrinsic("fmuladd", rest, 1 / math.log(2), _WIDE_ROUNDER + 2 * _WIDE_BIAS)
    for part in _WIDE_LN2:
        rest = code.intrinsic("fmuladd", shifted - (_WIDE_ROUNDER + 2 * _WIDE_BIAS), -part, rest)
    exponent = shifted.convert("bitcast", I64)
    half = (exponent << 51) & -(1 << 52)
    first, second = (part.convert("bitcast", DOUBLE) for part in (half, (exponent << 52) - half))
    return code.intrinsic("fmuladd", rest * rest, _polynomial(rest, _WIDE_EXPM1[1:]), rest), first, second


def _shifted_sine(x: IRValue, quarters: int, library: str) -> IRValue:
    """sin(x + quarters * pi / 2). The range is reduced in float64, and `library` takes very large arguments."""
    code, wide, is_wide, bits = x.code, x.convert("fpext", DOUBLE), x.type.element == "double", x.type.bits
    shifted = code.intrinsic("fmuladd", wide, 2 / math.pi, _WIDE_ROUNDER)
    for part in _WIDE_HALF_PI if is_wide else _HALF_PI:
        wide = code.intrinsic("fmuladd", shifted - _WIDE_ROUNDER, -part, wide)
    rest, integer, terms = wide.convert("fptrunc", x.type), Type(f"i{bits}"), range(9 if is_wide else 5)
    quadrant = shifted.convert("bitcast", I64).convert("trunc", integer) + quarters
    cosine, sine = (
        _polynomial(rest * rest, [(-1) ** term / math.factorial(2 * term + odd) for term in terms]) for odd in (0, 1)
    )
    magnitude = code.select((quadrant & 1).equals(0), sine * rest, cosine).convert("bitcast", integer)
    result = code.variable((magnitude ^ (quadrant & 2) << bits - 2).convert("bitcast", x.type))
    is_far = code.intrinsic("fabs", x) > _MAX_RADIANS
    with code.when(code.any(is_far)):
        result.value = code.select(is_far, from_library(library if is_wide else f"{library}f", x), result.value)
    return result.value


def from_library(name: str, *operands: IRValue) -> IRValue:
    """A function of the C library, lane by lane."""
    code, vector = operands[0].code, operands[0].type
    lanes = ([operand.lane(lane) for operand in operands] for lane in range(vector.lanes))
    return code.vector([code.call(name, vector.times(1), *lane) for lane in lanes])


def _saturating_odd(x: IRValue, numerator: Sequence[float], denominator: Sequence[float], limit: float) -> IRValue:
    """Exactly 1 beyond `limit` and nowhere before it, so that GELU's `1 + erf(x)` is zero just where it should be."""
    code, square = x.code, x * x
    ratio = code.intrinsic("fabs", x) * _horner(square, numerator) / _horner(square, denominator)
    return code.intrinsic("copysign", code.select(square > limit * limit, 1, code.minimum(ratio, _BELOW_ONE)), x)


def _horner(x: IRValue, coefficients: Sequence[float]) -> IRValue:
    total = x.code.constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = x.code.intrinsic("fmuladd", total, x, coefficient)
    return total


def _polynomial(x: IRValue, coefficients: Sequence[float]) -> IRValue:
    """Horner's rule on pairs of terms, which halves the chain of dependent instructions."""
    code, square = x.code, x * x
    *lower, total = (
        code.intrinsic("fmuladd", x, pair[1], pair[0]) if len(pair) == 2 else code.constant(pair[0], x.type)
        for pair in (coefficients[start : start + 2] for start in range(0, len(coefficients), 2))
    )
    for pair in reversed(lower):
        total = code.intrinsic("fmuladd", total, square, pair)
    return total
