"""Runs of the reference in float64, or with simulated rounding.

`sx.compare` treats a node with a body as one operator. Here the nodes inside bodies and functions are treated too.
"""

import numpy as np
from scipy.ndimage import maximum_filter

from sardonyx.backends.reference.interpreter import ReferenceDevice
from sardonyx.backends.reference.nodes import NodeRunner
from sardonyx.comparison.referee import _Rounding, _Treatment
from sardonyx.transforms.inference import Inference
from tests.random_graphs.draft import DOUBLE, FLOAT

#: Winograd's method may bring in the rounding of pixels with so many times a window's energy. Larger ones are outliers.
MOST_ENERGY_RATIO = 512
WINOGRAD_ROUNDINGS = 4


class Rounding(_Rounding):
    """A 3x3 convolution may use Winograd's method, whose error follows the largest pixels of a tile of 4x4 outputs."""

    def after(self, operator, inputs, outputs):
        node = operator.node
        if node.op_type in ("MatMul", "Gemm") and all(np.isfinite(each).all() for each in inputs.values()):
            # If terms of both signs overflow, the order of the sum decides between an infinity and NaN.
            outputs = {name: np.where(np.isinf(y), np.nan, y) if _is_float(y) else y for name, y in outputs.items()}
        if node.op_type not in ("Conv", "ConvTranspose") or operator.group > 1 or max(operator.strides or [1]) > 1:
            return super().after(operator, inputs, outputs)
        x, w = (np.square(inputs[name], dtype=DOUBLE) for name in node.inputs[:2])
        if w.shape[2:] != (3, 3):
            return super().after(operator, inputs, outputs)
        own = operator.reference(x, np.broadcast_to(w.mean((2, 3), keepdims=True), w.shape))
        reach = [1, 1, *(6 * each + 1 for each in operator.dilations or (1, 1))]
        nearby = np.minimum(maximum_filter(np.nan_to_num(own, nan=np.inf), reach), MOST_ENERGY_RATIO * own)
        ((name, y),) = outputs.items()
        error = WINOGRAD_ROUNDINGS * np.sqrt(nearby) * min(np.finfo(FLOAT).eps / np.finfo(y.dtype).eps, 1)
        return {name: self._disturb(y, error)}


class InFloat64(_Treatment):
    def before(self, operator, inputs):
        return {name: each.astype(DOUBLE) if _is_float(each) else each for name, each in inputs.items()}

    def after(self, operator, inputs, outputs):
        node = operator.node
        if node.op_type in ("Cast", "CastLike") and _is_float(outputs[node.outputs[0]]):
            return {node.outputs[0]: inputs[node.inputs[0]].astype(DOUBLE)}
        return outputs


def treated(case, treatment):
    """A function from feeds to outputs: the reference, with `treatment` applied at every depth."""
    device = ReferenceDevice(case.registry)
    device.runner = _TreatedRunner(device, treatment)
    graph = case.graph
    executable = device.compile(graph)
    return lambda feeds: executable.run([feeds[name] for name in graph.inputs])


class _TreatedRunner(NodeRunner):
    def __init__(self, device, treatment):
        super().__init__(device.runner.registry, device.compile, check_types=False)
        self.inference, self._treatment = _UncheckedInference(self.registry), treatment

    def run_unchecked(self, operator, values):
        if operator.node.subgraphs or not operator.has("reference"):  # The nodes inside it come here in turn.
            return super().run_unchecked(operator, values)
        inputs = {name: values[name] for name in operator.node.reads}
        outputs = super().run_unchecked(operator, self._treatment.before(operator, inputs))
        return self._treatment.after(operator, inputs, outputs)


class _UncheckedInference(Inference):
    def check_types(self, operator, inputs):
        """A run in float64 meets constants of float32."""


def _is_float(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"
