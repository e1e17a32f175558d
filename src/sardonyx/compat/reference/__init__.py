"""A drop-in for `onnx.reference`, and for its modules `op_run`, `ops` and `shape_annotation_checker`."""

from sardonyx.compat.reference._errors import (
    RuntimeContextError,
    RuntimeImplementationError,
    RuntimeTypeError,
    ShapeAnnotationError,
)
from sardonyx.compat.reference.op_run import OpFunction, OpRun, OpRunExpand
from sardonyx.compat.reference.ops import load_op
from sardonyx.compat.reference.reference_evaluator import ReferenceEvaluator

__all__ = [
    "OpFunction",
    "OpRun",
    "OpRunExpand",
    "ReferenceEvaluator",
    "RuntimeContextError",
    "RuntimeImplementationError",
    "RuntimeTypeError",
    "ShapeAnnotationError",
    "load_op",
]
