"""How far a fresh process's peak resident memory rises once its imports are done."""

import importlib

import numpy as np

from benchmarks import models
from benchmarks.engines import ENGINES, JUDGE, OURS
from benchmarks.measuring import in_child, peak_memory
from benchmarks.results import Row
from benchmarks.suites.inference import race_model
from benchmarks.suites.training import EAGER, TASKS, pytorch_step, sardonyx_step
from benchmarks.workloads import TOLERANCE, tokens

#: MiniLM's twelve heads, spelled out as exporters do. MiniLM itself stops at 512 tokens.
ATTENTION = """
<ir_version: 10, opset_import: ["" : 21]>
attention (float[b, 12, n, 32] q, float[b, 12, n, 32] k, float[b, 12, n, 32] v) => (float[b, 12, n, 32] y)
<float scale = {0.17677669}> {
    keys = Transpose <perm = [0, 1, 3, 2]> (k)
    products = MatMul(q, keys)
    scores = Mul(products, scale)
    weights = Softmax(scores)
    y = MatMul(weights, v)
}
"""


def inference(name, settings):
    return [_row(name, peak_of_inference, JUDGE, settings.threads, models.path_of("minilm"))]


def training(name, settings):
    return [_row(name, peak_of_training, EAGER, settings.threads)]


def attention(batch, length, name, settings):
    timed = race_model(f"{name}, time", *_attention(batch, length), (OURS, JUDGE), settings, TOLERANCE)
    return [_row(name, peak_of_attention, JUDGE, settings.threads, batch, length), timed]


def peak_of_inference(engine, threads, path):
    load = ENGINES[engine](threads)
    return _rise(lambda: load(path), tokens(16, 128))


def peak_of_attention(engine, threads, batch, length):
    load, (model, feeds) = ENGINES[engine](threads), _attention(batch, length)
    return _rise(lambda: load(model), feeds)


def peak_of_training(engine, threads):
    if engine == OURS:
        ENGINES[OURS](threads)
    importlib.import_module("sardonyx.training.trainer" if engine == OURS else "transformers.models.bert.modeling_bert")
    return _rise(lambda: (sardonyx_step if engine == OURS else pytorch_step)(TASKS["minilm-8x64-adamw"], threads))


def _row(name, peak, peer, *arguments):
    return Row(name, {engine: in_child(peak, engine, *arguments) for engine in (OURS, peer)}, "bytes")


def _attention(batch, length):
    import onnx.parser

    generator = np.random.default_rng(0)
    feeds = {name: generator.standard_normal((batch, 12, length, 32), np.float32) for name in "qkv"}
    return onnx.parser.parse_model(ATTENTION).SerializeToString(), feeds


def _rise(prepare, *arguments):
    before = peak_memory()
    run = prepare()
    for _ in range(3):
        run(*arguments)
    return peak_memory() - before
