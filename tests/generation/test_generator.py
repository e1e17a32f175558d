"""`sx.Generator` as its users see it."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest

import sardonyx as sx
from tests.generation import small_models
from tests.generation.byte_tokenizer import END, START
from tests.generation.oracle import Oracle, random_tokens
from tests.generation.small_models import CONTEXT, spelled_out, write_genai, write_optimum, write_two_decoders

PROMPT = random_tokens(12)


def tokens(generator, prompt=PROMPT, count=16, **options):
    return list(generator.stream(prompt, count, **{"stop_tokens": (), **options}))


def test_greedy_tokens_are_those_of_onnxruntime(generator, folder):
    expected = Oracle(folder).greedy(PROMPT, 16)
    assert tokens(generator) == tokens(generator, np.array(PROMPT)) == expected
    assert tokens(generator, temperature=0, top_p=0.5) == tokens(generator, temperature=5, top_k=1) == expected
    assert tokens(generator, count=0) == []


def test_a_seed_repeats_the_draws(generator):
    first, again, other = (tokens(generator, temperature=2, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert tokens(generator, seed=1) == tokens(generator) != tokens(generator, top_p=0.99, seed=1)


def test_none_is_the_folders_setting(generator, tmp_path):
    settings = {"temperature": 1.5, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.3}
    sampling = sx.Generator(write_genai(tmp_path, search={"do_sample": True, "max_length": 30, **settings}))
    assert tokens(sampling, count=None, seed=3) == tokens(generator, count=18, seed=3, **settings)
    assert tokens(sampling, temperature=0, repetition_penalty=1) == tokens(generator)


def test_a_stream_ends_before_a_stop_token(generator, tmp_path):
    free = tokens(generator)
    assert tokens(generator, stop_tokens=[free[5]]) == free[: free.index(free[5])]
    stopping = sx.Generator(write_genai(tmp_path, search={"eos_token_id": [END, free[5]]}))
    assert tokens(stopping, stop_tokens=None) == free[: free.index(free[5])]
    assert tokens(stopping) == free


def test_the_folders_bans_hold(generator, tmp_path):
    def under(name, **search):
        return tokens(sx.Generator(write_genai(tmp_path / name, search=search)), stop_tokens=None)

    free = tokens(generator)
    assert under("stops", eos_token_id=free[0]) == []
    assert len(under("longer", eos_token_id=free[0], min_length=len(PROMPT) + 5)) >= 5
    assert free[0] not in under("suppressed", suppress_tokens=[free[0]])
    changed = under("phrase", bad_words_ids=[free[:2]])
    assert changed[0] == free[0] and changed[1] != free[1]
    assert len({*PROMPT, *under("no repeats", no_repeat_ngram_size=1)}) == len({*PROMPT}) + 16
    with pytest.raises(sx.Error, match="bad_words_ids must be"):
        under("bad", bad_words_ids=[3])


def test_a_stream_ends_when_the_context_is_full(generator):
    assert len(tokens(generator, random_tokens(CONTEXT - 3), 100)) == 3


def test_text_and_chats_are_their_tokens(generator):
    tokenizer = generator.tokenizer
    assert generator.generate("Hi", 30) == tokenizer.decode(list(generator.stream(tokenizer.encode("Hi"), 30)))
    prompt = [
        START,
        *tokenizer.encode("user\nHi"),
        END,
        *tokenizer.encode("\n"),
        START,
        *tokenizer.encode("assistant\n"),
    ]
    assert generator.chat([{"role": "user", "content": "Hi"}], 30) == generator.generate(prompt, 30) != ""


def test_a_shared_prefix_is_not_computed_again(generator, runs):
    answer = tokens(generator, count=3)
    tokens(generator, [*PROMPT, *answer, 5, 6, 7], 1)
    tokens(generator, [*PROMPT[:8], 5, 6], 1)
    tokens(generator, [*PROMPT[:8], 5, 6], 1)
    assert runs == [(0, 12), (12, 13), (13, 14), (14, 18), (8, 9), (9, 10)]


def test_streams_can_be_interleaved(generator):
    prompts = [PROMPT, [*PROMPT[:6], 9]]
    together = zip(*(generator.stream(prompt, 16, stop_tokens=()) for prompt in prompts), strict=True)
    assert [*map(list, zip(*together, strict=True))] == [tokens(generator, prompt) for prompt in prompts]


def test_threads_may_share_a_generator(folder):
    shared, prompts = sx.Generator(folder), [random_tokens(5 + seed % 4, seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda prompt: tokens(shared, prompt, 40), prompts))
    assert together == [tokens(shared, prompt, 40) for prompt in prompts]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_genai(path, long_rope=True),
        lambda path: write_optimum(path, {"model": small_models.recurrent()}),
        lambda path: write_two_decoders(path, has_encoder=True, is_merged=True),
    ],
    ids=["buffers", "recurrent", "encoder"],
)
def test_ctrl_c_at_any_line_leaves_the_generator_usable(tmp_path, write, monkeypatch):
    monkeypatch.setattr("sardonyx.generation.kv_cache._FIRST_CAPACITY", 2)
    generator, before, prompt = sx.Generator(write(tmp_path), threads=1), PROMPT[:7], [*PROMPT[:5], *range(9, 27)]
    expected = {tuple(each): tokens(generator, each, 4) for each in (before, prompt)}

    def interrupt(frame, event, _):
        if not frame.f_code.co_filename.endswith(("session.py", "kv_cache.py")):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return interrupt

    for line in count():
        vars(generator._idle).clear()
        tokens(generator, before, 1)
        lines, outer = count(), sys.gettrace()
        sys.settrace(interrupt)
        try:
            tokens(generator, prompt, 4)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(outer)
        after = (before, prompt)[line % 2]
        assert tokens(generator, after, 4) == expected[tuple(after)], line
    assert line > 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": [5] * CONTEXT}, "700 tokens, which leaves no room in the model's context of 700"),
        ({"prompt": "x" * 900}, "900 tokens"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": [288]}, "the token 288, but the model knows 0 to 287"),
        ({"prompt": [-1]}, "the token -1"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        *(({"prompt": bad}, "must be a list of token ids") for bad in (b"text", [[1, 2]], [1.0], ["a"], None, 3)),
        ({"max_new_tokens": -1}, "max_new_tokens must be"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_k": 0.5}, "top_k must be"),
        ({"top_p": 0}, "top_p must be"),
        ({"seed": "x"}, "seed must be"),
        ({"stop_tokens": "\n"}, "stop_tokens must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(generator, arguments, message):
    with pytest.raises(sx.Error, match=message):
        generator.stream(**{"prompt": PROMPT, **arguments})


def test_token_ids_need_no_tokenizer(folder, generator, tmp_path):
    bare = sx.Generator(shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*")))
    assert tokens(bare) == tokens(generator)
    with pytest.raises(sx.Error, match=r"has no tokenizer\.json"):
        bare.generate("Hi")


@pytest.mark.parametrize(
    ("models", "settings", "message"),
    [
        (
            {"model": small_models.encoder()},
            {},
            "is no decoder of text, which would take 'input_ids' and give 'logits'",
        ),
        (
            {"model": spelled_out(has_past=False, gives_states=False)},
            {"architectures": ["BertForMaskedLM"]},
            "is no decoder of text: it is a BertForMaskedLM",
        ),
        ({"decoder_model": spelled_out(has_past=False, has_encoder=True)}, {}, "has no encoder_model.onnx"),
        (
            {
                "model": small_models.parse(
                    "(int64[b, n] input_ids, float[n] pixels) => (logits) { logits = Abs(pixels) }"
                )
            },
            {},
            r"takes \['pixels'\]",
        ),
        ({}, {}, "holds no ONNX decoder"),
        ({"model": spelled_out()}, {"max_position_embeddings": "long"}, "a context length of 'long'"),
    ],
    ids=["encoder", "masked", "no encoder", "picture", "nothing", "settings"],
)
def test_a_model_that_is_no_decoder_is_refused(tmp_path, models, settings, message):
    with pytest.raises(sx.Error, match=message):
        sx.Generator(write_optimum(tmp_path, models, **settings))


def test_genai_settings_can_rename_inputs_and_outputs(generator, tmp_path):
    path = write_genai(tmp_path) / "model.onnx"
    text = onnx.printer.to_text(onnx.load(path)).replace("past_key_values.0.", "in_0_").replace("present.0.", "out_0_")
    onnx.save(onnx.parser.parse_model(text.replace("input_ids", "ids")), path)
    settings = json.loads((tmp_path / "genai_config.json").read_text())
    settings["model"]["decoder"] |= {
        "inputs": {"input_ids": "ids", "past_key_names": "in_%d_key", "past_value_names": "in_%d_value"},
        "outputs": {"present_key_names": "out_%d_key", "present_value_names": "out_%d_value"},
    }
    (tmp_path / "genai_config.json").write_text(json.dumps(settings))
    assert tokens(sx.Generator(tmp_path)) == tokens(generator)


def test_damaged_settings_give_our_own_errors(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    whole = json.loads((copy / "genai_config.json").read_text())
    whole["model"]["decoder"] |= {"inputs": {"input_ids": "input_ids", "past_key_names": "past_key_values.%d.key"}}
    whole["model"]["decoder"] |= {"outputs": {"present_key_names": "present.%d.key"}}

    def damaged(value):
        yield from (None, "x", -3, [[1]])
        for key in value if isinstance(value, dict) else ():
            yield from (value | {key: each} for each in damaged(value[key]))

    refused = 0
    for settings in damaged(whole):
        (copy / "genai_config.json").write_text(json.dumps(settings))
        try:
            assert len(tokens(sx.Generator(copy), count=1)) == 1
        except sx.Error:
            refused += 1
    assert refused > 30


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/generating.md").read_text(encoding="utf-8")
    monkeypatch.chdir(write_genai(tmp_path / "smollm2").parent)
    exec(page.split("```py\n")[1].split("```")[0], scope := {})
    assert scope["answer"] and scope["story"]
