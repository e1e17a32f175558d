"""The rewrites of quantized graphs, and those that lower the precision, before and after."""

import numpy as np
import pytest

from sardonyx.backends import open_device
from sardonyx.transforms.autodiff.loading import load_checked
from sardonyx.transforms.patterns.identities import remove_identities
from sardonyx.transforms.pruning import remove_dead_nodes
from sardonyx.transforms.quantization.integers import compute_in_integers
from sardonyx.transforms.quantization.precision import quantize_dynamically, round_weights_to_bfloat16
from sardonyx.transforms.quantization.qoperators import expand_qoperators
from tests.cpu.plans import floats, model_of
from tests.support.oracle import onnxruntime_results

X = floats(2, 4, 3, 40)
CONSTANTS = {
    **{name: np.float32(value) for name, value in {"s": 0.0213, "t": 0.0571, "ws": 0.003, "negative": -0.02}.items()},
    "u": np.uint8(121),
    "i": np.int8(-7),
    "wide": np.int16(0),
    "none": np.int8(0),
    "w": (floats(4, 4, 1, 3) * 30).astype(np.int8),
    "matrix": (floats(40, 40) * 30).astype(np.int8),
    "real": floats(40, 40) / 9,
    "short": floats(4, 4, 1, 3),
    "four": np.float32([0.002, 0.003, 0.004, 0.005]),
    "zeros": np.zeros(4, np.int8),
    "forty": np.linspace(0.002, 0.004, 40, dtype="f"),
}
QDQ = "q = QuantizeLinear(x, s, u)  d = DequantizeLinear(q, s, u)"
OUT = "p = QuantizeLinear(r, t, u)  y = DequantizeLinear(p, t, u)"
#: The operators that are left besides those of constants, with Q and DQ for short. None means that they do not change.
CASES = {
    "convolution": (
        compute_in_integers,
        f"{QDQ}  b = DequantizeLinear<axis = 0>(w, four, zeros)  r = Conv(d, b, four)  {OUT}",
        "Q ConvInteger Cast Mul Add Q DQ",
    ),
    "int8 activations, and a float result": (
        compute_in_integers,
        f"{QDQ.replace(', u)', ', i)')}  b = DequantizeLinear(matrix, ws)  y = MatMul(d, b)",
        "Q MatMulInteger Cast Mul",
    ),
    "float weights that are quantized and transposed in the graph": (
        compute_in_integers,
        f"""{QDQ}  a = QuantizeLinear<axis = 0, output_dtype = 3>(real, forty)  b = DequantizeLinear<axis = 0>(a, forty)
        c = Transpose(b)  y = MatMul(d, c)""",
        "Q MatMulInteger Cast Mul",
    ),
    "a float value that is read twice": (
        compute_in_integers,
        f"{QDQ}  b = DequantizeLinear(w, ws)  r = Conv(d, b)  {OUT.replace('y =', 'e =')}  y = Sub(e, r)",
        "Q ConvInteger Cast Mul Mul Q DQ Sub",
    ),
    "pooling with an unchanged scale": (
        compute_in_integers,
        f"{QDQ}  r = MaxPool<kernel_shape = [2, 2]>(d)  {OUT.replace(', t,', ', s,')}",
        "Q MaxPool DQ",
    ),
    "concatenation": (
        compute_in_integers,
        f"{QDQ}  a = QuantizeLinear(x, t, u)  b = DequantizeLinear(a, t, u)  r = Concat<axis = 1>(d, b)  {OUT}",
        "Q Q Cast Sub Mul Q Concat DQ",
    ),
    "an activation function": (compute_in_integers, f"{QDQ}  g = Sigmoid(d)  r = Mul(g, d)  {OUT}", "Q Cast Gather DQ"),
    "scales along K": (
        compute_in_integers,
        f"{QDQ}  b = DequantizeLinear<axis = 0>(matrix, forty)  y = MatMul(d, b)",
        None,
    ),
    "float weights": (compute_in_integers, f"{QDQ}  y = MatMul(d, real)", None),
    "a negative scale": (
        compute_in_integers,
        "q = QuantizeLinear(x, s, u)  d = DequantizeLinear(q, negative, u)  y = MaxPool<kernel_shape = [2, 2]>(d)",
        None,
    ),
    "16 bits": (
        compute_in_integers,
        f"{QDQ.replace(', u)', ', wide)')}  b = DequantizeLinear(w, ws)  y = Conv(d, b)",
        None,
    ),
    "QLinearAdd": (
        expand_qoperators,
        f"{QDQ}  p = com.microsoft.QLinearAdd(q, s, u, q, t, u, t, u)  y = DequantizeLinear(p, t, u)",
        "Q DQ DQ Add Q DQ",
    ),
    "QLinearConv": (
        expand_qoperators,
        "q = QuantizeLinear(x, s, i)  p = QLinearConv(q, s, i, w, ws, none, t, i)  y = DequantizeLinear(p, t, i)",
        "Q ConvInteger Cast Mul Q DQ",
    ),
    "bfloat16": (round_weights_to_bfloat16, "y = MatMul(x, real)", "MatMul"),
    "int8": (
        quantize_dynamically,
        "y = MatMul(x, real)",
        "ReduceMin Min ReduceMax Max Div Div Sub Max Div Neg Mul Round Mul Add Q Q MatMulInteger Cast Mul Mul",
    ),
    "int8 with a short sum": (quantize_dynamically, "y = Conv(x, short)", None),
}


def operators_of(graph):
    varying, found = {"x"}, []
    for node in graph.nodes:
        if varying.intersection(node.inputs):
            varying.update(node.outputs)
            found.append({"QuantizeLinear": "Q", "DequantizeLinear": "DQ"}.get(node.op_type, node.op_type))
    return [each for each in found if each != "Identity"]


@pytest.mark.parametrize(("rewrite", "before", "after"), CASES.values(), ids=CASES)
def test_before_and_after(rewrite, before, after):
    model = model_of(f"g (float[2, 4, 3, 40] x) => (y) {{ {before} }}", **CONSTANTS)
    if not any(each.domain == "com.microsoft" for each in model.opset_import):
        model.opset_import.add(domain="com.microsoft", version=1)
    loaded, registry = load_checked(model)
    new = remove_dead_nodes(remove_identities(rewrite(loaded.graph, registry), registry), registry)
    assert operators_of(new) == (operators_of(loaded.graph) if after is None else after.split())

    (y,), (expected,) = open_device("reference", registry).compile(new).run([X]), onnxruntime_results(model, {"x": X})
    is_lossy = after and rewrite in (round_weights_to_bfloat16, quantize_dynamically)
    low, high = (1e-4, 2e-2) if is_lossy else (0, 1e-5)
    assert low <= np.linalg.norm(y - expected) / np.linalg.norm(expected) < high
