"""Tiny random models of each family, as the real exporters write them, against ONNX Runtime, GenAI and transformers."""

import pytest

import sardonyx as sx
from tests.generation.oracle import assert_same_logits, random_tokens

torch = pytest.importorskip("torch", reason="the torch extra is not installed")
transformers = pytest.importorskip("transformers", reason="the torch extra is not installed")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]

from tests.generation.tiny_models import build_with_genai, save_pretrained  # noqa: E402

FAMILIES = ["llama", "llama-tied", "qwen2", "qwen3", "phi3", "phi3-long", "mistral", "gemma2", "gemma3"]
#: With int4 weights, activations are rounded to int8, and two engines round a few of them differently.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "int4": 6e-2}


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


@pytest.mark.parametrize("precision", ["fp32", "int4"])
@pytest.mark.parametrize("name", FAMILIES)
def test_what_the_builder_writes(tmp_path, name, precision):
    folder = built(name, precision, tmp_path)
    assert assert_same_logits(folder, TOLERANCES[precision]).step(0, one_token=True).source.length_is_value
    if precision == "fp32":
        prompt = random_tokens(20)
        assert list(sx.Generator(folder).stream(prompt, 24)) == genai_tokens(folder, prompt, 24)


def test_the_builders_float16_decoder_with_its_own_mask(tmp_path):
    assert_same_logits(built("llama", "fp16", tmp_path), TOLERANCES["fp16"])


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
