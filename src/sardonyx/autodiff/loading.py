"""Loading a model that is to be differentiated."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import onnx

from sardonyx.autodiff.gradient_nodes import expand_gradient_nodes
from sardonyx.graph.ir import Model
from sardonyx.graph.load import ModelSource, check_closed, load, read_proto
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry
from sardonyx.passes.inference import Inference


def load_differentiable(
    source: ModelSource, new_ops: Iterable[type[Operator]] = ()
) -> tuple[onnx.ModelProto, Model, Inference]:
    """The proto as the user has it, the checked model with no Gradient node left, and the rules for its nodes."""
    model = load(source)
    registry = Registry(model.functions, new_ops)
    check_closed(model.graph)
    registry.check(model.graph)
    return read_proto(source), replace(model, graph=expand_gradient_nodes(model.graph, registry)), Inference(registry)
