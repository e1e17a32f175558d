"""Loading a model so that it can be run or differentiated."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx

from sardonyx.errors import InputError
from sardonyx.formats.load import Source, check_assigned_once, check_closed, load
from sardonyx.host import collection_paused
from sardonyx.ir.graph import Model
from sardonyx.limits import Limits, exhausted
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry
from sardonyx.transforms.autodiff.gradient_nodes import expand_gradient_nodes
from sardonyx.transforms.patterns.atan2 import define_atan2_at_origin


@collection_paused()
def load_checked(
    source: Source,
    new_ops: Iterable[type[Operator]] = (),
    limits: Limits | None = None,
    opsets: Mapping[str, int] | None = None,
    functions: Iterable[onnx.FunctionProto] = (),
) -> tuple[Model, Registry]:
    """The model, with every node checked and no Gradient node left, and the definitions of its operators."""
    if not isinstance(limits, Limits | None):
        raise InputError(f"limits must be a sardonyx.Limits or None, not {limits!r}")
    for name, given in (("new_ops", new_ops), ("functions", functions)):
        if not isinstance(given, Iterable):
            raise InputError(f"{name} must be a list, not {given!r:.80}")
    try:
        model = load(source, opsets, functions)
        registry = Registry(model.functions, new_ops, limits)
        check_closed(model.graph)
        for graph in (model.graph, *(function.body for function in model.functions)):
            check_assigned_once(graph)
        registry.check(model.graph)
        for function in model.functions:
            function.body = define_atan2_at_origin(function.body, registry)
        graph = define_atan2_at_origin(model.graph, registry)
        return replace(model, graph=expand_gradient_nodes(graph, registry)), registry
    except (MemoryError, RecursionError) as error:
        raise exhausted(error) from error
