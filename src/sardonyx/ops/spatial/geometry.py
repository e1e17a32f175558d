"""The positions of a sliding window on an image: the arithmetic that convolution and pooling share.

An *image* is laid out as (batch, channels, *sizes), and a tensor of *windows* as (batch, channels, *counts).
A convolution goes from the first to the second, and a transposed one goes back, with the same `Geometry`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np
from numpy.lib.stride_tricks import as_strided

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import Array
from sardonyx.ir.primitives import Window
from sardonyx.ir.types import TensorType, Unknown, static
from sardonyx.ops.operator import Operator


@dataclass(frozen=True)
class Slide:
    """The geometry of a sliding window along one axis."""

    size: Dim
    kernel: Dim
    stride: int
    dilation: int
    before: Dim = 0
    after: Dim = 0
    #: How far beyond the padding a window may hang, as with `ceil_mode`.
    overhang: Dim = 0

    @property
    def extent(self) -> Dim:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> Dim:
        return (self.size + self.before + self.after + self.overhang - self.extent) // self.stride + 1

    @property
    def reach(self) -> Dim:
        """How far the last window goes beyond the image; negative if it stops short."""
        return self.span(self.count) - self.before - self.size

    def span(self, count: Dim) -> Dim:
        """The length from the start of the first of `count` windows to the end of the last."""
        return (count - 1) * self.stride + self.extent


@dataclass(frozen=True)
class Geometry:
    slides: tuple[Slide, ...]

    def __iter__(self) -> Iterator[Slide]:
        return iter(self.slides)

    @property
    def sizes(self) -> Shape:
        return tuple(slide.size for slide in self)

    @property
    def counts(self) -> Shape:
        return tuple(slide.count for slide in self)

    @property
    def kernel(self) -> Shape:
        return tuple(slide.kernel for slide in self)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(slide.stride for slide in self)

    @property
    def dilations(self) -> tuple[int, ...]:
        return tuple(slide.dilation for slide in self)

    @property
    def before(self) -> Shape:
        return tuple(slide.before for slide in self)

    @property
    def window(self) -> Window:
        return Window(self.kernel, self.strides, self.dilations, self.before, tuple(slide.after for slide in self))

    @property
    def is_moderate(self) -> bool:
        """Whether positions in the padded image fit in 64 bits, also in a kernel that never stores that image."""
        numbers = (each for slide in self for each in (slide.stride, slide.extent, slide.before, slide.after))
        return all(dims.at_most(each, 2**48) for each in numbers)

    def absorb_padding(self) -> Geometry:
        """The same windows, on an image that has the padding as a part of it."""
        return Geometry(
            tuple(replace(slide, size=slide.size + slide.before + slide.after, before=0, after=0) for slide in self)
        )

    def taps(self) -> Iterator[tuple[int, ...]]:
        """The positions in the kernel, called taps, in row-major order."""
        return np.ndindex(*numbers(self.kernel))

    def by_tap(self, patches: Array) -> list[Array]:
        """For each of `taps`, the view of `patches` that holds that element of every window."""
        taps_first = np.moveaxis(patches, (0, 1), (len(self.slides), len(self.slides) + 1))
        return [taps_first[tap] for tap in self.taps()]

    def patches(self, image: Array, fill: Any = 0) -> Array:
        """A view (batch, channels, *kernel, *counts) of the windows on `image`, padded with `fill`."""
        if any(slide.before or static(slide.reach) > 0 for slide in self):
            canvas, inside = self._canvas(image.shape[:2], fill, image.dtype)
            inside[...] = image
            image = canvas
        return self._view(image, writeable=False)

    def fold(self, patches: Array) -> Array:
        """The adjoint of `patches`: the image in which each pixel is the sum of its appearances."""
        zero = "" if patches.dtype == object else 0
        canvas, inside = self._canvas(patches.shape[:2], zero, patches.dtype)
        # Windows overlap, but one tap never touches a pixel twice.
        for pixels, terms in zip(self.by_tap(self._view(canvas, writeable=True)), self.by_tap(patches), strict=True):
            np.add(pixels, terms, out=pixels)
        return inside

    def _canvas(self, leading: Sequence[int], fill: Any, dtype: Any) -> tuple[Array, Array]:
        """An array that holds both the image and all windows, and the image's part of it."""
        sizes = [static(slide.before + slide.size) + max(static(slide.reach), 0) for slide in self]
        canvas = np.full((*leading, *sizes), fill, dtype)
        return canvas, canvas[:, :, *(slice(slide.before, slide.before + slide.size) for slide in self)]

    def _view(self, canvas: Array, *, writeable: bool) -> Array:
        steps = np.array(canvas.strides[2:])
        shape = (*canvas.shape[:2], *numbers(self.kernel), *numbers(self.counts))
        strides = (*canvas.strides[:2], *steps * self.dilations, *steps * self.strides)
        # `as_strided` goes through the array interface, which cannot name the types of ml_dtypes.
        raw = canvas if canvas.dtype.isbuiltin == 1 else canvas.view(f"V{canvas.itemsize}")
        view = as_strided(raw, shape, strides, writeable=writeable)
        return view if raw is canvas else view.view(canvas.dtype)


class Sliding(Operator):
    """An operator with the standard's window attributes. Those that its schema lacks keep their defaults."""

    grows = True
    may_be_costly = True
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0
    dilations: tuple[int, ...] = ()
    kernel_shape: tuple[int, ...] = ()
    output_padding: tuple[int, ...] = ()
    output_shape: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    def validate(self) -> None:
        self.auto_pad = self.auto_pad or "NOTSET"
        self.choice("auto_pad", ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"))
        least = {"dilations": 1, "kernel_shape": 1, "strides": 1, "output_padding": 0, "output_shape": 0, "pads": 0}
        for name, bound in least.items():
            if min(values := getattr(self, name), default=bound) < bound:
                raise ModelError(f"{name} must be at least {bound}, but are {list(values)}")
        if any(self.pads) and self.auto_pad != "NOTSET":
            raise ModelError(f"pads {list(self.pads)} cannot be combined with auto_pad {self.auto_pad}")

    @property
    def pads_to_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def image_shape(self, image: TensorType, rank: int | None = None) -> Shape:
        """The dimensions of `image`. If its rank is not known, `rank` or the kernel may tell."""
        if image.shape is not None:
            check_image(image.shape)
            return image.shape
        if rank is None and not self.kernel_shape:
            raise Unknown("rank")
        shape = self.unknown_shape(len(self.kernel_shape) + 2 if rank is None else rank)
        check_image(shape)
        return shape

    def check_attribute_lengths(self, rank: int) -> None:
        """Refuse window attributes that do not fit `rank` spatial axes."""
        for name, length in (("strides", rank), ("dilations", rank), ("pads", 2 * rank)):
            if values := getattr(self, name):
                _per_axis(name, values, length, 0)

    def over(self, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> Geometry:
        """The geometry of a convolution or pooling over an image of these sizes."""
        slides = []
        for slide in self._slides(sizes, kernel):
            if self.pads_to_same:
                slide = self._centered(slide, slide.span(dims.ceil_divide(slide.size, slide.stride)) - slide.size)
            elif self.ceil_mode:  # It rounds up, but adds no window that would start beyond the image.
                slide = replace(slide, overhang=dims.minimum(slide.stride - 1, slide.extent - 1 - slide.after))
            if dims.at_most(0, slide.count) is False:
                padded = slide.size + slide.before + slide.after
                raise ShapeError(f"a window of extent {slide.extent} does not fit a padded size of {padded}")
            slides.append(slide)
        return Geometry(tuple(slides))

    def under(self, counts: Sequence[Dim], kernel: Sequence[Dim]) -> Geometry:
        """The geometry of a transposed convolution of `counts` windows. Padding crops, and negative padding extends."""
        rank = len(counts)
        extras = _per_axis("output_padding", self.output_padding, rank, 0)
        # Some exporters put the batch and the channels into output_shape as well.
        wanted = self.output_shape[2:] if len(self.output_shape) == rank + 2 else self.output_shape
        wanted = _per_axis("output_shape", wanted, rank, 0)
        slides = []
        for slide, count, extra, given in zip(self._slides(counts, kernel), counts, extras, wanted, strict=True):
            span = slide.span(count)
            size = span + extra - slide.before - slide.after
            if self.output_shape or self.pads_to_same:
                size = given if self.output_shape else count * slide.stride
                slide = self._centered(slide, span + extra - size)
            if dims.at_most(0, size) is False:
                raise ShapeError(f"pads {list(self.pads)} crop more than the {span + extra} elements of the output")
            slides.append(replace(slide, size=size, after=span - slide.before - size))
        return Geometry(tuple(slides))

    def _slides(self, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> Iterator[Slide]:
        rank = len(sizes)
        if len(kernel) != rank:
            raise ShapeError(f"a kernel of shape {list(kernel)} does not fit {rank} spatial axes")
        if any(isinstance(length, int) and length < 1 for length in kernel):
            raise ShapeError(f"a kernel of shape {list(kernel)} is empty")
        strides = _per_axis("strides", self.strides, rank, 1)
        dilations = _per_axis("dilations", self.dilations, rank, 1)
        pads = _per_axis("pads", self.pads, 2 * rank, 0)
        return map(Slide, sizes, kernel, strides, dilations, pads[:rank], pads[rank:])

    def _centered(self, slide: Slide, total: Dim) -> Slide:
        total = dims.maximum(total, 0)
        before = (total if self.auto_pad == "SAME_UPPER" else total + 1) // 2
        return replace(slide, before=before, after=total - before)


def numbers(shape: Sequence[Dim]) -> tuple[int, ...]:
    return tuple(map(static, shape))


def are_static(shape: Sequence[Dim]) -> TypeGuard[Sequence[int]]:
    return all(isinstance(dim, int) for dim in shape)


def check_image(shape: Sequence[Dim]) -> None:
    if len(shape) < 3:
        raise ShapeError(f"the input needs a batch, channels and a spatial axis, but has shape {list(shape)}")


def _per_axis(name: str, values: tuple[int, ...], length: int, default: int) -> tuple[int, ...]:
    if values and len(values) != length:
        raise ShapeError(f"{name} must have {length} entries for this input, but are {list(values)}")
    return values or (default,) * length
