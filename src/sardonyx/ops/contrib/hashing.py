"""The hash function behind scikit-learn's FeatureHasher."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from sardonyx.errors import ModelError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import INT32, STRING, Array
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_inputs
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register
from sardonyx.ops.schemaless import Schemaless

_UINT32 = np.dtype(np.uint32)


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
            keys = np.ascontiguousarray(x, x.dtype.newbyteorder("<")).reshape(-1, 1).view(np.uint8)
            hashes = _hash_rows(keys, self.seed)
        return hashes.reshape(x.shape).astype(_UINT32 if self.positive == 1 else INT32)

    def gradient(self, b: Builder, back: Backward, x: Value) -> None:
        return None


def _hash_strings(keys: list[bytes], seed: int) -> Array:
    """Keys of one length are hashed together."""
    by_length, hashes = defaultdict(list), np.empty(len(keys), _UINT32)
    for index, key in enumerate(keys):
        by_length[len(key)].append(index)
    for size, indices in by_length.items():
        rows = np.frombuffer(b"".join(keys[index] for index in indices), np.uint8)
        hashes[indices] = _hash_rows(rows.reshape(len(indices), size), seed)
    return hashes


def _hash_rows(keys: Array, seed: int) -> Array:
    """The hash of each row of bytes."""
    count, size = keys.shape
    words = np.pad(keys, [(0, 0), (0, -size % 4)]).view("<u4")
    state = np.full(count, seed % 2**32, _UINT32)
    for index, word in enumerate((_rotate_left(words * 0xCC9E2D51, 15) * 0x1B873593).T):
        state ^= word
        if index < size // 4:  # A last, partial word is not mixed further.
            state = _rotate_left(state, 13) * 5 + 0xE6546B64
    state ^= size % 2**32
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ (state >> shift)) * factor
    return state


def _rotate_left(words: Array, bits: int) -> Array:
    return (words << bits) | (words >> (32 - bits))
