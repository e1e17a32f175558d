"""What the transformers optimizer writes for diffusion models, whatever the device they are meant for."""

from __future__ import annotations

from typing import ClassVar

from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.types import TensorType, normalize_axis
from sardonyx.ops.building import along
from sardonyx.ops.checks import require_positive
from sardonyx.ops.composite import Sizes, rank_of
from sardonyx.ops.contrib.base import Contrib
from sardonyx.ops.contrib.layout import Windowed, to_channels_first, to_channels_last
from sardonyx.ops.registry import register


@register
class BiasAdd(Contrib):
    input_names = ("X", "bias", "skip")
    output_names = ("Y",)

    def infer(self, x: TensorType, bias: TensorType, skip: TensorType) -> TensorType:
        if x.shape is not None:
            sizes = Sizes(self)
            sizes.match("bias", bias, x.shape[normalize_axis(-1, x.rank)])
            sizes.match_broadcast("skip", skip, *x.shape)
        return x.plain()

    def build(self, b: Builder, x: Value, bias: Value, skip: Value) -> Value:
        return x + bias + skip


@register
class BiasSplitGelu(Contrib):
    """The first half of the last axis, times the GELU of the second half."""

    input_names = ("X", "bias")
    output_names = ("Y",)

    def infer(self, x: TensorType, bias: TensorType) -> TensorType:
        sizes = Sizes(self)
        sizes.match("X", x, "batch", "pixels", "width")
        sizes.match("bias", bias, "width")
        return x.with_shape(sizes.shape("batch", "pixels", sizes.divide("width", 2)))

    def build(self, b: Builder, x: Value, bias: Value) -> Value:
        values, gates = b.multi("Split", x + bias, outputs=2, axis=-1, num_outputs=2)
        return values * b.Gelu(gates)


@register
class NhwcConv(Contrib, Windowed):
    """The channels come last in the weights too."""

    input_names = ("X", "W", "B")
    optional_inputs = ("B",)
    output_names = ("Y",)
    group: int = 1

    def build(self, b: Builder, x: Value, weights: Value, bias: Value | None = None) -> Value:
        y = b.Conv(to_channels_first(b, x), to_channels_first(b, weights), bias, group=self.group, **self.window)
        return to_channels_last(b, y)


@register
class GroupNorm(Contrib):
    input_names: ClassVar[tuple[str, ...]] = ("X", "gamma", "beta")
    output_names: ClassVar[tuple[str, ...]] = ("Y",)
    groups: int
    #: 1 applies SiLU to the result.
    activation: int
    channels_last: int = 1
    epsilon: float = 9.999999747378752e-06  # 1e-5 as float32.

    def validate(self) -> None:
        super().validate()
        require_positive(self, "groups")
        self.choice("activation", ("none", "SiLU"))

    def infer(self, *inputs: TensorType | None) -> tuple[TensorType, ...]:
        given, sizes = dict(zip(self.input_names, self.all_inputs(inputs), strict=True)), Sizes(self)
        axes = ["batch", "height", "width"]
        axes.insert(3 if self.channels_last else 1, "channels")
        sizes.match("X", given["X"], *axes)
        for name in ("gamma", "beta", "bias"):
            sizes.match(name, given.get(name), "channels")
        if rank_of(skip := given.get("skip")) == 2:
            sizes.match("skip", skip, "batch", "channels")
        else:
            sizes.match_broadcast("skip", skip, *axes)
        sizes.divide("channels", self.groups)
        return (given["X"].with_shape(sizes.shape(*axes)),) * len(self.output_names)

    def normalize(self, b: Builder, x: Value, gamma: Value, beta: Value) -> Value:
        y = b.GroupNormalization(
            to_channels_first(b, x) if self.channels_last else x,
            b.cast(gamma, x.dtype),
            b.cast(beta, x.dtype),
            num_groups=self.groups,
            epsilon=self.epsilon,
            stash_type=dtypes.to_code(x.dtype),
        )
        y = y * b.Sigmoid(y) if self.activation else y
        return to_channels_last(b, y) if self.channels_last else y

    def build(self, b: Builder, *inputs: Value | None) -> Value | tuple[Value, Value]:
        return self.normalize(b, *self.all_inputs(inputs))


@register
class SkipGroupNorm(GroupNorm):
    input_names = ("X", "gamma", "beta", "skip", "bias")
    optional_inputs = ("bias",)
    output_names = ("Y", "S")

    def build(self, b: Builder, *inputs: Value | None) -> tuple[Value, Value]:
        x, gamma, beta, skip, bias = self.all_inputs(inputs)
        if skip.rank == 2:
            skip = b.Unsqueeze(skip, [1, 2] if self.channels_last else [2, 3])
        total = x + skip if bias is None else x + skip + along(b, bias, 0 if self.channels_last else 2)
        return self.normalize(b, total, gamma, beta), total
