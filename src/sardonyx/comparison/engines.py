"""Anything that runs ONNX models, behind one interface. Other projects' engines are compared, never relied on."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import numpy as np
import onnx

from sardonyx import backends
from sardonyx.errors import InputError, RunError, UnsupportedError
from sardonyx.evaluator import Evaluator
from sardonyx.formats.container import ModelContainer
from sardonyx.formats.model_files import write_model
from sardonyx.ir.dtypes import STRING
from sardonyx.ops.operator import Operator

Feeds: TypeAlias = Mapping[str, Any]
Runner: TypeAlias = Callable[[Feeds], Iterable[Any]]
#: A name, an `Engine`, or a backend in the sense of `onnx.backend`.
EngineLike: TypeAlias = Any


@dataclass(frozen=True)
class Engine:
    """`load(model)` returns a function from the feeds, by name, to the outputs, in order."""

    name: str
    load: Callable[[onnx.ModelProto], Runner]

    def run(self, model: onnx.ModelProto | ModelContainer, feeds: Feeds) -> list[Any]:
        """Raises `UnsupportedError` if the engine declines the model, and `RunError` if it accepts it and fails."""
        return prepare(self, model)(copied(feeds))

    def _load_container(self, model: ModelContainer) -> Runner:
        return self.load(model.inline())


@dataclass(frozen=True)
class _ContainerEngine(Engine):
    """An engine that takes a model above 2 GB with its weights apart from the proto."""

    load: Callable[[onnx.ModelProto | ModelContainer], Runner]

    def _load_container(self, model: ModelContainer) -> Runner:
        return self.load(model)


def open_engine(engine: EngineLike, threads: int | None = None, new_ops: Iterable[type[Operator]] = ()) -> Engine:
    """The engine for a device's name, "onnxruntime", "onnx.reference", a backend, or a backend's import path.

    `new_ops` apply to Sardonyx's devices.
    """
    if isinstance(engine, Engine):
        return engine
    if not isinstance(engine, str):
        return _backend(engine, getattr(engine, "__name__", type(engine).__name__))
    if engine in backends.NAMES:
        return _ContainerEngine(engine, partial(_load_device, engine, threads, tuple(new_ops)))
    if engine == "onnx.reference":
        evaluator = importlib.import_module(engine).ReferenceEvaluator
        return Engine(engine, lambda model: partial(evaluator(model).run, None))
    if engine == "onnxruntime":
        try:
            runtime = importlib.import_module(engine)
        except ImportError as error:
            raise UnsupportedError("this engine needs an extra: pip install 'sardonyx[onnxruntime]'") from error
        if runtime.__name__ != engine:
            raise InputError("in this process 'onnxruntime' is Sardonyx's drop-in, which would only agree with itself")
        return _ContainerEngine(engine, partial(_load_onnxruntime, runtime, threads))
    try:
        backend = pkgutil.resolve_name(engine)
    except (ImportError, AttributeError, ValueError) as error:
        known = ", ".join(map(repr, (*backends.NAMES, "onnxruntime", "onnx.reference")))
        raise InputError(f"unknown engine {engine!r}: use {known} or a backend's import path ({error})") from error
    return _backend(backend, engine)


def prepare(engine: Engine, model: onnx.ModelProto | ModelContainer) -> Callable[[Feeds], list[Any]]:
    """`engine.run` for many feeds, which are not copied. The model is loaded once."""
    try:
        runner = engine._load_container(model) if isinstance(model, ModelContainer) else engine.load(model)
    except Exception as error:
        raise _refusal(engine, error) from error
    count = len((model.proto if isinstance(model, ModelContainer) else model).graph.output)

    def run(feeds: Feeds) -> list[Any]:
        try:
            results = [_plain(each) for each in runner(feeds)]
        except NotImplementedError as error:
            raise _refusal(engine, error) from error
        except Exception as error:
            raise RunError(f"{engine.name} fails: {_reason(error)}") from error
        if len(results) != count:
            raise RunError(f"{engine.name} gives {len(results)} outputs for a model with {count}")
        return results

    return run


def _refusal(engine: Engine, error: Exception) -> UnsupportedError:
    return UnsupportedError(f"{engine.name} cannot run the model: {_reason(error)}")


def copied(feeds: Feeds) -> dict[str, Any]:
    """A copy for one run, so that an engine which writes to its inputs cannot change what the next run sees."""
    return {name: _plain(value) for name, value in feeds.items()}


def _reason(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _load_device(
    name: str, threads: int | None, new_ops: Iterable[type[Operator]], model: onnx.ModelProto | ModelContainer
) -> Runner:
    return partial(Evaluator(model, name, threads, new_ops=new_ops).run, None)


def _load_onnxruntime(runtime: Any, threads: int | None, model: onnx.ModelProto | ModelContainer) -> Runner:
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or 0
    open_session = partial(runtime.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"])
    if isinstance(model, onnx.ModelProto):
        return partial(open_session(model.SerializeToString()).run, None)
    # ONNX Runtime takes a tensor above 2 GB only from a file. It keeps that mapped once it is deleted.
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_model(path := Path(folder, "model.onnx"), model, external=True)
        return partial(open_session(path).run, None)


def _backend(backend: Any, name: str) -> Engine:
    if not callable(getattr(backend, "prepare", None)):
        raise InputError(f"{name} is not an onnx.backend backend: it has no prepare(model)")

    def load(model: onnx.ModelProto) -> Runner:
        prepared = backend.prepare(model)

        def run(feeds: Feeds) -> Iterable[Any]:
            results = prepared.run([feeds[each.name] for each in model.graph.input if each.name in feeds])
            if isinstance(results, Mapping):
                return [results[each.name] for each in model.graph.output]
            return [results] if isinstance(results, np.ndarray) else list(results)

        return run

    return Engine(name, load)


def _plain(value: Any) -> Any:
    """A copy of `value` in the form that Sardonyx uses."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, dict):
        return value
    array = np.asarray(value)
    return array.astype(STRING if array.dtype.kind in "UT" else array.dtype, order="C")
