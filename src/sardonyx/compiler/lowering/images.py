"""Views of an image, whose axes are batch, channel and then any number of spatial ones."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import Emitter, broadcast
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.primitives import Window


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def along_channels(vector: Tensor, shape: Shape) -> Tensor:
    return broadcast(vector.with_axes([*vector.axes, *[(1, 0)] * (len(shape) - 2)]), shape)


def split_groups(tensor: Tensor, axis: int, groups: int) -> Tensor:
    """`axis` as two: the group, and the index within it."""
    axes = tensor.axes
    length, stride = axes[axis]
    axes[axis : axis + 1] = (groups, stride * (length // groups)), (length // groups, stride)
    return tensor.with_axes(axes)


def extent_of(window: Window, shape: Shape) -> Shape:
    """How much of the padded input the windows span."""
    geometry = zip(shape[2:], window.kernel, window.strides, window.dilations, strict=True)
    return tuple((length - 1) * stride + (taps - 1) * dilation + 1 for length, taps, stride, dilation in geometry)


def padded_image(
    emitter: Emitter,
    data: Tensor,
    before: Sequence[Dim],
    extent: Shape,
    fill: float | Tensor,
    channels: Dim | None = None,
    *,
    is_planar: bool = False,
) -> Tensor:
    """At least `extent`, and channels last unless `is_planar`.

    The whole input is kept, so that its producer can write it in place.
    """
    order = range(len(data.shape)) if is_planar else channels_last(len(data.shape))
    spans = zip(extent, before, data.shape[2:], strict=True)
    shape = (
        data.shape[0],
        channels or data.shape[1],
        *(dims.maximum(needed, start + length) for needed, start, length in spans),
    )
    padded = emitter.padded(data, (0, 0, *before), shape, fill, order)
    return padded if padded.strides[order[-1]] in (0, 1) else emitter.arranged(padded, order)


def windows_of(padded: Tensor, window: Window, shape: Shape) -> Tensor:
    """The axes batch, channel, each window's position, and each tap within it."""
    strides = padded.strides[2:]
    positions = zip(shape[2:], (a * b for a, b in zip(strides, window.strides, strict=True)), strict=True)
    taps = zip(window.kernel, (a * b for a, b in zip(strides, window.dilations, strict=True)), strict=True)
    return padded.with_axes([(shape[0], padded.strides[0]), padded.axes[1], *positions, *taps])


def as_rows(image: Tensor, groups: int) -> Tensor:
    """An image, or its windows, as a GEMM takes it: group, batch, pixel, any taps, channel."""
    return split_groups(image, 1, groups).permuted([1, 0, *range(3, len(image.shape) + 1), 2])
