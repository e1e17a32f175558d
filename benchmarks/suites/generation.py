"""Generating text from 4-bit models, beside ONNX Runtime GenAI on the same folder and llama.cpp on a Q4_0 file.

llama.cpp takes part if LLAMA_CPP_BIN names a folder with llama-bench and llama-quantize, built with -DGGML_NATIVE=ON.
Making its file needs LLAMA_CPP_SOURCE too, and the gguf package. Every sample is a fresh process.
"""

import json
import tempfile
from functools import partial

import numpy as np

from benchmarks import machine
from benchmarks.language import engines, files
from benchmarks.language.engines import GENAI, LLAMA, OURS
from benchmarks.measuring import WrongResult, in_child
from benchmarks.results import Row

LENGTHS = (256, 2048)
TOKENS = 64


def measure(model, name, settings):
    folder = files.genai_folder(model)
    with tempfile.TemporaryDirectory() as cache:
        child = partial(in_child, SARDONYX_CACHE_DIR=cache)
        # This fills the cache, so its peak is that of compiling.
        _, compiling = child(engines.time_generation, OURS, str(folder), settings.threads, LENGTHS[:1], TOKENS)
        return [
            *_speed_and_memory(model, folder, child, settings, compiling),
            *_first_token(model, folder, child, settings),
            _perplexity(model, folder, child, settings),
        ]


def _speed_and_memory(model, folder, child, settings, compiling):
    turns = {engine: partial(child, engines.time_generation, engine, str(folder)) for engine in (OURS, GENAI)}
    missing = {}
    try:
        program = files.llama_program("llama-bench")
        turns[LLAMA] = partial(child, engines.time_llama_cpp, str(program), str(files.gguf_file(model)))
    except files.Unavailable as reason:
        missing[LLAMA] = str(reason)
    rounds = [
        {engine: turn(settings.threads, LENGTHS, TOKENS) for engine, turn in turns.items()}
        for _ in range(1 if settings.quick else 3)
    ]
    times, peaks = ({engine: np.median([each[engine][at] for each in rounds], 0) for engine in turns} for at in (0, 1))

    file_bytes, token_bytes = _sizes(folder)
    for column, label in enumerate(("a token of a prompt of", "a token decoded after")):
        for index, length in enumerate(LENGTHS):
            figures = {engine: float(each[index, column]) for engine, each in times.items()}
            notes = {"tokens/s": ", ".join(f"{1 / each:,.0f}" for each in figures.values())}
            if column:
                speed = (file_bytes + token_bytes * (length + TOKENS // 2)) / figures[OURS]
                bandwidth = machine.read_bandwidth(settings.threads)
                notes["note"] = f"reads {speed / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
            yield Row(f"{model}, {label} {length:,}", figures | missing, notes=notes)

    def allowed(length):
        return {"note": f"target {(1.3 * file_bytes + token_bytes * (length + TOKENS)) / 1e6 + 60:.0f} MB"}

    figures = {engine: float(peak) for engine, peak in peaks.items()}
    yield Row(f"{model}, peak memory at {LENGTHS[-1]:,}", figures | missing, "bytes", allowed(LENGTHS[-1]))
    yield Row(f"{model}, peak memory at {LENGTHS[0]}, empty cache", {OURS: compiling}, "bytes", allowed(LENGTHS[0]))


def _first_token(model, folder, child, settings):
    def turn(engine):
        return child(engines.time_first_token, engine, str(folder), settings.threads)

    turn(OURS)
    rounds = [{engine: turn(engine) for engine in (OURS, GENAI)} for _ in range(settings.rounds)]
    for label, part in (("first token, cached", slice(1, None)), ("first token, with imports", slice(None))):
        figures = {engine: float(np.median([sum(each[engine][part]) for each in rounds])) for engine in rounds[0]}
        yield Row(f"{model}, {label}", figures)


def _perplexity(model, folder, child, settings):
    theirs, *ours = child(engines.perplexities, str(folder), settings.threads, 128 if settings.quick else 512)
    decoded, prompted = (each / theirs - 1 for each in ours)
    note = f"{decoded:+.2%} decoded, {prompted:+.2%} in one run"
    if not (abs(decoded) < 0.01 and abs(prompted) < 0.01):
        return Row(f"{model}, perplexity", {OURS: WrongResult.__name__, GENAI: theirs}, "number", {"note": note})
    return Row(f"{model}, perplexity", {OURS: ours[0], GENAI: theirs}, "number", {"note": note})


def _sizes(folder):
    """The bytes of the model, and those of one token in its float32 KV cache."""
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    rows = 2 * decoder["num_hidden_layers"] * decoder["num_key_value_heads"]
    return sum(path.stat().st_size for path in folder.glob("*.onnx*")), 4 * rows * decoder["head_size"]


SUITES = {
    "generation": (
        "Generating text from 4-bit language models",
        {model: partial(measure, model) for model in files.REPOSITORIES},
    )
}
