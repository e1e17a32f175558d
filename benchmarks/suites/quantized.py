"""Quantized files, and the lower precisions of a float32 file.

A last bit moves an activation to the next quantization step, and later layers amplify that to percents, in any engine.
So the checks start each part between two quantizations from the judge's own bytes.
"""

import math
import os
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from benchmarks import models
from benchmarks.engines import ENGINES, JUDGE, LITERAL_JUDGE, OURS
from benchmarks.measuring import WrongResult, check, in_child, race
from benchmarks.results import Row
from benchmarks.suites.memory import ATTENTION
from benchmarks.workloads import TOLERANCE, example, tokens

STATIC = ("resnet50-qdq", "resnet50-qoperator", "mobilenet-qdq", "detector-qdq")


def dynamic(name, settings):
    import sardonyx as sx

    path, feeds = models.path_of("minilm-quantized"), tokens(1, 128)
    model = onnx.load(path)
    quantizers = [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    ends = [model.graph.output[0].name, *(node.input[0] for node in quantizers)]
    starts = [output for node in quantizers for output in node.output]
    model.graph.output.extend(onnx.ValueInfoProto(name=each) for each in (*ends[1:], *starts))
    expected = ENGINES[LITERAL_JUDGE](settings.threads)(model.SerializeToString())(feeds)
    given = dict(zip(starts, expected[len(ends) :], strict=True))
    error = check(
        sx.Evaluator(path, threads=settings.threads).run(ends, feeds | given), expected[: len(ends)], TOLERANCE
    )

    row = _race(name, {engine: (engine, path) for engine in (OURS, JUDGE)}, feeds, expected[:1], settings)
    row.notes = {"error": f"{error:.0e}", **row.notes}
    return [row]


def static(name, settings):
    path, feeds = models.path_of(name), _feeds(name)
    differing = _check_each_layer(path, feeds, settings)
    expected = ENGINES[LITERAL_JUDGE](settings.threads)(path)(feeds)
    row = _race(name, {engine: (engine, path) for engine in (OURS, JUDGE, "OpenVINO")}, feeds, expected, settings)
    row.notes = {"codes a step off": f"{differing:.0e}", **row.notes}
    return [row]


def precision(model, dtype, name, settings):
    """The peer of int8 is ONNX Runtime on what its dynamic quantizer writes. Errors are against the float32 file.

    On a processor without bfloat16, OpenVINO computes in float32, as its error then shows.
    """
    path, feeds = models.path_of(model), _feeds(model)
    peer = (JUDGE, models.path_of(f"{model}-dynamic")) if dtype == "int8" else ("OpenVINO bfloat16", path)
    entrants = {OURS: (f"{OURS} {dtype}", path), "peer": peer, "float32": (OURS, path)}
    row = _race(name, entrants, feeds, ENGINES[JUDGE](settings.threads)(path)(feeds), settings)
    row.notes = {
        "peer is": peer[0],
        "over float32": f"{row.figures.pop('float32') / row.figures[OURS]:.2f}x",
        **row.notes,
    }
    del row.notes["float32, end to end"]
    return [row]


def memory(model, name, settings):
    path, engines = models.path_of(model), (OURS, JUDGE)
    in_child(resident_after_a_run, OURS, settings.threads, model)  # Fills the cache, so that the compiler is left out.
    row = Row(name, {each: in_child(resident_after_a_run, each, settings.threads, model) for each in engines}, "bytes")
    row.notes["over the file"] = f"{row.figures[OURS] / os.path.getsize(path):.2f}x"
    return [row]


def resident_after_a_run(engine, threads, model):
    """What a model adds to a process that has run a tiny one: its weights, its activations and its code. Linux only."""
    load, path, feeds = ENGINES[engine](threads), models.path_of(model), _feeds(model)
    load(onnx.parser.parse_model(ATTENTION).SerializeToString())(dict.fromkeys("qkv", np.ones((1, 12, 8, 32), "f")))
    before, run = _resident(), load(path)
    run(feeds)
    return _resident() - before


def _resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _feeds(model):
    return tokens(1, 128) if model.startswith("minilm") else example(model.split("-")[0])


def _race(name, entrants, feeds, expected, settings):
    """`entrants` gives each column's engine and file. The notes have the relative error of the outputs."""
    row, runners = Row(name, dict.fromkeys(entrants)), {}
    for column, (engine, path) in entrants.items():
        try:
            run = partial(ENGINES[engine](settings.threads)(path), feeds)
            row.notes[f"{column}, end to end"] = f"{check(run(), expected, math.inf):.0e}"
            runners[column] = run
        except Exception as failure:  # A peer may refuse a file, as OpenVINO does the QOperator form.
            if column == OURS:
                raise
            row.figures[column] = type(failure).__name__
    row.figures |= race(runners, settings)
    return row


def _check_each_layer(path, feeds, settings):
    """The share of activations that are one step from the judge's, when each layer starts from the judge's bytes."""
    model = onnx.load(path)
    graph = model.graph
    names = [node.output[0] for node in graph.node if node.op_type.startswith(("QuantizeLinear", "QLinear", "QGemm"))]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=each) for each in names)
    expected = ENGINES[LITERAL_JUDGE](settings.threads)(model.SerializeToString())(feeds)

    given = {f"given {each}": codes for each, codes in zip(names, expected, strict=True)}
    for node in graph.node:
        node.input[:] = [f"given {each}" if f"given {each}" in given else each for each in node.input]
    for each, codes in given.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(codes.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(each, dtype, codes.shape))
    results = ENGINES[OURS](settings.threads)(model)(feeds | given)
    steps = [np.abs(result.astype(np.int16) - codes) for result, codes in zip(results, expected, strict=True)]
    if (worst := max(each.max() for each in steps)) > 1:
        raise WrongResult(f"a code is {worst} steps off")
    return sum(each.sum() for each in steps) / sum(each.size for each in steps)
