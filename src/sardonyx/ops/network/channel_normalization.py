"""Normalizations of [batch, channel, ...] data, with a scale and a bias for each channel."""

from __future__ import annotations

from typing import Any

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.types import TensorType
from sardonyx.ops.building import along, widened
from sardonyx.ops.checks import agreed_shape, check_inputs, check_least_rank
from sardonyx.ops.network.layer_normalization import StashTypeNormalization
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register
from sardonyx.ops.statistics import arrays
from sardonyx.ops.statistics.standardize import standardize, standardize_with_variance


def _channels(operator: Operator, x: TensorType, least_rank: int, **parameters: TensorType) -> Dim:
    """The number of channels, which is also the length of each parameter."""
    check_least_rank(x.shape, least_rank, "the input")
    channels = operator.unknown() if x.shape is None else x.dims[1] if x.rank > 1 else 1
    for name, parameter in parameters.items():
        (channels,) = agreed_shape(parameter, (channels,), name)
    return channels


def _per_channel(b: Builder, parameter: Value, x: Value) -> Value:
    """A vector, in the type of `x` and shaped to run along its second axis."""
    return along(b, b.cast(parameter, x.dtype), x.rank - 2)


@register
class BatchNormalization(Operator):
    since = 14
    epsilon: float
    momentum: float
    training_mode: int

    def validate(self) -> None:
        if not self.is_outdated and not self.training_mode and any(self.node.outputs[1:]):
            raise ModelError("it has running statistics as outputs, but training_mode is off")

    def reference(self, x: Array, *parameters: Array) -> tuple[Array, ...]:
        check_inputs(self, x, *parameters)
        wide, along_channels = dtypes.widen(x), (-1, *(1,) * (x.ndim - 2))
        scale, bias, mean, variance = (each.astype(wide.dtype).reshape(along_channels) for each in parameters)
        running: list[Array] = []
        if self.training_mode:
            result, mean, _, variance = arrays.standardize(wide, (0, *range(2, x.ndim)), self.epsilon)
            result *= scale
            for old, new in zip(parameters[2:], (mean, variance), strict=True):
                running.append(
                    (old.astype(new.dtype) * self.momentum + new.ravel() * (1 - self.momentum)).astype(old.dtype)
                )
        else:
            factor = scale / np.sqrt(variance + self.epsilon)
            result = (wide - mean) * factor
            if not (is_finite := np.isfinite(result)).all():  # The difference may overflow where the result does not.
                result = np.where(is_finite, result, (wide / 2 - mean / 2) * factor * 2)
        result += bias
        return result.astype(x.dtype, copy=False), *running

    def infer(
        self, x: TensorType, scale: TensorType, bias: TensorType, mean: TensorType, variance: TensorType
    ) -> tuple[TensorType, ...]:
        channels = _channels(self, x, 1, scale=scale, bias=bias, mean=mean, variance=variance)
        return x.plain(), mean.with_shape([channels]), variance.with_shape([channels])

    def decompose(self, b: Builder, x: Value, *parameters: Value) -> Any:
        if self.training_mode:
            return self._train(b, x, *parameters)[:3]
        # What depends on the parameters alone folds where those are constant.
        wide = widened(b, x)
        scale, bias, mean, variance = (b.cast(each, wide.dtype) for each in parameters)
        factor = scale / b.Sqrt(variance + self.epsilon)
        if self._has_huge_shift(wide.dtype, *parameters):
            half_mean, factor, half_bias = (_per_channel(b, each, wide) for each in (mean / 2, factor, bias / 2))
            return b.cast(((wide / 2 - half_mean) * factor + half_bias) * 2, x.dtype)
        shift = bias - mean * factor
        return b.cast(wide * _per_channel(b, factor, wide) + _per_channel(b, shift, wide), x.dtype)

    def _has_huge_shift(self, dtype: DType, *parameters: Value) -> bool:
        """Whether the parameters are known to be so large that `x * factor` can overflow where the result does not."""
        known = [each.constant for each in parameters]
        if any(each is None for each in known):
            return False
        scale, bias, mean, variance = (np.asarray(each, np.float64) for each in known)
        with np.errstate(all="ignore"):
            shift = np.abs(bias) + np.abs(mean * scale) / np.sqrt(variance + self.epsilon)
        limits = np.finfo(dtype)
        return bool((shift > limits.max * limits.eps / 8).any())  # Less is lost in rounding beside the largest number.

    def _train(self, b: Builder, x: Value, scale: Value, bias: Value, *old: Value) -> tuple[Value, ...]:
        """The result, the new running mean and variance, and the mean and variance of the batch."""
        (y, mean, _), variance = standardize_with_variance(b, x, [0, *range(2, x.rank)], self.epsilon)
        result = b.cast(y * _per_channel(b, scale, y) + _per_channel(b, bias, y), x.dtype)
        current = [b.Reshape(each, b.shape(scale), allowzero=1) for each in (mean, variance)]
        running = (
            b.cast(b.cast(before, now.dtype) * self.momentum + now * (1 - self.momentum), before.dtype)
            for before, now in zip(old, current, strict=True)
        )
        return result, *running, *(b.cast(each, x.dtype) for each in current)

    def upgrade(self, b: Builder, x: Value, *parameters: Value) -> tuple[Value, ...]:
        """`is_test`, or else the number of outputs, gives the mode. With `spatial` 0, each position is a channel."""
        is_training = not self.attributes.get("is_test", not any(self.node.outputs[1:]))
        rank = max(len(each.tensor.shape or ()) for each in parameters)
        is_flattened = not self.attributes.get("spatial", 1) and rank > 1
        data, vectors = x, parameters
        if is_flattened:
            data, vectors = b.Flatten(x, axis=1), tuple(b.Reshape(each, [-1]) for each in parameters)
        if is_training and x.tensor.shape is not None:
            result, *statistics = self._train(b, data, *vectors)
        else:
            result, *statistics = b.multi(
                "BatchNormalization",
                data,
                *vectors,
                outputs=3 if is_training else 1,
                epsilon=self.epsilon,
                momentum=self.momentum,
                training_mode=is_training,
            )
            if any(self.node.outputs[1:]):  # In test mode, the statistics that were used are those that were given.
                statistics = [b.Identity(each) for each in (statistics or vectors[2:]) * 2]
        if is_flattened:
            result = b.Reshape(result, b.shape(x), allowzero=1)
            statistics = [b.Reshape(each, b.shape(parameters[0]), allowzero=1) for each in statistics]
        return result, *statistics


@register
class InstanceNormalization(Operator):
    since = 6
    epsilon: float

    def infer(self, x: TensorType, scale: TensorType, bias: TensorType) -> TensorType:
        _channels(self, x, 2, scale=scale, bias=bias)
        return x.plain()

    def decompose(self, b: Builder, x: Value, scale: Value, bias: Value) -> Value:
        self.infer(x.tensor, scale.tensor, bias.tensor)
        y = standardize(b, x, range(2, x.rank), self.epsilon).y
        return b.cast(y * _per_channel(b, scale, y) + _per_channel(b, bias, y), x.dtype)


@register
class GroupNormalization(StashTypeNormalization):
    since = 21
    num_groups: int

    def validate(self) -> None:
        super().validate()
        if self.num_groups < 1:
            raise ModelError(f"num_groups must be positive, not {self.num_groups}")

    def infer(self, x: TensorType, scale: TensorType, bias: TensorType) -> TensorType:
        channels = _channels(self, x, 2, scale=scale, bias=bias)
        if dims.equal(channels % self.num_groups, 0) is False:
            raise ShapeError(f"{channels} channels do not divide into {self.num_groups} groups")
        return x.plain()

    def decompose(self, b: Builder, x: Value, scale: Value, bias: Value) -> Value:
        self.infer(x.tensor, scale.tensor, bias.tensor)
        # The channel axis is only split, and the parameters likewise, so that everything fuses over one shape.
        groups: list[int | Value] = [self.num_groups, b.size(x, 1) / self.num_groups]
        grouped = b.Reshape(self.stashed(b, x), [b.size(x, 0), *groups, b.shape(x, 2)], allowzero=1)
        y = standardize(b, grouped, range(2, x.rank + 1), self.epsilon).y
        scale, bias = (
            b.Reshape(b.cast(each, y.dtype), [*groups, *[1] * (x.rank - 2)], allowzero=1) for each in (scale, bias)
        )
        return b.Reshape(b.cast(y * scale + bias, x.dtype), b.shape(x), allowzero=1)

    def upgrade(self, b: Builder, x: Value, *parameters: Value) -> Value:
        """Opset 18 has a scale and a bias for each group."""
        groups: list[int | Value] = [self.num_groups, b.size(x, 1) / self.num_groups]
        repeated = (b.Reshape(b.Expand(b.Unsqueeze(each, [1]), groups), b.size(x, 1)) for each in parameters)
        return b.GroupNormalization(x, *repeated, num_groups=self.num_groups, epsilon=self.epsilon)
