"""The inference engines behind one call shape: `ENGINES[name](threads)(model)(feeds)` gives a list of arrays.

The first call imports the engine, so that a timing can leave imports aside.
"""

import sys
from functools import partial

OURS = "Sardonyx"
JUDGE = "ONNX Runtime"
LITERAL_JUDGE = "ONNX Runtime, node by node"


def _sardonyx(threads, device="cpu", precision="float32"):
    import sardonyx.backends.cpu.compiling
    import sardonyx.backends.cpu.device
    import sardonyx.evaluator
    from sardonyx.ops.registry import built_ins

    built_ins()  # The operators and the compiler are imported on first use.
    return lambda model: partial(sardonyx.Evaluator(model, device, threads, precision=precision).run, None)


def _onnxruntime(threads, literal=False):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 3
    if literal:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.x64quantprecision", "1")
    return lambda model: partial(onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run, None)


def _openvino(threads, precision="f32"):
    # OpenVINO imports its model converter if it can, and that import sends telemetry.
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}

    def load(model):
        request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
        return lambda feeds: list(request.infer(feeds, share_inputs=True).values())

    return load


def _onnx_reference(threads):
    from onnx.reference import ReferenceEvaluator

    return lambda model: partial(ReferenceEvaluator(model).run, None)


ENGINES = {
    OURS: _sardonyx,
    JUDGE: _onnxruntime,
    LITERAL_JUDGE: partial(_onnxruntime, literal=True),
    "OpenVINO": _openvino,
    "OpenVINO bfloat16": partial(_openvino, precision="bf16"),
    **{f"{OURS} {each}": partial(_sardonyx, precision=each) for each in ("bfloat16", "int8")},
    "Sardonyx reference": partial(_sardonyx, device="reference"),
    "onnx.reference": _onnx_reference,
}
