"""The recurrent layers of hybrid decoders: Qwen3.5's Gated DeltaNet, and LFM2's short convolution."""

from __future__ import annotations

from typing import Any, ClassVar

from sardonyx.errors import ModelError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.types import TensorType, normalize_axis
from sardonyx.ops.building import reshape
from sardonyx.ops.checks import require_positive
from sardonyx.ops.composite import Sizes
from sardonyx.ops.contrib.base import Contrib
from sardonyx.ops.registry import register

_TOKENS = ("batch", "sequence")


class Standardized(Contrib):
    """An operator that the standard has since adopted under the same name, with two outputs and without doubles."""

    output_names = ("output", "present_state")

    def standard(self, b: Builder, x: Value, *rest: Value | None, **attributes: Any) -> list[Value]:
        if x.tensor.dtype == dtypes.FLOAT64:
            raise self.refusal("an input of doubles")
        return b.multi(self.op_type, x, *rest, outputs=2, **attributes)


@register
class CausalConvWithState(Standardized):
    input_names = ("input", "weight", "bias", "past_state")
    optional_inputs = ("bias", "past_state")
    fixed_attributes: ClassVar = {"ndim": 1, "channels_last": 0, "state_window": 0}
    activation: str = "none"
    dilation: int = 1

    def decompose(self, b: Builder, *inputs: Any) -> tuple[Value, ...]:
        return tuple(self.standard(b, *inputs, activation=self.activation, dilation=self.dilation))


@register
class LinearAttention(Standardized):
    """Unlike in the standard, `kv_num_heads` counts the values' heads: queries and keys may have fewer."""

    input_names = ("query", "key", "value", "past_state", "decay", "beta")
    optional_inputs = input_names[3:]
    fixed_attributes: ClassVar = {"state_window": 0}
    q_num_heads: int
    kv_num_heads: int
    update_rule: str = "gated_delta"
    scale: float = 0.0
    #: A hint for kernels, which changes no result.
    chunk_size: int = 64

    def validate(self) -> None:
        super().validate()
        require_positive(self, "q_num_heads", "kv_num_heads")

    def decompose(self, b: Builder, *inputs: Any) -> tuple[Value, ...]:
        query, key, *rest = inputs
        heads, size = max(self.q_num_heads, self.kv_num_heads), b.size(query, 2) / self.q_num_heads
        results = self.standard(
            b,
            _repeat_heads(b, query, heads, size),
            _repeat_heads(b, key, self.kv_num_heads, size),
            *rest,
            q_num_heads=heads,
            kv_num_heads=self.kv_num_heads,
            update_rule=self.update_rule,
            scale=self.scale,
        )
        return tuple(results)


def _repeat_heads(b: Builder, x: Value, heads: int, size: Value) -> Value:
    """`x` is [batch, sequence, width]. Each of its heads of `size` features is repeated, until there are `heads`."""
    tokens, count = b.shape(x, 0, 2), b.size(x, 2) / size
    repeated = b.Expand(reshape(b, x, tokens, count, 1, size), [b.Div([heads], count), 1])
    return reshape(b, repeated, tokens, size * heads)


@register
class LinearAttentionGate(Contrib):
    """The decay and the update rate that LinearAttention takes."""

    input_names = ("a", "dt_bias", "decay_scale", "b")
    optional_inputs = ("b",)
    output_names = ("decay", "beta")

    def validate(self) -> None:
        super().validate()
        if self.wants(1) and not any(self.node.inputs[3:]):
            raise ModelError("the output 'beta' needs the input 'b'")

    def infer(
        self, a: TensorType, bias: TensorType, scale: TensorType, rate: TensorType | None = None
    ) -> tuple[TensorType, TensorType]:
        sizes = Sizes(self)
        sizes.match("a", a, *_TOKENS, "heads")
        sizes.match("dt_bias", bias, "heads")
        sizes.match("decay_scale", scale, "heads")
        sizes.match("b", rate, *_TOKENS, "heads")
        return a.plain(), a.plain()

    def build(
        self, b: Builder, a: Value, bias: Value, scale: Value, rate: Value | None = None
    ) -> tuple[Value, Value | None]:
        return scale * b.Softplus(a + bias), None if rate is None else b.Sigmoid(rate)


@register
class GatedRMSNorm(Contrib):
    """Normalizes each head, which is as long as `scale`, and multiplies it with the activated gate."""

    input_names = ("X", "scale", "gate")
    output_names = ("Y",)
    activation: str = "silu"
    epsilon: float = 9.999999747378752e-06  # 1e-5 as float32.

    def validate(self) -> None:
        super().validate()
        self.choice("activation", ("silu", "swish", "sigmoid"))

    def infer(self, x: TensorType, scale: TensorType, gate: TensorType) -> TensorType:
        sizes = Sizes(self)
        sizes.match("scale", scale, "head size")
        if x.shape is not None:
            sizes.match("gate", gate, *x.shape)
            sizes["width"] = x.shape[normalize_axis(-1, x.rank)]
            sizes.divide("width", "head size")
        return x.plain()

    def build(self, b: Builder, x: Value, scale: Value, gate: Value) -> Value:
        size = b.size(scale, 0)
        heads = reshape(b, x, b.shape(x, 0, -1), b.size(x, -1) / size, size)
        normal = b.RMSNormalization(heads, scale, epsilon=self.epsilon, stash_type=dtypes.to_code(x.dtype))
        opening = b.Sigmoid(gate) if self.activation == "sigmoid" else gate * b.Sigmoid(gate)
        return reshape(b, normal, b.shape(x)) * opening
