"""Small graphs that need every class of kernel between them, and a program that runs them compiled for TRIPLE.

python -m tests.cpu.every_kernel TRIPLE
"""

import sys

import llvmlite.binding as llvm
import numpy as np
import onnx

import sardonyx as sx
from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.object_files import imports_of
from tests.cpu.plans import compiled, floats
from tests.support.matching import assert_same


def bytes_of(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 128, shape).astype(dtype)


def graph(body, weights=None, **feeds):
    """Its outputs are the values whose names start with y."""
    opsets = '"" : 24, "ai.onnx.ml" : 3, "com.microsoft" : 1, "sardonyx.internal" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> g () => () {{ {body} }}")
    for name, array in feeds.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
    outputs = (name for node in model.graph.node for name in node.output if name.startswith("y"))
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(w), n) for n, w in (weights or {}).items())
    return model, feeds


GRAPHS = [
    # Calls of the C library: those that the kernels name, and those that LLVM adds.
    graph("f = Floor(x)  y1 = Sin(f)  y2 = Mod<fmod = 1>(x, z)  y3 = Softmax(x)", x=floats(3, 9), z=floats(9)),
    graph(
        "y1 = MatMul(x, w)  y2 = MatMulInteger(a, b)",
        x=floats(7, 9),
        w=floats(9, 5),
        a=bytes_of(1, 8),
        b=bytes_of(8, 3),
    ),
    graph("y = Conv(x, w)", {"w": floats(64, 64, 3, 3) / 24}, x=floats(1, 64, 26, 26)),
    graph(
        """y1 = com.microsoft.MatMulNBits<K = 32, N = 4, block_size = 32, accuracy_level = 4>(x, w, s)
        y2 = com.microsoft.MatMulNBits<K = 32, N = 4, block_size = 32>(z, w, s)
        table = Reshape(w, shape)
        y3 = com.microsoft.GatherBlockQuantized<block_size = 32>(table, i, s)""",
        {"w": bytes_of(4, 1, 16), "s": np.ones((4, 1), "f") / 8, "shape": [4, 16]},
        x=np.sign(floats(1, 32)) * 127,
        z=floats(300, 32),
        i=np.array([3, 0]),
    ),
    graph(
        "y1 = Attention<is_causal = 1>(k, k, k)  y2 = TensorScatter(k, q, at)  y3 = Attention(q, y2, y2)",
        q=floats(1, 1, 1, 8),
        k=floats(1, 1, 40, 8),
        at=np.array([3]),
    ),
    graph("y1, y2, y3 = sardonyx.internal.AttendGradient<scale = 0.5>(x, x, x, , , , , x)", x=floats(1, 1, 20, 8)),
    graph(
        """y1 = If(c) <then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = Identity(x) }>
        y2 = Loop(n, "", x) <body = l (i, go, v) => (on, w) { on = Identity(go)  w = Neg(v) }>""",
        x=floats(3),
        c=np.array(True),
        n=np.array(3),
    ),
    graph(
        "y1, y2 = TopK(s, k)  y3 = NonZero(s)  y4 = Unique(s)  y5 = NonMaxSuppression(boxes, s, k)",
        {"k": [3]},
        boxes=floats(1, 9, 4),
        s=floats(1, 1, 9),
    ),
    graph(
        "y1 = CumSum(x, first)  y2 = CumSum(x, last)  y3 = Det(x)  y4 = DFT(z)",
        {"first": 0, "last": 1},
        x=floats(13, 13) / 2,
        z=floats(1, 4, 1),
    ),
    graph(
        "y1, y2 = MaxPool<kernel_shape = [2]>(x)  y3 = Col2Im(x, size, block)  y4 = RoiAlign(image, r, i)",
        {"size": [7], "block": [3]},
        x=floats(1, 3, 5),
        image=floats(1, 2, 5, 5),
        r=np.array([[0, 1, 3, 4]], "f"),
        i=np.array([0]),
    ),
    graph(
        """y1 = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
            nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_featureids = [1, 0, 0], nodes_values = [0.0, 0.0, 0.0],
            nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0],
            target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [3.0, 5.0]>(x)
        y2, y3 = ai.onnx.ml.SVMClassifier<classlabels_ints = [0, 1], vectors_per_class = [1, 1], rho = [0.5],
            support_vectors = [1.0, 0.0, 0.0, 1.0], coefficients = [1.0, -1.0], kernel_params = [0.0, 0.0, 0.0],
            prob_a = [-1.0], prob_b = [0.1]>(x)""",
        x=floats(5, 2),
    ),
]


def run_all():
    for model, feeds in GRAPHS:
        evaluator = compiled(model, threads=2, cores=2, cache=False)
        assert_same(evaluator.run(None, feeds), sx.Evaluator(model, "reference").run(None, feeds), 1e-4, 1e-4)


def imports_with_underscores(code):
    """Also gives each function the name that it has in Mach-O. On macOS, LLVM's loader strips the underscore itself."""
    for each in (imports := imports_of(code)):
        if address := llvm.address_of_symbol(each.name):
            llvm.add_symbol(f"_{each.name}", address)
    return imports


if __name__ == "__main__":
    llvm.get_process_triple = lambda: sys.argv[1]
    jit.imports_of = imports_with_underscores
    run_all()
    print(*{code[:4].hex() for _, code in jit._compiled.values()})
