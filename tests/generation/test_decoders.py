"""Each form of decoder gives ONNX Runtime's logits, however its tokens are split into runs."""

import logging

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.backends.cpu.executable import CpuExecutable
from sardonyx.formats.load import load
from sardonyx.formats.to_proto import write_graph
from sardonyx.generation.folder import open_folder
from sardonyx.generation.language_model import CHUNK, LanguageModel
from sardonyx.generation.last_position import keep_last_position
from sardonyx.generation.session import Session
from tests.generation import small_models
from tests.generation.oracle import Oracle, assert_same_logits, random_tokens
from tests.generation.small_models import SHORT_CONTEXT, spelled_out, write_genai, write_optimum, write_two_decoders


def decoding_graph(model):
    return model.step(0, one_token=True).source


def op_types(step):
    return [node.op_type for node in step.graph.nodes]


@pytest.mark.parametrize(
    "options",
    [{}, {"long_rope": True}, {"attributes": ", local_window_size = 8, sliding_window_cache = 1"}],
    ids=["plain", "long rope", "window"],
)
def test_grouped_query_attention_works_on_buffers(tmp_path, options):
    step = decoding_graph(assert_same_logits(write_genai(tmp_path, **options)))
    assert step.length_is_value and len(step.updates) == 2 and "If" not in op_types(step)


@pytest.mark.parametrize("is_cast", [False, True])
def test_a_concatenation_becomes_a_write_to_a_buffer(tmp_path, is_cast):
    model = spelled_out()
    if is_cast:
        at, node = next(each for each in enumerate(model.graph.node) if each[1].output == ["present.0.key"])
        node.output[0] = "joined"
        model.graph.node.insert(at + 1, onnx.helper.make_node("Cast", ["joined"], ["present.0.key"], to=1))
    step = decoding_graph(assert_same_logits(write_optimum(tmp_path, {"model": model})))
    assert len(step.updates) == op_types(step).count("TensorScatter") == 2


@pytest.mark.parametrize(
    "model",
    [spelled_out(is_provable=False), small_models.recurrent(), spelled_out(has_past=False, gives_states=False)],
    ids=["unknown pattern", "recurrent", "no cache"],
)
def test_other_states_are_passed_as_they_are(tmp_path, model):
    assert not decoding_graph(assert_same_logits(write_optimum(tmp_path, {"model": model}), fallback=True)).updates


def test_a_decoder_whose_mask_fits_no_chunk_after_a_past(tmp_path):
    assert_same_logits(write_optimum(tmp_path, {"model": spelled_out(takes_chunks=False)}))


@pytest.mark.parametrize("is_merged", [False, True], ids=["two files", "merged"])
@pytest.mark.parametrize("has_encoder", [False, True], ids=["decoder", "encoder and decoder"])
def test_exports_with_a_first_step_of_their_own(tmp_path, has_encoder, is_merged):
    step = decoding_graph(
        assert_same_logits(write_two_decoders(tmp_path, has_encoder=has_encoder, is_merged=is_merged))
    )
    assert len(step.updates) == 2 and "If" not in op_types(step)


def test_an_encoders_prompt_is_not_continued(tmp_path):
    folder = write_two_decoders(tmp_path, has_encoder=True, is_merged=True)
    generator, oracle = sx.Generator(folder), Oracle(folder)
    for source in (random_tokens(7), random_tokens(7, seed=1)):
        assert list(generator.stream(source, 8, stop_tokens=())) == oracle.greedy([0], 8, source)


def test_a_threshold_that_only_the_settings_tell_is_crossed_in_one_run(tmp_path, runs):
    rope = {"rope_scaling": {"long_factor": [2]}, "original_max_position_embeddings": 400}
    session = Session(LanguageModel(open_folder(write_optimum(tmp_path, {"model": spelled_out()}, **rope))))
    session.read(random_tokens(400))
    session.append(5)
    session.read(random_tokens(690, seed=1))
    assert runs == [(0, 200), (200, 400), (0, 401), (0, 460), (460, 690)]


def test_crossing_a_threshold_computes_the_cache_again(tmp_path, runs):
    list(sx.Generator(write_genai(tmp_path, long_rope=True)).stream([5] * (SHORT_CONTEXT - 1), 4, stop_tokens=()))
    assert runs == [(0, 23), (23, 24), (0, 25), (25, 26)]


def test_a_prompt_is_not_split_where_an_unknown_branch_may_depend_on_its_length(tmp_path):
    path = write_genai(tmp_path, long_rope=True) / "model.onnx"
    model = onnx.load(path)
    (condition,) = (node for node in model.graph.node if node.op_type == "Greater")
    condition.CopyFrom(onnx.helper.make_node("Less", ["threshold", "total"], condition.output))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(300), "threshold"))
    onnx.save(model, path)
    prompt = random_tokens(400)
    logits = Session(LanguageModel(open_folder(tmp_path))).read(prompt)
    np.testing.assert_allclose(logits, Oracle(tmp_path).logits(prompt), atol=1e-3)


def test_a_long_prompt_goes_in_even_chunks(generator, runs):
    next(generator.stream(random_tokens(2 * CHUNK + 1), stop_tokens=()))
    assert runs == [(0, 171), (171, 342), (342, 513)]


def test_tokens_are_bound_once_for_each_capacity_and_two_plans_serve_all(generator, monkeypatch, caplog):
    bound, bind = [], CpuExecutable._bind
    monkeypatch.setattr(CpuExecutable, "_bind", lambda *given: bound.append(given[1][2].shape[2]) or bind(*given))
    caplog.set_level(logging.DEBUG, "sardonyx")
    stream = generator.stream(random_tokens(200), stop_tokens=())

    def plans():
        return sum(each.startswith(("compiling", "loaded from")) for each in caplog.messages)

    next(stream)
    assert plans() == 1
    assert len(list(stream)) == 499
    assert bound == [256, 256, 512, 700]
    for length in (1, 2, 3, 4, 9, 70, 256, 600):
        next(generator.stream(random_tokens(length, seed=length), stop_tokens=()))
    assert plans() == 2


def test_only_the_last_position_passes_the_last_attention(folder):
    model = LanguageModel(open_folder(folder))
    source, executable = model.step(0, one_token=False)
    buffers = [np.zeros((1, 1, 256, 16), np.float32) for _ in source.updates]
    steps = executable.plan([np.zeros((1, 100), np.int64), np.array([100]), *buffers])
    rows = {node.outputs[0]: step.sizes[0] for step in steps if step.kind == "gemm" for node in step.nodes}
    assert "fallback" not in {step.kind for step in steps}
    assert (rows["q"], rows["out"], rows["logits"]) == (100, 1, 1)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = CumSum(x, i1)",
        "y = LayerNormalization <axis = 1> (x, gain)",
        "mean = ReduceMean(x, v1)  y = Sub(x, mean)",
        "first = Slice(x, v0, v1, v1)  y = Mul(x, first)",
        "a = Relu(x)  sums = CumSum(a, i1)  y = Add(a, sums)",
        "scale = ReduceMax <keepdims = 0> (x)  y = Div(x, scale)",
        "table = Slice(places, v0, v2)  sums = ReduceSum(x, v1)  y = Add(table, sums)",
        "t = Transpose <perm = [0, 2, 1]> (x)  square = MatMul(t, x)  y = MatMul(x, square)",
    ],
)
def test_the_slice_stops_where_positions_mix(nodes):
    text = f"(int64[1, n] ids) => (logits) {{ x = Gather(words, ids)  {nodes}  logits = MatMul(y, head) }}"
    model, feeds = small_models.parse(text), {"ids": np.array([random_tokens(5)])}
    (whole,) = sx.Evaluator(model, "reference").run(None, feeds)
    narrowed = write_graph(keep_last_position(load(model).graph, "ids", "logits"))
    (last,) = sx.Evaluator(narrowed, "reference").run(None, feeds)
    np.testing.assert_allclose(last[:, -1], whole[:, -1], rtol=1e-4, atol=1e-4)
