"""Engines with a planted fault, in the form of `onnx.backend` backends."""

from types import SimpleNamespace

import onnx

import sardonyx as sx


def backend(name, corrupt):
    """Runs on the reference whatever `corrupt` makes of a copy of the model."""

    def prepare(model):
        copy = onnx.ModelProto.FromString(model.SerializeToString())
        corrupt(copy.graph)
        evaluator = sx.Evaluator(copy, "reference")
        return SimpleNamespace(
            run=lambda inputs: evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True)))
        )

    return SimpleNamespace(__name__=name, prepare=prepare)


def scale_result(graph, node, factor):
    name, node.output[0] = node.output[0], "unscaled"
    graph.initializer.append(onnx.helper.make_tensor("factor", onnx.TensorProto.FLOAT, [], [factor]))
    graph.node.append(onnx.helper.make_node("Mul", ["unscaled", "factor"], [name]))


def wrong_at(name, factor=1.01):
    def corrupt(graph):
        for node in [node for node in graph.node if node.name == name]:
            scale_result(graph, node, factor)

    return backend("planted", corrupt)


def wrong_when_fused(first, second, factor=1.05):
    """Like a compiler, it fuses two nodes only if nobody asks for the value between them."""

    def corrupt(graph):
        nodes = {node.name: node for node in graph.node}
        if first in nodes and second in nodes and nodes[first].output[0] not in [each.name for each in graph.output]:
            scale_result(graph, nodes[second], factor)

    return backend("planted", corrupt)
