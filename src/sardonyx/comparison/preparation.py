"""From what the user gives to cases that two engines can be held to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sardonyx.comparison.case import Case
from sardonyx.errors import InputError
from sardonyx.formats.feeds import conform
from sardonyx.formats.load import ModelSource, check_closed, read_container
from sardonyx.formats.reading import required_inputs
from sardonyx.ir import dtypes
from sardonyx.ir.types import OptionalType, TensorType, type_of
from sardonyx.ops.operator import Operator
from sardonyx.shapes.random_inputs import Sizes, random_feeds

#: Where to draw floats from if normal ones show nothing: inside the domains of Log, Sqrt and Acos, then of Acosh.
_FLOAT_RANGES = ((0.0, 1.0), (1.0, 2.0))


@dataclass(frozen=True)
class GeneratedFeeds:
    """Asks for the inputs that are not `given` to be generated."""

    given: Mapping[str, Any] = field(default_factory=dict)
    sizes: Sizes = field(default_factory=dict)
    seed: int = 0

    def draws(self, case: Case) -> Iterator[tuple[dict[str, Any], str]]:
        """Feeds to try in turn, each with a note for the report."""
        feeds = random_feeds(case.loaded, self.sizes, self.seed, self.given, case.new_ops)
        yield feeds, ""
        generated = (value for name, value in feeds.items() if name not in self.given)
        types = (type_of(value[0] if isinstance(value, list) else value) for value in generated)
        if any(isinstance(each, TensorType) and dtypes.is_float(each.dtype) for each in types):
            for low, high in _FLOAT_RANGES:
                feeds = random_feeds(case.loaded, self.sizes, self.seed, self.given, case.new_ops, (low, high))
                yield feeds, f"Normal inputs left nothing to compare, so floats were drawn from {low:g} to {high:g}."


def open_case(source: ModelSource, new_ops: Sequence[type[Operator]]) -> Case:
    """The model in `source`, still without feeds."""
    case = Case.of(read_container(source), {}, new_ops)
    check_closed(case.graph)
    if not case.graph.outputs:
        raise InputError("the model has no outputs, so there is nothing to compare")
    return case


def with_feeds(case: Case, feeds: Mapping[str, Any]) -> Case:
    """The feeds are converted here, so that no engine has to."""
    graph = case.graph
    for name in feeds.keys() - set(graph.inputs):
        raise InputError(
            f"the model has no input named {name!r}; it has {', '.join(map(repr, required_inputs(graph)))}"
        )
    for name, declared in required_inputs(graph).items():
        if name not in feeds and not isinstance(declared, OptionalType):
            raise InputError(f"input {name!r} ({declared}) is missing")
    return replace(case, feeds={name: conform(name, value, graph.types[name]) for name, value in feeds.items()})


def matched_to(first: Case, second: Case) -> Case:
    """`second` on the feeds of `first`. Inputs and outputs are matched by name if they can be, else in order."""
    graph = second.graph
    theirs, ours = list(required_inputs(graph)), list(required_inputs(first.graph))
    if len(graph.outputs) != len(first.graph.outputs):
        raise InputError(f"the models have {len(first.graph.outputs)} and {len(graph.outputs)} outputs")
    if set(theirs) <= set(ours):
        feeds = {name: value for name, value in first.feeds.items() if name in graph.inputs}
    elif len(theirs) == len(ours):
        feeds = {their: first.feeds.get(our) for their, our in zip(theirs, ours, strict=True)}
    else:
        raise InputError(f"the models' inputs cannot be matched: {ours} and {theirs}")
    second = with_feeds(second, feeds)
    if graph.outputs != first.graph.outputs and set(graph.outputs) == set(first.graph.outputs):
        return second.cut(second.nodes, first.graph.outputs, {})
    return second
