"""Convolution, and its transpose."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sardonyx.errors import ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import Array
from sardonyx.ir.primitives import Convolution
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import agreed_shape, require_positive
from sardonyx.ops.operator import Backward
from sardonyx.ops.registry import register
from sardonyx.ops.spatial.adjoints import Adjoints
from sardonyx.ops.spatial.geometry import Geometry, Sliding, numbers

#: The reference unfolds a batch in parts of about this many elements, which stay in the cache.
_UNFOLDED = 1 << 21


class Filtering(Sliding):
    """An operator that multiplies sliding windows by weights, in groups of channels."""

    group: int = 1
    transposed = False

    def validate(self) -> None:
        super().validate()
        require_positive(self, "group")

    def layout(self, x: TensorType, w: TensorType, bias: TensorType | None) -> tuple[Geometry, Shape]:
        """Check that the inputs fit each other, and return the window geometry and the output's shape."""
        batch, channels, *sizes = self.image_shape(x, None if w.shape is None else w.rank)
        if self.kernel_shape and len(self.kernel_shape) != len(sizes):
            raise ShapeError(f"kernel_shape {list(self.kernel_shape)} does not fit {len(sizes)} spatial axes")
        whole, part, *kernel = agreed_shape(w, (None, None, *(self.kernel_shape or [None] * len(sizes))), "W")
        if dims.equal(whole % self.group, 0) is False:
            raise ShapeError(f"the weights' {whole} channels do not divide into {self.group} groups")
        taken, given = (whole, part * self.group) if self.transposed else (part * self.group, whole)
        dims.agree(channels, taken, "the input's channels and those that the weights take")
        (given,) = agreed_shape(bias, [given], "the bias")
        geometry = self.under(sizes, kernel) if self.transposed else self.over(sizes, kernel)
        return geometry, (batch, given, *(geometry.sizes if self.transposed else geometry.counts))

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        windows = inputs[0] if self.transposed else outputs[0]
        return 2 * windows.size * dims.product(inputs[1].dims[1:])


class _Convolving(Filtering):
    def product(self, geometry: Geometry, x: Array, w: Array) -> Array:
        """The result without the bias, in an array of its own."""
        raise NotImplementedError

    def reference(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        bias_type = None if bias is None else TensorType(shape=bias.shape)
        geometry, _ = self.layout(TensorType(shape=x.shape), TensorType(shape=w.shape), bias_type)
        y = self.product(geometry, dtypes.widen(x), dtypes.widen(w))
        if bias is not None:
            y += np.expand_dims(dtypes.widen(bias), tuple(range(1, x.ndim - 1)))
        return y.astype(x.dtype, copy=False)

    def infer(self, x: TensorType, w: TensorType, bias: TensorType | None = None) -> TensorType:
        return TensorType(x.dtype or w.dtype, self.layout(x, w, bias)[1])

    def lower(self, x: TensorType, w: TensorType, bias: TensorType | None = None) -> Convolution:
        return Convolution(self.layout(x, w, bias)[0].window, self.group, self.transposed)

    def gradient(
        self, b: Builder, back: Backward, x: Value, w: Value, bias: Value | None = None
    ) -> tuple[Value | None, ...]:
        geometry, _ = self.layout(x.tensor, w.tensor, None)
        image, windows = (back.grad, x) if self.transposed else (x, back.grad)
        shaped = (back.output, x) if self.transposed else (x, back.output)
        adjoints = Adjoints(b, self, geometry, *shaped, b.shape(w, 2))
        to_input = adjoints.to_windows if self.transposed else adjoints.to_image
        grads = (
            to_input(back.grad, w, self.group) if back.needed[0] else None,
            adjoints.to_weights(image, windows, self.group) if back.needed[1] else None,
        )
        if bias is None:
            return grads
        return *grads, b.ReduceSum(back.grad, [0, *range(2, len(geometry.slides) + 2)], keepdims=0)


@register
class Conv(_Convolving):
    def product(self, geometry: Geometry, x: Array, w: Array) -> Array:
        batch, (filters, width), counts = len(x), w.shape[:2], numbers(geometry.counts)
        taps, places = math.prod(w.shape[2:]), math.prod(counts)
        patches = geometry.patches(x)
        if width == 1 and self.group > 1 and taps <= places:
            return _depthwise(geometry, patches, w).reshape(batch, filters, *counts)
        matrices = w.reshape(self.group, filters // self.group, width * taps)
        y = np.empty((batch, self.group, filters // self.group, places), x.dtype)
        step = max(1, _UNFOLDED // max(1, math.prod(patches.shape[1:])))
        for start in range(0, batch, step):
            part = patches[start : start + step]
            np.matmul(matrices, part.reshape(len(part), self.group, width * taps, places), out=y[start : start + step])
        return y.reshape(batch, filters, *counts)


@register
class ConvTranspose(_Convolving):
    transposed = True

    def product(self, geometry: Geometry, x: Array, w: Array) -> Array:
        batch, width = len(x), len(w) // self.group
        matrices = w.reshape(self.group, width, math.prod(w.shape[1:])).swapaxes(1, 2)
        columns = x.reshape(batch, self.group, width, math.prod(x.shape[2:]))
        patches = matrices * columns if width == 1 else matrices @ columns
        return geometry.fold(patches.reshape(batch, self.group * w.shape[1], *w.shape[2:], *x.shape[2:]))


def _depthwise(geometry: Geometry, patches: Array, w: Array) -> Array:
    """With one channel in a group a matrix product gains nothing, so this sums over the taps."""
    batch, channels = patches.shape[:2]
    w = w.reshape(channels, len(w) // channels, *w.shape[2:], *[1] * len(geometry.slides))
    y = np.zeros((batch, *w.shape[:2], *numbers(geometry.counts)), w.dtype)
    term = np.empty_like(y)
    for seen, weight in zip(geometry.by_tap(patches), geometry.by_tap(w), strict=True):
        y += np.multiply(seen[:, :, None], weight, out=term)
    return y
