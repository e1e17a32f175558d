import numpy as np

from tests.operators.sample import Draw, Sample

draw = Draw(32)


def split(heads=6, groups=6, queries=3, keys=7):
    return [draw.floats(2, heads, queries, 10), draw.floats(2, groups, keys, 10), draw.floats(2, groups, keys, 9)]


def past(groups):
    return [draw.floats(2, groups, 4, 10), draw.floats(2, groups, 4, 9)]


def angles(*shape):
    return [draw.floats(*shape, low=-1, high=1) for _ in range(2)]


def linear(rule, queries=4, values=2, decay=None, beta=None, **attributes):
    inputs = [draw.floats(3, 5, width) / 2 for width in (queries * 6, 2 * 6, values * 7)]
    inputs.append(draw.floats(3, values, 6, 7))
    inputs.append(decay and draw.floats(3, 5, decay, high=0))
    inputs.append(beta and draw.floats(3, 5, beta, low=0, high=1))
    attributes.update(update_rule=rule, q_num_heads=queries, kv_num_heads=2)
    return Sample("LinearAttention", inputs, attributes, opset=27, outputs=2)


one_row_hidden = draw.booleans(3, 7) & (np.arange(3) != 1)[:, None]
packed = [draw.floats(2, 3, 60), draw.floats(2, 7, 20), draw.floats(2, 7, 18)]

SAMPLES = [
    Sample("Attention", split(), opset=23),
    Sample("Attention", [*split(groups=2), draw.floats(6, 3, 7)], {"scale": 0.2, "softcap": 1.5}, opset=23),
    Sample("Attention", [*split(groups=1), one_row_hidden], opset=24),
    Sample("Attention", [*split(groups=3, keys=3), None, *past(3)], {"is_causal": 1}, opset=23, outputs=3),
    Sample(
        "Attention",
        [*packed, draw.floats(2, 1, 3, 11), *past(2)],
        {"q_num_heads": 6, "kv_num_heads": 2, "qk_matmul_output_mode": 3},
        opset=24,
        outputs=4,
    ),
    Sample("Attention", [*split(groups=2), None, None, None, np.array([5, 7])], {"is_causal": 1}, opset=24),
    Sample("Attention", [each.astype(np.float16) for each in split()], opset=24),
    Sample("RotaryEmbedding", [draw.floats(2, 3, 5, 14), *angles(9, 7), draw.integers(2, 5, low=0, high=9)], opset=23),
    Sample("RotaryEmbedding", [draw.floats(2, 5, 42), *angles(2, 5, 7)], {"num_heads": 3, "interleaved": 1}, opset=23),
    Sample("RotaryEmbedding", [draw.floats(2, 3, 5, 14), *angles(2, 5, 3)], {"rotary_embedding_dim": 6}, opset=23),
    Sample(
        "RotaryEmbedding",
        [draw.floats(2, 5, 42), *angles(9, 2), draw.integers(2, 5, low=0, high=9)],
        {"num_heads": 3, "interleaved": 1, "rotary_embedding_dim": 4},
        opset=23,
    ),
    linear("linear", scale=0.3),
    linear("gated", decay=12),
    linear("delta", queries=2, beta=1),
    linear("gated_delta", decay=2, beta=2),
]
