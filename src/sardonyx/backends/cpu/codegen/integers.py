"""The vector arithmetic of quantized models."""

from __future__ import annotations

from sardonyx.backends.cpu.codegen.builder import I8, I16, I32, I64, IRValue, Type

#: x86's byte shuffles, by the number of lanes. Each 16 lanes pick from their own 16 bytes.
_PSHUFB = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}


def look_up(table: IRValue, indices: IRValue) -> IRValue:
    """The bytes at `indices`, which are uint8, in the 256 that start at the address `table`."""
    code, lanes = table.code, indices.type.lanes
    if not code.target.has_integer_dot_products or lanes == 1:
        return code.vector([code.load(table + indices.lane(lane).convert("zext", I64), I8) for lane in range(lanes)])
    if code.target.has("avx512vbmi") and lanes <= 64:
        return _permute_bytes(table, indices.shuffle([lane % lanes for lane in range(64)])).shuffle(range(lanes))
    width = min(each for each in _PSHUFB if each >= lanes)
    indices = indices.shuffle([lane % lanes for lane in range(width)])
    # The low four bits pick from each row of 16 bytes. Each of the other bits then halves the candidates.
    rows = (code.load(table + start, I8.times(16)).shuffle([*range(16)] * (width // 16)) for start in range(0, 256, 16))
    candidates = [code.call(f"llvm.x86.{_PSHUFB[width]}", indices.type, row, indices & 15) for row in rows]
    for bit in range(4, 8):
        is_set = (indices << (7 - bit)) < 0
        candidates = [
            code.select(is_set, odd, even) for even, odd in zip(candidates[::2], candidates[1::2], strict=True)
        ]
    return candidates[0].shuffle(range(lanes))


def _permute_bytes(table: IRValue, indices: IRValue) -> IRValue:
    """AVX-512 VBMI picks from two vectors by the low seven bits of each index."""
    code = table.code
    parts = [code.load(table + start, indices.type) for start in range(0, 256, 64)]
    low, high = (
        code.call("llvm.x86.avx512.vpermi2var.qi.512", indices.type, first, indices, second)
        for first, second in (parts[:2], parts[2:])
    )
    return code.select(indices < 0, high, low)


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


def pmaddubsw(unsigned: IRValue, signed: IRValue) -> IRValue:
    """x86's sum of each two adjacent products of bytes, as int16 with saturation."""
    unsigned, signed = reinterpreted(unsigned, I8), reinterpreted(signed, I8)
    name = "avx2.pmadd.ub.sw" if signed.type.lanes == 32 else "avx512.pmaddubs.w.512"
    return signed.code.call(f"llvm.x86.{name}", I16.times(signed.type.lanes // 2), unsigned, signed)


def vpdpbusd(sums: IRValue, unsigned: IRValue, signed: IRValue) -> IRValue:
    """VNNI: adds four adjacent products of bytes to each int32."""
    name = f"llvm.x86.avx512.vpdpbusd.{sums.type.lanes * 32}"
    return sums.code.call(name, sums.type, sums, reinterpreted(unsigned, I8), reinterpreted(signed, I8))


def arm_dot(instruction: str, sums: IRValue, a: IRValue, b: IRValue) -> IRValue:
    """As `vpdpbusd`, with ARM's "usdot", or with "sdot", for which `a` is signed too."""
    name = f"llvm.aarch64.neon.{instruction}.v4i32.v16i8"
    return sums.code.call(name, sums.type, sums, reinterpreted(a, I8), reinterpreted(b, I8))


def reinterpreted(vector: IRValue, element: Type) -> IRValue:
    """The same bits, as a vector of other elements."""
    other = element.times(vector.type.lanes * vector.type.bits // element.bits)
    return vector if other == vector.type else vector.code.emit(other, f"bitcast {vector} to {other}")
