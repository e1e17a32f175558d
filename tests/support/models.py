"""Small models, and the one way in which tests read ONNX text."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def parse(text, opset=21):
    """A model from the text of its graph, which needs no name, and of its functions, in the domain "local"."""
    others = (f', "{domain}" : {version}' for domain, version in (("ai.onnx.ml", 3), ("local", 1)) if domain in text)
    name = "model" if text.lstrip().startswith("(") else ""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{"".join(others)}]>\n{name} {text}')


def residual_stack(layers):
    """x + tanh(x @ w + b), over and over. Layer 7 has the nodes product7, bias7, tanh7 and sum7."""
    generator = np.random.default_rng(0)
    nodes, weights, x = [], [], "x"
    for index in range(layers):
        for name, shape in ((f"w{index}", (8, 8)), (f"b{index}", 8)):
            weights.append(numpy_helper.from_array(generator.standard_normal(shape, np.float32) / 16, name))
        steps = (
            ("product", "MatMul", [f"w{index}"]),
            ("bias", "Add", [f"b{index}"]),
            ("tanh", "Tanh", []),
            ("sum", "Add", [x]),
        )
        for name, op_type, others in steps:
            nodes.append(helper.make_node(op_type, [x, *others], [x := f"{name}{index}_out"], f"{name}{index}"))
    inputs, outputs = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", 8])] for name in ("x", x))
    graph = helper.make_graph(nodes, "stack", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
