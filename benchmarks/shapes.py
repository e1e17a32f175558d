"""Times shape inference: `python -m benchmarks.shapes`. It exits with 1 if a target is missed.

Times are CPU seconds from a proto in memory to an annotated one, the least of several runs.
"""

import contextlib
import logging
import sys
import time

import onnx
from huggingface_hub import hf_hub_download
from onnx import helper
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

import sardonyx as sx

#: The most that we may take of the time of ONNX Runtime's script.
SHARE = 1 / 3
#: The most that a node of the longest chain may cost, in units of one of the shortest.
GROWTH = 1.5
LENGTHS = (1_000, 10_000, 100_000)


def cpu_seconds(infer, model, runs=3):
    times = []
    for _ in range(runs):
        start = time.process_time()
        infer(model)
        times.append(time.process_time() - start)
    return min(times)


def onnxruntime_script(model):
    """With `auto_merge`, without which it gives up before the end."""
    with contextlib.redirect_stdout(None):
        return SymbolicShapeInference.infer_shapes(model, auto_merge=True)


def chain(length):
    """Blocks of five nodes, each of which reshapes by a computed shape."""
    nodes, x = [], "x"
    for block in range(length // 5):
        size, flat, active, back, total = (f"{name}{block}" for name in ("size", "flat", "active", "back", "total"))
        nodes += [
            helper.make_node("Shape", [x], [size]),
            helper.make_node("Flatten", [x], [flat], axis=2),
            helper.make_node("Relu", [flat], [active]),
            helper.make_node("Reshape", [active, size], [back], allowzero=1),
            helper.make_node("Add", [x, back], [total]),
        ]
        x = total
    given = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", "sequence", 64])
    graph = helper.make_graph(nodes, "chain", [given], [onnx.ValueInfoProto(name=x)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def main():
    logging.disable(logging.WARNING)
    piper = onnx.load(hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))
    ours, theirs = cpu_seconds(sx.infer_shapes, piper), cpu_seconds(onnxruntime_script, piper)
    print(f"Piper, {len(piper.graph.node):,} nodes: {ours:.2f} s; ONNX Runtime's script: {theirs:.2f} s")
    print(f"share of its time: {ours / theirs:.2f} (target: at most {SHARE:.2f})")

    costs = []
    for length in LENGTHS:
        seconds = cpu_seconds(sx.infer_shapes, chain(length), runs=3 if length < LENGTHS[-1] else 1)
        costs.append(seconds / length)
        print(f"chain of {length:>7,} nodes: {seconds:6.2f} s, {costs[-1] * 1e6:.0f} microseconds a node")
    print(f"growth of the cost of a node: {costs[-1] / costs[0]:.2f} (target: at most {GROWTH})")
    return int(ours > theirs * SHARE or costs[-1] > costs[0] * GROWTH)


if __name__ == "__main__":
    sys.exit(main())
