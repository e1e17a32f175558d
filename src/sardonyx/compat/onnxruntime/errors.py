"""ONNX Runtime's exception classes, and which of them each of Sardonyx's errors becomes."""

from __future__ import annotations

from sardonyx.errors import Error, InputError, ModelError, RunError, UnsupportedError


class Fail(Error):
    """A failure that has no class of its own, such as a node that fails in a run."""


class InvalidArgument(Error):
    """A name, an element type, a shape or an index does not fit the model."""


class NoSuchFile(Error):
    """The model's file does not exist."""


class InvalidProtobuf(Error):
    """The file or the bytes cannot be parsed as a model."""


class InvalidGraph(Error):
    """The model breaks the rules of ONNX."""


class NotImplemented(Error):
    """The model or a setting asks for something that Sardonyx does not have."""


class ModelLoadCanceled(Error):
    """`SessionOptions.set_load_cancellation_flag` stopped the creation of a session."""


# Sardonyx never raises the classes below, but programs name them in `except` clauses.


class DeviceReset(Error): ...


class EngineError(Error): ...


class EPFail(Error): ...


class ModelLoaded(Error): ...


class ModelRequiresCompilation(Error): ...


class NoModel(Error): ...


class NotFound(Error): ...


class RuntimeException(Error): ...


def run_failure(error: Error) -> Error:
    """What ONNX Runtime raises where a run of the evaluator raised `error`."""
    if isinstance(error, InputError) or (isinstance(error, RunError) and "out of range" in str(error)):
        return InvalidArgument(str(error))
    if isinstance(error, UnsupportedError):
        return NotImplemented(str(error))
    return InvalidGraph(str(error)) if isinstance(error, ModelError) else Fail(str(error))
