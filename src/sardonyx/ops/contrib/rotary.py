"""Rotary embeddings that look their angles up by position."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from sardonyx.errors import ModelError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.types import TensorType
from sardonyx.ops.attention.rotary import Rotation
from sardonyx.ops.building import indices_along
from sardonyx.ops.composite import Sizes, rank_of
from sardonyx.ops.contrib.base import Contrib
from sardonyx.ops.registry import register

_TOKENS = ("batch", "sequence")


class RotationByPosition(Contrib, Rotation):
    input_names = ("input", "position_ids", "cos_cache", "sin_cache")
    integer_inputs = ("position_ids",)
    output_names = ("output",)
    fixed_attributes: ClassVar = {"is_packed_batching": 0, "scale": 1.0}

    def validate(self) -> None:
        super().validate()
        if self.rotary_embedding_dim and not self.num_heads:
            raise ModelError("rotary_embedding_dim needs num_heads")

    def match_inputs(self, x: TensorType, cos: TensorType, sin: TensorType) -> Sizes:
        sizes = Sizes(self)
        sizes.match("cos_cache", cos, "positions", "pairs")
        sizes.match("sin_cache", sin, "positions", "pairs")
        self.match_input(sizes, x)
        return sizes


@register
class RotaryEmbedding(RotationByPosition):
    """`position_ids` has a position for each token, or is a single number: that of the first token."""

    def infer(self, x: TensorType, position_ids: TensorType, cos: TensorType, sin: TensorType) -> TensorType:
        sizes = self.match_inputs(x, cos, sin)
        sizes.match_broadcast("position_ids", position_ids, *([1] if rank_of(position_ids) == 1 else _TOKENS))
        return x.plain()

    def build(self, b: Builder, x: Value, position_ids: Value, cos: Value, sin: Value) -> Value:
        if position_ids.rank < 2:
            position_ids = b.Unsqueeze(b.cast(position_ids, dtypes.INT64) + indices_along(b, x, -2), [0])
        return self.rotated(b, x, b.Gather(cos, position_ids), b.Gather(sin, position_ids))


@register
class MRotaryEmbedding(RotationByPosition):
    """Qwen's multimodal form. A token has a time, a row and a column, and each rotates a share of the pairs."""

    #: How many pairs each of the three positions rotates.
    mrope_section: tuple[int, ...]
    #: 0 if the shares follow one another, and 1 if they take turns.
    mrope_layout: int = 0

    def validate(self) -> None:
        super().validate()
        if len(self.mrope_section) != 3 or min(self.mrope_section) < 0:
            raise ModelError(f"mrope_section must be three counts, but is {list(self.mrope_section)}")
        if self.mrope_layout not in (0, 1):
            raise ModelError(f"mrope_layout must be 0 or 1, but is {self.mrope_layout}")

    def infer(self, x: TensorType, position_ids: TensorType, cos: TensorType, sin: TensorType) -> TensorType:
        sizes = self.match_inputs(x, cos, sin)
        sizes["pairs"] = sum(self.mrope_section)
        sizes.match("position_ids", position_ids, 3, *_TOKENS)
        return x.plain()

    def build(self, b: Builder, x: Value, position_ids: Value, cos: Value, sin: Value) -> Value:
        # For each pair, which of the three positions rotates it.
        sources = np.repeat(range(3), self.mrope_section)
        if self.mrope_layout:
            turns, sources = np.divmod(np.arange(len(sources)), 3)
            sources[turns >= np.take(self.mrope_section, sources)] = 0
        positions = [b.Gather(position_ids, source) for source in range(3)]

        def look_up(table: Value) -> Value:
            time, row, column = (b.Gather(table, each) for each in positions)
            return b.Where(b.constant(sources == 0), time, b.Where(b.constant(sources == 1), row, column))

        return self.rotated(b, x, look_up(cos), look_up(sin))
