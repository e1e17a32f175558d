"""The vector arithmetic of quantized models."""

from __future__ import annotations

from sardonyx.backends.cpu.codegen.builder import FLOAT, I8, I16, I32, IRValue, Type

#: A float32 of this size has no fraction bits. Adding it rounds to the nearest even integer, which the low bits hold.
_ROUNDER = 1.5 * 2**23


def quantize(value: IRValue, zero: IRValue, *, signed: bool) -> IRValue:
    """round(value) + zero, saturated to a byte. A NaN gives the lowest."""
    code = value.code
    low = (-128 if signed else 0) - zero.convert("sitofp" if signed else "uitofp", FLOAT)
    clamped = code.minimum(code.select(value > low, value, low), low + 255)
    return (clamped + _ROUNDER).convert("bitcast", I32).convert("trunc", I8) + zero


def narrow_multiply(a: IRValue, b: IRValue) -> IRValue:
    """a * b in int32, where a is in 0..32767 and b fits in int16. x86 does that much faster than a full product."""
    a, b = a.code.matched(a, b)
    lanes, target = a.type.lanes, a.code.target
    if not target.has_integer_dot_products or lanes < 8 or lanes.bit_count() > 1:
        return a * b
    if lanes <= target.lanes:
        return pmaddwd(a, b)  # The upper halves of a are 0.
    halves = range(lanes // 2), range(lanes // 2, lanes)
    low, high = (narrow_multiply(a.shuffle(half), b.shuffle(half)) for half in halves)
    return low.shuffle(range(lanes), high)


def pmaddwd(a: IRValue, b: IRValue) -> IRValue:
    """x86's sum of each two adjacent products of int16, as int32."""
    lanes = a.type.lanes * a.type.bits // 32
    name = "avx2.pmadd.wd" if lanes == 8 else "avx512.pmaddw.d.512"
    return a.code.call(f"llvm.x86.{name}", I32.times(lanes), reinterpreted(a, I16), reinterpreted(b, I16))


def reinterpreted(vector: IRValue, element: Type) -> IRValue:
    """The same bits, as a vector of other elements."""
    other = element.times(vector.type.lanes * vector.type.bits // element.bits)
    return vector if other == vector.type else vector.code.emit(other, f"bitcast {vector} to {other}")
