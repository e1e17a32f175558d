"""Contrib operators beyond their samples: forms that ONNX Runtime lacks on a CPU, refusals, and whole models."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sardonyx as sx
from sardonyx.errors import UnsupportedError
from sardonyx.formats.load import load
from sardonyx.ir import dims
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference
from tests.operators.sample import Draw, fixed
from tests.operators.samples.contrib import angles, contrib, crossed, grouped, padding, projected, quantized, tokens
from tests.support import hub
from tests.support.matching import assert_same, relative_error
from tests.support.oracle import onnxruntime_results

draw = Draw(7)


def run(sample, device="reference"):
    return sx.Evaluator(sample.model(), device).run(None, sample.feeds)


def judged(sample):
    return onnxruntime_results(sample.model(), sample.feeds)


def changed(sample, inputs=(), **attributes):
    """`inputs` maps positions to new values."""
    given = [dict(inputs).get(index, each) for index, each in enumerate(sample.inputs)]
    return replace(sample, inputs=given, attributes={**sample.attributes, **attributes})


@pytest.mark.parametrize("packed_parts", [2, 3])
def test_packed_inputs_of_multi_head_attention(packed_parts, device):
    parts, rest = [draw.floats(2, 5, 18) for _ in range(3)], (draw.floats(54), padding)
    packed = np.stack([each.reshape(2, 5, 3, 6) for each in parts[-packed_parts:]], axis=3)
    inputs = [packed, None, None] if packed_parts == 3 else [parts[0], packed, None]
    expected = judged(contrib("MultiHeadAttention", *parts, *rest, num_heads=3))
    assert_same(run(contrib("MultiHeadAttention", *inputs, *rest, num_heads=3), device), expected, atol=1e-5)


def test_scores_of_multi_head_attention(device):
    sample = crossed(None, padding, draw.floats(2, 3, 5, 5), keys=5, outputs=4)
    model = sample.model()
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # ONNX Runtime cannot infer it.
    assert_same(run(sample, device), onnxruntime_results(model, sample.feeds), atol=1e-5)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=3), st.sampled_from([-1, 1, 3]), st.booleans())
def test_decoding_in_steps_equals_one_prompt(chunks, window, is_buffer):
    total = sum(chunks)
    whole = grouped([total], total, None, *angles(8), do_rotary=1, local_window_size=window)
    cache, outputs, end = [np.full((1, 2, total if is_buffer else 0, 32), np.nan, np.float32)] * 2, [], 0
    for length in chunks:
        start, end = end, end + length
        inputs = [
            *(each[:, start:end] for each in whole.inputs[:3]),
            *cache,
            np.int32([end - 1]),
            np.array(end, np.int32),
        ]
        output, *cache = run(changed(whole, dict(enumerate(inputs))))
        outputs.append(output)
    assert_same([np.concatenate(outputs, axis=1), *cache], judged(whole), atol=1e-5)


def test_padded_chunks(device):
    sample = grouped([6, 3], 3, 9, *angles(16), *[None] * 7, np.int32([3, 1]), do_rotary=1)
    (output, key, _), (expected_output, expected_key, _) = run(sample, device), judged(sample)
    for entry, (valid, end) in enumerate([(3, 6), (1, 3)]):  # The other rows are unspecified.
        assert_same(output[entry, :valid], expected_output[entry, :valid], atol=1e-5)
        assert_same(key[entry, :, :end], expected_key[entry, :, :end], atol=1e-5)


def test_queries_and_keys_are_normalized_before_they_turn(device):
    weights = draw.floats(32), draw.floats(32)
    sample = grouped(
        [7], 3, 4, *angles(16), *[None] * 5, *weights, do_rotary=1, qk_norm_epsilon=0.1, k_norm_epsilon=0.2
    )
    inputs = sample.inputs[:9]
    for at, epsilon in enumerate((0.1, 0.2)):
        heads = inputs[at].reshape(1, 3, -1, 32)
        inputs[at] = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * weights[at]).reshape(1, 3, -1)
    plain = replace(sample, inputs=inputs, attributes={"num_heads": 6, "kv_num_heads": 2, "do_rotary": 1})
    assert_same(run(sample, device), judged(plain), atol=1e-5)


def test_group_indices_with_packed_zero_points(device):
    """ONNX Runtime's result changes here even for the usual groups, so it judges the zero points unpacked."""
    sample = quantized(4, 48, "packed", fixed(draw.integers(48, low=0, high=3, dtype=np.int32)))
    packed = sample.inputs[3].array
    unpacked = np.stack([packed & 15, packed >> 4], axis=2).reshape(5, 4)[:, :3]
    assert_same(run(sample, device), judged(changed(sample, {3: fixed(unpacked, np.float32)})), atol=1e-5)


def test_empty_weights_are_zeros(device):
    sample = changed(quantized(4, 48, bias=draw.floats(5)), {1: fixed(np.zeros((0, 3, 8), np.uint8))})
    assert_same(run(sample, device), [np.broadcast_to(sample.inputs[5], (2, 3, 5))])


def test_half_precision_is_rounded_once(device):
    halves = [each.astype(np.float16) for each in (tokens(), tokens(), draw.floats(19))]
    (exact,) = judged(contrib("SkipLayerNormalization", *(each.astype(np.float32) for each in halves)))
    (result,) = run(contrib("SkipLayerNormalization", *halves), device)
    assert result.dtype == np.float16
    np.testing.assert_allclose(result, exact, rtol=2**-11 + 1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("sample", "name"),
    [
        (projected(do_rotary=1), "do_rotary=1"),
        (projected(None, None, None, np.int32([1])), "past_sequence_length"),
        (projected(np.ones((2, 1, 5, 5), np.int32)), "mask of rank 4"),
        (grouped([5], 5, 0, k_quant_type="PER_TENSOR"), "k_quant_type"),
        (changed(quantized(4, 48), bits=3), "bits=3"),
        (contrib("Gelu", tokens(), approximate="tanh"), "approximate"),
    ],
)
def test_what_is_missing_is_refused_by_name(sample, name, device):
    with pytest.raises(UnsupportedError, match=name):
        run(sample, device)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (contrib("BiasGelu", tokens()), "'bias' is required"),
        (contrib("BiasGelu", tokens(), draw.floats(1)), "1 and 19"),
        (contrib("QuickGelu", tokens(), alpha="big"), "must be float"),
        (contrib("QuickGelu", draw.integers(3)), "must hold floats"),
        (contrib("MultiHeadAttention", tokens(), tokens(), tokens()), "'num_heads' is required"),
        (projected(width=51), "17, which is no multiple of 3"),
        (projected(np.int32([1, 2, 3])), "cannot have 3 elements"),
        (changed(quantized(4, 48), K=64), "size of B"),
        (changed(grouped([7], 1, 6), {5: np.int32([9])}), "9"),
    ],
)
def test_bad_input(sample, message, device):
    with pytest.raises(sx.Error, match=message):
        run(sample, device)


@pytest.fixture(scope="module")
def optimized_minilm():
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer", reason="it makes the model")
    return optimizer.optimize_model(hub.minilm(), "bert", num_heads=12, hidden_size=384, opt_level=0).model


def assert_runs_like_onnxruntime(model, device, op_types):
    assert op_types <= {node.op_type for node in model.graph.node}
    feeds = hub.minilm_feeds(3, 21)
    (expected,) = onnxruntime_results(model, feeds)
    assert relative_error(sx.Evaluator(model, device).run(None, feeds)[0], expected) < 1e-5


@pytest.mark.hub
def test_optimized_minilm(optimized_minilm, device):
    fused = {"Attention", "EmbedLayerNormalization", "SkipLayerNormalization", "BiasGelu"}
    assert_runs_like_onnxruntime(optimized_minilm, device, fused)


@pytest.mark.hub
def test_shapes_of_optimized_minilm(optimized_minilm):
    graph = load(optimized_minilm).graph
    types = Inference(Registry()).graph(graph)
    assert all(dims.is_determined(dim) for each in types.values() for dim in each.dims)
    assert types[graph.outputs[0]].dims == (*types["input_ids"].dims, 384)


@pytest.mark.hub
def test_minilm_in_four_bits(optimized_minilm, device):
    tool = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer", reason="it makes the model")
    quantizer = tool.MatMulNBitsQuantizer(
        onnx.ModelProto.FromString(optimized_minilm.SerializeToString()), block_size=32
    )
    quantizer.process()
    assert_runs_like_onnxruntime(quantizer.model.model, device, {"MatMulNBits"})
