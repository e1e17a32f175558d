"""Caffe2's three checks, with their argument order.

In each, `op` is a `NodeProto` (or a whole `ModelProto`), and `inputs` are its inputs in order or by name. Inputs
and outputs are chosen by position or by name. `opset` is the version of the node's domain, by default one in
which it has its newest meaning. `new_ops` are custom operators, as for `Evaluator`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from sardonyx.comparison.difference import Difference, Tolerance, measure
from sardonyx.comparison.engines import EngineLike
from sardonyx.errors import InputError
from sardonyx.ir import dtypes
from sardonyx.ops.operator import Operator
from sardonyx.testing.gradients import assert_gradients
from sardonyx.testing.subject import Subject

Op: TypeAlias = onnx.NodeProto | onnx.ModelProto
Inputs: TypeAlias = Sequence[Any] | Mapping[str, Any]


def assert_device_checks(
    devices: Sequence[EngineLike],
    op: Op,
    inputs: Inputs,
    outputs_to_check: Iterable[int | str] | None,
    input_device_options: Mapping[str, Any] | None = None,
    threshold: float = 0.01,
    *,
    opset: int | None = None,
    new_ops: Iterable[type[Operator]] = (),
) -> None:
    """Each device gives what the first gives, with atol = rtol = `threshold`, and what the shape rule infers.

    `input_device_options` names the inputs that must stay on the host, as every input of today's devices does.
    """
    __tracebackhide__ = True
    if isinstance(devices, str) or not any(each != devices[0] for each in devices):
        raise InputError(f"a device check needs at least two different devices, but got {devices!r}")
    subject = Subject(op, inputs, opset, new_ops)
    if input_device_options:
        subject.choose(input_device_options, subject.input_names, "input")
    names = subject.choose(outputs_to_check, subject.output_names, "output")
    first, *others = map(subject.engine, devices)
    expected, tolerance = subject.run(first), Tolerance(threshold, threshold)
    for engine in others:
        results = subject.run(engine)
        differences = {f"output {name!r}": measure(expected[name], results[name], tolerance) for name in names}
        subject.assert_agreement(f"{engine.name} against {first.name}", differences)
    subject.assert_inference(first, expected)


def assert_reference_checks(
    device: EngineLike,
    op: Op,
    inputs: Inputs,
    reference: Callable[..., Any],
    threshold: float = 1e-4,
    *,
    outputs_to_check: Iterable[int | str] | None = None,
    exact_types: bool = False,
    opset: int | None = None,
    new_ops: Iterable[type[Operator]] = (),
) -> list[Any]:
    """The device gives what `reference(*inputs)` gives, with atol = rtol = `threshold`, and what the shape rule infers.

    A reference written in NumPy easily ends in float64, which passes for any float unless `exact_types` is set.
    Returns the device's outputs.
    """
    __tracebackhide__ = True
    subject = Subject(op, inputs, opset, new_ops)
    names = subject.choose(outputs_to_check, subject.output_names, "output")
    results = subject.run(engine := subject.engine(device))
    returned = reference(*(subject.case.feeds.get(name) for name in subject.input_names))
    # A list holds the outputs, unless it can be the only output itself.
    is_sequence = [type(each) for each in results.values()] == [list] and not _holds_one_list(returned)
    returned = returned if isinstance(returned, tuple | list) and not is_sequence else [returned]
    if len(returned) not in (len(results), len(names)):
        raise AssertionError(f"{subject.label} has {len(results)} outputs, but the reference gives {len(returned)}")
    expected = dict(zip(results if len(returned) == len(results) else names, returned, strict=True))
    compare = measure if exact_types else measure_against_numpy
    tolerance = Tolerance(threshold, threshold)
    subject.assert_agreement(
        engine.name, {f"output {name!r}": compare(expected[name], results[name], tolerance) for name in names}
    )
    subject.assert_inference(engine, results)
    return list(results.values())


def assert_gradient_checks(
    device: EngineLike,
    op: Op,
    inputs: Inputs,
    input_to_check: int | str,
    outputs_with_grads: Iterable[int | str],
    threshold: float = 0.005,
    stepsize: float = 0.05,
    *,
    opset: int | None = None,
    new_ops: Iterable[type[Operator]] = (),
) -> None:
    """Every element of the gradient, for a random weighting of the outputs, matches central differences."""
    __tracebackhide__ = True
    subject = Subject(op, inputs, opset, new_ops)
    variables = subject.choose([input_to_check], subject.input_names, "input")
    outputs = subject.choose(outputs_with_grads, subject.output_names, "output")
    assert_gradients(subject, subject.engine(device), variables, outputs, threshold, stepsize)


def _holds_one_list(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 1 and isinstance(value[0], list)


def measure_against_numpy(expected: Any, actual: Any, tolerance: Tolerance) -> Difference:
    """`measure`, for an expected value that is a Python number, a nested list, or float64 by accident."""
    if isinstance(actual, np.ndarray):
        is_untyped = not isinstance(expected, np.ndarray | np.generic)
        expected = np.asarray(expected)
        is_number = expected.dtype.kind in "if" and dtypes.is_float(actual.dtype)
        if is_number and (is_untyped or expected.dtype == dtypes.FLOAT64):
            with np.errstate(over="ignore"):
                expected = expected.astype(actual.dtype)
        elif is_untyped and expected.dtype.kind == "i" and dtypes.is_integer(actual.dtype):
            actual = actual.astype(expected.dtype)
        elif expected.dtype.kind == "U":
            expected = expected.astype(dtypes.STRING)
    return measure(expected, actual, tolerance)
