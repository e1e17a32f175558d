"""`InferenceSession`: ONNX Runtime's rules for names, feeds and errors, around an `Evaluator`."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import onnx

from sardonyx.compat.onnxruntime.binding import IOBinding
from sardonyx.compat.onnxruntime.errors import Fail, InvalidArgument, run_failure
from sardonyx.compat.onnxruntime.loading import open_model, reopen_without_shapes
from sardonyx.compat.onnxruntime.metadata import ModelMetadata, NodeArg
from sardonyx.compat.onnxruntime.options import RunOptions, SessionOptions
from sardonyx.compat.onnxruntime.profiling import TraceRecorder
from sardonyx.compat.onnxruntime.providers import CPU, ProviderOptions, Providers, check_providers
from sardonyx.compat.onnxruntime.values import OrtValue
from sardonyx.errors import Error
from sardonyx.evaluator import Evaluator
from sardonyx.ir.dtypes import STRING
from sardonyx.ir.types import type_of
from sardonyx.limits import check_time, stop_when
from sardonyx.shapes.interface import ValueInfo

_TEXT = frozenset((str, bytes))


class InferenceSession:
    """Runs a model on Sardonyx's `cpu` device. One session can serve many threads."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        """Most `kwargs`, such as `disabled_optimizers`, concern ONNX Runtime's own workings and are ignored."""
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        if not isinstance(sess_options or None, SessionOptions | None):
            raise TypeError(f"sess_options must be SessionOptions or None, not {sess_options!r:.80}")
        check_providers(providers, provider_options, strict=not int(kwargs.get("enable_fallback", 1)))
        source = os.fspath(path_or_bytes)
        # Private attributes are named as in ONNX Runtime's sessions, because libraries read them.
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = options = copy.copy(sess_options or SessionOptions())
        self._providers = [CPU]
        self._provider_options: dict[str, dict[str, str]] = {CPU: {}}

        self._trace = TraceRecorder(options.profile_file_prefix) if options.enable_profiling else None
        self._profiling_start_ns = self._trace.start_ns if self._trace else 0
        self._evaluator, model, self._file = open_model(source, sess_options or options)
        self._source = os.path.abspath(source) if isinstance(source, str) else source
        self._model_meta = ModelMetadata.read(model)
        self._describe(model)
        if self._trace:
            self._trace.add_span("session_initialization", 0, self._trace.now())

    def _describe(self, model: onnx.ModelProto) -> None:
        self._feedable = {each.name: ValueInfo.read(each.name, each.type) for each in model.graph.input}
        inputs = {name: NodeArg(self._feedable[name]) for name in self._evaluator.input_names}
        self._inputs_meta = list(inputs.values())
        self._required = {name for name, each in inputs.items() if not each.type.startswith("optional")}
        if model.ir_version < 4:  # Before that version, every initializer had to be listed as an input.
            self._feedable = {name: self._feedable[name] for name in inputs}
        self._overridable_initializers = [NodeArg(each) for name, each in self._feedable.items() if name not in inputs]
        inferred = cache(partial(_infer_outputs, self._evaluator))
        self._outputs_meta = [
            NodeArg(ValueInfo.read(each.name, each.type), lambda name: inferred()[name]) for each in model.graph.output
        ]
        self._output_names = frozenset(self._evaluator.output_names)
        self._scalars = [name for name, each in self._feedable.items() if each.dtype is not None and each.shape == ()]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs that are named, or all of them if none is."""
        self._check_complete(input_feed)
        return self._execute(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        self._check_complete(input_dict_ort_values)
        return [*map(OrtValue, self._execute(output_names, input_dict_ort_values, run_options))]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Returns at once. Another thread calls `callback(results, user_data, error)`; `error` is "" on success."""
        self._check_complete(input_feed)
        names, feeds = _listed(output_names), dict(input_feed)

        def work() -> None:
            try:
                results, message = self._execute(names, feeds, run_options), ""
            except Exception as error:
                results, message = [], str(error) or repr(error)
            callback(results, user_data, message)

        self._background.submit(work).add_done_callback(Future.result)  # This logs what the callback raises.

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._session is not self:
            raise ValueError("this IOBinding belongs to another session")
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        check_providers(providers, provider_options, strict=True)

    def enable_fallback(self) -> None:
        """Has no effect: there is no second provider to fall back to."""

    def disable_fallback(self) -> None:
        """Has no effect: there is no second provider to fall back to."""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_ns

    def end_profiling(self) -> str:
        """Writes the trace and returns its path, or "" if the session is not profiling."""
        path = self._trace.write() if self._trace else ""
        self._trace = None
        return path

    @cached_property
    def _background(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(thread_name_prefix="sardonyx-run-async")

    def _check_complete(self, feeds: Mapping[str, Any]) -> None:
        if not self._required <= feeds.keys():
            raise ValueError(f"the inputs {sorted(self._required.difference(feeds))} are missing from {list(feeds)}")

    @cached_property
    def _any_rank_evaluator(self) -> Evaluator:
        """ONNX Runtime lets an input that is declared a scalar have any shape, and programs do feed it `[x]`."""
        return reopen_without_shapes(self._source, self._file, self._sess_options, self._scalars)

    def _execute(self, wanted: Iterable[str] | None, given: Mapping[str, Any], options: RunOptions | None) -> list[Any]:
        names = _listed(wanted)
        if names and not self._output_names.issuperset(names):
            if not all(isinstance(name, str) for name in names):
                raise TypeError(f"output_names must be a list of names or None, not {names!r:.80}")
            unknown = next(name for name in names if name not in self._output_names)
            raise InvalidArgument(f"the model has no output named {unknown!r}; it has {self._evaluator.output_names}")
        feeds = self._feeds(given)
        if options is not None and not isinstance(options, RunOptions):
            raise TypeError(f"run_options must be RunOptions or None, not {options!r:.80}")
        try:
            if options is None:
                return self._evaluate(names, feeds)
            with stop_when(lambda: options.terminate, "the run was stopped because the terminate flag is set"):
                check_time()
                return self._evaluate(names, feeds)
        except Error as error:
            raise run_failure(error) from error

    def _evaluate(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        evaluator, trace = self._evaluator, self._trace
        if self._scalars and any(np.ndim(feeds[name]) for name in self._scalars if name in feeds):
            evaluator = self._any_rank_evaluator
        if trace:  # Steps can be timed only one at a time, in runs of their own.
            steps, start = evaluator.profile(feeds, runs=1), trace.now()
        results: list[Any] = evaluator.run(names, feeds)
        if trace:
            trace.add_steps(steps, start)
            trace.add_span("model_run", start, trace.now())
        return results

    def _feeds(self, given: Mapping[str, Any]) -> dict[str, Any]:
        feeds = {}
        for name, value in given.items():
            declared = self._feedable.get(name)
            if declared and type(value) is np.ndarray and value.dtype is declared.dtype is not STRING:
                feeds[name] = value
            elif (value := value._value if isinstance(value, OrtValue) else value) is None:
                if name in self._required:
                    raise Fail(f"input {name!r} is not optional, but is None")
            elif declared:
                feeds[name] = _as_declared(value, declared)
            else:
                raise InvalidArgument(f"the model has no input named {name!r}; it has {list(self._feedable)}")
        return feeds


def _listed(names: Iterable[str] | None) -> list[str] | None:
    """None stands for all outputs, as does an empty list."""
    if isinstance(names, str) and names:
        raise TypeError(f"output_names must be a list of names or None, not {names!r:.80}")
    return None if names is None else list(names) or None


def _as_declared(value: Any, declared: ValueInfo) -> Any:
    """Unlike an `Evaluator`, ONNX Runtime converts no array to another element type, but any list."""
    name, dtype = declared.name, declared.dtype
    if not isinstance(value, np.ndarray | list | dict):
        raise RuntimeError(f"input {name!r} must be a NumPy array, a list or a dict, not {type(value).__name__}")
    if dtype is None:
        return value
    if isinstance(value, list) and dtype != STRING:
        try:
            return np.array(value, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise RuntimeError(f"input {name!r} cannot be read as {declared.type}: {error}") from error
    if isinstance(value, np.ndarray):
        found = STRING if value.dtype.kind in "UST" else value.dtype.newbyteorder("=")
        if found != dtype:
            raise InvalidArgument(f"input {name!r} must be {declared.type}, but is {type_of(value)}")
        if value.dtype.hasobject and not _TEXT.issuperset(map(type, value.flat)):
            # A pandas column of categories has NaN or None where one is missing. ONNX Runtime reads "nan" and "None".
            texts = [each if isinstance(each, bytes) else str(each) for each in value.flat]
            return np.array(texts, STRING).reshape(value.shape)
    return value


def _infer_outputs(evaluator: Evaluator) -> dict[str, ValueInfo]:
    return {each.name: each for each in evaluator.outputs}
