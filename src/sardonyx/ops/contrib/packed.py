"""The matrix product whose weights are packed into a few bits each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.routines.blocks import BlockContraction
from sardonyx.ir.types import TensorType, Unknown, static
from sardonyx.ops.building import reshape
from sardonyx.ops.checks import require_positive
from sardonyx.ops.composite import Sizes
from sardonyx.ops.contrib.base import Contrib
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register
from sardonyx.ops.statistics.graphs import DOMAIN

#: The `accuracy_level` that lets activations be rounded to int8.
_INT8_LEVEL = 4


def check_block_size(size: int) -> None:
    if size < 16 or size.bit_count() != 1:
        raise ModelError(f"block_size must be a power of two from 16 up, but is {size}")


class PackedMatrix(Contrib):
    """An operator on N rows of K weights that are quantized in blocks along K. A compiling device keeps them packed."""

    integer_inputs = ("B", "zero_points", "g_idx")
    output_names = ("Y",)
    K: int
    N: int
    block_size: int
    bits: int = 4

    def validate(self) -> None:
        super().validate()
        require_positive(self, "K", "N")
        if self.bits not in (2, 4, 8):
            raise self.refusal(f"bits={self.bits}")
        check_block_size(self.block_size)

    @property
    def blocks(self) -> int:
        return static(dims.ceil_divide(self.K, self.block_size))

    def bytes_for(self, count: int) -> int:
        return static(dims.ceil_divide(count * self.bits, 8))

    def dequantize(
        self, b: Builder, packed: Value, scales: Value, zero_points: Value | None, groups: Value | None
    ) -> Value:
        """The weights as [N, K]."""
        padded = self.blocks * self.block_size

        def spread(per_block: Value) -> Value:
            """One number for each block, reshaped to broadcast to [N, blocks, block size]."""
            if groups is None:
                return reshape(b, per_block, self.N, self.blocks, 1)
            indices = b.Pad(b.Slice(groups, [0], [self.K]), [0, padded - self.K])
            table = reshape(b, per_block, self.N, self.blocks)
            return b.Gather(table, reshape(b, indices, self.blocks, self.block_size), axis=1)

        if zero_points is not None and zero_points.dtype == np.uint8:
            zero_points = b.Slice(self.unpack(b, zero_points, self.blocks), [0], [self.blocks], [1])
        zero = 2 ** (self.bits - 1) if zero_points is None else spread(b.cast(zero_points, scales.dtype))
        levels = reshape(b, self.unpack(b, packed, padded), self.N, self.blocks, self.block_size)
        weights = reshape(b, (b.cast(levels, scales.dtype) - zero) * spread(scales), self.N, padded)
        return weights if padded == self.K else b.Slice(weights, [0], [self.K], [1])

    def unpack(self, b: Builder, packed: Value, count: int) -> Value:
        """N rows of `count` numbers and their padding, lowest bits first, with a byte for each."""
        length = self.bytes_for(count)
        shifts = np.arange(0, 8, self.bits, dtype=np.uint8)
        shifted = b.BitShift(reshape(b, packed, self.N, length, 1), shifts, direction="RIGHT")
        return reshape(b, b.BitwiseAnd(shifted, np.uint8(2**self.bits - 1)), self.N, length * len(shifts))


@register
class MatMulNBits(PackedMatrix):
    input_names = ("A", "B", "scales", "zero_points", "g_idx", "bias")
    optional_inputs = ("zero_points", "g_idx", "bias")
    fixed_attributes: ClassVar = {"weight_prepacked": 0}
    #: The least precision that A may be rounded to. The reference does not round it, which meets every level.
    accuracy_level: int = 0

    def infer(
        self,
        x: TensorType,
        packed: TensorType,
        scales: TensorType,
        zero_points: TensorType | None = None,
        groups: TensorType | None = None,
        bias: TensorType | None = None,
    ) -> TensorType:
        for name, tensor in (("B", packed), ("zero_points", zero_points)):
            if tensor is not None and dtypes.is_integer(tensor.dtype) and tensor.dtype != np.uint8:
                raise ModelError(f"input {name!r} must be packed in uint8, but is {tensor}")
        if not self.is_omitted(packed):
            self.check_size("B", packed, self.blocks * self.bytes_for(self.block_size))
            self.check_size("scales", scales, self.blocks)
            if zero_points is not None and zero_points.dtype is not None:
                is_packed = zero_points.dtype == np.uint8
                self.check_size("zero_points", zero_points, self.bytes_for(self.blocks) if is_packed else self.blocks)
            if groups is not None and groups.shape is not None and dims.at_most(self.K, groups.size) is False:
                raise ShapeError(f"g_idx must have at least K = {self.K} elements, but is {groups}")
        sizes = Sizes(self)
        sizes.match("bias", bias, self.N)
        if x.shape is None:
            return x.plain()
        sizes.match("A", x, *x.shape[:-1], self.K)
        return x.with_shape((*x.shape[:-1], self.N))

    @staticmethod
    def is_omitted(packed: TensorType) -> bool:
        """Empty weights stand for a matrix of zeros."""
        return packed.shape is not None and bool(dims.equal(packed.size, 0))

    def check_size(self, name: str, tensor: TensorType, per_row: Dim) -> None:
        """Only the number of elements is fixed: older files hold these tensors flat."""
        if tensor.shape is not None:
            dims.agree(tensor.size, self.N * per_row, f"the size of {name} and what N, K and block_size imply")

    def lower(self, x: TensorType, packed: TensorType, *rest: TensorType | None) -> BlockContraction | None:
        if self.is_omitted(packed) or self.has_groups:
            return None
        return BlockContraction(self.bits, self.block_size, self.K, self.N, self.accuracy_level == _INT8_LEVEL)

    def gradient(self, b: Builder, back: Backward, x: Value, packed: Value, *rest: Value | None) -> Value:
        if any(back.needed[1:]) or self.has_groups or self.is_omitted(packed.tensor):
            raise Unknown("the weights' gradients, which the decomposition gives")
        attributes = {name: getattr(self, name) for name in ("K", "N", "bits", "block_size")}
        return b.op("MatMulNBitsTransposed", back.grad, packed, *rest[:2], domain=DOMAIN, **attributes)

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 2 * inputs[0].size * self.N

    @property
    def has_groups(self) -> bool:
        return any(self.node.inputs[4:5])

    def build(
        self,
        b: Builder,
        x: Value,
        packed: Value,
        scales: Value,
        zero_points: Value | None = None,
        groups: Value | None = None,
        bias: Value | None = None,
    ) -> Value:
        if self.is_omitted(packed.tensor):
            y = b.Expand(b.like(0, x), [b.shape(x, 0, -1), self.N])
        else:
            y = x @ b.Transpose(self.dequantize(b, packed, scales, zero_points, groups))
        return y if bias is None else y + bias


@register
class MatMulNBitsTransposed(PackedMatrix):
    """The product with the weights as [N, K], as in the gradient of MatMulNBits."""

    domain = DOMAIN
    input_names = ("A", "B", "scales", "zero_points")
    optional_inputs = ("zero_points",)

    def infer(self, x: TensorType, *weights: TensorType | None) -> TensorType:
        if x.shape is None:
            return x.plain()
        Sizes(self).match("A", x, *x.shape[:-1], self.N)
        return x.with_shape((*x.shape[:-1], self.K))

    def lower(self, *inputs: TensorType | None) -> BlockContraction:
        return BlockContraction(self.bits, self.block_size, self.K, self.N, transposed=True)

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 2 * inputs[0].size * self.K

    def build(self, b: Builder, x: Value, packed: Value, scales: Value, zero_points: Value | None = None) -> Value:
        return x @ self.dequantize(b, packed, scales, zero_points, None)
