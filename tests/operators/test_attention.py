"""The standard's attention operators: against PyTorch, in corners, and on bad input."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sardonyx as sx
from sardonyx.formats.load import load
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference
from tests.operators.sample import Draw, Sample
from tests.operators.samples import attention, contrib, recurrent
from tests.support.gradients import assert_matches_differences, gradient_values
from tests.support.matching import assert_describes, assert_same


def run(sample, device="reference"):
    return sx.Evaluator(sample.model(), device).run(None, sample.feeds)


def inputs(groups=2, queries=3, keys=7, batch=2):
    draw = Draw(5)
    return [
        draw.floats(batch, 6, queries, 10),
        draw.floats(batch, groups, keys, 10),
        draw.floats(batch, groups, keys, 9),
    ]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    groups=st.sampled_from([1, 2, 6]),
    mask_shape=st.sampled_from([(7,), (3, 7), (6, 1, 7), (2, 1, 3, 7), (2, 6, 3, 7)]),
    left=st.integers(-1, 3),
    right=st.integers(-1, 3),
    lengths=st.lists(st.integers(0, 7), min_size=2, max_size=2),
)
def test_windows_and_masks_against_pytorch(groups, mask_shape, left, right, lengths):
    torch = pytest.importorskip("torch", reason="PyTorch is the judge")
    mask, lengths = Draw(len(mask_shape)).booleans(*mask_shape), np.array(lengths)
    ends = lengths.reshape(2, 1, 1, 1)
    ahead = np.arange(7) - (np.arange(3)[:, None] + ends - 3)
    allowed = mask & (np.arange(7) < ends) & ((left < 0) | (-ahead <= left)) & ((right < 0) | (ahead <= right))
    tensors = map(torch.from_numpy, (*inputs(groups), allowed))
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, enable_gqa=True).numpy()
    attributes = {"left_window_size": left, "right_window_size": right}
    assert_same(
        run(Sample("Attention", [*inputs(groups), mask, None, None, lengths], attributes)), [expected], atol=1e-5
    )


def test_mask_for_one_key_repeats_in_opset_23_and_is_padded_later(device):
    query, key, value = inputs(groups=6)
    mask = np.zeros((3, 1), np.float32)
    repeated, padded = (run(Sample("Attention", [query, key, value, mask], opset=opset), device) for opset in (23, 24))
    assert_same(repeated, run(Sample("Attention", [query, key, value])), atol=1e-5)
    assert_same(padded, [value[:, :, :1].repeat(3, axis=2)])


@pytest.mark.parametrize("length", [-1, 3])
def test_a_length_outside_the_cache_is_refused(length, device):
    heads = np.ones((1, 1, 2, 4), np.float32)
    sample = Sample("Attention", [heads, heads, heads, None, None, None, np.array([length])], {"is_causal": 1})
    with pytest.raises(sx.Error, match=f"nonpad_kv_seqlen must lie between 0 and 2, but is .{length}"):
        run(sample, device)


def test_unused_cache_rows_do_not_reach_the_scores(device):
    query, key, value = inputs()
    expected = run(Sample("Attention", [query, key[:, :, :4], value[:, :, :4]]))
    key[:, :, 4:] = np.nan
    sample = Sample("Attention", [query, key, value, None, None, None, np.array([4, 4])])
    assert_same(run(sample, device), expected, atol=1e-5)


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}])
def test_empty_axes(sizes, device):
    query, key, value = inputs(**sizes)
    (output,) = run(Sample("Attention", [query, key, value], {"is_causal": 1}), device)
    assert_same(output, np.zeros((*query.shape[:3], 9), np.float32))


FLEX = """
<ir_version: 11, opset_import: ["": 25, "ai.onnx.preview": 1]>
flex (double[2,6,3,10] q, double[2,2,7,10] k, double[2,2,7,9] v, double[6,3,7] bias) => (double[2,6,3,9] y) {
    y = ai.onnx.preview.FlexAttention <score_mod = shift (s) => (t) { t = %s }> (q, k, v)
}
"""


def test_flex_attention_reads_and_differentiates_outer_values(device):
    arrays = [each.astype(np.float64) for each in (*inputs(), Draw(1).floats(6, 3, 7))]
    model, feeds = (
        onnx.parser.parse_model(FLEX % "Add(s, bias)"),
        dict(zip(["q", "k", "v", "bias"], arrays, strict=True)),
    )
    assert_same(sx.Evaluator(model, device).run(None, feeds), run(Sample("Attention", arrays)))
    gradients = gradient_values(model, "y", list(feeds), feeds)
    assert_matches_differences(model, "y", feeds, dict(zip(feeds, gradients, strict=True)))
    with pytest.raises(sx.Error, match="score_mod"):
        sx.Evaluator(onnx.parser.parse_model(FLEX % "Identity(bias)"), device).run(None, feeds)


def zeros(*shapes):
    return [None if shape is None else np.zeros(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (Sample("Attention", inputs(groups=4)), "6, which is no multiple of 4"),
        (Sample("Attention", zeros(*[(2, 3, 8)] * 3)), "need q_num_heads"),
        (Sample("Attention", [*inputs(), *zeros((3, 8))]), "covers 8 keys"),
        (Sample("Attention", [*inputs(), *zeros((2, 3, 7))]), "attn_mask must broadcast"),
        (Sample("Attention", [*inputs(), *zeros(None, (2, 2, 1, 10))]), "must be given together"),
        (Sample("Attention", inputs(), {"left_window_size": -2}), "-2"),
        (Sample("RotaryEmbedding", zeros((2, 3, 5, 8), (2, 5, 3), (2, 5, 3))), "8 and 6"),
        (Sample("RotaryEmbedding", [*zeros((1, 3, 1, 8), (4, 4), (4, 4)), np.array([[4]])]), "4"),
        (Sample("LinearAttention", zeros(*[(2, 3, 8)] * 3), {"q_num_heads": 2, "kv_num_heads": 2}, outputs=2), "decay"),
    ],
)
def test_bad_input(sample, message, device):
    with pytest.raises(sx.Error, match=message):
        run(sample, device)


@pytest.mark.parametrize("sample", [*attention.SAMPLES, *contrib.SAMPLES, *recurrent.SAMPLES], ids=lambda s: s.op_type)
def test_inference_is_sound_without_ranks(sample):
    """With any one input's rank unknown, or all of them."""
    graph, results = load(sample.model()).graph, run(sample)
    for hidden in (graph.inputs, *([name] for name in graph.inputs)):
        given = [graph.types[name].with_shape(None) if name in hidden else graph.types[name] for name in graph.inputs]
        types = Inference(Registry()).graph(graph, given)
        for name, result in zip(graph.outputs, results, strict=True):
            assert types[name].dtype == result.dtype
            assert_describes(types[name], result, {})
