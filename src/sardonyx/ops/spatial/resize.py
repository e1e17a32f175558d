"""Resize and Upsample, as resamplings along single axes."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from sardonyx.errors import ModelError, ShapeError, UnsupportedError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import FLOAT32, INT64, DType
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.types import TensorType, Unknown, normalize_axes
from sardonyx.ops.building import length
from sardonyx.ops.checks import agreed_shape, checked
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register
from sardonyx.ops.spatial.geometry import are_static
from sardonyx.ops.spatial.interpolation import fractional
from sardonyx.ops.spatial.resampling import ROUNDINGS, TRANSFORMATIONS, Resampler, ResizedAxis

#: A scale with a numerator up to here, such as 2, 3/2 or 1/8, times the size of an image is exact in float32.
_EXACT_NUMERATOR = 256


@register
class Resize(Operator):
    """Sizes follow from scales in float32, the scales' own type: 10 elements at 0.7 give 7."""

    grows = True
    since = 11
    antialias: int = 0
    axes: tuple[int, ...] = ()
    coordinate_transformation_mode: str = "asymmetric"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    keep_aspect_ratio_policy: str = "stretch"
    mode: str
    nearest_mode: str = "floor"

    def validate(self) -> None:
        self.choice("mode", ("nearest", "linear", "cubic"))
        self.choice("coordinate_transformation_mode", TRANSFORMATIONS)
        self.choice("nearest_mode", ROUNDINGS)
        self.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    def resized_axes(self, rank: int) -> tuple[int, ...]:
        axes = normalize_axes(self.axes or range(rank), rank)
        if len(set(axes)) < len(axes):
            raise ShapeError(f"axes {list(self.axes)} repeat")
        return axes

    def infer(
        self,
        x: TensorType,
        roi: TensorType | None = None,
        scales: TensorType | None = None,
        sizes: TensorType | None = None,
    ) -> TensorType:
        given = [each for each in (scales, sizes) if each is not None and each.shape != (0,)]
        if x.shape is None and not self.axes and len(given) == 1 and isinstance(rank := given[0].size, int):
            x = x.with_shape(self.unknown_shape(rank))
        axes = self.resized_axes(x.rank)
        shape, before = list(x.dims), [x.dims[axis] for axis in axes]
        try:
            after = self._sizes(before, scales, sizes)
        except Unknown:
            after = self.unknown_shape(len(axes))
        for axis, size in zip(axes, after, strict=True):
            shape[axis] = size
        return x.with_shape(shape)

    def _sizes(self, before: Sequence[Dim], scales: TensorType | None, sizes: TensorType | None) -> Shape:
        if scales is not None and _goes_by_scales(scales, sizes, len(before)):
            factors = scales.array()
            if not np.all((factors > 0) & np.isfinite(factors)):
                raise ShapeError(f"scales must be positive and finite, but are {factors.tolist()}")
            return tuple(map(self._scaled, before, factors))
        if sizes is None:
            raise ShapeError("either scales or sizes must be given")
        agreed_shape(sizes, [len(before)], "sizes")
        wanted = sizes.elements()
        for old, new in zip(before, wanted, strict=True):
            if dims.at_most(0, new) is False or (old == 0 and dims.equal(new, 0) is False):
                raise ShapeError(f"sizes {list(before)} cannot be resized to {list(wanted)}")
        if self.keep_aspect_ratio_policy == "stretch":
            return wanted
        if not (are_static(before) and are_static(wanted)):
            raise Unknown("aspect ratio")
        old_sizes = np.array(before, FLOAT32)
        ratios = np.array(wanted, FLOAT32) / np.maximum(old_sizes, 1)
        scale = ratios.min() if self.keep_aspect_ratio_policy == "not_larger" else ratios.max()
        return tuple(int(size) for size in old_sizes * scale + 0.5)

    def _scaled(self, size: Dim, scale: np.float32) -> Dim:
        if scale == 1:
            return size
        if isinstance(size, int):
            return int(np.float32(size) * scale)
        ratio = Fraction(float(scale))
        return size * ratio.numerator // ratio.denominator if ratio.numerator <= _EXACT_NUMERATOR else self.unknown()

    def decompose(
        self, b: Builder, x: Value, roi: Value | None = None, scales: Value | None = None, sizes: Value | None = None
    ) -> Value:
        interpolates = self.mode != "nearest"
        if interpolates and x.dtype.kind in "Oc":
            raise UnsupportedError(f"{self.mode} interpolation of {dtypes.onnx_name(x.dtype)} is not supported")
        method = Resampler(
            self.mode,
            self.coordinate_transformation_mode,
            self.nearest_mode,
            self.cubic_coeff_a,
            bool(self.antialias),
            bool(self.exclude_outside),
            self.extrapolation_value,
        )
        changes = self._changing_axes(b, x, roi, scales, sizes)
        if not changes:
            return b.Identity(x)
        y = b.cast(x, fractional(x.dtype)) if interpolates else x
        y = method.extrapolate(b, method.resample(b, y, changes), changes)
        if interpolates and not dtypes.is_float(x.dtype):
            y = b.Round(y)
            if dtypes.is_integer(x.dtype):  # Cubic weights overshoot. No float64 is as large as 2**63 - 1 exactly.
                limits = np.iinfo(x.dtype)
                y = b.Clip(y, float(limits.min), float(limits.max - (limits.max >> 53)))
        return b.cast(y, x.dtype)

    def _changing_axes(
        self, b: Builder, x: Value, roi: Value | None, scales: Value | None, sizes: Value | None
    ) -> list[ResizedAxis]:
        """The resampling of each axis that may change."""
        axes = self.resized_axes(x.rank)
        scale_type, size_type = (None if each is None else each.tensor for each in (scales, sizes))
        shape = self.infer(x.tensor, None, scale_type, size_type).dims
        dtype = FLOAT32 if self.mode == "nearest" else fractional(x.dtype)
        if scale_type is None or not _goes_by_scales(scale_type, size_type, len(axes)):
            scales = None
        sizes_are_exact = scales is None and self.keep_aspect_ratio_policy == "stretch"
        counts, scales = self._counts_and_scales(b, b.Gather(b.shape(x), axes), scales, sizes, dtype)
        if self.crops and roi is not None and roi.tensor.shape != (0,):
            agreed_shape(roi.tensor, [2 * len(axes)], "roi")
        else:
            roi = b.constant([0] * len(axes) + [1] * len(axes), dtype)

        changes = []
        for entry, axis in enumerate(axes):
            size, count = length(b, x, axis), b.Gather(counts, entry)
            scale = b.cast(b.Gather(scales, entry), dtype)
            start, end = (b.cast(b.Gather(roi, each), dtype) for each in (entry, entry + len(axes)))
            is_unscaled = dims.equal(shape[axis], x.dims[axis]) if sizes_are_exact else _equals(scale, 1)
            facts = is_unscaled, _equals(start, 0), _equals(end, 1)
            if all(facts):
                continue
            stays = None if False in facts else b.Equal(scale, 1.0) & b.Equal(start, 0.0) & b.Equal(end, 1.0)
            if scale.constant is not None and not sizes_are_exact:
                ratio = Fraction(float(scale.constant))
                fits = max(ratio.numerator, ratio.denominator) < dims.UNREACHABLE
                if fits and shape[axis] == x.dims[axis] * ratio.numerator // ratio.denominator:
                    count = size * ratio.numerator / ratio.denominator  # Inference can follow integers, but not floats.
            changes.append(ResizedAxis(axis, size, count, scale, start, end, stays))
        return changes

    def _counts_and_scales(
        self, b: Builder, before: Value, scales: Value | None, sizes: Value | None, dtype: DType
    ) -> tuple[Value, Value]:
        """`_sizes` as a graph, with the scale of each axis. `scales` is None if the node goes by sizes."""
        if scales is not None:
            if scales.constant is None:
                scales = checked(b, scales, (scales > 0) & (scales < np.inf), "scales must be positive and finite")
            return b.cast(b.cast(before, FLOAT32) * scales, INT64), scales
        assert sizes is not None
        if sizes.tensor.value is None:
            is_reachable = b.Or(b.Equal(sizes, 0), (sizes > 0) & (before > 0))
            sizes = checked(b, sizes, is_reachable, "sizes cannot be negative, nor positive for an empty axis")
        if self.keep_aspect_ratio_policy == "stretch":
            return sizes, b.cast(sizes, dtype) / b.Max(b.cast(before, dtype), 1.0)
        ratios = b.cast(sizes, FLOAT32) / b.Max(b.cast(before, FLOAT32), 1.0)
        scale = b.op("ReduceMin" if self.keep_aspect_ratio_policy == "not_larger" else "ReduceMax", ratios)
        return b.cast(b.cast(before, FLOAT32) * scale + 0.5, INT64), b.Expand(scale, b.shape(before))

    def upgrade(self, b: Builder, x: Value, scales: Value) -> Value:
        attributes = {"mode": self.mode, "coordinate_transformation_mode": "asymmetric"}
        if self.mode != "nearest" or (scales.constant is not None and np.all(scales.constant >= 1)):
            return b.Resize(x, None, scales, nearest_mode="floor", **attributes)
        # Opset 10 does not say how to round. ONNX Runtime rounds up where it shrinks, and down where it enlarges.
        x = b.Resize(x, None, b.Min(scales, 1.0), nearest_mode="ceil", **attributes)
        return b.Resize(x, None, b.Max(scales, 1.0), nearest_mode="floor", **attributes)


@register
class Upsample(Operator):
    grows = True
    since = NEWEST[""] + 1  # Resize has replaced it, so every node is outdated.
    mode: str
    height_scale: float
    width_scale: float

    def validate(self) -> None:
        self.choice("mode", ("nearest", "linear", "bilinear"))

    def upgrade(self, b: Builder, x: Value, scales: Value | None = None) -> Value:
        if scales is None:
            given = self.attributes["scales"] if self.node.version >= 7 else (1, 1, self.height_scale, self.width_scale)
            scales = b.constant(given, FLOAT32)
        if scales.constant is None:
            scales = checked(b, scales, scales >= 1, "scales must be at least 1")
        elif not np.all(scales.constant >= 1):
            raise ModelError(f"scales must be at least 1, but are {scales.constant.tolist()}")
        mode = self.mode.removeprefix("bi")
        return b.Resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _goes_by_scales(scales: TensorType, sizes: TensorType | None, count: int) -> bool:
    lacks_scales, lacks_sizes = _is_absent(scales), _is_absent(sizes)
    if lacks_scales is False and lacks_sizes is False:
        raise ShapeError("scales and sizes cannot both be given")
    if lacks_scales is None and lacks_sizes is None:
        raise Unknown("which of scales and sizes is empty")
    if lacks_scales or lacks_sizes is False:
        return False
    agreed_shape(scales, [count], "scales")
    return True


def _is_absent(vector: TensorType | None) -> bool | None:
    """Opset 11 has no absent scales, so an empty tensor stands for an absent one. None if that depends on the run."""
    if vector is None:
        return True
    return None if vector.shape is None else dims.equal(vector.size, 0)


def _equals(scalar: Value, number: int) -> bool | None:
    return None if scalar.constant is None else bool(scalar.constant == number)
