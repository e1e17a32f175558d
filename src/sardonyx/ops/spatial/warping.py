"""Operators that sample an image at data-dependent positions."""

from __future__ import annotations

from sardonyx.errors import ShapeError, UnsupportedError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT64, INT64, DType
from sardonyx.ir.types import TensorType, static
from sardonyx.ops.building import along, count_up, indices_along, length, total
from sardonyx.ops.checks import agreed_shape, checked, require_positive
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register
from sardonyx.ops.spatial.convolution import Filtering
from sardonyx.ops.spatial.geometry import check_image
from sardonyx.ops.spatial.interpolation import Pixels, Tap, clamp, cubic_taps, fractional, linear_taps


@register
class GridSample(Operator):
    since = 20
    align_corners: int
    mode: str
    padding_mode: str

    def validate(self) -> None:
        self.choice("mode", ("nearest", "linear", "cubic", "bilinear", "bicubic"))
        self.choice("padding_mode", ("zeros", "border", "reflection"))
        self.mode = self.mode.removeprefix("bi")

    def upgrade(self, b: Builder, x: Value, grid: Value) -> Value:
        """Opset 16 has only images, but ONNX Runtime also samples volumes there."""
        return b.GridSample(x, grid, **{**self.attributes, "mode": self.mode})

    def infer(self, x: TensorType, grid: TensorType) -> TensorType:
        shape = self.unknown_shape(grid.rank) if x.shape is None else x.shape
        check_image(shape)
        rank = len(shape) - 2
        batch, *sizes, _ = agreed_shape(grid, (shape[0], *[None] * rank, rank), "the grid")
        return x.with_shape((batch, shape[1], *sizes))

    def decompose(self, b: Builder, x: Value, grid: Value) -> Value:
        self.infer(x.tensor, grid.tensor)
        interpolates, rank = self.mode != "nearest", x.rank - 2
        if interpolates and x.dtype.kind in "Oc":
            raise UnsupportedError(f"{self.mode} interpolation of {dtypes.onnx_name(x.dtype)} is not supported")
        image = b.cast(x, fractional(x.dtype)) if interpolates else x
        grid = b.cast(grid, FLOAT64 if interpolates and image.dtype == FLOAT64 else dtypes.working(grid.dtype))
        # The grid names the innermost axis first.
        sizes = [length(b, x, axis + 2) for axis in range(rank)]
        axes = [(self._place(b, b.Gather(grid, -1 - axis, axis=-1), size), size) for axis, size in enumerate(sizes)]
        pixels, batch = Pixels(b, image), along(b, indices_along(b, x, 0), rank)
        if interpolates:
            y = total(pixels.weighted(batch, [self._taps(b, place, size, image.dtype) for place, size in axes]))
        else:
            y = pixels.at(batch, [self._padded(b, b.cast(b.Round(place), INT64), size) for place, size in axes])
        return b.cast(b.Transpose(y, perm=[0, rank + 1, *range(1, rank + 1)]), x.dtype)

    def _place(self, b: Builder, coordinate: Value, size: Value) -> Value:
        """A coordinate between -1 and 1, in pixels."""
        extent = b.cast(size, coordinate.dtype)
        place = (coordinate + 1) / 2 * (extent - 1) if self.align_corners else ((coordinate + 1) * extent - 1) / 2
        return place if self.padding_mode == "reflection" else _near_image(b, place, extent)

    def _taps(self, b: Builder, place: Value, size: Value, dtype: DType) -> list[Tap]:
        taps = linear_taps(b, place) if self.mode == "linear" else cubic_taps(b, place, -0.75)
        return [Tap(self._padded(b, tap.index, size), b.cast(tap.weight, dtype)) for tap in taps]

    def _padded(self, b: Builder, index: Value, size: Value) -> Value:
        if self.padding_mode != "reflection":
            return clamp(b, index, size) if self.padding_mode == "border" else index
        # Reflection is about the outermost pixels' centres with `align_corners`, and otherwise about their edges.
        period = b.Max(2 * (size - 1 if self.align_corners else size), 1)
        index = b.Mod(index, period)
        return b.Min(index, (period if self.align_corners else period - 1) - index)


@register
class AffineGrid(Operator):
    grows = True
    align_corners: int

    def infer(self, theta: TensorType, size: TensorType) -> TensorType:
        (entries,) = agreed_shape(size, [None], "size")
        rank = entries - 2 if isinstance(entries, int) else static(agreed_shape(theta, [None] * 3, "theta")[1])
        if rank not in (2, 3):
            raise ShapeError(f"a grid has 2 or 3 spatial axes, not {rank}")
        dims.agree(entries, rank + 2, "the length of size and the image's rank")
        batch, _, *sizes = self.unknown_shape(rank + 2) if size.value is None else size.elements()
        if any(isinstance(each, int) and each < 0 for each in sizes):
            raise ShapeError(f"size {list(size.elements())} cannot be negative")
        batch, *_ = agreed_shape(theta, (None if size.value is None else batch, rank, rank + 1), "theta")
        return theta.with_shape((batch, *sizes, rank))

    def decompose(self, b: Builder, theta: Value, size: Value) -> Value:
        rank, dtype = self.infer(theta.tensor, size.tensor).rank - 2, dtypes.working(theta.dtype)
        if size.tensor.value is None:  # Otherwise `infer` has checked it.
            channels, extents = b.Slice(size, [1], [2]), b.Slice(size, [2], [rank + 2])
            fitting = b.Concat(b.size(theta, 0), channels, b.Max(extents, 0), axis=0)
            size = checked(b, size, b.Equal(size, fitting), "sizes cannot be negative, and the first is theta's batch")
        matrices = b.Unsqueeze(b.cast(theta, dtype), range(1, rank + 1))
        grid = b.Gather(matrices, rank, axis=-1)
        for column in reversed(range(rank)):
            count = b.Gather(size, rank + 1 - column)
            extent = b.cast(count, dtype)
            centered = 2 * count_up(b, count, column + 1, dtype) + 1 - extent
            grid += b.Gather(matrices, column, axis=-1) * (
                centered / (b.Max(extent - 1, 1.0) if self.align_corners else extent)
            )
        return b.cast(grid, theta.dtype)


@register
class DeformConv(Filtering):
    offset_group: int

    def validate(self) -> None:
        super().validate()
        require_positive(self, "offset_group")

    def infer(
        self,
        x: TensorType,
        w: TensorType,
        offset: TensorType,
        bias: TensorType | None = None,
        mask: TensorType | None = None,
    ) -> TensorType:
        geometry, (batch, filters, *counts) = self.layout(x, w, bias)
        if x.shape is not None and dims.equal(x.shape[1] % self.offset_group, 0) is False:
            raise ShapeError(f"{x.shape[1]} channels do not divide into {self.offset_group} offset groups")
        taps = self.offset_group * dims.product(geometry.kernel)
        agreed_shape(offset, (batch, taps * len(counts), *counts), "the offsets")
        agreed_shape(mask, (batch, taps, *counts), "the mask")
        return x.with_shape((batch, filters, *counts))

    def decompose(
        self, b: Builder, x: Value, w: Value, offset: Value, bias: Value | None = None, mask: Value | None = None
    ) -> Value:
        """Sample the input for each tap, then mix taps and channels with a pointwise convolution."""
        self.infer(x.tensor, w.tensor, offset.tensor, *(None if each is None else each.tensor for each in (bias, mask)))
        geometry, _ = self.layout(x.tensor, w.tensor, None)
        rank, dtype = x.rank - 2, dtypes.working(x.dtype)
        kernel, counts = b.shape(w, 2), b.shape(offset, 2)

        def regroup(value: Value, *shape: Value | int) -> Value:
            """Each group of offsets becomes an image of its own."""
            return b.Reshape(b.cast(value, dtype), [b.size(x, 0) * self.offset_group, *shape], allowzero=1)

        image = regroup(x, b.size(x, 1) / self.offset_group, b.shape(x, 2))
        shifts = regroup(offset, kernel, rank, counts)
        axes = []
        for axis, slide in enumerate(geometry):
            tap = along(b, indices_along(b, w, axis + 2), 2 * rank - 1 - axis)
            window = along(b, indices_along(b, offset, axis + 2), rank - 1 - axis)
            regular = b.cast(tap * slide.dilation + window * slide.stride - static(slide.before), dtype)
            position = regular + b.Gather(shifts, axis, axis=rank + 1)
            axes.append(linear_taps(b, _near_image(b, position, b.cast(length(b, x, axis + 2), dtype))))
        seen = total(Pixels(b, image).weighted(along(b, indices_along(b, image, 0), 2 * rank), axes))
        if mask is not None:
            seen *= along(b, regroup(mask, kernel, counts), 1)
        depth = b.size(w, 1)
        for axis in range(rank):
            depth *= b.size(w, axis + 2)
        columns = b.Transpose(seen, perm=[0, 2 * rank + 1, *range(1, 2 * rank + 1)])
        columns = b.Reshape(columns, [b.size(x, 0), depth * self.group, counts], allowzero=1)
        weights = b.Reshape(b.cast(w, dtype), [b.size(w, 0), depth, *[1] * rank], allowzero=1)
        return b.cast(
            b.Conv(columns, weights, None if bias is None else b.cast(bias, dtype), group=self.group), x.dtype
        )


def _near_image(b: Builder, position: Value, extent: Value) -> Value:
    """Clamp to just outside the image, where every tap reads padding anyway. This keeps the indices finite."""
    return b.Clip(position, -3.0, extent + 2)
