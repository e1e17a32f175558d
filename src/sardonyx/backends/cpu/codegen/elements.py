"""The operations of the scalar language, on vectors of any width. No fast-math flags are set, so NaNs propagate."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from sardonyx.backends.cpu.codegen import transcendental
from sardonyx.backends.cpu.codegen.builder import BIT, DOUBLE, FLOAT, HALF, I8, I16, I32, I64, Code, IRValue, Type
from sardonyx.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, DType
from sardonyx.ir.narrow import BFLOAT16, BYTE_CODED, NARROW_FLOATS

#: The element types that kernels handle, with their LLVM type in memory. A narrow float is kept as its bits.
STORED: dict[DType, Type] = {
    np.dtype(bool): I8,
    FLOAT16: I16,
    BFLOAT16: I16,
    **dict.fromkeys(BYTE_CODED, I8),
    FLOAT32: FLOAT,
    FLOAT64: DOUBLE,
    **{np.dtype(f"{sign}int{bits}"): Type(f"i{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
}

_DIRECT: dict[str, Callable[..., IRValue]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "equal": IRValue.equals,
}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round_even": "nearbyint", "abs": "fabs"}
_C_NAMES = {"power": "pow", "remainder": "fmod"}


def register_type(dtype: DType) -> Type:
    """The LLVM type of an element in a register."""
    return BIT if dtype.kind == "b" else STORED[dtype]


def constant(code: Code, number: float, dtype: DType) -> IRValue:
    is_kept_as_bits = dtype in NARROW_FLOATS or dtype in BYTE_CODED
    bits = int(np.array(number, dtype).view(f"i{dtype.itemsize}")) if is_kept_as_bits else number
    return code.constant(bits, register_type(dtype))


def from_memory(value: IRValue, dtype: DType) -> IRValue:
    return value.differs(0) if dtype.kind == "b" else value


def to_memory(value: IRValue) -> IRValue:
    return value.convert("zext", I8) if value.type.element == "i1" else value


def apply(operation: str, dtype: DType, *operands: IRValue) -> IRValue:
    """`operation` on operands of type `dtype`. An integer divisor must not be zero."""
    code = operands[0].code
    if operation in _DIRECT:
        return _DIRECT[operation](*operands)
    if operation == "where":
        return code.select(*operands)
    if dtype.kind == "f":
        return _on_floats(code, operation, *code.matched(*operands))
    return _on_integers(code, operation, dtype.kind == "i", *operands)


def cast(value: IRValue, source: DType, to: DType) -> IRValue:
    if source == to:
        return value
    if source in NARROW_FLOATS:
        value = from_float16(value) if source == FLOAT16 else from_bfloat16(value)
        return value if to == FLOAT32 else cast(value, FLOAT32, to)
    if to == BFLOAT16:
        return _to_bfloat16(value, source)
    if to == FLOAT16:
        value = _rounded_to_odd(value) if source == FLOAT64 else cast(value, source, FLOAT32)
        return value.convert("fptrunc", HALF).convert("bitcast", I16)
    result = register_type(to)
    if to.kind == "b":
        return value.differs(0)
    if source.kind == "f" and to.kind == "f":
        return value.convert("fpext" if to.itemsize > source.itemsize else "fptrunc", result)
    if source.kind == "f":
        # Through a wider signed integer, so that a value out of range wraps as it does in NumPy.
        wide = I32 if to.itemsize < 4 or to == np.int32 else I64
        whole = value.convert("fptoui" if to == np.uint64 else "fptosi", wide)
        return value.code.emit(whole.type, f"freeze {whole}").convert("trunc", result)
    if to.kind == "f":
        return value.convert("sitofp" if source.kind == "i" else "uitofp", result)
    return value.convert("trunc" if result.bits < value.type.bits else "sext" if source.kind == "i" else "zext", result)


def from_float16(bits: IRValue) -> IRValue:
    return bits.convert("bitcast", HALF).convert("fpext", FLOAT)


def from_bfloat16(bits: IRValue) -> IRValue:
    return (bits.convert("zext", I32) << 16).convert("bitcast", FLOAT)


def _to_bfloat16(value: IRValue, source: DType) -> IRValue:
    """Rounds once, to nearest even. A type that float32 cannot hold is first rounded to odd."""
    code = value.code
    if source.kind in "iu" and source.itemsize == 8:
        is_exact = (value >= (0 if source.kind == "u" else -(2**53))) & (value <= 2**53)
        value = code.select(is_exact, value, (value | ((value & 0x7FF) + 0x7FF)) & ~0x7FF)
    if source.kind in "iu" and source.itemsize >= 4:
        value, source = cast(value, source, FLOAT64), FLOAT64
    value = _rounded_to_odd(value) if source == FLOAT64 else cast(value, source, FLOAT32)
    bits = value.convert("bitcast", I32)
    rounded = code.select(value.differs(value), bits | 0x400000, bits + ((bits >> 16) & 1) + 0x7FFF)
    return (rounded >> 16).convert("trunc", I16)


def is_not_finite(value: IRValue) -> IRValue:
    return (value - value).convert("bitcast", Type(f"i{value.type.bits}")).differs(0)


def _rounded_to_odd(value: IRValue) -> IRValue:
    """Narrows a double to a float by rounding to odd, so that a further rounding to 16 bits is correct."""
    code, nearest = value.code, value.convert("fptrunc", FLOAT)
    back = nearest.convert("fpext", DOUBLE)
    is_rounded_up = code.intrinsic("fabs", back) > code.intrinsic("fabs", value)
    truncated = nearest.convert("bitcast", I32) - is_rounded_up.convert("zext", I32)
    return (truncated | back.differs(value).convert("zext", I32)).convert("bitcast", FLOAT)


def _on_floats(code: Code, operation: str, *operands: IRValue) -> IRValue:
    left, right = operands[0], operands[-1]
    match operation:
        case "divide":
            return left / right
        case "less":
            return left < right
        case "at_most":
            return left <= right
        case "maximum" | "minimum":
            extreme = code.maximum if operation == "maximum" else code.minimum
            # Propagate a NaN in `right` by ORing with all ones, which is a NaN. If `right` is a constant, that folds
            # away and leaves one instruction.
            bits = Type(f"i{left.type.bits}")
            is_nan = code.binary("fcmp uno", right, right).convert("sext", bits)
            return (extreme(left, right).convert("bitcast", bits) | is_nan).convert("bitcast", left.type)
    if operation in _INTRINSICS:
        return code.intrinsic(_INTRINSICS[operation], left)
    if operation in (transcendental.INLINE if left.type.element == "float" else transcendental.INLINE_IN_DOUBLE):
        return transcendental.INLINE[operation](left)
    name = _C_NAMES.get(operation, operation) + ("f" if left.type.element == "float" else "")
    return transcendental.from_library(name, *operands)


def _on_integers(code: Code, operation: str, signed: bool, *operands: IRValue) -> IRValue:
    left, right = operands[0], operands[-1]
    sign = "s" if signed else "u"
    match operation:
        case "less" | "at_most":
            return code.binary(f"icmp {sign}{'lt' if operation == 'less' else 'le'}", left, right)
        case "maximum" | "minimum":
            return code.intrinsic(sign + operation[:3], left, right)
        case "shift_left" | "shift_right":
            last = left.type.bits - 1
            if signed and operation == "shift_right":
                return left >> code.intrinsic("umin", right, last)
            shifted = code.binary("shl" if operation == "shift_left" else "lshr", left, right)
            return code.select(code.binary("icmp ule", right, last), shifted, 0)
        case "power":
            return _integer_power(*code.matched(left, right))
        case "abs":
            return code.select(left < 0, -left, left) if signed else left
        case "divide" | "remainder":
            instruction = sign + operation[:3]
            if not signed:
                return code.binary(instruction, left, right)
            # The lowest integer divided by -1 would trap.
            negates = right.equals(-1)
            result = code.binary(instruction, left, code.select(negates, 1, right))
            return code.select(negates, -result, result)
    raise TypeError(f"{operation} is not defined for integers")


def divide_as_floats(operation: str, dtype: DType, dividend: IRValue, divisor: IRValue) -> IRValue:
    """A "divide" or a "remainder" of integers that fit in int32. Processors divide no vectors of integers.

    The float is so much wider that it never rounds a quotient up to the next integer.
    """
    code, real = dividend.code, FLOAT64 if dtype.itemsize == 4 else FLOAT32
    negates = divisor.equals(-1) if dtype.kind == "i" else code.constant(0, BIT)  # Its quotient may not fit.
    quotient = cast(cast(dividend, dtype, real) / cast(divisor, dtype, real), real, dtype)
    quotient = code.select(negates, -dividend, quotient)
    return quotient if operation == "divide" else dividend - quotient * divisor


def _integer_power(base: IRValue, exponent: IRValue) -> IRValue:
    """By repeated squaring, for as long as any lane's exponent has bits left."""
    code = base.code
    result, square, rest = map(code.variable, (code.constant(1, base.type), base, exponent))
    with code.repeat_while(lambda: code.any(rest.value.differs(0))):
        result.value = code.select((rest.value & 1).equals(0), result.value, result.value * square.value)
        square.value *= square.value
        rest.value = code.binary("lshr", rest.value, 1)
    return result.value
