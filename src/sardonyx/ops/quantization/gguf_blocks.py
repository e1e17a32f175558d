"""Decoders for GGUF's block formats. Each takes rows of bytes, one block a row, and gives rows of float32."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from sardonyx.ir.dtypes import FLOAT32, Array

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], FLOAT32)
_TWICE_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], FLOAT32)


class Format(NamedTuple):
    elements: int
    #: The sizes in bytes of a block's fields, which are the decoder's arguments.
    layout: tuple[int, ...]
    decoder: Callable[..., Any]

    def decode(self, blocks: Array) -> Array:
        return np.asarray(self.decoder(*np.split(blocks, np.cumsum(self.layout[:-1]), axis=1)))


FORMATS: dict[str, Format] = {}


def _format(elements: int, *layout: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def enter(decoder: Callable[..., Any]) -> Callable[..., Any]:
        FORMATS[f"gguf:{decoder.__name__}"] = Format(elements, layout, decoder)
        return decoder

    return enter


def _as(raw: Array, dtype: Any) -> Array:
    return np.asarray(np.ascontiguousarray(raw).view(dtype))


def _half(raw: Array) -> Array:
    return _as(raw, "<f2").astype(FLOAT32)


def _fields(words: Array, bits: int, run: int = 1, count: int | None = None) -> Array:
    """The bit fields of `words`: the lowest field of each of `run` words, then their next fields, and so on."""
    shifts = (bits * np.arange(count or 8 * words.itemsize // bits)).astype(words.dtype)
    split = words.reshape(len(words), -1, 1, run) >> shifts[:, None]
    return np.asarray(split & (2**bits - 1)).reshape(len(words), -1).astype(np.int16)


def _scaled(codes: Array, scales: Array, offsets: Array | None = None) -> Array:
    """`codes * scales + offsets`, where each scale applies to an equally long group of codes."""
    values = codes.reshape(*scales.shape, -1).astype(FLOAT32) * scales.astype(FLOAT32)[..., None]
    return np.asarray(values if offsets is None else values + offsets[..., None]).reshape(len(codes), -1)


@cache
def _codebook(name: str) -> Array:
    book = json.loads(resources.files(__package__).joinpath("codebooks.json").read_text())[name]
    digits = [list(map(int, entry)) for entry in " ".join(book["entries"]).split()]
    return np.asarray(np.array(book["levels"], FLOAT32)[digits])


def _entries(name: str, indices: Array, negative: Array | None = None) -> Array:
    values = _codebook(name)[indices].reshape(len(indices), -1)
    return values if negative is None else np.where(negative, -values, values)


def _even_signs(sevens: Array) -> Array:
    """Eight sign bits from each seven: the last makes the number of minus signs even."""
    return _fields((sevens | (np.bitwise_count(sevens) & 1) << 7).astype(np.uint8), 1)


def _six_bit_scaled(codes: Array, scale: Array, floor: Array, packed: Array) -> Array:
    """Twelve bytes hold eight scales and eight minima, of six bits each."""
    scales, minima, rest = np.split(packed, 3, axis=1)
    scales = np.hstack([scales & 63, rest & 15 | scales >> 6 << 4])
    minima = np.hstack([minima & 63, rest >> 4 | minima >> 6 << 4])
    return _scaled(codes, _half(scale) * scales, -_half(floor) * minima)


def _trits(raw: Array, count: int) -> Array:
    """A byte is a fraction of 256 whose first `count` ternary digits are the codes."""
    shifted = raw[:, None, :] * (3 ** np.arange(count)).astype(np.uint8)[:, None]
    return (shifted.astype(np.int16) * 3 >> 8).reshape(len(raw), -1)


@_format(128, 2, 16)
def q1_0(scale: Array, codes: Array) -> Array:
    return _scaled(2 * _fields(codes, 1) - 1, _half(scale))


@_format(64, 2, 16)
def q2_0(scale: Array, codes: Array) -> Array:
    return _scaled(_fields(codes, 2) - 1, _half(scale))


@_format(32, 2, 16)
def q4_0(scale: Array, codes: Array) -> Array:
    return _scaled(_fields(codes, 4, 16) - 8, _half(scale))


@_format(32, 2, 2, 16)
def q4_1(scale: Array, offset: Array, codes: Array) -> Array:
    return _scaled(_fields(codes, 4, 16), _half(scale), _half(offset))


@_format(32, 2, 4, 16)
def q5_0(scale: Array, high: Array, low: Array) -> Array:
    return _scaled(_fields(low, 4, 16) + 16 * _fields(high, 1) - 16, _half(scale))


@_format(32, 2, 2, 4, 16)
def q5_1(scale: Array, offset: Array, high: Array, low: Array) -> Array:
    return _scaled(_fields(low, 4, 16) + 16 * _fields(high, 1), _half(scale), _half(offset))


@_format(32, 2, 32)
def q8_0(scale: Array, codes: Array) -> Array:
    return _scaled(_as(codes, np.int8), _half(scale))


@_format(32, 2, 2, 32)
def q8_1(scale: Array, _sum: Array, codes: Array) -> Array:
    return _scaled(_as(codes, np.int8), _half(scale))


@_format(256, 16, 64, 2, 2)
def q2_k(scales: Array, codes: Array, scale: Array, floor: Array) -> Array:
    return _scaled(_fields(codes, 2, 32), _half(scale) * (scales & 15), -_half(floor) * (scales >> 4))


@_format(256, 32, 64, 8, 4, 2)
def q3_k(high: Array, low: Array, scales_low: Array, scales_high: Array, scale: Array) -> Array:
    scales = _fields(scales_low, 4, 8) + 16 * _fields(scales_high, 2, 4) - 32
    return _scaled(_fields(low, 2, 32) + 4 * _fields(high, 1, 32) - 4, _half(scale) * scales)


@_format(256, 2, 2, 12, 128)
def q4_k(scale: Array, floor: Array, scales: Array, codes: Array) -> Array:
    return _six_bit_scaled(_fields(codes, 4, 32), scale, floor, scales)


@_format(256, 2, 2, 12, 32, 128)
def q5_k(scale: Array, floor: Array, scales: Array, high: Array, low: Array) -> Array:
    return _six_bit_scaled(_fields(low, 4, 32) + 16 * _fields(high, 1, 32), scale, floor, scales)


@_format(256, 128, 64, 16, 2)
def q6_k(low: Array, high: Array, scales: Array, scale: Array) -> Array:
    return _scaled(_fields(low, 4, 64) + 16 * _fields(high, 2, 32) - 32, _half(scale) * _as(scales, np.int8))


@_format(256, 4, 256, 32)
def q8_k(scale: Array, codes: Array, _sums: Array) -> Array:
    return _scaled(_as(codes, np.int8), _as(scale, "<f4"))


@_format(256, 32, 16, 4, 2)
def tq1_0(first: Array, second: Array, last: Array, scale: Array) -> Array:
    return _scaled(np.hstack([_trits(first, 5), _trits(second, 5), _trits(last, 4)]) - 1, _half(scale))


@_format(256, 64, 2)
def tq2_0(codes: Array, scale: Array) -> Array:
    return _scaled(_fields(codes, 2, 32) - 1, _half(scale))


@_format(32, 1, 16)
def mxfp4(exponent: Array, codes: Array) -> Array:
    return _scaled(_TWICE_FLOAT4[_fields(codes, 4, 16)], 2.0 ** (exponent - 128.0))


@_format(64, 4, 32)
def nvfp4(scales: Array, codes: Array) -> Array:
    # Scales are float8 without a sign. The code of NaN means 0, or with the unused top bit set, 480.
    sizes = np.nan_to_num(_as(scales & 127, ml_dtypes.float8_e4m3fn).astype(FLOAT32), nan=480)
    return _scaled(_TWICE_FLOAT4[_fields(codes, 4, 8)], np.where(scales == 127, 0, sizes / 2))


@_format(32, 2, 16)
def iq4_nl(scale: Array, codes: Array) -> Array:
    return _scaled(_NONLINEAR[_fields(codes, 4, 16)], _half(scale))


@_format(256, 2, 2, 4, 128)
def iq4_xs(scale: Array, scales_high: Array, scales_low: Array, codes: Array) -> Array:
    scales = _fields(scales_low, 4) + 16 * _fields(scales_high, 2) - 32
    return _scaled(_NONLINEAR[_fields(codes, 4, 16)], _half(scale) * scales)


@_format(256, 2, 64)
def iq2_xxs(scale: Array, pairs: Array) -> Array:
    words = _as(pairs, "<u4")
    indices, extras = words[:, 0::2], words[:, 1::2]
    values = _entries("iq2_xxs", _fields(indices, 8), _even_signs(_fields(extras, 7)))
    return _scaled(values, _half(scale) * (0.5 + (extras >> 28)) / 4)


@_format(256, 2, 64, 8)
def iq2_xs(scale: Array, codes: Array, scales: Array) -> Array:
    words = _as(codes, "<u2")
    values = _entries("iq2_xs", words & 511, _even_signs(words >> 9))
    return _scaled(values, _half(scale) * (0.5 + _fields(scales, 4)) / 4)


@_format(256, 2, 32, 32, 8, 8)
def iq2_s(scale: Array, low: Array, signs: Array, high: Array, scales: Array) -> Array:
    values = _entries("iq2_s", low + 256 * _fields(high, 2), _fields(signs, 1))
    return _scaled(values, _half(scale) * (0.5 + _fields(scales, 4)) / 4)


@_format(256, 2, 64, 32)
def iq3_xxs(scale: Array, indices: Array, rest: Array) -> Array:
    extras = _as(rest, "<u4")
    values = _entries("iq3_xxs", indices, _even_signs(_fields(extras, 7)))
    return _scaled(values, _half(scale) * (0.5 + (extras >> 28)) / 2)


@_format(256, 2, 64, 8, 32, 4)
def iq3_s(scale: Array, low: Array, high: Array, signs: Array, scales: Array) -> Array:
    values = _entries("iq3_s", low + 256 * _fields(high, 1), _fields(signs, 1))
    return _scaled(values, _half(scale) * (1 + 2 * _fields(scales, 4)))


@_format(256, 2, 32, 16)
def iq1_s(scale: Array, low: Array, rest: Array) -> Array:
    words = _as(rest, "<u2")
    shifts = np.where(words >> 15, -0.125, 0.125).repeat(32, axis=1)
    values = _entries("iq1_s", low + 256 * _fields(words, 3, count=4)) + shifts
    return _scaled(values, _half(scale) * (1 + 2 * (words >> 12 & 7)))


@_format(256, 32, 16, 8)
def iq1_m(low: Array, high: Array, scales: Array) -> Array:
    words, nibbles = _as(scales, "<u2"), _fields(high, 4)
    # The block's own scale is spread over the top four bits of the four words.
    scale = (words >> 12 << np.arange(0, 16, 4)).sum(axis=1, keepdims=True).astype("<u2")
    values = _entries("iq1_s", low + 256 * (nibbles & 7)) + np.where(nibbles & 8, -0.125, 0.125).repeat(8, axis=1)
    return _scaled(values, _half(scale) * (1 + 2 * _fields(words, 3, count=4)))
