"""Tiny random models of each family, as the real exporters write them, against ONNX Runtime, GenAI and transformers."""

import json
import shutil

import numpy as np
import onnx
import pytest

import sardonyx as sx
from sardonyx.generation.folder import open_folder
from sardonyx.generation.language_model import LanguageModel
from sardonyx.generation.sampling import Sampler
from sardonyx.generation.session import Session
from sardonyx.generation.settings import bans_from, sampling_from
from tests.generation.oracle import Oracle, assert_same_logits, random_tokens

torch = pytest.importorskip("torch", reason="the torch extra is not installed")
transformers = pytest.importorskip("transformers", reason="the torch extra is not installed")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]

from tests.generation.tiny_models import build_with_genai, save_pretrained  # noqa: E402

FAMILIES = ["llama", "llama-tied", "qwen2", "qwen3", "phi3", "phi3-long", "mistral", "gemma2", "gemma3"]


def built(name, precision, folder):
    pytest.importorskip("onnxruntime_genai", reason="the torch extra is not installed")
    save_pretrained(name, folder / "pretrained")
    build_with_genai(folder / "pretrained", folder / "built", precision)
    return folder / "built"


def genai_tokens(folder, prompt, count):
    import onnxruntime_genai as genai

    genai.disable_telemetry_events()
    model = genai.Model(str(folder))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(do_sample=False, max_length=len(prompt) + count)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return [token for token in generator.get_sequence(0)[len(prompt) :].tolist() if token != 2]


def with_float_activations(folder):
    copy = shutil.copytree(folder, folder.with_name("exact"))
    model = onnx.load(copy / "model.onnx", load_external_data=False)
    for attribute in (each for node in model.graph.node for each in node.attribute if each.name == "accuracy_level"):
        attribute.i = 0
    onnx.save(model, copy / "model.onnx")
    return copy


@pytest.mark.parametrize("precision", ["fp32", "int4"])
@pytest.mark.parametrize("name", FAMILIES)
def test_what_the_builder_writes(tmp_path, name, precision):
    folder = built(name, precision, tmp_path)
    exact, prompt = with_float_activations(folder), random_tokens(20)
    assert assert_same_logits(exact).step(0, one_token=True).source.length_is_value
    assert list(sx.Generator(exact).stream(prompt, 24)) == genai_tokens(exact, prompt, 24)
    if precision == "int4":
        # The file lets activations be rounded to int8. No two engines round alike, but ours must do no more harm.
        session, text = Session(LanguageModel(open_folder(folder), fallback=False)), random_tokens(80)
        ours = np.array([session.read(text[:20]), *map(session.append, text[20:])])
        theirs, truth = (
            np.array([oracle.logits(text[:length]) for length in range(20, 81)])
            for oracle in map(Oracle, (folder, exact))
        )
        assert np.linalg.norm(ours - truth) < 1.25 * np.linalg.norm(theirs - truth)


def test_the_builders_float16_decoder_with_its_own_mask(tmp_path):
    assert_same_logits(built("llama", "fp16", tmp_path), 1e-2)


@pytest.mark.parametrize("name", ["qwen3.5", "lfm2"])
def test_the_builders_decoders_with_recurrent_layers(tmp_path, name):
    pytest.importorskip("onnxruntime_genai", reason="the torch extra is not installed")
    judge = save_pretrained(name, tmp_path / "pretrained")
    build_with_genai(tmp_path / "pretrained", tmp_path / "built", "fp32")
    model, text = LanguageModel(open_folder(tmp_path / "built"), fallback=False), random_tokens(300)
    session, expected = Session(model), judge(input_ids=torch.tensor([text])).logits[0].detach().numpy()
    for length in (20, 21, 22, 300, 40):
        np.testing.assert_allclose(session.read(text[:length]), expected[length - 1], atol=1e-4 * abs(expected).max())
    assert model.step(0, one_token=True).source.length_is_value


@pytest.mark.parametrize(
    "search",
    [
        {"no_repeat_ngram_size": 2},
        {"no_repeat_ngram_size": 1, "repetition_penalty": 1.5},
        {"forced_bos_token_id": 3, "suppress_tokens": [4, 5]},
        {"bad_words_ids": [[0], [3], [4, 5], [5, 5, 5]], "eos_token_id": 0},
        {"min_length": 9, "eos_token_id": [4, 5]},
        {"min_new_tokens": 6, "min_length": 2, "eos_token_id": [4, 5]},
    ],
    ids=json.dumps,
)
def test_bans_are_those_of_transformers(search):
    torch.manual_seed(0)
    sizes = {"vocab_size": 24 if search.get("no_repeat_ngram_size") == 1 else 6, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None, initializer_range=0.5)
    model, stops = transformers.GPT2LMHeadModel(config).eval(), np.ravel(search.get("eos_token_id", [])).tolist()
    for first in range(6):
        theirs = model.generate(
            torch.tensor([[first]]), max_new_tokens=12, output_logits=True, return_dict_in_generate=True, **search
        )
        bans = bans_from(search, stops, 1, config.vocab_size)
        sampler = Sampler(sampling_from(search, None, None, None, None), None, [first], bans)
        assert [sampler.choose(each[0].numpy()) for each in theirs.logits] == theirs.sequences[0, 1:].tolist()


def test_chats_are_tokenized_as_transformers_does(tmp_path):
    folder = built("llama", "fp32", tmp_path)
    messages = [{"role": role, "content": " Sí 🙂\n"} for role in ("system", "user", "assistant", "user")]
    theirs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert sx.Generator(folder).tokenizer.encode_prompt(messages) == theirs["input_ids"]


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "gemma2", "t5", "t5 unmerged", "bart"])
def test_what_optimum_exports(tmp_path, name):
    exporter = pytest.importorskip("optimum.exporters.onnx", reason="Optimum, which needs transformers 4, is absent")
    model = save_pretrained(name.split()[0], tmp_path / "pretrained")
    task = f"{'text2text' if model.config.is_encoder_decoder else 'text'}-generation-with-past"
    folder = tmp_path / "exported"
    exporter.main_export(str(tmp_path / "pretrained"), folder, task, do_validation=False, no_post_process=" " in name)
    assert len(assert_same_logits(folder, 3e-4).step(0, one_token=True).source.updates) == 4

    prompt = random_tokens(20)
    theirs = model.generate(torch.tensor([prompt]), max_new_tokens=12, eos_token_id=None, forced_eos_token_id=None)
    assert list(sx.Generator(folder).stream(prompt, 12, stop_tokens=())) == theirs[0, -12:].tolist()
