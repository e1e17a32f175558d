"""Rotary position embedding: pairs of features are rotated by an angle that depends on the token's position."""

from __future__ import annotations

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.types import TensorType
from sardonyx.ops.attention.heads import unpack_heads
from sardonyx.ops.building import reshape
from sardonyx.ops.composite import Composite, Sizes, rank_of
from sardonyx.ops.registry import register


def rotate(b: Builder, x: Value, cos: Value, sin: Value, *, interleaved: bool, heads_axis: int = 1) -> Value:
    """Rotate the leading features of each head of `x`, by angles whose shape is [batch, sequence, pairs].

    A pair is two neighbours if `interleaved`, and otherwise one feature from each half of those that rotate.
    """
    cos, sin = b.Unsqueeze(cos, [heads_axis]), b.Unsqueeze(sin, [heads_axis])
    pairs = b.size(cos, -1)
    width = pairs * 2
    if interleaved:
        real, imaginary = (b.Slice(x, [start], width, [-1], [2]) for start in (0, 1))
    else:
        real, imaginary = b.Slice(x, [0], pairs, [-1]), b.Slice(x, pairs, width, [-1])
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        parts = [reshape(b, b.Concat(*(b.Unsqueeze(each, [-1]) for each in parts), axis=-1), b.shape(x, 0, 3), width)]
    if not dims.equal(2 * cos.dims[-1], x.dims[-1]):
        parts.append(b.Slice(x, width, b.size(x, -1), [-1]))
    return b.Concat(*parts, axis=-1) if len(parts) > 1 else parts[0]


def check_pairs(sizes: Sizes) -> None:
    if dims.at_most(2 * sizes["pairs"], sizes["head size"]) is False:
        raise ShapeError(f"{sizes['pairs']} pairs of features do not fit heads of size {sizes['head size']}")


class Rotation(Composite):
    """What the standard's RotaryEmbedding shares with that of com.microsoft."""

    interleaved: int = 0
    num_heads: int = 0
    rotary_embedding_dim: int = 0

    def validate(self) -> None:
        super().validate()
        if self.num_heads < 0:
            raise ModelError(f"num_heads is negative: {self.num_heads}")
        if self.rotary_embedding_dim < 0 or self.rotary_embedding_dim % 2:
            raise ModelError(f"rotary_embedding_dim must be even and not negative, but is {self.rotary_embedding_dim}")

    def match_input(self, sizes: Sizes, x: TensorType) -> None:
        """Check `x` against angles that are already in `sizes`."""
        if rank_of(x) == 3:
            sizes.match("the input", x, "batch", "sequence", "width")
            heads = self.num_heads or sizes.divide("width", 2 * sizes["pairs"])
            sizes["head size"] = sizes.divide("width", heads) if self.num_heads else 2 * sizes["pairs"]
        else:
            sizes.match("the input", x, "batch", "heads", "sequence", "head size")
        rotating = self.rotary_embedding_dim or sizes["head size"]
        dims.agree(rotating, 2 * sizes["pairs"], "the number of rotated features and twice the caches' last axis")
        check_pairs(sizes)

    def rotated(self, b: Builder, x: Value, cos: Value, sin: Value) -> Value:
        if x.rank == 4:
            return rotate(b, x, cos, sin, interleaved=bool(self.interleaved))
        heads = unpack_heads(b, x, self.num_heads or b.size(x, 2) / (b.size(cos, -1) * 2))
        return reshape(b, rotate(b, heads, cos, sin, interleaved=bool(self.interleaved), heads_axis=2), b.shape(x))


@register
class RotaryEmbedding(Rotation):
    def infer(
        self, x: TensorType, cos: TensorType, sin: TensorType, position_ids: TensorType | None = None
    ) -> TensorType:
        if rank_of(x) == 3 and not self.num_heads:
            raise ShapeError("an input of rank 3 needs num_heads")
        sizes = Sizes(self)
        rows = ("rows", "columns") if position_ids is None else ("positions",)
        sizes.match("cos_cache", cos, *rows, "pairs")
        sizes.match("sin_cache", sin, *rows, "pairs")
        sizes.match("position_ids", position_ids, "rows", "columns")
        self.match_input(sizes, x)
        sizes.match_broadcast("the positions", TensorType(None, sizes.shape("rows", "columns")), "batch", "sequence")
        return x.plain()

    def build(self, b: Builder, x: Value, cos: Value, sin: Value, position_ids: Value | None = None) -> Value:
        if position_ids is not None:
            cos, sin = b.Gather(cos, position_ids), b.Gather(sin, position_ids)
        return self.rotated(b, x, cos, sin)
