"""A dynamically quantized model.

A last bit moves an activation to the next quantization step, and later layers amplify that to percents, in any engine.
So the check starts each stretch between two quantizations from the judge's own bytes.
"""

import math
from functools import partial

import onnx

from benchmarks import models
from benchmarks.engines import ENGINES, JUDGE, LITERAL_JUDGE, OURS
from benchmarks.measuring import check, race
from benchmarks.results import Row
from benchmarks.workloads import TOLERANCE, tokens


def measure(name, settings):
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

    runners = {engine: partial(ENGINES[engine](settings.threads)(path), feeds) for engine in (OURS, JUDGE)}
    drifts = {f"{engine}, end to end": f"{check(run(), expected[:1], math.inf):.0e}" for engine, run in runners.items()}
    return [Row(name, race(runners, settings), notes={"error": f"{error:.0e}", **drifts})]
