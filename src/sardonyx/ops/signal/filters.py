"""Windows and the mel filter bank."""

from __future__ import annotations

import numpy as np

from sardonyx import scalar
from sardonyx.errors import RunError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT32, FLOAT64, Array
from sardonyx.ir.primitives import Map
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import check_inputs, check_one_element, size_from
from sardonyx.ops.elementwise.truncation import truncate_scalar
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.scalar import Scalar


class CosineWindow(Operator):
    """The sum over k of `terms[k] * cos(2 pi k n / period)`."""

    grows = True
    output_datatype: int
    periodic: int

    @property
    def terms(self) -> tuple[float, ...]:
        raise NotImplementedError

    def reference(self, size: Array) -> Array:
        check_inputs(self, size)
        dtype = dtypes.from_code(self.output_datatype)
        angles = 2 * np.pi * np.arange(size.item()) / (size.item() - (not self.periodic))
        window = np.cos(np.outer(angles, range(len(self.terms)))) @ self.terms
        # By way of float32, in which the standard defines them: a peak of 1 must not be truncated to 0.
        return np.asarray(window.astype(np.float32) if dtypes.is_integer(dtype) else window).astype(dtype)

    def infer(self, size: TensorType) -> TensorType:
        return TensorType(dtypes.from_code(self.output_datatype), (size_from(self, "size", size, least=0),))

    def lower(self, size: TensorType) -> Map:
        def formula(count: Scalar) -> Scalar:
            angle = 2 * np.pi * scalar.position(0).astype(FLOAT64) / (count.astype(FLOAT64) - int(not self.periodic))
            window = sum(term * scalar.cos(angle * k) for k, term in enumerate(self.terms))
            assert isinstance(window, Scalar)
            dtype = dtypes.from_code(self.output_datatype)
            window = window if dtype == FLOAT64 else window.astype(FLOAT32)
            return truncate_scalar(window, dtype) if dtypes.is_integer(dtype) else window.astype(dtype)

        return Map.of(formula, size)


@register
class HannWindow(CosineWindow):
    terms = (0.5, -0.5)


@register
class BlackmanWindow(CosineWindow):
    terms = (0.42, -0.5, 0.08)


@register
class HammingWindow(CosineWindow):
    since = 29
    alpha: float
    beta: float

    @property
    def terms(self) -> tuple[float, ...]:
        return self.alpha, -self.beta

    def upgrade(self, b: Builder, size: Value) -> Value:
        return b.HammingWindow(size, alpha=25 / 46, beta=21 / 46, **self.attributes)


@register
class MelWeightMatrix(Operator):
    grows = True
    output_datatype: int

    def reference(self, bands: Array, length: Array, rate: Array, lower: Array, upper: Array) -> Array:
        check_inputs(self, bands, length, rate, lower, upper)
        hertz = np.array([lower.item(), upper.item()], float)
        bins_per_hertz, bins = (length.item() + 1) / rate.item(), np.arange(length.item() // 2 + 1)[:, None]
        if not 0 <= hertz[0] <= hertz[1] or np.floor(hertz[1] * bins_per_hertz) >= len(bins):
            raise RunError(f"the edges {hertz.tolist()} must rise, and lie between 0 and half of the rate {rate}")
        # As in the standard's test case, the corners stop a step short of the upper edge, and fall on whole bins.
        lowest, highest = 2595 * np.log10(1 + hertz / 700)
        mels = np.linspace(lowest, highest, bands.item() + 2, endpoint=False)
        corners = np.floor(700 * (10 ** (mels / 2595) - 1) * bins_per_hertz)
        left, peak, right = corners[:-2], corners[1:-1], corners[2:]
        slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
        return np.where(bins == peak, 1, np.maximum(slopes, 0)).astype(dtypes.from_code(self.output_datatype))

    def infer(self, bands: TensorType, length: TensorType, rate: TensorType, *edges: TensorType) -> TensorType:
        size_from(self, "sample_rate", rate)
        for edge in edges:
            check_one_element(edge.shape, "an edge")
        shape = size_from(self, "dft_length", length) // 2 + 1, size_from(self, "num_mel_bins", bands, least=0)
        return TensorType(dtypes.from_code(self.output_datatype), shape)

    def gradient(self, b: Builder, back: Backward, *inputs: Value) -> None:
        return None  # The edges only choose whole bins.
