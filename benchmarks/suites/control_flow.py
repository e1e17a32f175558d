"""Loops, branches, and results whose size depends on data."""

from functools import partial

import numpy as np
import onnx

from benchmarks import models
from benchmarks.engines import JUDGE, OURS
from benchmarks.suites.inference import race_model
from benchmarks.workloads import TOLERANCE, example


def _model(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')


def _loop():
    """500 iterations on 16 numbers. Which branch runs depends on the state, and so does the loop's condition."""
    model = _model("""loop (int64 trips, float[16] x) => (float[16] y)
        <bool yes = {1}, float zero = {0}, float half = {0.5}, float one = {1}, float bound = {1e6}> {
        y = Loop(trips, yes, x)<body = step (int64 i, bool c, float[16] old) => (bool goes_on, float[16] new) {
            total = ReduceSum<keepdims = 0>(old)
            is_positive = Greater(total, zero)
            new = If(is_positive)<
                then_branch = down () => (float[16] a) { halved = Mul(old, half)  a = Sub(halved, one) },
                else_branch = up () => (float[16] b) { squashed = Tanh(old)  b = Add(squashed, one) }>
            goes_on = Less(total, bound)
        }> }""")
    return model, {"trips": np.array(500), "x": np.linspace(-1, 2, 16, dtype=np.float32)}


def _suppression(most, score_threshold):
    """The 8,400 boxes of YOLOv8 at 640x640, with 20 classes of uniform scores."""
    model = _model(f"""suppression (float[1, n, 4] boxes, float[1, c, n] scores) => (int64[k, 3] y)
        <int64[1] most = {{{most}}}, float[1] iou = {{0.5}}, float[1] least = {{{score_threshold}}}> {{
        y = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, iou, least) }}""")
    generator = np.random.default_rng(0)
    boxes = generator.uniform((0, 0, 10, 10), (640, 640, 160, 160), (1, 8400, 4)).astype(np.float32)
    return model, {"boxes": boxes, "scores": generator.random((1, 20, 8400), np.float32)}


def _nonzero(dtype, share):
    name = {bool: "bool", np.float32: "float"}[dtype]
    model = _model(f"nonzero ({name}[m, n] x) => (int64[2, k] y) {{ y = NonZero(x) }}")
    return model, {"x": (np.random.default_rng(0).random((1000, 1000)) < share).astype(dtype)}


def _unique():
    model = _model("unique (int64[n] x) => (int64[k] y, int64[k] first, int64[n] at) { y, first, at = Unique(x) }")
    return model, {"x": np.random.default_rng(0).integers(0, 5000, 100_000)}


def _detector():
    """A network with the layout of YOLOv5s, and then the decoding, suppression and gathering that exporters append.

    Its weights are random, which leaves all scores nearly equal, so that rounding would decide between boxes. Fixed
    offsets set them apart.
    """
    network = onnx.load(models.path_of("detector"))
    ending = _model("""ending (float[1, 255, 2100] raw) => (float[k, 4] found, float[k] confidence, int64[k] label)
        <int64[3] by_anchor = {3, 85, 2100}, int64[3] flat = {1, 85, 6300}, int64[3] parts = {4, 1, 80},
         int64[1] most = {100}, float[1] iou = {0.45}, float[1] least = {0.25}, int64 one = {1},
         int64[2] image_and_box = {0, 2}> {
        anchors = Reshape(raw, by_anchor)
        by_field = Transpose<perm = [1, 0, 2]>(anchors)
        joined = Reshape(by_field, flat)
        logits = Add(joined, offsets)
        fields = Sigmoid(logits)
        geometry, objectness, classes = Split<axis = 1>(fields, parts)
        boxes = Transpose<perm = [0, 2, 1]>(geometry)
        scores = Mul(objectness, classes)
        chosen = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, iou, least)
        places = Gather<axis = 1>(chosen, image_and_box)
        found = GatherND(boxes, places)
        confidence = GatherND(scores, chosen)
        label = Gather<axis = 1>(chosen, one) }""")
    offsets = np.random.default_rng(0).standard_normal((85, 6300), np.float32) - np.float32(2.75)
    ending.graph.initializer.append(onnx.numpy_helper.from_array(offsets, "offsets"))
    ending.ir_version = network.ir_version
    return onnx.compose.merge_models(network, ending, [(network.graph.output[0].name, "raw")]), example("detector")


WORKLOADS = {
    "loop-500-with-if": _loop,
    "nms-8400x20": partial(_suppression, 100, 0.25),
    "nms-8400x20-unlimited": partial(_suppression, 2**63 - 1, 0.9),
    "nonzero-1m-half": partial(_nonzero, bool, 0.5),
    "nonzero-1m-sparse": partial(_nonzero, np.float32, 0.01),
    "unique-100k": _unique,
    "detector-with-nms": _detector,
}


def measure(name, settings):
    model, feeds = WORKLOADS[name]()
    return [race_model(name, model.SerializeToString(), feeds, (OURS, JUDGE), settings, TOLERANCE)]


SUITES = {"control-flow": ("Control flow, and sizes that depend on data", dict.fromkeys(WORKLOADS, measure))}
