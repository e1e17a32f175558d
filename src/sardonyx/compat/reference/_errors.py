"""Errors that are an `sx.Error`, and also what code written for onnx.reference expects to catch."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

from sardonyx.errors import Error, RunError, UnsupportedError


class RuntimeTypeError(RunError):
    """An operator was given values of types that do not go together."""


class RuntimeContextError(RunError):
    """An operator's function body depends on a node and on input types, and these were not given."""


class RuntimeImplementationError(UnsupportedError):
    """An operator has a schema, but nothing to run it with."""


class ShapeAnnotationError(RunError):
    """A value contradicts the type that the model declares for it."""


class OperatorError(RunError, ValueError, IndexError, TypeError):
    """A built-in operator failed. In onnx.reference that is whichever of these NumPy happened to raise."""


def onnx_classes(name: str) -> tuple[type, ...]:
    """The class of this name in onnx.reference, if the user has imported that. Otherwise nobody can be using it."""
    modules = (sys.modules.get(f"onnx.reference.{each}") for each in ("op_run", "shape_annotation_checker"))
    return tuple(getattr(module, name) for module in modules if hasattr(module, name))


def error(kind: type[Exception], message: str) -> Exception:
    """An instance of `kind`, of `sx.Error`, and of any class in onnx.reference that `kind` replaces."""
    base: type = kind
    return _joined(base, onnx_classes(kind.__name__))(message)


@cache
def _joined(kind: type, namesakes: tuple[type, ...]) -> type[Exception]:
    def reduce(self: Exception) -> tuple[Any, ...]:  # Pickle cannot find a class that was made here by its name.
        return error, (kind, *self.args)

    bases = (kind, *namesakes) if issubclass(kind, Error) else (Error, kind)
    return type(kind.__name__, bases, {"__module__": kind.__module__, "__reduce__": reduce})
