"""The hash function behind scikit-learn's FeatureHasher."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from sardonyx.errors import ModelError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import INT32, STRING, Array
from sardonyx.ir.types import TensorType, Unknown
from sardonyx.ops.checks import check_inputs
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register
from sardonyx.ops.schemaless import Schemaless

_UINT32 = np.dtype(np.uint32)
_FEW_KEYS = 10


class _Bits(NamedTuple):
    """The operations on words that Python's integers, arrays and the values of a graph do not spell alike."""

    xor: Callable[[Any, Any], Any]
    shift_right: Callable[[Any, int], Any]
    #: Keeps the low 32 bits.
    wrap: Callable[[Any], Any]


_NUMBERS = _Bits(operator.xor, operator.rshift, lambda word: word & 0xFFFFFFFF)


@register
class MurmurHash3(Schemaless):
    """The 32-bit MurmurHash3 of each element: of a string's UTF-8, or of a number's little-endian bytes."""

    domain = "com.microsoft"
    input_names = ("X",)
    output_names = ("Y",)
    seed: int = 0
    #: Whether the result is uint32, and not int32.
    positive: int = 1

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype is not None and x.dtype != STRING and x.dtype.itemsize not in (4, 8):
            raise ModelError(f"it hashes strings and numbers of 32 or 64 bits, not {dtypes.onnx_name(x.dtype)}")
        return x.with_dtype(_UINT32 if self.positive == 1 else INT32)

    def reference(self, x: Array) -> Array:
        check_inputs(self, x)
        if x.dtype == STRING:
            hashes = _hash_strings([text.encode() for text in x.flat], self.seed)
        else:
            keys = np.ascontiguousarray(x, x.dtype.newbyteorder("<")).reshape(-1, 1)
            hashes = _hash(keys.view("<u4").T, x.itemsize, self.seed)
        return hashes.reshape(x.shape).astype(_UINT32 if self.positive == 1 else INT32)

    def decompose(self, b: Builder, x: Value) -> Value:
        if x.dtype == STRING:
            raise Unknown("its strings, which are Python objects")

        def shift_right(word: Value, count: int) -> Value:
            return b.BitShift(word, b.like(count, word), direction="RIGHT")

        def xor(word: Value, other: Value | int) -> Value:
            return b.BitwiseXor(word, other if isinstance(other, Value) else b.like(other, word))

        size = x.dtype.itemsize
        whole = b.BitCast(x, to=dtypes.to_code(np.dtype(f"u{size}")))
        words = [whole] if size == 4 else [b.cast(whole, _UINT32), b.cast(shift_right(whole, 32), _UINT32)]
        hashes = _hash(words, size, self.seed, _Bits(xor, shift_right, lambda word: word))
        return b.cast(hashes, self.infer(x.tensor).element)

    def gradient(self, b: Builder, back: Backward, x: Value) -> None:
        return None


def _hash_strings(keys: list[bytes], seed: int) -> Array:
    """Keys of one length are hashed together, unless they are so few that Python's integers are quicker."""
    by_length, hashes = defaultdict(list), np.empty(len(keys), _UINT32)
    for index, key in enumerate(keys):
        by_length[len(key)].append(index)
    for size, indices in by_length.items():
        padded = b"".join([keys[index] + bytes(-size % 4) for index in indices])
        words = np.frombuffer(padded, "<u4").reshape(len(indices), (size + 3) // 4)
        is_few = len(indices) < _FEW_KEYS
        hashes[indices] = [_hash(row, size, seed) for row in words.tolist()] if is_few else _hash(words.T, size, seed)
    return hashes


def _hash(words: Iterable[Any], size: int, seed: int, bits: _Bits = _NUMBERS) -> Any:
    """The hash of `size` bytes, given as 32-bit words. `bits` has the bitwise operations for the words' type."""
    state: Any = seed % 2**32
    for index, word in enumerate(words):
        state = bits.xor(bits.wrap(_rotate_left(bits.wrap(word * 0xCC9E2D51), 15, bits) * 0x1B873593), state)
        if index < size // 4:  # A last, partial word is not mixed further.
            state = bits.wrap(_rotate_left(state, 13, bits) * 5 + 0xE6546B64)
    state = bits.xor(state, size % 2**32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = bits.wrap(bits.xor(state, bits.shift_right(state, shift)) * factor)
    return state


def _rotate_left(word: Any, count: int, bits: _Bits) -> Any:
    return bits.wrap(word * 2**count) + bits.shift_right(word, 32 - count)
