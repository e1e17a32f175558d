"""Operators that put the contents of windows back into an image."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sardonyx.errors import ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.routines.windows import Fold
from sardonyx.ir.types import TensorType, static
from sardonyx.ops.building import count_up, length
from sardonyx.ops.checks import agreed_shape, checked
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register
from sardonyx.ops.spatial.geometry import Geometry, Sliding, numbers


@register
class MaxUnpool(Sliding):
    def infer(self, x: TensorType, indices: TensorType, shape: TensorType | None = None) -> TensorType:
        batch, channels, *counts = agreed_shape(indices, self.image_shape(x), "the indices")
        if shape is None:
            return x.with_shape((batch, channels, *self.under(counts, self.kernel_shape).sizes))
        agreed_shape(shape, [len(counts) + 2], "output_shape")
        self.check_attribute_lengths(len(counts))
        dims.agree(len(self.kernel_shape), len(counts), "the numbers of kernel sizes and of spatial axes")
        return x.with_shape(self.unknown_shape(len(counts) + 2) if shape.value is None else _sizes(shape))

    def decompose(self, b: Builder, x: Value, indices: Value, shape: Value | None = None) -> Value:
        self.infer(x.tensor, indices.tensor, None if shape is None else shape.tensor)
        if shape is None:
            geometry = self.under(x.dims[2:], self.kernel_shape)
            growth = numbers(
                [slide.size - slide.stride * count for slide, count in zip(geometry, x.dims[2:], strict=True)]
            )
            shape = b.shape(x) * b.constant((1, 1, *geometry.strides), INT64) + b.constant((0, 0, *growth), INT64)
        indices = checked(b, indices, indices >= 0, "indices cannot be negative")
        zeros, indices, x = (b.Reshape(each, [-1]) for each in (b.Expand(b.like(0, x), shape), indices, x))
        return b.Reshape(b.ScatterElements(zeros, indices, x), shape, allowzero=1)


@register
class Col2Im(Sliding):
    def layout(self, shape: Shape, sizes: Sequence[Dim], block: Sequence[Dim]) -> tuple[Geometry, Dim]:
        """The blocks' places, and the number of channels."""
        geometry, area = self.over(sizes, block), dims.product(block)
        if dims.equal(shape[1] % area, 0) is False:
            raise ShapeError(f"{shape[1]} rows do not divide into blocks of shape {list(block)}")
        dims.agree(shape[2], dims.product(geometry.counts), "the input's columns and the number of blocks")
        return geometry, shape[1] // area

    def reference(self, columns: Array, sizes: Array, block: Array) -> Array:
        shape = agreed_shape(TensorType(shape=columns.shape), [None] * 3, "the input")
        geometry, channels = self.layout(shape, _sizes(TensorType.holding(sizes)), block.tolist())
        patches = dtypes.widen(columns).reshape(len(columns), static(channels), *block, *numbers(geometry.counts))
        return geometry.fold(patches).astype(columns.dtype, copy=False)

    def infer(self, columns: TensorType, sizes: TensorType, block: TensorType) -> TensorType:
        shape = agreed_shape(columns, [None] * 3, "the input")
        implied = len(self.strides) or len(self.dilations) or (len(self.pads) + 1) // 2 or None
        (rank,) = agreed_shape(block, agreed_shape(sizes, [implied], "image_shape"), "block_shape")
        self.check_attribute_lengths(static(rank))
        image = self.unknown_shape(static(rank)) if sizes.value is None else _sizes(sizes)
        channels = self.unknown() if block.value is None else self.layout(shape, image, block.elements())[1]
        return columns.with_shape((shape[0], channels, *image))

    def lower(self, columns: TensorType, sizes: TensorType, block: TensorType) -> Fold | None:
        geometry, _ = self.layout(columns.dims, sizes.elements(), block.elements())
        is_consistent = dims.equal(columns.dims[2], dims.product(geometry.counts)) and all(
            dims.at_most(1, each) for each in (*geometry.counts, *geometry.kernel)
        )
        return Fold(geometry.window, geometry.counts) if is_consistent and geometry.is_moderate else None

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return inputs[0].size

    def gradient(self, b: Builder, back: Backward, columns: Value, sizes: Value, block: Value) -> Value:
        """Unfolding: each axis of the padded image becomes one of taps and one of blocks."""
        rank = back.output.rank - 2
        patches = b.Pad(back.grad, self.pads, None, range(2, rank + 2)) if any(self.pads) else back.grad
        strides, dilations = self.strides or (1,) * rank, self.dilations or (1,) * rank
        for axis in reversed(range(rank)):
            kernel = b.Gather(block, axis)
            count = (length(b, patches, axis + 2) - (kernel - 1) * dilations[axis] - 1) / strides[axis] + 1
            places = count_up(b, kernel, 1) * dilations[axis] + count_up(b, count) * strides[axis]
            patches = b.Gather(patches, places, axis=axis + 2)
        order = [0, 1, *range(2, 2 * rank + 2, 2), *range(3, 2 * rank + 2, 2)]
        return b.Reshape(b.Transpose(patches, perm=order), b.shape(columns), allowzero=1)


def _sizes(shape: TensorType) -> Shape:
    if shape.constant is not None and np.any(shape.constant < 0):
        raise ShapeError(f"the shape {shape.constant.tolist()} cannot be negative")
    return shape.elements()
