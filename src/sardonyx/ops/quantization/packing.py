"""Small codes packed into words, least significant bit first, and whole tensors packed into blocks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sardonyx.errors import ModelError, RunError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import INT64, Array, DType
from sardonyx.ir.types import TensorType, Unknown, normalize_axis
from sardonyx.ops.building import along, count_up, length, total
from sardonyx.ops.checks import agreed_shape, check_inputs, checked
from sardonyx.ops.operator import Operator
from sardonyx.ops.quantization.gguf_blocks import FORMATS
from sardonyx.ops.registry import register

_UINT8, _UINT32, _UINT64 = map(np.dtype, (np.uint8, np.uint32, np.uint64))


class Packing(Operator):
    """Codes are the digits of groups, each of which takes `width` bits. With `bits`, a group is one code."""

    axis: int
    bits: int | None
    radix: int
    group_size: int

    def validate(self) -> None:
        given = [name for name in ("bits", "radix", "group_size") if self.attributes[name] is not None]
        if given not in (["bits"], ["radix", "group_size"]):
            raise ModelError(f"it needs either bits, or radix and group_size, but has {given}")
        if self.bits is not None:
            if not 1 <= self.bits <= 8:
                raise ModelError(f"bits must be 1 to 8, not {self.bits}")
            self.radix, self.group_size = 2**self.bits, 1
        if not (2 <= self.radix <= 256 and 1 <= self.group_size < 63 and self.radix**self.group_size < 2**63):
            raise ModelError(f"radix {self.radix} and group_size {self.group_size} are out of range")
        self.width: int = (self.radix**self.group_size - 1).bit_length()
        self.group_type = np.min_scalar_type(2**self.width - 1).newbyteorder("<")

    @property
    def digit_weights(self) -> Array:
        return np.array([self.radix**place for place in range(self.group_size)], self.group_type)

    def words(self, count: Dim, storage: DType) -> Any:
        return dims.ceil_divide(dims.ceil_divide(count, self.group_size) * self.width, 8 * storage.itemsize)

    def resized(self, x: TensorType, size: Dim, dtype: DType) -> TensorType:
        axis = normalize_axis(self.axis, x.rank)
        return TensorType(dtype, (*x.dims[:axis], size, *x.dims[axis + 1 :]))


@register
class Pack(Packing):
    output_type: int

    def validate(self) -> None:
        super().validate()
        self.storage = dtypes.from_code(self.output_type)
        if self.storage not in (_UINT8, _UINT32):
            raise ModelError(f"output_type must be uint8 or uint32, not {self.storage}")

    def infer(self, x: TensorType) -> TensorType:
        if x.shape is None:
            return TensorType(self.storage)
        return self.resized(x, self.words(x.dims[normalize_axis(self.axis, x.rank)], self.storage), self.storage)

    def reference(self, x: Array) -> Array:
        if x.max(initial=0) >= self.radix:
            raise RunError(f"codes must be below {self.radix}, but one is {x.max()}")
        codes = np.moveaxis(x, normalize_axis(self.axis, x.ndim), -1)
        *rows, count = codes.shape
        groups = math.ceil(count / self.group_size)
        digits = _padded(codes, groups * self.group_size).reshape(*rows, groups, self.group_size)
        numbers = (digits * self.digit_weights).sum(axis=-1, keepdims=True).astype(self.group_type)
        bits = _to_bits(numbers, self.width).reshape(*rows, groups * self.width)
        return np.moveaxis(_from_bits(bits, self.words(count, self.storage), self.storage), -1, self.axis)

    def decompose(self, b: Builder, x: Value) -> Value:
        """Each word is the sum of the groups that reach into it, which have no bits in common."""
        axis, word_bits = normalize_axis(self.axis, x.rank), 8 * self.storage.itemsize
        later, codes = x.rank - 1 - axis, b.cast(x, _UINT64)
        codes = checked(b, codes, codes < self.radix, f"codes must be below {self.radix}")
        groups = (length(b, x, axis) + (self.group_size - 1)) / self.group_size
        words, reach = (groups * self.width + (word_bits - 1)) / word_bits, (word_bits - 1) // self.width + 2
        starts = count_up(b, words, 1) * word_bits
        group = starts / self.width + b.constant(np.arange(reach), INT64)
        # All that lies beyond the last code reads one added zero.
        places = b.Min(
            along(b, group * self.group_size, 1) + b.constant(np.arange(self.group_size)), length(b, x, axis)
        )
        digits = b.Gather(b.Pad(codes, [0, 1], None, [axis]), places, axis=axis)
        numbers = b.ReduceSum(digits * along(b, b.constant(self.digit_weights, _UINT64), later), [axis + 2], keepdims=0)
        shifted = _shifted(b, numbers, along(b, group * self.width - starts, later))
        return b.cast(b.ReduceSum(shifted, [axis + 1], keepdims=0), self.storage)


@register
class Unpack(Packing):
    def infer(self, x: TensorType, count: TensorType) -> TensorType:
        if count.shape:
            raise ShapeError(f"count must be a scalar, but is {count}")
        if count.value is None:
            return self.resized(x, self.unknown(), _UINT8)
        (codes,) = count.elements()
        if dims.at_most(0, codes) is False:
            raise ShapeError(f"count must not be negative, but is {codes}")
        stored = x.dims[normalize_axis(self.axis, x.rank)]
        if x.dtype is not None:
            dims.agree(self.words(codes, x.dtype), stored, f"the words that {codes} codes take and those given")
        return self.resized(x, codes, _UINT8)

    def reference(self, x: Array, count: Array) -> Array:
        check_inputs(self, x, count)
        words = np.moveaxis(x, self.axis, -1)
        rows, groups = words.shape[:-1], math.ceil(int(count) / self.group_size)
        bits = _to_bits(words, groups * self.width).reshape(*rows, groups, self.width)
        digits = _from_bits(bits, 1, self.group_type) // self.digit_weights
        digits = digits if self.group_size == 1 else digits % self.radix
        codes = digits.astype(_UINT8).reshape(*rows, groups * self.group_size)[..., : int(count)]
        return np.moveaxis(codes, -1, self.axis)

    def decompose(self, b: Builder, x: Value, count: Value) -> Value:
        """Each code is a digit of its group, which is put together from the words that it reaches into."""
        if count.tensor.value is None:
            raise Unknown("the count")
        axis, word_bits = normalize_axis(self.axis, x.rank), 8 * x.dtype.itemsize
        later, code = x.rank - 1 - axis, count_up(b, count)
        start = code / self.group_size * self.width
        is_aligned = word_bits % self.width == 0
        pieces = []
        for offset in range(1 if is_aligned else (self.width + word_bits - 2) // word_bits + 1):
            place = start / word_bits + offset
            word = b.cast(b.Gather(x, b.Min(place, length(b, x, axis) - 1), axis=axis), _UINT64)
            pieces.append(_shifted(b, word, along(b, place * word_bits - start, later)))
        number = b.BitwiseAnd(total(pieces), b.constant(2**self.width - 1, _UINT64))
        if self.group_size > 1:
            weights = b.Gather(b.constant(self.digit_weights, _UINT64), b.Mod(code, self.group_size))
            number = b.Mod(number / along(b, weights, later), b.constant(self.radix, _UINT64))
        return b.cast(number, _UINT8)


@register
class DequantizePacked(Operator):
    format: str
    shape: tuple[int, ...]
    output_dtype: int

    def validate(self) -> None:
        if self.format not in FORMATS:
            raise ModelError(f"format {self.format!r} is none of {sorted(FORMATS)}")
        self.block, self.dtype = FORMATS[self.format], dtypes.from_code(self.output_dtype)
        if not self.shape or min(self.shape) < 0 or self.shape[-1] % self.block.elements:
            raise ModelError(f"shape {list(self.shape)} must be sizes that end in a multiple of {self.block.elements}")
        if not dtypes.is_float(self.dtype) or self.dtype.itemsize < 2:
            raise ModelError(f"output_dtype cannot be {self.dtype}")
        self.blocks = math.prod(self.shape) // self.block.elements

    def infer(self, x: TensorType) -> TensorType:
        agreed_shape(x, (self.blocks * sum(self.block.layout),), "the payload")
        return TensorType(self.dtype, self.shape)

    def reference(self, x: Array) -> Array:
        check_inputs(self, x)
        if not self.blocks:
            return np.empty(self.shape, self.dtype)
        return self.block.decode(x.reshape(self.blocks, -1)).reshape(self.shape).astype(self.dtype, copy=False)


def _shifted(b: Builder, x: Value, distance: Value) -> Value:
    """`x`, shifted to the left, or by a negative `distance` to the right. The other shift leaves no bits."""
    left, right = (b.cast(each, x.dtype) for each in (distance, -distance))
    return b.BitwiseOr(b.BitShift(x, left, direction="LEFT"), b.BitShift(x, right, direction="RIGHT"))


def _padded(x: Array, size: int) -> Array:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])])


def _to_bits(words: Array, count: int) -> Array:
    """The first `count` bits of each row."""
    raw = np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(_UINT8)
    return np.unpackbits(raw, axis=-1, count=count, bitorder="little")


def _from_bits(bits: Array, count: int, dtype: DType) -> Array:
    """Each row as `count` words, filled up with zeros."""
    raw = _padded(np.packbits(bits, axis=-1, bitorder="little"), count * dtype.itemsize)
    return np.ascontiguousarray(raw).view(dtype.newbyteorder("<")).astype(dtype, copy=False)
