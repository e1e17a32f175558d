"""Linear attention: each head keeps a matrix that every token decays, writes to and reads from."""

from __future__ import annotations

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.types import TensorType
from sardonyx.ops.attention.scores import scaled
from sardonyx.ops.building import reshape
from sardonyx.ops.checks import require_positive
from sardonyx.ops.composite import Composite, Sizes
from sardonyx.ops.registry import register

_RULES = ("linear", "gated", "delta", "gated_delta")


@register
class LinearAttention(Composite):
    q_num_heads: int
    kv_num_heads: int
    v_num_heads: int = 0
    update_rule: str
    scale: float

    @property
    def state_heads(self) -> int:
        return self.v_num_heads or self.kv_num_heads

    @property
    def output_heads(self) -> int:
        return self.v_num_heads or self.q_num_heads

    def validate(self) -> None:
        require_positive(self, "q_num_heads", "kv_num_heads")
        self.choice("update_rule", _RULES)
        if self.v_num_heads < 0 or (self.v_num_heads and self.q_num_heads != self.kv_num_heads):
            raise ModelError(f"v_num_heads is {self.v_num_heads}: it must be 0, or positive with equal other counts")
        if self.output_heads % self.kv_num_heads:
            raise ModelError(f"{self.output_heads} heads cannot share {self.kv_num_heads} key heads evenly")
        for position, name, word in ((4, "decay", "gated"), (5, "beta", "delta")):
            if (word in self.update_rule) != any(self.node.inputs[position : position + 1]):
                verb = "needs" if word in self.update_rule else "does not take"
                raise ModelError(f"update_rule {self.update_rule!r} {verb} the input {name}")

    def infer(
        self,
        query: TensorType,
        key: TensorType,
        value: TensorType,
        past: TensorType | None = None,
        decay: TensorType | None = None,
        beta: TensorType | None = None,
    ) -> tuple[TensorType, ...]:
        sizes, heads = Sizes(self), self.state_heads
        for name, tensor in (("query", query), ("key", key), ("value", value), ("decay", decay), ("beta", beta)):
            sizes.match(name, tensor, "batch", "sequence", f"{name} width")
        sizes["key size"] = sizes.divide("query width", self.q_num_heads)
        sizes["key size"] = sizes.divide("key width", self.kv_num_heads)
        sizes["value size"] = sizes.divide("value width", heads)
        sizes.match("past_state", past, "batch", heads, "key size", "value size")
        for name, other in (("decay", heads * sizes["key size"]), ("beta", 1)):
            if all(dims.equal(sizes[f"{name} width"], width) is False for width in (heads, other)):
                raise ShapeError(f"the last axis of {name} must be {heads} or {other}, not {sizes[f'{name} width']}")
        state = query if past is None else past
        return (
            query.with_shape(sizes.shape("batch", "sequence", self.output_heads * sizes["value size"])),
            state.with_shape(sizes.shape("batch", heads, "key size", "value size")),
            state.with_shape(sizes.shape("batch", "sequence", heads, "key size", "value size")),
        )

    def build(
        self,
        b: Builder,
        query: Value,
        key: Value,
        value: Value,
        past: Value | None = None,
        decay: Value | None = None,
        beta: Value | None = None,
    ) -> tuple[Value | None, ...]:
        # Each token's tensors are [batch, key heads, states for each key head, rows, columns].
        groups, members = self.kv_num_heads, self.state_heads // self.kv_num_heads
        batch, length = b.size(query, 0), b.size(query, 1)
        key_size, value_size = b.size(key, 2) / groups, b.size(value, 2) / self.state_heads

        def by_token(x: Value, *shape: int | Value) -> Value:
            return reshape(b, b.Transpose(x, perm=[1, 0, 2]), length, batch, groups, *shape)

        tokens = {
            "query": by_token(query, 1, self.q_num_heads // groups, key_size),
            "key": by_token(key, 1, 1, key_size),
            "value": by_token(value, members, 1, value_size),
        }
        if decay is not None:
            tokens["decay"] = by_token(b.Exp(decay), members, b.size(decay, 2) / self.state_heads, 1)
        if beta is not None:
            tokens["beta"] = by_token(b.Expand(beta, [self.state_heads]), members, 1, 1)
        shape = batch, groups, members, key_size, value_size
        initial = b.Expand(b.like(0, query), shape) if past is None else reshape(b, past, *shape)

        def step(state: Value, *slices: Value) -> list[Value]:
            token = dict(zip(tokens, slices, strict=True))
            if decay is not None:
                state = state * token["decay"]
            update = token["value"] if beta is None else token["beta"] * (token["value"] - token["key"] @ state)
            state = state + b.Transpose(token["key"], perm=[0, 1, 2, 4, 3]) * update
            return [state, token["query"] @ state, *([state] if self.wants(2) else [])]

        body = b.subgraph([initial.type, *(each.tensor.with_shape(each.dims[1:]) for each in tokens.values())], step)
        final, *traces = b.multi(
            "Scan", initial, *tokens.values(), outputs=len(body.outputs), body=body, num_scan_inputs=len(tokens)
        )
        read, *states = (b.Transpose(each, perm=[1, 0, 2, 3, 4, 5]) for each in traces)
        output = reshape(b, read, batch, length, value_size * self.output_heads)
        return (
            scaled(b, output, self.scale or None, key_size),
            reshape(b, final, batch, self.state_heads, key_size, value_size),
            reshape(b, states[0], batch, length, self.state_heads, key_size, value_size) if states else None,
        )
