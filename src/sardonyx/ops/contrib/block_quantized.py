"""A lookup table and a matrix whose numbers have a few bits each, and a scale for each block of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import FLOAT32, INT32, INT64, Array, DType
from sardonyx.ir.routines.blocks import BlockContraction, BlockLookup
from sardonyx.ir.types import TensorType, normalize_axis, static
from sardonyx.ops.building import along, indices_along, length, reshape
from sardonyx.ops.checks import agreed_shape, check_broadcasts_to, require_positive
from sardonyx.ops.composite import Sizes
from sardonyx.ops.contrib.base import Contrib
from sardonyx.ops.contrib.packed import check_block_size
from sardonyx.ops.registry import register

_BYTES = np.arange(256)[:, None]
_NIBBLES = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)

#: What each 4-bit code of bitsandbytes stands for, by `quant_type`: FP4, and the NormalFloat of the QLoRA paper.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_CODEBOOKS = (
    np.concatenate([_FP4, -_FP4]),
    np.array(
        [
            [-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453],
            [-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0],
            [0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224],
            [0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0],
        ]
    ).ravel(),
)


def _decode(b: Builder, packed: Value, table: Array, dtype: DType) -> Value:
    """Each byte of the last axis, replaced by the numbers in its row of `table`."""
    numbers = b.Gather(table.astype(dtype), b.cast(packed, INT32))
    return reshape(b, numbers, b.shape(packed, 0, -1), b.size(packed, -1) * table.shape[1])


@register
class GatherBlockQuantized(Contrib):
    """Only the rows that are looked up are dequantized. Unlike in Gather, an index out of range gives zeros.

    uint8 data is packed along its last axis, lowest bits first. Any other type holds one number in each element.
    """

    input_names = ("data", "indices", "scales", "zero_points")
    optional_inputs = ("zero_points",)
    integer_inputs = ("data", "indices", "zero_points")
    output_names = ("output",)
    gather_axis: int = 0
    quantize_axis: int = 1
    #: 0, for float8 and float4 data, makes the whole axis one block.
    block_size: int = 128
    bits: int = 4

    def validate(self) -> None:
        super().validate()
        if self.block_size:
            check_block_size(self.block_size)

    def per_element(self, data: TensorType, zero_points: TensorType | None) -> int:
        """How many numbers one element of `data` holds. A combination that has no meaning is refused."""
        dtype = data.element
        if dtypes.is_float(dtype) and dtype.itemsize == 1:
            if zero_points is not None:
                raise ModelError(f"{dtype} data has no zero points")
            return 1
        if self.bits not in ((2, 4, 8) if dtype == np.uint8 else (4,) if dtype in _NIBBLES else ()):
            raise ModelError(f"data of {dtypes.onnx_name(dtype)} cannot hold numbers of {self.bits} bits")
        check_block_size(self.block_size)
        if zero_points is not None and zero_points.element != dtype:
            raise ModelError(f"zero_points must have the type of data, but is {zero_points}")
        if dtype in _NIBBLES or self.bits == 8:
            return 1
        if not self.axes(data)[0] < self.axes(data)[1] == data.rank - 1:
            raise ShapeError("packed data must be quantized along its last axis, and gathered along another")
        return 8 // self.bits

    def axes(self, data: TensorType) -> tuple[int, int]:
        return normalize_axis(self.gather_axis, data.rank), normalize_axis(self.quantize_axis, data.rank)

    def infer(
        self, data: TensorType, indices: TensorType, scales: TensorType, zero_points: TensorType | None = None
    ) -> TensorType:
        if indices.dtype is not None and indices.dtype not in (INT32, INT64):
            raise ModelError(f"indices must hold int32 or int64, but is {indices}")
        if data.shape is None or indices.shape is None:
            return TensorType(scales.dtype)
        (gathered, quantized), count = self.axes(data), self.per_element(data, zero_points)
        shape = (*data.dims[:-1], data.dims[-1] * count)

        def resized(size: Dim) -> tuple[Dim, ...]:
            return (*shape[:quantized], size, *shape[quantized + 1 :])

        blocks = dims.ceil_divide(shape[quantized], self.block_size) if self.block_size else 1
        if dtypes.is_float(data.dtype):  # Such scales may broadcast along the other axes.
            agreed_shape(scales, [blocks if axis == quantized else None for axis in range(data.rank)], "scales")
            check_broadcasts_to(scales.shape, resized(blocks), "scales")
        else:
            agreed_shape(scales, resized(blocks), "scales")
        agreed_shape(zero_points, resized(dims.ceil_divide(blocks, count)), "zero_points")
        return scales.with_shape((*shape[:gathered], *indices.dims, *shape[gathered + 1 :]))

    def lower(self, data: TensorType, *rest: TensorType | None) -> BlockLookup | None:
        is_table = data.dtype == np.uint8 and data.rank == 2 and self.axes(data) == (0, 1)
        return BlockLookup(self.bits, self.block_size) if is_table else None

    def decompose(self, b: Builder, *inputs: Any) -> tuple[Value]:
        data, indices, scales, zero_points = self.all_inputs(inputs)
        result = self.infer(
            data.tensor, indices.tensor, scales.tensor, None if zero_points is None else zero_points.tensor
        )
        (gathered, quantized), size = self.axes(data.tensor), length(b, data, self.gather_axis)
        indices = b.cast(indices, INT64)
        is_valid = (indices >= -size) & (indices < size)
        rows = b.Where(is_valid, b.Where(indices < 0, indices + size, indices), 0)
        levels = self.numbers(b, data, rows)
        if gathered == quantized:
            rows = rows / self.block_size if self.block_size else rows * 0

        def spread(per_block: Value) -> Value:
            """From the rows that were looked up, one number for each element of the result."""
            if gathered == quantized or not self.block_size:
                return per_block
            axis = quantized if quantized < gathered else quantized - data.rank
            return b.Gather(per_block, indices_along(b, levels, axis) / self.block_size, axis=axis)

        if zero_points is not None:
            levels = levels - spread(self.numbers(b, zero_points, rows))
        elif data.dtype == np.uint8:
            levels = levels - 2 ** (self.bits - 1)
        if dtypes.is_float(data.dtype) and gathered != quantized:
            scales = b.Expand(scales, [b.size(data, axis) if axis == gathered else 1 for axis in range(data.rank)])
        y = levels * spread(b.cast(b.Gather(scales, rows, axis=gathered), FLOAT32))
        return (b.cast(b.Where(along(b, is_valid, data.rank - 1 - gathered), y, 0.0), result.element),)

    def numbers(self, b: Builder, stored: Value, rows: Value) -> Value:
        """The numbers in some rows of the data or of its zero points, as float32."""
        if stored.dtype in _NIBBLES:  # Devices can look up bytes, and a constant table is converted only once.
            stored = b.cast(stored, np.dtype(np.int8))
        elif dtypes.is_float(stored.dtype):
            stored = b.cast(stored, dtypes.FLOAT16)  # It holds every number of the narrower floats.
        found = b.Gather(stored, rows, axis=self.gather_axis)
        if stored.dtype != np.uint8 or self.bits == 8:
            return b.cast(found, FLOAT32)
        return _decode(b, found, (_BYTES >> np.arange(0, 8, self.bits)) % 2**self.bits, FLOAT32)


@register
class MatMulBnb4(Contrib):
    """A product with an [N, K] matrix of 4-bit codes, flattened and highest bits first, as bitsandbytes stores it."""

    input_names = ("A", "B", "absmax")
    integer_inputs = ("B",)
    output_names = ("Y",)
    K: int
    N: int
    block_size: int
    quant_type: int
    transB: int = 1
    #: It only keeps ONNX Runtime from using a kernel without a gradient.
    training_mode: int = 0

    def validate(self) -> None:
        super().validate()
        require_positive(self, "K", "N")
        check_block_size(self.block_size)
        self.choice("quant_type", ("FP4", "NF4"))

    @property
    def blocks(self) -> int:
        return static(dims.ceil_divide(self.N * self.K, self.block_size))

    def infer(self, x: TensorType, packed: TensorType, absmax: TensorType) -> TensorType:
        if packed.dtype is not None and packed.dtype != np.uint8:
            raise ModelError(f"input 'B' must be packed in uint8, but is {packed}")
        for name, tensor, size in (("B", packed, (self.N * self.K + 1) // 2), ("absmax", absmax, self.blocks)):
            if tensor.shape is not None:
                dims.agree(tensor.size, size, f"the size of {name} and what N, K and block_size imply")
        if x.shape is None:
            return x.plain()
        depth, columns = (self.K, self.N) if self.transB else (self.N, self.K)
        Sizes(self).match("A", x, *x.shape[:-1], depth)
        return x.with_shape((*x.shape[:-1], columns))

    def lower(self, *inputs: TensorType) -> BlockContraction | None:
        if self.K % self.block_size:  # Blocks would run on from one row into the next.
            return None
        codebook = tuple(_CODEBOOKS[self.quant_type].tolist())
        return BlockContraction(4, self.block_size, self.K, self.N, transposed=not self.transB, codebook=codebook)

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 2 * inputs[0].size * outputs[0].dims[-1]

    def build(self, b: Builder, x: Value, packed: Value, absmax: Value) -> Value:
        size, padded = self.N * self.K, self.blocks * self.block_size
        packed = reshape(b, packed, (size + 1) // 2)
        if (missing := padded // 2 - (size + 1) // 2) > 0:
            packed = b.Pad(packed, [0, missing])
        table = _CODEBOOKS[self.quant_type][np.hstack([_BYTES >> 4, _BYTES & 15])]
        blocks = _decode(b, reshape(b, packed, self.blocks, self.block_size // 2), table, x.dtype)
        weights = reshape(b, blocks * reshape(b, absmax, self.blocks, 1), padded)
        weights = reshape(b, weights if padded == size else b.Slice(weights, [0], [size]), self.N, self.K)
        return x @ (b.Transpose(weights) if self.transB else weights)
