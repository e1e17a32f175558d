"""Errors that are an `sx.Error`, and also what code written for onnx expects to catch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import onnx

from sardonyx.errors import Error


class InferenceError(Error, onnx.shape_inference.InferenceError):
    """Types or shapes contradict each other."""


class ValidationError(Error, onnx.checker.ValidationError):
    """A node does not fit its schema, or a model cannot be read."""


@contextmanager
def raising(kind: type[Error]) -> Iterator[None]:
    """Turn the engine's errors into `kind`."""
    try:
        yield
    except (InferenceError, ValidationError):
        raise
    except Error as error:
        raise kind(str(error)) from error
