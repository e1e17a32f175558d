"""`sx.grad`: a model that also computes gradients."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx

from sardonyx.formats.load import ModelSource, check_names, read_proto
from sardonyx.formats.to_proto import write_graph
from sardonyx.ir.graph import Graph
from sardonyx.ops.operator import Operator
from sardonyx.transforms.autodiff.loading import load_checked
from sardonyx.transforms.autodiff.portable import make_portable
from sardonyx.transforms.autodiff.recording import alias, record
from sardonyx.transforms.autodiff.reverse import gradients_of_sum
from sardonyx.transforms.inference import Inference


def grad(
    model: ModelSource, output: str, inputs: Sequence[str], new_ops: Iterable[type[Operator]] = ()
) -> onnx.ModelProto:
    """`model` with one more output for each name `x` in `inputs`: `x_grad`, the gradient of `sum(output)`.

    `output` and `inputs` may be any floating-point values of the graph: inputs, weights or results of nodes.
    Where `x_grad` is taken, as it is when `grad` is applied twice, the name is `x_grad_grad`, and so on.
    The result holds standard operators only, so other runtimes can run it, apart from any `new_ops`, which
    are custom operators as for `Evaluator`.

        with_gradients = sx.grad("model.onnx", "y", ["w"])
        (w_grad,) = sx.Evaluator(with_gradients).run(["w_grad"], feeds)
    """
    loaded, registry = load_checked(model, new_ops)
    source, graph, inference = read_proto(model), loaded.graph, Inference(registry)
    names = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    check_names(graph, [output, *names])
    names = list(dict.fromkeys(names))
    if source.ir_version < 4:  # Initializers had to be listed as inputs then, and could not be fed.
        graph = replace(graph, inputs=tuple(name for name in graph.inputs if name not in graph.initializers))

    b = record(graph, inference, names)
    outputs = list(graph.outputs)
    taken = {name for each in graph.walk() for name in each.defined}
    grads = gradients_of_sum(b, b.value(output), [b.value(name) for name in names])
    for name, gradient in zip(names, grads, strict=True):
        while name in taken:
            name += "_grad"
        taken.add(name)
        b.add(alias(gradient.name, name))
        outputs.append(name)

    initializers = {**b.constants, **graph.initializers}
    whole = Graph(b.nodes, graph.inputs, tuple(outputs), initializers, graph.types, graph.name)
    portable, opsets = make_portable(whole, inference, loaded.opsets)
    # Differentiation knows that a gradient has its variable's shape, which inference alone may not see.
    portable.types = {**portable.types, **{name: b.types[name] for name in outputs[len(graph.outputs) :]}}
    return _write(portable, opsets, source)


def _write(graph: Graph, opsets: dict[str, int], source: onnx.ModelProto) -> onnx.ModelProto:
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    proto = onnx.helper.make_model(
        write_graph(graph),
        opset_imports=imports,
        ir_version=max(source.ir_version, onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)),
        producer_name="sardonyx",
    )
    proto.metadata_props.extend(source.metadata_props)
    declared = {each.name: each for each in (*source.graph.output, *source.graph.input)}
    for value in (*proto.graph.input, *proto.graph.output):
        own = declared.get(value.name)
        if own is not None and own.type.tensor_type.HasField("shape"):
            value.CopyFrom(own)
    return proto
