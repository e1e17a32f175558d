"""From what the user gives to cases that two engines can be held to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sardonyx.comparison.case import Case
from sardonyx.comparison.engines import open_engine
from sardonyx.errors import Error, InputError
from sardonyx.formats.feeds import conform
from sardonyx.formats.load import ModelSource, check_closed, load, read_container
from sardonyx.formats.reading import required_inputs
from sardonyx.ir.graph import Node
from sardonyx.ir.types import OptionalType
from sardonyx.ops.operator import Operator
from sardonyx.shapes.random_inputs import random_feeds


def open_case(source: ModelSource, feeds: Mapping[str, Any] | None, new_ops: Sequence[type[Operator]]) -> Case:
    """The feeds are generated if there are none, and converted here so that no engine has to."""
    model = read_container(source).inline()
    loaded = load(model)
    check_closed(graph := loaded.graph)
    if not graph.outputs:
        raise InputError("the model has no outputs, so there is nothing to compare")
    feeds = random_feeds(loaded, new_ops=new_ops) if feeds is None else feeds
    for name in feeds.keys() - set(graph.inputs):
        raise InputError(
            f"the model has no input named {name!r}; it has {', '.join(map(repr, required_inputs(graph)))}"
        )
    for name, declared in required_inputs(graph).items():
        if name not in feeds and not isinstance(declared, OptionalType):
            raise InputError(f"input {name!r} ({declared}) is missing")
    return Case(model, {name: conform(name, value, graph.types[name]) for name, value in feeds.items()}, new_ops)


def open_counterpart(source: ModelSource, first: Case) -> Case:
    """A second model on the feeds of the first. Its inputs are matched by name if they can be, else in order."""
    graph = load(source).graph
    theirs, ours = list(required_inputs(graph)), list(required_inputs(first.graph))
    if len(graph.outputs) != len(first.graph.outputs):
        raise InputError(f"the models have {len(first.graph.outputs)} and {len(graph.outputs)} outputs")
    if set(theirs) <= set(ours):
        feeds = {name: value for name, value in first.feeds.items() if name in graph.inputs}
    elif len(theirs) == len(ours):
        feeds = {their: first.feeds.get(our) for their, our in zip(theirs, ours, strict=True)}
    else:
        raise InputError(f"the models' inputs cannot be matched: {ours} and {theirs}")
    second = open_case(source, feeds, first.new_ops)
    if graph.outputs != first.graph.outputs and set(graph.outputs) == set(first.graph.outputs):
        return second.cut(second.nodes, first.graph.outputs, {})
    return second


def random_nodes(case: Case) -> list[Node]:
    def is_random(node: Node) -> bool:
        try:
            return case.registry.is_random(node)
        except Error:
            return False

    return list(filter(is_random, case.nodes))


def without_randomness(case: Case, drawn: dict[str, Any]) -> Case:
    """`case` with one draw in place of each random node. `drawn` keeps the draws for a second model."""
    if not (random := random_nodes(case)):
        return case
    if names := [name for node in random for name in node.outputs if name and name not in drawn]:
        part = case.region(names, {}, ())
        results = open_engine("reference", new_ops=case.new_ops).run(part.model, part.feeds)
        drawn.update(zip(names, results, strict=True))
    return case.cut([node for node in case.nodes if node not in random], case.graph.outputs, drawn)
