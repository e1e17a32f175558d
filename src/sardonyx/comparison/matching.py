"""Which value of a quantized model stands for which value of the float model that it was made from.

Equal names do not settle that. Where ONNX Runtime merges a Relu into the range of the Conv before it, the QDQ form
gives the Relu's name to the Conv's raw result, and the QOperator form gives the Conv's name to the clamped one.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sardonyx.comparison.case import Case
from sardonyx.comparison.difference import deviation
from sardonyx.comparison.encodings import Encoding, find_encodings
from sardonyx.comparison.engines import Engine
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array
from sardonyx.ir.order import needed_nodes

_SUFFIX = re.compile(r"_(quantized|QuantizeLinear_(Input|Output)|DequantizeLinear_Output)$")
_SAMPLE = 1024
#: Two values that no name links must be this close, as a relative error.
_NEAR = 0.5
#: A name gives way only to a value that is this many times closer.
_NAME_WEIGHT = 4
#: Closer than this, values differ by rounding alone, and neither is the better match.
_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class ValuePair:
    """A value of the float model, and its counterpart in the quantized model."""

    name: str
    counterpart: str
    #: Set if the counterpart holds integers.
    encoding: Encoding | None
    expected: Array
    #: The counterpart as real numbers, with the error of all the layers up to it.
    actual: Array


class _Candidate(NamedTuple):
    name: str
    counterpart: str
    #: The relative error between the two, in a sample of their elements.
    distance: float
    is_named: bool

    @property
    def cost(self) -> float:
        return (self.distance + _ROUNDING) / (_NAME_WEIGHT if self.is_named else 1)


def float_values(case: Case, engine: Engine) -> dict[str, Any]:
    """The inputs, and every value that is computed from their elements."""
    exposed = case.cut(case.nodes, names := [name for name in case.computed if name in case.activations], {})
    return {**case.feeds, **dict(zip(names, engine.run(exposed.source, exposed.feeds), strict=True))}


def quantized_values(case: Case, engine: Engine) -> dict[str, Any]:
    """One form of each value, with integers dequantized. An engine may still fuse what lies between them."""
    encodings = find_encodings(case)
    shown = {name: f"{name} (real)" if name in encodings else name for name in _representatives(case, encodings)}
    nodes = [*case.nodes, *(encodings[name].dequantize(name, real) for name, real in shown.items() if real != name)]
    exposed = case.cut(needed_nodes(nodes, shown.values()), shown.values(), {})
    return dict(zip(shown, engine.run(exposed.source, exposed.feeds), strict=True))


def match_values(
    original: Case, expected: Mapping[str, Any], quantized: Case, actual: Mapping[str, Any]
) -> list[ValuePair]:
    """Pairs of float tensors, in the quantized model's order. No value is in two of them.

    Names propose pairs and elements confirm them, so neither renaming nor a layer that ruins the values after it
    leads astray.
    """
    expected, actual = ({name: each for name, each in side.items() if _is_real(each)} for side in (expected, actual))
    encodings = find_encodings(quantized)
    named = _pairs_by_name(original, quantized, list(actual), encodings)
    for counterpart in named.keys() & encodings.keys():
        # The quantizer may narrow a range to that of the clamp, and keep the clamp. Only its result has a match then.
        if clamped := _after_clamp(original, name := named[counterpart]):
            before, after = (deviation(expected.get(each), actual[counterpart]) for each in (name, clamped))
            if after < min(before, _NEAR):
                del actual[counterpart]

    proposed: dict[str, _Candidate] = {}
    taken: set[str] = set()
    for each in sorted(_candidates(expected, actual, named), key=lambda each: each.cost):
        is_free = each.counterpart not in proposed and each.name not in taken
        if is_free and (each.is_named or not _awaits_bias(quantized, each.counterpart)):
            proposed[each.counterpart] = each
            taken.add(each.name)
    return [
        ValuePair(name, counterpart, encodings.get(counterpart), expected[name], actual[counterpart])
        for counterpart, name in _consistent(original, quantized, filter(None, map(proposed.get, actual))).items()
    ]


def _consistent(original: Case, quantized: Case, candidates: Iterable[_Candidate]) -> dict[str, str]:
    """The candidates that both graphs compute from matching values, by counterpart.

    A name and close elements are proof enough. With a name alone, the two must share a source; an optimizer may have
    replaced the others by equal values. With close elements alone, they must share all.
    """
    pairs: dict[str, str] = {}
    names: set[str] = set()
    for each in candidates:
        theirs = {pairs[source] for source in quantized.upstream([each.counterpart], pairs)[1]}
        ours = original.upstream([each.name], names)[1]
        if ours == theirs or (each.is_named and (each.distance < _NEAR or ours & theirs)):
            pairs[each.counterpart] = each.name
            names.add(each.name)
    return pairs


def _representatives(case: Case, encodings: Mapping[str, Encoding]) -> list[str]:
    """Of a value, its quantized form and the dequantized form of that, the one that the rest of the model works with.

    That is the quantized form, unless some node reads the value unquantized. Then the rounding is a part of the
    layers that do read the integers, as it is in dynamic quantization.
    """
    hidden = set()
    for node in case.nodes:
        if node.op_type == "DequantizeLinear" and node.inputs[0] in encodings:
            hidden.add(node.outputs[0])
        elif node.op_type == "QuantizeLinear" and node.outputs[0] in encodings:
            source = node.inputs[0]
            is_only_use = case.readers[source] == [node] and source not in case.graph.outputs
            hidden.add(source if is_only_use else node.outputs[0])
    return [name for name in case.computed if name in case.activations and name not in hidden]


def _pairs_by_name(
    original: Case, quantized: Case, counterparts: Sequence[str], encodings: Mapping[str, Encoding]
) -> dict[str, str]:
    """For each of `counterparts`, the float value that its name, or that of another of its forms, points to."""
    positions = {name: position for position, name in enumerate(original.readers)}
    outputs = dict(zip(quantized.graph.outputs, original.graph.outputs, strict=True))
    pairs = {}
    for counterpart in counterparts:
        forms = _forms(quantized, counterpart) if counterpart in encodings else [counterpart]
        names = (outputs.get(form) or (form if form in positions else _SUFFIX.sub("", form)) for form in forms)
        if known := [name for name in names if name in positions]:
            pairs[counterpart] = max(known, key=positions.__getitem__)
    claimed = set(pairs.values())
    for counterpart in pairs.keys() & encodings.keys():
        while (clamped := _after_clamp(original, pairs[counterpart])) and clamped not in claimed:
            pairs[counterpart] = clamped
    return pairs


def _forms(case: Case, integers: str) -> list[str]:
    """An integer tensor, what it was quantized from, and what it is dequantized to."""
    producer = case.producers[integers]
    source = producer.inputs[:1] if producer.op_type == "QuantizeLinear" else ()
    return [
        integers,
        *source,
        *(node.outputs[0] for node in case.readers[integers] if node.op_type == "DequantizeLinear"),
    ]


def _after_clamp(case: Case, name: str) -> str | None:
    """The result of the Relu or Clip that is the only use of a value. A quantizer's range can do that node's work."""
    readers = case.readers[name]
    if len(readers) == 1 and readers[0].op_type in ("Relu", "Clip") and name not in case.graph.outputs:
        return readers[0].outputs[0]
    return None


def _awaits_bias(case: Case, name: str) -> bool:
    """Such a value can resemble the result of a Conv whose BatchNormalization was folded into weights and bias."""
    readers = case.readers[name]
    return len(readers) == 1 and readers[0].op_type == "Add" and not case.activations.issuperset(readers[0].inputs)


def _candidates(
    expected: Mapping[str, Array], actual: Mapping[str, Array], named: Mapping[str, str]
) -> Iterator[_Candidate]:
    """The pairs of one shape that have a name or close elements in their favour."""
    by_shape = defaultdict[tuple[int, ...], list[str]](list)
    for name, value in expected.items():
        by_shape[value.shape].append(name)
    for shape, names in by_shape.items():
        size = expected[names[0]].size
        places = np.random.default_rng(0).choice(size, min(size, _SAMPLE), replace=False)
        samples = np.stack([_sample(expected[name], places) for name in names])
        lengths = np.linalg.norm(samples, axis=1)
        for counterpart in (each for each, value in actual.items() if value.shape == shape):
            gaps = np.linalg.norm(samples - (sample := _sample(actual[counterpart], places)), axis=1)
            scales = np.maximum(lengths, np.linalg.norm(sample))
            for name, distance in zip(names, (gaps / np.where(scales, scales, 1)).tolist(), strict=True):
                if (is_named := name == named.get(counterpart)) or distance < _NEAR:
                    yield _Candidate(name, counterpart, distance, is_named)


def _sample(value: Array, places: Array) -> Array:
    """Finite, and small enough to be squared."""
    largest = float(np.finfo(np.float32).max)
    return np.nan_to_num(value.ravel()[places].astype(np.float64)).clip(-largest, largest)


def _is_real(value: Any) -> bool:
    return isinstance(value, np.ndarray) and dtypes.is_float(value.dtype) and value.size > 0
