"""Fourier transforms. A signal's last axis holds its real part and, if it has two entries, its imaginary part."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from sardonyx.errors import ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import INT64, Array, DType
from sardonyx.ir.routines.fourier import FourierTransform, ShortTimeFourierTransform
from sardonyx.ir.types import TensorType, Unknown, normalize_axis, static
from sardonyx.ops.building import on_fed_axis
from sardonyx.ops.checks import check_inputs, check_least_rank, check_one_element, check_rank, size_from
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register

_LAST_SIGNAL_AXIS = TensorType.holding(-2)


def _numbers(signal: Array) -> Array:
    """`signal` as real or complex numbers, without its last axis."""
    parts = np.ascontiguousarray(dtypes.widen(signal))
    return (parts.view(np.result_type(parts, np.complex64)) if parts.shape[-1] == 2 else parts)[..., 0]


def _parts(numbers: Array, dtype: DType) -> Array:
    return np.ascontiguousarray(numbers[..., None]).view(numbers.real.dtype).astype(dtype, copy=False)


def _operations(length: Dim) -> int:
    """The conventional count for one complex transform, 5 n log2(n)."""
    return 5 * static(length) * (static(length) - 1).bit_length()


def _check_parts(count: Dim, required: int | None) -> None:
    if required is not None:
        dims.agree(count, required, "the last dimension and what a one-sided transform needs")
    elif isinstance(count, int) and count not in (1, 2):
        raise ShapeError(f"the last dimension must be 1 (real) or 2 (complex), but is {count}")


@register
class DFT(Operator):
    grows = True
    since = 20
    promoted: ClassVar = {"axis": 2}
    inverse: int
    onesided: int

    @property
    def gives_real(self) -> bool:
        return bool(self.inverse and self.onesided)

    def signal_axis(self, axis: int, rank: int) -> int:
        if normalize_axis(axis, rank) == rank - 1:
            raise ShapeError(f"axis {axis} is the one that holds real and imaginary parts")
        return axis % rank

    def default_length(self, given: Dim) -> Dim:
        return 2 * (given - 1) if self.gives_real else given

    def reference(self, signal: Array, length: Array | None = None, axis: Array | None = None) -> Array:
        check_inputs(self, signal, length, axis)
        along = self.signal_axis(-2 if axis is None else axis.item(), signal.ndim)
        count = static(self.default_length(signal.shape[along])) if length is None else length.item()
        transforms = (np.fft.rfft, np.fft.irfft) if self.onesided else (np.fft.fft, np.fft.ifft)
        if not signal.shape[along]:  # NumPy's irfft would read a first element.
            signal = np.zeros((*signal.shape[:along], 1, *signal.shape[along + 1 :]), signal.dtype)
        return _parts(transforms[bool(self.inverse)](_numbers(signal), count, along), signal.dtype)

    def infer(self, signal: TensorType, length: TensorType | None = None, axis: TensorType | None = None) -> TensorType:
        check_least_rank(signal.shape, 2, "the signal")
        if axis is not None:
            check_one_element(axis.shape, "axis")
        *shape, parts = signal.dims
        _check_parts(parts, 1 + bool(self.inverse) if self.onesided else None)
        given = None if length is None else size_from(self, "dft_length", length)
        axis = axis or _LAST_SIGNAL_AXIS
        if axis.constant is not None or len(shape) == 1:
            along = 0 if axis.constant is None else self.signal_axis(axis.ints()[0], signal.rank)
            count = self.default_length(shape[along]) if given is None else given
            shape[along] = count // 2 + 1 if self.onesided and not self.inverse else count
        elif self.onesided or length is not None:
            shape = list(self.unknown_shape(len(shape)))
        return signal.with_shape((*shape, 1 if self.gives_real else 2))

    def lower(
        self, signal: TensorType, length: TensorType | None = None, axis: TensorType | None = None
    ) -> FourierTransform:
        along = self.signal_axis((axis or _LAST_SIGNAL_AXIS).ints()[0], signal.rank)
        count = self.default_length(signal.dims[along]) if length is None else length.elements()[0]
        return FourierTransform(along, count, bool(self.inverse), bool(self.onesided))

    def decompose(self, b: Builder, signal: Value, length: Value | None = None, axis: Value | None = None) -> Value:
        if axis is None or (signal.rank > 2 and (self.onesided or length is not None)):
            raise Unknown("an axis that is absent, or that decides the shape")
        return on_fed_axis(
            b, axis, signal.rank, signal.rank - 1, lambda each: b.DFT(signal, length, each, **self.attributes)
        )

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        transform, shape = self.lower(*inputs), outputs[0].dims
        return dims.product((*shape[: transform.axis], *shape[transform.axis + 1 : -1])) * _operations(transform.length)

    def gradient(
        self, b: Builder, back: Backward, signal: Value, length: Value | None = None, axis: Value | None = None
    ) -> Value:
        """The transform is linear, and its adjoint is the opposite transform, scaled."""
        axis = b.constant(-2, INT64) if axis is None else axis
        axes = b.Reshape(axis, [1])
        given = b.Gather(b.shape(signal), axes)
        if length is None:
            count = 2 * (given - 1) if self.gives_real else given
        else:
            count = b.Reshape(b.cast(length, INT64), [1])
        scalar_count = b.Squeeze(count)
        grad = b.DFT(back.grad, scalar_count, axis, inverse=not self.inverse, onesided=self.gives_real)
        scale = b.CastLike(scalar_count, grad)
        grad = grad / scale if self.inverse else grad * scale
        if self.gives_real:
            # Each bin also stands for its mirror image, apart from the first and, at an even length, the last.
            bins = b.Range(0, scalar_count / 2 + 1, 1)
            is_mirrored = (bins > 0) & (2 * bins < scalar_count)
            others = np.delete(np.arange(signal.rank), self.signal_axis(axis.tensor.ints()[0], signal.rank))
            grad = grad * b.Unsqueeze(b.CastLike(is_mirrored, grad) + 1, others)
        # Undo the cutting or padding to the transform's length; a real signal has no imaginary part.
        return b.Pad(grad, b.Concat(b.shape(signal) * 0, b.shape(signal) - b.shape(grad), axis=0))


@register
class STFT(Operator):
    """A real signal may also come without its last axis, as PyTorch exports it."""

    grows = True
    onesided: int

    def frame_length(self, samples: Dim, window: TensorType | None, length: TensorType | None) -> Dim:
        sizes = [] if length is None else [size_from(self, "frame_length", length)]
        if window is not None:
            check_rank(window.shape, 1, "the window")
            sizes.append(self.unknown() if window.shape is None else window.size)
        return dims.agree(sizes[0], sizes[-1], "frame_length and the window's length") if sizes else samples

    def reference(self, signal: Array, step: Array, window: Array | None = None, length: Array | None = None) -> Array:
        check_inputs(self, signal, step, window, length)
        count = len(window) if window is not None else signal.shape[1] if length is None else length.item()
        numbers = _numbers(np.atleast_3d(signal))
        frames = np.lib.stride_tricks.sliding_window_view(numbers, count, axis=1)[:, :: step.item()]
        frames = frames if window is None else frames * dtypes.widen(window)
        return _parts((np.fft.rfft if self.onesided else np.fft.fft)(frames), signal.dtype)

    def infer(
        self, signal: TensorType, step: TensorType, window: TensorType | None = None, length: TensorType | None = None
    ) -> TensorType:
        shape = self.unknown_shape(3) if signal.shape is None else signal.shape
        if len(shape) not in (2, 3):
            raise ShapeError(f"the signal must have shape [batch, length, 1 or 2], but has rank {len(shape)}")
        batch, samples, parts = (*shape, 1)[:3]
        _check_parts(parts, 1 if self.onesided else None)
        count = self.frame_length(samples, window, length)
        if dims.at_most(count, samples) is False:
            raise ShapeError(f"a frame of {count} samples is longer than the signal's {samples}")
        frames = (samples - count) // size_from(self, "frame_step", step) + 1
        return signal.with_shape((batch, frames, count // 2 + 1 if self.onesided else count, 2))

    def lower(
        self, signal: TensorType, step: TensorType, window: TensorType | None = None, length: TensorType | None = None
    ) -> ShortTimeFourierTransform:
        count = self.frame_length(signal.dims[1], window, None) if length is None else length.elements()[0]
        return ShortTimeFourierTransform(count, step.elements()[0], bool(self.onesided))

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return dims.product(outputs[0].dims[:2]) * _operations(self.lower(*inputs).length)

    def decompose(
        self, b: Builder, signal: Value, step: Value, window: Value | None = None, length: Value | None = None
    ) -> Value:
        def scalar(size: Value) -> Value:
            return b.Squeeze(b.cast(size, INT64))

        signal = b.Unsqueeze(signal, [2]) if signal.rank == 2 else signal
        samples = scalar(b.size(signal, 1))
        count = scalar(b.shape(window)) if window is not None else samples if length is None else scalar(length)
        starts = b.Range(0, samples - count + 1, scalar(step))
        frames = b.Gather(signal, b.Unsqueeze(starts, [1]) + b.Range(0, count, 1), axis=1)
        return b.DFT(frames if window is None else frames * b.Unsqueeze(window, [1]), onesided=self.onesided)
