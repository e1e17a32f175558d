"""The graphs that carry gradients between an image, its windows and the weights."""

from __future__ import annotations

import functools
import operator
import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import UNREACHABLE
from sardonyx.ir.dtypes import INT64
from sardonyx.ir.types import static
from sardonyx.ops.spatial.geometry import Geometry, Sliding, are_static, numbers


@dataclass(frozen=True)
class Adjoints:
    """The adjoints of one node. Only the sizes of `image`, `windows` and `kernel` are used, if not static."""

    b: Builder
    node: Sliding
    geometry: Geometry
    image: Value
    windows: Value
    kernel: Value

    def to_windows(self, image: Value, weights: Value, groups: int = 1) -> Value:
        image, pads = self._padded(image)
        strides, dilations = self.geometry.strides, self.geometry.dilations
        result = self.b.Conv(image, weights, group=groups, pads=pads, strides=strides, dilations=dilations)
        if result.dims[2:] == self.geometry.counts:
            return result
        return self._trimmed(result, self.b.shape(self.windows, 2))

    def to_image(self, windows: Value, weights: Value, groups: int = 1) -> Value:
        before, reach = self.geometry.before, [slide.reach for slide in self.geometry]
        attributes = {"group": groups, "strides": self.geometry.strides, "dilations": self.geometry.dilations}
        if not (are_static(before) and are_static(reach)):
            return self._cropped(self.b.ConvTranspose(windows, weights, **attributes))
        pads, missed = [*before, *(max(each, 0) for each in reach)], [max(-each, 0) for each in reach]
        return self.b.ConvTranspose(windows, weights, pads=pads, output_padding=missed, **attributes)

    def to_weights(self, image: Value, windows: Value, groups: int) -> Value:
        """The windows are the kernel of a convolution that sums over the batch, in place of the channels."""
        b, swap = self.b, [1, 0, *self._axes]
        if are_static(reach := [slide.reach for slide in self.geometry]) and min(numbers(reach)) < 0:
            image = self._trimmed(image, b.constant([each if each < 0 else UNREACHABLE for each in numbers(reach)]))
        is_pointwise = all((slide.kernel, slide.before, slide.after) == (1, 0, 0) for slide in self.geometry)
        if groups == 1 and is_pointwise and not any(self.node.output_padding or ()):
            # As a plain GEMM, the result already has the weights' layout.
            (seen,), pixels = self.taps(image), string.ascii_letters[3 : len(self._axes) + 3]
            return b.Unsqueeze(b.Einsum(windows, seen, equation=f"ab{pixels},ac{pixels}->bc"), self._axes)
        if groups == 1:
            image = b.Transpose(image, perm=swap)
        else:
            batch, width, sizes = b.size(image, 0), b.size(image, 1) / groups, b.shape(image, 2)
            image = b.Reshape(image, [batch, groups, width, sizes], allowzero=1)
            image = b.Transpose(image, perm=[2, 1, 0, *range(3, image.rank)])
            image = b.Reshape(image, [width, batch * groups, sizes], allowzero=1)
        image, pads = self._padded(image)
        strides, dilations = self.geometry.dilations, self.geometry.strides
        kernel = b.Transpose(windows, perm=swap)
        result = b.Conv(image, kernel, group=groups, pads=pads, strides=strides, dilations=dilations)
        if result.dims[2:] != self.geometry.kernel:
            result = self._trimmed(result, self.kernel)
        return b.Transpose(result, perm=swap)

    def fully_padded(self, image: Value, fill: float = 0) -> Value:
        """`image` with the padding that its windows reach into."""
        image, pads = self._padded(image, fill)
        return self.b.Pad(image, pads, self.b.like(fill, image), self._axes) if any(pads) else image

    def taps(self, image: Value, fill: float = 0) -> list[Value]:
        """For each position in the kernel (a tap), the element of every window at that position."""
        image = self.fully_padded(image, fill)
        extents = np.array([slide.extent for slide in self.geometry])
        taps = []
        for tap in self.geometry.taps():
            starts = np.multiply(tap, self.geometry.dilations)
            ends = [int(end) or UNREACHABLE for end in starts + 1 - extents]
            taps.append(self.b.Slice(image, starts, ends, self._axes, self.geometry.strides))
        return taps

    def fold(self, taps: Sequence[Value]) -> Value:
        """The adjoint of `taps`."""
        for axis, slide in reversed(list(enumerate(self.geometry, 2))):
            length = static(slide.kernel)
            rows = [taps[start : start + length] for start in range(0, len(taps), length)]
            taps = [self._interleave(row, axis, slide.stride, slide.dilation) for row in rows]
        return self._cropped(taps[0])

    def _interleave(self, taps: Sequence[Value], axis: int, stride: int, dilation: int) -> Value:
        """A tap touches every `stride`th pixel. Taps with the same offset are added, and the sums interleaved."""
        b = self.b
        longest = (len(taps) - 1) * dilation // stride
        phases: list[list[Value]] = [[] for _ in range(stride)]
        for index, tap in enumerate(taps):
            shift, phase = divmod(index * dilation, stride)
            phases[phase].append(b.Pad(tap, [shift, longest - shift], None, [axis]) if longest else tap)
        first = phases[0][0]
        sums = [functools.reduce(operator.add, phase) if phase else b.full_like(first, 0) for phase in phases]
        if stride == 1:
            return sums[0]
        stacked = b.Concat(*(b.Unsqueeze(each, [axis + 1]) for each in sums), axis=axis + 1)
        shape = [b.size(first, each) * stride if each == axis else b.size(first, each) for each in range(first.rank)]
        return b.Reshape(stacked, shape, allowzero=1)

    @property
    def _axes(self) -> list[int]:
        return list(range(2, len(self.geometry.slides) + 2))

    def _padded(self, image: Value, fill: float = 0) -> tuple[Value, list[int]]:
        """An image, and the static pads that it still needs to hold every window."""
        before = self.geometry.before
        after = [each.reach if isinstance(each.reach, int) else each.after + each.overhang for each in self.geometry]
        if are_static(before) and are_static(after):
            return image, [*before, *(max(each, 0) for each in after)]
        padded = self.b.Pad(image, list(self._automatic_pads()), self.b.like(fill, image), self._axes)
        return padded, [0] * 2 * len(before)

    def _automatic_pads(self) -> tuple[Value, Value]:
        """The pads that `auto_pad` or `output_shape` imply, computed in the graph."""
        b = self.b
        strides, dilations = b.constant(self.geometry.strides, INT64), b.constant(self.geometry.dilations, INT64)
        span = (b.shape(self.windows, 2) - 1) * strides + (self.kernel - 1) * dilations + 1
        total = b.Max(span + b.constant(self.node.output_padding or 0, INT64) - b.shape(self.image, 2), 0)
        before = (total if self.node.auto_pad == "SAME_UPPER" else total + 1) / 2
        return before, total - before

    def _cropped(self, spread: Value) -> Value:
        """`spread`, which covers the padded image, cropped to the image."""
        b, before = self.b, self.geometry.before
        if not any(before) and spread.dims[2:] == self.geometry.sizes:
            return spread
        start = b.constant(numbers(before), INT64) if are_static(before) else self._automatic_pads()[0]
        return b.Pad(spread, [0 - start, b.shape(self.image, 2) + start - b.shape(spread, 2)], None, self._axes)

    def _trimmed(self, value: Value, sizes: Value) -> Value:
        return self.b.Slice(value, [0] * len(self._axes), sizes, self._axes)
