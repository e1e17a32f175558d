"""Pooling over regions of interest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from sardonyx.errors import ModelError, RunError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import FLOAT32, INT64, Array
from sardonyx.ir.routines.regions import RegionMaxPooling, RegionSampling
from sardonyx.ir.types import TensorType, Unknown
from sardonyx.ops.building import along, count_up, indices_along, length, total, widened
from sardonyx.ops.checks import agreed_shape, check_inputs, checked
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.spatial.interpolation import Pixels, Tap, clamp, is_within, linear_taps
from sardonyx.ops.statistics import arrays


@register
class RoiAlign(Operator):
    """In mode "max", the standard takes the greatest of the weighted pixels, not of the interpolated samples."""

    grows = True
    may_be_costly = True
    since = 16
    coordinate_transformation_mode: str = "output_half_pixel"
    mode: str
    output_height: int
    output_width: int
    sampling_ratio: int
    spatial_scale: float

    def validate(self) -> None:
        self.choice("mode", ("avg", "max"))
        transformation = self.choice("coordinate_transformation_mode", ("half_pixel", "output_half_pixel"))
        self.is_aligned = transformation == "half_pixel"
        self.bins = self.output_height, self.output_width
        if min(self.bins) < 1:
            raise ModelError(f"the output's height and width must be at least 1, but are {list(self.bins)}")
        if self.sampling_ratio < 0:
            raise ModelError(f"sampling_ratio cannot be negative, but is {self.sampling_ratio}")

    def upgrade(self, b: Builder, x: Value, rois: Value, batch: Value) -> Value:
        return b.RoiAlign(x, rois, batch, coordinate_transformation_mode="output_half_pixel", **self.attributes)

    def infer(self, x: TensorType, rois: TensorType, batch: TensorType) -> TensorType:
        channels = agreed_shape(x, [None] * 4, "the input")[1]
        count, _ = agreed_shape(rois, (*agreed_shape(batch, [None], "batch_indices"), 4), "rois")
        return x.with_shape((count, channels, *self.bins))

    def reference(self, x: Array, rois: Array, batch: Array) -> Array:
        """One region at a time: the decomposition pads all regions to the samples of the largest."""
        check_inputs(self, x, rois, batch)
        _check_regions(rois, batch, len(x))
        images = np.ascontiguousarray(dtypes.widen(x).transpose(0, 2, 3, 1))
        corners = dtypes.widen(rois) * self.spatial_scale - (0.5 if self.is_aligned else 0)
        y = np.zeros((len(rois), *self.bins, x.shape[1]), images.dtype)
        for region, (left, top, right, bottom) in enumerate(corners):
            rows, row_weights = self._samples(top, bottom, self.output_height, x.shape[2])
            columns, column_weights = self._samples(left, right, self.output_width, x.shape[3])
            if rows.size and columns.size and x.size:
                weights = np.multiply.outer(row_weights, column_weights)[..., None]
                pixels = images[batch[region], rows[:, :, None, None], columns]
                terms = np.where(weights == 0, 0, pixels) * weights
                # Each sample has four terms.
                y[region] = terms.max((1, 3)) if self.mode == "max" else arrays.mean(terms, (1, 3)).squeeze((1, 3)) * 4
        return y.transpose(0, 3, 1, 2).astype(x.dtype, copy=False)

    def _samples(self, start: Array, end: Array, bins: int, size: int) -> tuple[Array, Array]:
        """For each bin along an axis, the two pixels around each of its samples, and their weights."""
        step = (end - start if self.is_aligned else np.maximum(end - start, 1)) / bins
        count = self.sampling_ratio or max(math.ceil(step), 0)
        within = (np.arange(count, dtype=step.dtype) + 0.5) * step / count
        places = start + np.arange(bins, dtype=step.dtype)[:, None] * step + within
        is_near = np.tile((places >= -1) & (places <= size), 2)
        fractions, floors = np.modf(np.clip(places, 0, size - 1))
        pixels = np.hstack([floors, np.minimum(floors + 1, size - 1)]).astype(INT64)
        return pixels, np.hstack([1 - fractions, fractions]) * is_near

    def lower(self, x: TensorType, rois: TensorType, batch: TensorType) -> RegionSampling:
        statistic: Literal["mean", "maximum"] = "mean" if self.mode == "avg" else "maximum"
        return RegionSampling(self.spatial_scale, statistic, self.sampling_ratio, self.is_aligned)

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        if not self.sampling_ratio:
            raise Unknown("the sizes of the regions")
        return outputs[0].size * self.sampling_ratio**2 * 8

    def decompose(self, b: Builder, x: Value, rois: Value, batch: Value) -> Value:
        """Works on the axes (region, bin row, bin column, sample row, sample column, channel)."""
        self.infer(x.tensor, rois.tensor, batch.tensor)
        image = widened(b, x)
        rois = b.cast(rois, image.dtype)
        rois = checked(b, rois, b.Abs(rois) < math.inf, "the corners of regions must be finite")
        corners = rois * self.spatial_scale - (0.5 if self.is_aligned else 0)
        axes, counts, masks = [], [], []
        for axis, bins in enumerate(self.bins):
            start, end = (along(b, b.Gather(corners, column - axis, axis=1), 4) for column in (1, 3))
            step = (end - start if self.is_aligned else b.Max(end - start, 1.0)) / bins
            count = b.like(self.sampling_ratio, image) if self.sampling_ratio else b.Max(b.Ceil(step), 0.0)
            most = b.cast(b.Max(b.ReduceMax(count, keepdims=0), 1.0), INT64)
            sample = count_up(b, most, 1 - axis, image.dtype)
            counts.append(b.Max(count, 1.0))
            masks.append(sample < count)
            place = start + count_up(b, b.constant(bins, INT64), 3 - axis, image.dtype) * step
            axes.append(self._taps(b, place + (sample + 0.5) * step / counts[-1], masks[-1], length(b, x, axis + 2)))
        # The flat position of a pixel could hide a bad index.
        batch = checked(b, batch, is_within(batch, length(b, x, 0)), "batch indices must be those of the images")
        terms = Pixels(b, image).weighted(along(b, batch, 4), axes)
        if self.mode == "avg":
            y = b.ReduceSum(total(terms) / along(b, counts[0] * counts[1], 1), [3, 4], keepdims=0)
        else:
            # Samples that are only padding must not be the maximum, unless a region has no others and so gives 0.
            rows, columns = (along(b, sample_mask, 1) for sample_mask in masks)
            is_sample = rows & columns
            is_empty = b.Equal(b.ReduceMax(b.cast(is_sample, FLOAT32), [-3, -2]), 0.0)
            y = b.ReduceMax(b.Where(b.Or(is_sample, is_empty), b.Max(*terms), -math.inf), [3, 4], keepdims=0)
        return b.cast(b.Transpose(y, perm=[0, 3, 1, 2]), x.dtype)

    def _taps(self, b: Builder, place: Value, is_sample: Value, size: Value) -> list[Tap]:
        """Up to a pixel outside, a sample reads the border. Any other is sent outside, where it reads zero."""
        extent = b.cast(size, place.dtype)
        is_near = is_sample & (place >= -1) & (place <= extent)
        taps = linear_taps(b, clamp(b, place, extent))
        return [Tap(b.Where(is_near, b.Min(tap.index, size - 1), -1), tap.weight) for tap in taps]


@register
class MaxRoiPool(Operator):
    grows = True
    may_be_costly = True
    pooled_shape: tuple[int, ...]
    spatial_scale: float

    def validate(self) -> None:
        if len(self.pooled_shape) != 2 or min(self.pooled_shape) < 1:
            raise ModelError(f"pooled_shape must be a positive height and width, but is {list(self.pooled_shape)}")

    def infer(self, x: TensorType, rois: TensorType) -> TensorType:
        channels = agreed_shape(x, [None] * 4, "the input")[1]
        return x.with_shape((agreed_shape(rois, (None, 5), "rois")[0], channels, *self.pooled_shape))

    def reference(self, x: Array, rois: Array) -> Array:
        check_inputs(self, x, rois)
        rois = dtypes.widen(rois)
        batch, corners = rois[:, 0].astype(INT64), rois[:, 1:] * self.spatial_scale
        _check_regions(rois, batch, len(x))
        corners = np.trunc(corners + np.copysign(0.5, corners))
        y = np.zeros((len(rois), x.shape[1], *self.pooled_shape), x.dtype)
        for region, (left, top, right, bottom) in enumerate(corners):
            columns = _bins(left, right, self.pooled_shape[1], x.shape[3])
            for row, rows in _bins(top, bottom, self.pooled_shape[0], x.shape[2]).items():
                band = x[batch[region], :, rows].max(1)
                for column, part in columns.items():
                    y[region, :, row, column] = band[:, part].max(1)
        return y

    def lower(self, x: TensorType, rois: TensorType) -> RegionMaxPooling:
        return RegionMaxPooling(self.spatial_scale)

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        raise Unknown("the sizes of the regions")

    def gradient(self, b: Builder, back: Backward, x: Value, rois: Value) -> tuple[Value, None]:
        """Finds each bin's first maximum again: within each row of the image, and then among the rows."""
        rois = widened(b, rois)
        batch = b.cast(b.Gather(rois, 0, axis=1), INT64)
        in_rows, in_columns = (self._membership(b, rois, length(b, x, axis + 2), axis) for axis in range(2))
        # Axes: (region, channel, bin column, row, column), then (region, channel, bin row, bin column, row).
        pixels = b.Where(b.Unsqueeze(in_columns, [1, 3]), b.Unsqueeze(b.Gather(x, batch), [2]), -math.inf)
        peaks = b.Where(b.Unsqueeze(in_rows, [1, 3]), b.Unsqueeze(b.ReduceMax(pixels, [4], keepdims=0), [2]), -math.inf)
        row = b.ArgMax(peaks, axis=4, keepdims=0)
        column = b.GatherElements(b.Transpose(b.ArgMax(pixels, axis=4, keepdims=0), perm=[0, 1, 3, 2]), row, axis=2)
        plane = along(b, batch, 3) * length(b, x, 1) + along(b, indices_along(b, x, 1), 2)
        place = (plane * length(b, x, 2) + row) * length(b, x, 3) + column
        grad = b.Where(b.ReduceMax(peaks, [4], keepdims=0) > -math.inf, back.grad, 0.0)
        zeros, place, grad = (b.Reshape(each, [-1]) for each in (b.full_like(x, 0), place, grad))
        return b.Reshape(b.ScatterElements(zeros, place, grad, reduction="add"), b.shape(x), allowzero=1), None

    def _membership(self, b: Builder, rois: Value, size: Value, axis: int) -> Value:
        """`_bins` as a graph: for each region, bin and pixel along an axis, whether the bin has the pixel."""
        corners = (along(b, b.Gather(rois, column - axis, axis=1), 2) * self.spatial_scale for column in (2, 4))
        start, end = (b.Sign(corner) * b.Floor(b.Abs(corner) + 0.5) for corner in corners)
        step = b.Max(end - start + 1, 1.0) / self.pooled_shape[axis]
        index = count_up(b, b.constant(self.pooled_shape[axis], INT64), 1, rois.dtype)
        pixel = count_up(b, size, 0, rois.dtype) - start
        return (pixel >= b.Floor(index * step)) & (pixel < b.Ceil((index + 1) * step))


def _bins(start: Array, end: Array, count: int, size: int) -> dict[int, slice]:
    """The pixels of each bin that has any, for a region from `start` to `end` inclusive."""
    edges = np.arange(count + 1, dtype=start.dtype) * (np.maximum(end - start + 1, 1) / count)
    lows, highs = (np.clip(start + each, 0, size).astype(INT64) for each in (np.floor(edges[:-1]), np.ceil(edges[1:])))
    return {index: slice(low, high) for index, (low, high) in enumerate(zip(lows, highs, strict=True)) if low < high}


def _check_regions(rois: Array, batch: Array, images: int) -> None:
    if not np.all(finite := np.isfinite(dtypes.widen(rois)).all(1)):
        raise RunError(f"the region {rois[~finite][0].tolist()} is not finite")
    if np.any(outside := (batch < 0) | (batch >= images)):
        raise RunError(f"batch index {batch[outside][0]} is out of range for {images} images")
