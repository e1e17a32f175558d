import numpy as np

from tests.operators.sample import Draw, Sample, fixed

draw = Draw(33)


def contrib(op_type, *inputs, outputs=1, **attributes):
    return Sample(op_type, list(inputs), attributes, outputs=outputs, domain="com.microsoft")


def ids(*shape, high):
    return draw.integers(*shape, low=0, high=high, dtype=np.int32)


def angles(pairs):
    return [draw.floats(13, pairs, low=-1, high=1) for _ in range(2)]


def projected(mask=None, *rest, width=54, **attributes):
    inputs = draw.floats(2, 5, 11), draw.floats(11, width) / 4, draw.floats(width)
    return contrib("Attention", *inputs, mask, *rest, num_heads=3, **attributes)


def crossed(*rest, keys=7, **attributes):
    inputs = draw.floats(2, 5, 18), draw.floats(2, keys, 18), draw.floats(2, keys, 12)
    return contrib("MultiHeadAttention", *inputs, *rest, num_heads=3, **attributes)


def grouped(lengths, tokens, rows, *rest, packed=False, **attributes):
    """Sequences that have `lengths` after a step of `tokens`, and a past of so many `rows`."""
    batch = len(lengths)
    new = [draw.floats(batch, tokens, heads * 32) / 2 for heads in (6, 2, 2)]
    if packed:
        new = [np.concatenate(new, axis=2), None, None]
    past = [None if rows is None else draw.floats(batch, 2, rows, 32) for _ in range(2)]
    inputs = *new, *past, np.int32(lengths) - 1, fixed(max(lengths), np.int32), *rest
    return contrib("GroupQueryAttention", *inputs, outputs=3, num_heads=6, kv_num_heads=2, **attributes)


def multimodal(*shape, pairs=7, **attributes):
    positions = np.int64(ids(3, 2, 5, high=13))
    return contrib("MRotaryEmbedding", draw.floats(*shape), positions, *angles(pairs), **attributes)


def recurrent(queries, keys, values, **attributes):
    """Linear attention with so many heads of each kind."""
    inputs = draw.floats(2, 3, queries * 5), draw.floats(2, 3, keys * 5) / 4, draw.floats(2, 3, values * 7)
    gates = draw.floats(2, 3, values, low=-1, high=0), draw.floats(2, 3, values, low=0, high=1)
    attributes |= {"q_num_heads": queries, "kv_num_heads": values}
    return contrib("LinearAttention", *inputs, draw.floats(2, values, 5, 7), *gates, outputs=2, **attributes)


def quantized(bits, depth, zero_points=None, groups=None, bias=None):
    blocks = -(-depth // 16)
    packed = draw.integers(5, blocks, 2 * bits, low=0, high=256, dtype=np.uint8)
    if zero_points == "packed":
        zero_points = fixed(draw.integers(5, -(-blocks * bits // 8), low=0, high=256, dtype=np.uint8))
    elif zero_points == "float":
        zero_points = fixed(draw.floats(5, blocks, low=0, high=2**bits))
    inputs = draw.floats(2, 3, depth), fixed(packed), fixed(draw.floats(5, blocks) / 2**bits), zero_points, groups, bias
    return contrib("MatMulNBits", *inputs, K=depth, N=5, bits=bits, block_size=16)


def embedded(segments, *rest, outputs):
    tables = draw.floats(23, 11), draw.floats(7, 11), draw.floats(3, 11) if segments else None
    inputs = ids(2, 5, high=23), ids(2, 5, high=3) if segments else None, *tables, draw.floats(11), draw.floats(11)
    return contrib("EmbedLayerNormalization", *inputs, *rest, outputs=outputs, epsilon=0.01)


def tokens():
    return draw.floats(2, 3, 19)


def vector():
    return draw.floats(19)


def convolved(*rest, **attributes):
    return contrib("FusedConv", draw.floats(2, 4, 7, 6), draw.floats(6, 2, 3, 2), *rest, group=2, **attributes)


padding = np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])

SAMPLES = [
    contrib("Gelu", tokens()),
    contrib("BiasGelu", tokens(), vector()),
    contrib("FastGelu", tokens()),
    contrib("FastGelu", tokens(), vector()),
    contrib("QuickGelu", tokens()),
    contrib("QuickGelu", draw.floats(), alpha=1.0),
    contrib("FusedMatMul", draw.floats(2, 5, 3), draw.floats(7, 5), transA=1, transB=1, alpha=0.3),
    contrib("FusedMatMul", draw.floats(3, 2, 4, 5), draw.floats(7, 2, 4, 5), transBatchA=1, transBatchB=1, transB=1),
    contrib("FusedMatMul", draw.floats(5), draw.floats(2, 5, 3), transA=1),
    contrib("FusedGemm", draw.floats(3, 5), draw.floats(19, 5), vector(), transB=1, beta=0.5, activation="Relu"),
    contrib("FusedGemm", draw.floats(5, 3), draw.floats(5, 7), transA=1, activation="LeakyRelu", activation_alpha=0.2),
    convolved(draw.floats(6), strides=[2, 1], pads=[1, 0, 1, 1], activation="Clip", activation_params=[-1.0, 2.0]),
    convolved(draw.floats(6), draw.floats(2, 6, 5, 5), activation="HardSigmoid", activation_params=[0.1, 0.4]),
    quantized(4, 48),
    quantized(4, 41, "packed", bias=draw.floats(5)),
    quantized(4, 48, "float"),
    quantized(4, 48, "float", groups=fixed(ids(48, high=3))),
    quantized(2, 80, "packed"),
    quantized(8, 37),
    quantized(8, 32, "packed"),
    Sample("SimplifiedLayerNormalization", [tokens(), vector()], outputs=2),
    Sample("SimplifiedLayerNormalization", [tokens(), draw.floats(3, 19)], {"axis": 1, "epsilon": 0.1}),
    contrib("SkipLayerNormalization", tokens(), draw.floats(3, 19), vector()),
    contrib("SkipLayerNormalization", tokens(), tokens(), vector(), vector(), vector(), outputs=4, epsilon=0.1),
    contrib("SkipSimplifiedLayerNormalization", draw.floats(3, 19), draw.floats(3, 19), vector()),
    contrib("SkipSimplifiedLayerNormalization", tokens(), tokens(), vector(), vector(), outputs=4, epsilon=0.1),
    embedded(False, outputs=2),
    embedded(True, padding, outputs=3),
    embedded(True, padding, ids(1, 5, high=7), outputs=2),
    contrib("RotaryEmbedding", draw.floats(2, 5, 42), np.array([4]), *angles(7)),
    contrib("RotaryEmbedding", draw.floats(2, 3, 5, 14), np.int64(ids(2, 5, high=13)), *angles(7), interleaved=1),
    contrib("RotaryEmbedding", draw.floats(2, 5, 42), np.array([0]), *angles(3), num_heads=3, rotary_embedding_dim=6),
    projected(width=48, qkv_hidden_sizes=[18, 18, 12], scale=0.2),
    projected(np.int32([3, 5])),
    projected(np.int32([4, 5, 1, 2]), mask_filter_value=-2.0),
    projected(padding, None, draw.floats(1, 3, 5, 5)),
    projected(ids(2, 5, 5, high=2), mask_filter_value=-3.0, unidirectional=1),
    projected(np.int32([[0] * 2 + [1] * 7, [1] * 9]), draw.floats(2, 2, 3, 4, 6), unidirectional=1, outputs=2),
    crossed(),
    crossed(draw.floats(48), np.int32([3, 7]), draw.floats(2, 1, 5, 7), scale=0.2),
    crossed(None, ids(2, 5, 7, high=2), mask_filter_value=-2.0, unidirectional=1),
    crossed(None, np.int32([3, 7, 0, 5, 10, 0, 7, 14])),
    crossed(None, padding, keys=5, outputs=3),
    contrib(
        "MultiHeadAttention",
        *(draw.floats(2, 5, 18) for _ in range(3)),
        *(draw.floats(54), None, None, draw.floats(2, 3, 4, 6), draw.floats(2, 3, 4, 6)),
        num_heads=3,
        unidirectional=1,
        outputs=3,
    ),
    contrib(
        "MultiHeadAttention",
        *(draw.floats(2, 1, 18), draw.floats(2, 3, 7, 6), draw.floats(2, 3, 7, 6), draw.floats(54)),
        num_heads=3,
        unidirectional=1,
    ),
    grouped([5, 5], 5, None),
    grouped([5, 3], 5, 0, softcap=1.5, scale=0.3),
    grouped([7, 4, 1], 1, 6, *angles(16), do_rotary=1, packed=True),
    grouped([7], 3, 11, *angles(8), do_rotary=1, rotary_interleaved=1, local_window_size=3),
    grouped([7, 5], 1, 9, *angles(16), np.array([[2], [9]]), draw.floats(2, 6, 1, 7), do_rotary=1),
    grouped([3, 3], 3, 0, *angles(16), np.array([[2, 3, 4], [2, 3, 4]]), do_rotary=1, smooth_softmax=1),
    grouped([7], 3, 4, None, None, None, None, draw.floats(6)),
    grouped([7], 3, 4, causal=0),
    multimodal(2, 5, 42, mrope_section=[3, 2, 2], interleaved=1, num_heads=3),
    multimodal(2, 5, 42, pairs=4, mrope_section=[1, 1, 2], mrope_layout=1, num_heads=3, rotary_embedding_dim=8),
    recurrent(2, 2, 4),
    contrib(
        "LinearAttentionGate", draw.floats(2, 3, 5), draw.floats(5), draw.floats(5), draw.floats(2, 3, 5), outputs=2
    ),
    contrib("GatedRMSNorm", draw.floats(2, 3, 14), draw.floats(7), draw.floats(2, 3, 14)),
    contrib(
        "CausalConvWithState",
        *(draw.floats(2, 5, 2), draw.floats(5, 1, 4), draw.floats(5), draw.floats(2, 5, 3)),
        activation="silu",
        ndim=1,
        outputs=2,
    ),
]
