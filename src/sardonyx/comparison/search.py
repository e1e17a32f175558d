"""`sx.compare`: choosing inputs, and giving a verdict only where they put the model to the test."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from numbers import Real
from typing import Any

from sardonyx.comparison.case import Case
from sardonyx.comparison.difference import Tolerance
from sardonyx.comparison.encodings import is_quantized
from sardonyx.comparison.engines import EngineLike, open_engine
from sardonyx.comparison.judge import Judge
from sardonyx.comparison.locator import Locator
from sardonyx.comparison.preparation import GeneratedFeeds, matched_to, open_case, with_feeds
from sardonyx.comparison.quantization import QuantizationLocator
from sardonyx.comparison.randomness import without_randomness
from sardonyx.comparison.report import Report
from sardonyx.errors import InputError
from sardonyx.formats.load import ModelSource
from sardonyx.formats.reading import required_inputs
from sardonyx.ops.operator import Operator

_UNREAL = "The inputs were generated. Ranges are calibrated on real ones, which may rank the layers differently."


def compare(
    model: ModelSource,
    feeds: Mapping[str, Any] | GeneratedFeeds | None = None,
    engines: Sequence[EngineLike] = ("reference", "cpu"),
    *,
    other: ModelSource | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    excuse_rounding: bool = True,
    threads: int | None = None,
    new_ops: Iterable[type[Operator]] = (),
) -> Report:
    """Run `model` on two engines and, if they disagree, find the first node at fault.

    Args:
        feeds: the inputs; None generates them.
        engines: two of "reference", "cpu", "onnxruntime", "onnx.reference" or any `onnx.backend` backend.
        other: a second model for the second engine to run, such as `model` after an optimizer or a quantizer.
            If just one of the two is quantized, the report ranks its layers by how far each moves the outputs.
        rtol, atol: floats agree within `atol + rtol * |first engine's value|`. By default `rtol` suits the
            element type, and `atol` is `rtol` times the median magnitude of each tensor.
        excuse_rounding: let a larger difference pass if the model amplifies mere rounding that much.
        threads, new_ops: as for `Evaluator`.

    Raises:
        InputError: no fault was found, but the inputs left the outputs all NaN or empty, so agreeing means nothing.
    """
    if isinstance(engines, str) or not isinstance(engines, Sized) or len(engines) != 2:
        raise InputError(f"two engines are needed, not {engines!r}")
    if not all(each is None or (isinstance(each, Real) and 0 <= float(each) < math.inf) for each in (rtol, atol)):
        raise InputError(f"tolerances cannot be negative, infinite or NaN, but rtol is {rtol!r} and atol is {atol!r}")
    if not isinstance(feeds, Mapping | GeneratedFeeds | None):
        raise InputError(f"the feeds must be a dict by name, or None, not {type(feeds).__name__}")
    new_ops = tuple(new_ops)
    left, right = (open_engine(each, threads, new_ops) for each in engines)
    judge = Judge((left, right), Tolerance(rtol, atol, any_float=other is not None), excuse_rounding)
    first, second = open_case(model, new_ops), None if other is None else open_case(other, new_ops)
    feeds = GeneratedFeeds() if feeds is None else feeds
    if not isinstance(feeds, GeneratedFeeds):
        return _on_given_inputs(judge, with_feeds(first, feeds), second)
    if required_inputs(first.graph).keys() <= feeds.given.keys():
        return _on_given_inputs(judge, with_feeds(first, feeds.given), second)
    return _on_generated_inputs(judge, first, second, feeds)


def _on_given_inputs(judge: Judge, first: Case, second: Case | None) -> Report:
    """That two engines give one model's NaNs or empty outputs alike is a result, if the user asked for just those."""
    locator = _locator(judge, first, second)
    report = locator.report()
    if not report.agree:
        return report
    tested, gaps = locator.evidence()
    if not tested and (second or not gaps):
        raise _nothing_to_compare("these", gaps)
    return replace(report, notes=[*report.notes, *(f"On these inputs, {gap}." for gap in gaps)])


def _on_generated_inputs(judge: Judge, first: Case, second: Case | None, feeds: GeneratedFeeds) -> Report:
    """Generated inputs stand for all inputs, so they must put every output to the test."""
    for values, note in feeds.draws(first):
        locator = _locator(judge, with_feeds(first, values), second)
        report = locator.report()
        if report.agree:
            tested, gaps = locator.evidence()
            if gaps or not tested:
                continue
        return replace(report, notes=list(filter(None, (*report.notes, note, _UNREAL if report.layers else ""))))
    raise _nothing_to_compare("generated", gaps)


def _locator(judge: Judge, given: Case, other: Case | None) -> Locator:
    first, second, drawn = without_randomness(given, matched_to(given, other) if other else given)
    is_one_quantized = any(map(is_quantized, first.nodes)) != any(map(is_quantized, second.nodes))
    return (QuantizationLocator if is_one_quantized else Locator)(judge, first, second, drawn)


def _nothing_to_compare(inputs: str, gaps: Sequence[str]) -> InputError:
    if not gaps:
        return InputError("every output is a random draw or always empty, so there is nothing to compare")
    reasons = "; ".join(gaps[:3]) + f"; and so for {len(gaps) - 3} more" * (len(gaps) > 3)
    return InputError(f"{inputs} inputs leave nothing to compare: {reasons}. Give inputs that the model is meant for")
