"""`InferenceSession`: ONNX Runtime's rules for names, feeds and errors, around an `Evaluator`."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from sardonyx.compat.onnxruntime.binding import IOBinding
from sardonyx.compat.onnxruntime.errors import Fail, InvalidArgument, run_failure
from sardonyx.compat.onnxruntime.loading import open_model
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
        """`kwargs`, such as `disabled_optimizers`, concern ONNX Runtime's own workings and are ignored."""
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be SessionOptions or None, not {sess_options!r:.80}")
        check_providers(providers, provider_options)
        source = os.fspath(path_or_bytes)
        # Libraries read these private attributes of ONNX Runtime's sessions.
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = options = copy.copy(sess_options or SessionOptions())
        self._providers = [CPU]

        self._trace = TraceRecorder(options.profile_file_prefix) if options.enable_profiling else None
        self._profiling_start_ns = self._trace.start_ns if self._trace else 0
        self._evaluator, model = open_model(source, sess_options or options)
        self._metadata = ModelMetadata.read(model)
        self._feedable = {each.name: ValueInfo.read(each.name, each.type) for each in model.graph.input}
        inputs = {name: NodeArg(self._feedable[name]) for name in self._evaluator.input_names}
        self._inputs_meta = list(inputs.values())
        self._required = {name for name, each in inputs.items() if not each.type.startswith("optional")}
        if model.ir_version < 4:  # Before that version, every initializer had to be listed as an input.
            self._feedable = {name: self._feedable[name] for name in inputs}
        self._overridable = [NodeArg(each) for name, each in self._feedable.items() if name not in inputs]
        inferred = cache(partial(_infer_outputs, self._evaluator))
        self._outputs_meta = [
            NodeArg(ValueInfo.read(each.name, each.type), lambda name: inferred()[name]) for each in model.graph.output
        ]
        self._output_names = frozenset(self._evaluator.output_names)
        if self._trace:
            self._trace.add_span("session_initialization", 0, self._trace.now())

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
        names, feeds = copy.copy(output_names), dict(input_feed)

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
        return self._overridable

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        check_providers(providers, provider_options)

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

    def _execute(self, names: Sequence[str] | None, given: Mapping[str, Any], options: RunOptions | None) -> list[Any]:
        if names and (isinstance(names, str) or not self._output_names.issuperset(names)):
            if isinstance(names, str) or not all(isinstance(name, str) for name in names):
                raise TypeError(f"output_names must be a list of names or None, not {names!r:.80}")
            unknown = next(name for name in names if name not in self._output_names)
            raise InvalidArgument(f"the model has no output named {unknown!r}; it has {self._evaluator.output_names}")
        feeds = self._feeds(given)
        run = self._evaluator.run if self._trace is None else partial(self._run_traced, self._trace)
        try:
            if options is None:
                results: list[Any] = run(names or None, feeds)
            elif isinstance(options, RunOptions):
                with stop_when(lambda: options.terminate, "the run was stopped because the terminate flag is set"):
                    check_time()
                    results = run(names or None, feeds)
            else:
                raise TypeError(f"run_options must be RunOptions or None, not {options!r:.80}")
        except Error as error:
            raise run_failure(error) from error
        return results

    def _run_traced(self, trace: TraceRecorder, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> Any:
        """Steps can be timed only one at a time, so that takes runs of its own."""
        steps = self._evaluator.profile(feeds, runs=1)
        start = trace.now()
        results = self._evaluator.run(names, feeds)
        trace.add_steps(steps, start)
        trace.add_span("model_run", start, trace.now())
        return results

    def _feeds(self, given: Mapping[str, Any]) -> dict[str, Any]:
        feeds = {}
        for name, value in given.items():
            declared = self._feedable.get(name)
            if declared and type(value) is np.ndarray and value.dtype is declared.dtype:
                feeds[name] = value
            elif (value := value._value if isinstance(value, OrtValue) else value) is None:
                if name in self._required:
                    raise Fail(f"input {name!r} is not optional, but is None")
            elif declared:
                feeds[name] = _as_declared(value, declared)
            else:
                raise InvalidArgument(f"the model has no input named {name!r}; it has {list(self._feedable)}")
        return feeds


def _as_declared(value: Any, declared: ValueInfo) -> Any:
    """Unlike an `Evaluator`, ONNX Runtime converts no array to another element type, but any list."""
    name, dtype = declared.name, declared.dtype
    if not isinstance(value, np.ndarray | list | dict):
        raise RuntimeError(f"input {name!r} must be a NumPy array, a list or a dict, not {type(value).__name__}")
    if dtype is None:
        return value
    if isinstance(value, list) and dtype != STRING:
        return np.array(value, dtype)
    if isinstance(value, np.ndarray):
        found = STRING if value.dtype.kind in "UST" else value.dtype.newbyteorder("=")
        if found != dtype:
            raise InvalidArgument(f"input {name!r} must be {declared.type}, but is {type_of(value)}")
    return value


def _infer_outputs(evaluator: Evaluator) -> dict[str, ValueInfo]:
    return {each.name: each for each in evaluator.outputs}
