"""An operator's gradient rule against central differences."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx

from sardonyx.comparison.case import Case
from sardonyx.comparison.difference import Difference, Tolerance, measure, precision
from sardonyx.comparison.engines import Engine
from sardonyx.errors import Error, InputError
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import FLOAT64, Array
from sardonyx.testing.subject import Subject
from sardonyx.transforms.autodiff.grad import grad

#: An element that fails in float64 is tried again with a step this much shorter, which clears a nearby kink.
_REFINEMENT = 1e-4
#: How many rounding errors a result may contain.
_ROUNDINGS = 4


def assert_gradients(
    subject: Subject,
    engine: Engine,
    variables: Sequence[str],
    outputs: Sequence[str],
    threshold: float,
    step: float,
    given: Sequence[Any] | None = None,
) -> None:
    """Checks the gradient of a weighted sum of `outputs`. `given` gradients are those of the mean of their means.

    Otherwise the weights are random: a plain sum would hide a gradient that is permuted, and any of Softmax.
    """
    __tracebackhide__ = True
    results = subject.run(engine)
    for name, value in (
        *((name, subject.case.feeds[name]) for name in variables),
        *((name, results[name]) for name in outputs),
    ):
        if not _is_real(value):
            raise InputError(f"{name!r} of {subject.label} is not a floating-point tensor, so it has no gradient")
    generator = np.random.default_rng(0)
    weights = {}
    for name in outputs:
        shape, share = results[name].shape, 1 / max(results[name].size * len(outputs), 1)
        drawn = generator.uniform(0.5, 1.5, shape) * generator.choice((-1, 1), shape)
        weights[name] = np.asarray(drawn if given is None else np.full(shape, share)).astype(results[name].dtype)

    differences = {}
    for index, (name, actual) in enumerate(_by_rule(subject, engine, variables, weights).items()):
        floor = (
            _ROUNDINGS * precision(actual.dtype) * max(float(np.abs(each).max(initial=0)) for each in weights.values())
        )
        if given is None:
            difference = _Differences(subject, engine, weights).check(name, actual, threshold, step, floor)
        else:
            difference = _measure(np.asarray(given[index], FLOAT64), actual, threshold, floor)
        differences[f"gradient of {', '.join(map(repr, outputs))} for input {name!r}"] = difference
    subject.assert_agreement(engine.name, differences)


def _by_rule(
    subject: Subject, engine: Engine, variables: Sequence[str], weights: Mapping[str, Array]
) -> dict[str, Array]:
    """All outputs flow back at once, as they would in training."""
    model = onnx.ModelProto()
    model.CopyFrom(subject.model)
    graph, make_node = model.graph, onnx.helper.make_node
    dtype = dtypes.to_code(max((each.dtype for each in weights.values()), key=lambda each: each.itemsize))
    for name, weight in weights.items():
        graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{name}.weight"))
        graph.node.append(make_node("Mul", [name, f"{name}.weight"], [f"{name}.weighted"]))
        graph.node.append(make_node("ReduceSum", [f"{name}.weighted"], [f"{name}.sum"], keepdims=0))
        graph.node.append(make_node("Cast", [f"{name}.sum"], [f"{name}.term"], to=dtype))
    graph.node.append(make_node("Sum", [f"{name}.term" for name in weights], ["weighted.total"]))
    differentiated = grad(model, "weighted.total", variables, new_ops=subject.case.new_ops)
    return dict(zip(variables, engine.run(differentiated, subject.case.feeds)[len(graph.output) :], strict=True))


class _Differences:
    """Central differences of the weighted outputs: in float64 if the engine can, else in the inputs' own types."""

    def __init__(self, subject: Subject, engine: Engine, weights: Mapping[str, Array]) -> None:
        self._weights = {subject.output_names.index(name): each.astype(FLOAT64) for name, each in weights.items()}
        model, self._feeds = subject.model, subject.case.feeds
        with suppress(Error):
            wide = _in_float64(subject.case)
            engine.run(wide.model, wide.feeds)
            model, self._feeds = wide.model, wide.feeds
        self._run = engine.load(model)

    def check(self, name: str, actual: Array, threshold: float, step: float, floor: float) -> Difference:
        x = self._feeds[name]
        estimates = np.array([self._slope(name, index, step) for index in range(x.size)]).reshape(-1, 2)
        slopes, noise = estimates.T
        if x.dtype == FLOAT64 and actual.shape == x.shape:
            close = np.isclose(actual.ravel().astype(FLOAT64), slopes, threshold, floor)
            for index in np.flatnonzero(~close):
                estimates[index] = self._slope(name, int(index), step * _REFINEMENT)
        return _measure(slopes.reshape(x.shape), actual, threshold, floor, np.nan_to_num(noise))

    def _slope(self, name: str, index: int, step: float) -> tuple[float, float]:
        """The slope along one element, and how much of it may be rounding."""
        points = [self._feeds[name].copy() for _ in range(2)]
        points[0].flat[index] += step
        points[1].flat[index] -= step
        width = float(points[0].flat[index]) - float(points[1].flat[index])
        if width == 0:
            raise InputError(f"a step of {step} does not change the value {points[0].flat[index]} of {name!r}")
        above, below = (list(self._run({**self._feeds, name: point})) for point in points)
        change = noise = 0.0
        for position, weight in self._weights.items():
            high, low = np.asarray(above[position]), np.asarray(below[position])
            if not high.shape == low.shape == weight.shape:
                raise InputError(f"a step of {step} in {name!r} changes an output's shape, so there is no slope")
            moved = high != low
            upper, lower = (each[moved].astype(FLOAT64) * weight[moved] for each in (high, low))
            change += float((upper - lower).sum())
            noise += _ROUNDINGS * precision(high.dtype) * float(np.linalg.norm(upper))
        return change / width, noise / width


def _measure(expected: Array, actual: Array, threshold: float, floor: float, noise: Array | None = None) -> Difference:
    """The absolute tolerance shrinks with the gradient, so that a small one cannot pass for zero."""
    finite = np.abs(expected[np.isfinite(expected)])
    scale = min(float(finite.mean()), 1.0) if finite.size else 0.0
    tolerance = Tolerance(threshold, threshold * scale + floor, equal_nan=False, any_float=True)
    return measure(expected, actual, tolerance, noise)


def _in_float64(case: Case) -> Case:
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feeds = {name: value.astype(FLOAT64) if _is_real(value) else value for name, value in case.feeds.items()}
    for declared in model.graph.input:
        if _is_real(feeds.get(declared.name)):
            declared.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    for declared in (*model.graph.output, *model.graph.value_info):
        declared.ClearField("type")
    for tensor in model.graph.initializer:
        if _is_real(array := case.graph.initializers[tensor.name]):
            tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype(FLOAT64), tensor.name))
    return Case(model, feeds)


def _is_real(value: Any) -> bool:
    return isinstance(value, np.ndarray) and dtypes.is_float(value.dtype)
