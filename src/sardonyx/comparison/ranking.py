"""Ranking the layers of a quantized model by how far each one alone moves the outputs.

The error of a value says little about its layer: most of it is inherited, and the model may damp or amplify the rest.
So each layer is run in isolation, on the float model's values, to find the error that it adds. That error alone is
then put into the float model, which runs on to its outputs. However many layers there are, three models are compiled:
the isolated layers of each side, and a float model in which any layer's result can be overridden.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sardonyx.comparison.case import Case
from sardonyx.comparison.difference import Tolerance, deviation, measure
from sardonyx.comparison.encodings import is_quantized
from sardonyx.comparison.engines import Engine, copied, prepare
from sardonyx.comparison.judge import Trial
from sardonyx.comparison.layers import QuantizedLayer
from sardonyx.comparison.matching import ValuePair
from sardonyx.errors import RunError
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Node
from sardonyx.ir.order import needed_nodes, sort_nodes


class Side(NamedTuple):
    case: Case
    engine: Engine


class Ranker:
    """Creating one runs every layer of both models in isolation."""

    def __init__(self, original: Side, quantized: Side, pairs: Sequence[ValuePair]) -> None:
        self._original, self._quantized, self._pairs = original, quantized, pairs
        self._names = {pair.name for pair in pairs}
        #: A layer starts after the nodes that dequantize a matched value: they lose nothing.
        self._starts = {pair.counterpart for pair in pairs}
        for pair in pairs:
            readers = quantized.case.readers[pair.counterpart] if pair.encoding else ()
            self._starts.update(node.outputs[0] for node in readers if node.op_type == "DequantizeLinear")

        encoded = [pair for pair in pairs if pair.encoding]
        self._quantized_layers = _isolate_quantized(quantized.case, pairs)
        wanted = [*(_result(each.counterpart) for each in pairs), *(_rounded(each.counterpart) for each in encoded)]
        results = self._quantized_layers.run(quantized.engine, wanted)
        self._actual = {pair: results[_result(pair.counterpart)] for pair in pairs}
        self._rounded = {pair: results[_rounded(pair.counterpart)] for pair in encoded}

        # A layer that reads integers gets its inputs rounded, which is the doing of the layer before. So the float
        # layer gets them rounded too.
        inputs = {each.name: self._rounded.get(each, each.expected).astype(each.expected.dtype) for each in pairs}
        self._float_layers = _isolate_float(original.case, inputs)
        self._expected = {pair: pair.expected for pair in pairs}
        if encoded:
            results = self._float_layers.run(original.engine, [_result(pair.name) for pair in pairs])
            self._expected = {pair: results[_result(pair.name)] for pair in pairs}

    def rank(self) -> list[QuantizedLayer]:
        """The layers that add an error, the most harmful first."""
        groups = defaultdict[Node | str, list[ValuePair]](list)
        for pair in self._pairs:
            groups[self._original.case.producers.get(pair.name, pair.name)].append(pair)
        if not (lossy := list(filter(self._is_lossy, groups.values()))):
            return []
        model = _OverridableModel(self._original, {pair.name: pair.expected for group in lossy for pair in group})
        layers = [self._layer(group, model) for group in lossy]
        return sorted(layers, key=lambda each: (sorted(each.impacts.values(), reverse=True), each.error), reverse=True)

    def unranked(self) -> list[Node]:
        """The quantized nodes that no matched value follows."""
        case = self._quantized.case
        covered = set(case.upstream((pair.counterpart for pair in self._pairs), ())[0])
        rest = (node for node in case.nodes if node not in covered and not self._starts.issuperset(node.outputs))
        return list(filter(is_quantized, rest))

    def trial(self, layer: QuantizedLayer) -> Trial:
        """The layer as two small models from floats to floats, the float one first, and their results."""
        group = [pair for pair in self._pairs if pair.name in layer.values]
        expected = {_result(pair.name): self._expected[pair] for pair in group}
        actual = {_result(pair.counterpart): self._actual[pair] for pair in group}
        cases = self._float_layers.part(expected), self._quantized_layers.part(actual)
        return Trial(cases, (list(expected.values()), list(actual.values())))

    def _is_lossy(self, group: Sequence[ValuePair]) -> bool:
        """A layer that is not quantized counts too, if something else has changed it beyond rounding."""
        results = [(self._expected[pair], self._actual[pair]) for pair in group]
        if all(np.array_equal(*both) for both in results):
            return False
        if any(pair.encoding for pair in group) or any(map(is_quantized, self._quantized_nodes(group))):
            return True
        return any(measure(*both, Tolerance(any_float=True)).differs for both in results)

    def _layer(self, group: Sequence[ValuePair], model: _OverridableModel) -> QuantizedLayer:
        names = [pair.name for pair in group]
        disturbed = {each.name: _disturb(each.expected, self._expected[each], self._actual[each]) for each in group}
        return QuantizedLayer(
            float_nodes(self._original.case, names, self._names),
            self._quantized_nodes(group),
            names,
            model.impacts(disturbed),
            max(deviation(pair.expected, disturbed[pair.name]) for pair in group),
            max((deviation(each.expected, self._rounded[each]) for each in group if each.encoding), default=None),
        )

    def _quantized_nodes(self, group: Sequence[ValuePair]) -> list[Node]:
        return self._quantized.case.upstream((pair.counterpart for pair in group), self._starts)[0]


def float_nodes(case: Case, names: Sequence[str], matched: Container[str]) -> list[Node]:
    """The layer of the float model that computes `names`, without the nodes that only make constants."""
    return [node for node in case.upstream(names, matched)[0] if not case.activations.isdisjoint(node.outputs)]


@dataclass(frozen=True)
class _IsolatedLayers:
    """A model cut at each matched value: the readers get it as an input, and the producer writes another name."""

    case: Case
    nodes: Sequence[Node]
    inputs: Mapping[str, Any]

    def part(self, outputs: Mapping[str, Array | None]) -> Case:
        """The outputs' values, where they are known, give their declared types."""
        return self.case.cut(needed_nodes(self.nodes, outputs), outputs, {**self.inputs, **outputs})

    def run(self, engine: Engine, outputs: Sequence[str]) -> dict[str, Array]:
        part = self.part(dict.fromkeys(outputs))
        return dict(zip(outputs, engine.run(part.source, part.feeds), strict=True))


def _isolate_float(case: Case, values: Mapping[str, Array]) -> _IsolatedLayers:
    nodes = [_renamed(node, {name: _result(name) for name in node.outputs if name in values}) for node in case.nodes]
    inputs = dict(values)
    for name in filter(values.__contains__, case.feeds):  # The float form of an input's quantization does nothing.
        inputs[given := f"{name} (given)"] = case.feeds[name]
        nodes.append(Node("Identity", (given,), (_result(name),)))
    return _IsolatedLayers(case, nodes, inputs)


def _isolate_quantized(case: Case, pairs: Sequence[ValuePair]) -> _IsolatedLayers:
    """Where a layer reads or writes integers, it is wrapped in nodes that convert them."""
    inputs, renames, conversions = {}, {}, list[Node]()
    for pair in pairs:
        name, value = pair.counterpart, pair.expected.astype(pair.actual.dtype, copy=False)
        if encoding := pair.encoding:
            inputs[real := f"{name} (float)"], renames[name] = value, f"{name} (integers)"
            conversions += (
                encoding.dequantize(renames[name], _result(name)),
                encoding.quantize(real, name),
                encoding.dequantize(name, _rounded(name)),
            )
        else:
            inputs[name], renames[name] = value, _result(name)
    return _IsolatedLayers(case, sort_nodes([*conversions, *(_renamed(node, renames) for node in case.nodes)]), inputs)


class _OverridableModel:
    """The float model, with each of some values clamped between two further inputs.

    Infinite bounds leave a value as it is, and equal bounds replace it. Unlike Where, Min and Max are in every opset.
    """

    def __init__(self, side: Side, values: Mapping[str, Array]) -> None:
        self._case = case = side.case
        nodes, self._unbounded, infinities = [], dict[str, Array](), dict[Any, tuple[Array, Array]]()
        for node in case.nodes:
            clamped = [name for name in node.outputs if name in values]
            nodes.append(_renamed(node, {name: _result(name) for name in clamped}))
            for name in clamped:
                (low, high), value = _bounds(name), values[name]
                nodes.append(Node("Min", (_result(name), high), (capped := f"{name} (capped)",)))
                nodes.append(Node("Max", (capped, low), (name,)))
                if (key := (value.shape, value.dtype)) not in infinities:
                    infinities[key] = np.full_like(value, -np.inf), np.full_like(value, np.inf)
                self._unbounded[low], self._unbounded[high] = infinities[key]
        model = case.cut(nodes, case.graph.outputs, self._unbounded)
        self._feeds = {name: value for name, value in model.feeds.items() if name not in self._unbounded}
        self._run = prepare(side.engine, model.source)
        self._baseline = self._outputs({})

    def impacts(self, overrides: Mapping[str, Array]) -> dict[str, float]:
        """How far each output moves when some values are replaced."""
        names = self._case.graph.outputs
        try:
            outputs = self._outputs(overrides)
        except RunError:  # The change reached a size or an index that the nodes after it cannot take.
            return dict.fromkeys(names, math.inf)
        return {name: deviation(*both) for name, *both in zip(names, self._baseline, outputs, strict=True)}

    def _outputs(self, overrides: Mapping[str, Array]) -> list[Any]:
        feeds = {**copied(self._feeds), **self._unbounded}
        for name, value in overrides.items():
            feeds.update(dict.fromkeys([name] if name in self._feeds else _bounds(name), value))
        return self._run(feeds)


def _disturb(value: Array, expected: Array, actual: Array) -> Array:
    """`value` with the error added that `actual` has against `expected`."""
    with np.errstate(all="ignore"):
        actual = actual.astype(value.dtype, copy=False)
        if expected is value:
            return actual
        # The sum must not leave the range of both, or the result of a Relu or a Softmax could turn negative.
        low, high = min(value.min(), actual.min()), max(value.max(), actual.max())
        moved = np.where(actual == expected, value, np.clip(value + (actual - expected), low, high))
        return np.where(value == expected, actual, moved).astype(value.dtype, copy=False)


def _renamed(node: Node, renames: Mapping[str, str]) -> Node:
    if renames.keys().isdisjoint(node.outputs):
        return node
    return replace(node, outputs=tuple(renames.get(name, name) for name in node.outputs))


def _result(name: str) -> str:
    """What a layer computes for a value, as opposed to what the layers after it read."""
    return f"{name} (result)"


def _rounded(name: str) -> str:
    """The float model's value, quantized and dequantized."""
    return f"{name} (rounded)"


def _bounds(name: str) -> tuple[str, str]:
    return f"{name} (low)", f"{name} (high)"
