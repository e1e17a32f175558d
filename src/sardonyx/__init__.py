"""Sardonyx runs, trains and checks ONNX models.

Names are imported on first use, so that `sardonyx --help` does not wait for the engine.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from sardonyx.errors import Error

if TYPE_CHECKING:
    from sardonyx import optim, scalar
    from sardonyx.autodiff.grad import grad
    from sardonyx.comparison.search import compare
    from sardonyx.evaluator import Evaluator
    from sardonyx.graph.builder import Builder, Value
    from sardonyx.graph.types import TensorType
    from sardonyx.limits import Limits
    from sardonyx.ops.kinds import Map
    from sardonyx.ops.operator import Backward, Operator
    from sardonyx.passes.optimizer_bodies import with_optimizer_bodies
    from sardonyx.shapes.annotation import infer_shapes
    from sardonyx.training.trainer import Trainer

__all__ = [
    "Backward",
    "Builder",
    "Error",
    "Evaluator",
    "Limits",
    "Map",
    "Operator",
    "TensorType",
    "Trainer",
    "Value",
    "compare",
    "grad",
    "infer_shapes",
    "optim",
    "scalar",
    "with_optimizer_bodies",
]

_HOMES = {
    "Backward": "sardonyx.ops.operator",
    "Builder": "sardonyx.graph.builder",
    "Evaluator": "sardonyx.evaluator",
    "Limits": "sardonyx.limits",
    "Map": "sardonyx.ops.kinds",
    "Operator": "sardonyx.ops.operator",
    "TensorType": "sardonyx.graph.types",
    "Trainer": "sardonyx.training.trainer",
    "Value": "sardonyx.graph.builder",
    "compare": "sardonyx.comparison.search",
    "grad": "sardonyx.autodiff.grad",
    "infer_shapes": "sardonyx.shapes.annotation",
    "with_optimizer_bodies": "sardonyx.passes.optimizer_bodies",
}


def __getattr__(name: str) -> Any:
    if name in ("optim", "scalar"):
        return importlib.import_module(f"sardonyx.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'sardonyx' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
