"""Sardonyx runs, trains and checks ONNX models.

Names are imported on first use, so that `sardonyx --help` does not wait for the engine.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from sardonyx.errors import Error

if TYPE_CHECKING:
    from sardonyx import optim
    from sardonyx.autodiff.grad import grad
    from sardonyx.comparison.search import compare
    from sardonyx.evaluator import Evaluator
    from sardonyx.limits import Limits
    from sardonyx.ops.operator import Operator
    from sardonyx.shapes.annotation import infer_shapes
    from sardonyx.training.trainer import Trainer

__all__ = ["Error", "Evaluator", "Limits", "Operator", "Trainer", "compare", "grad", "infer_shapes", "optim"]

_HOMES = {
    "Evaluator": "sardonyx.evaluator",
    "Limits": "sardonyx.limits",
    "Operator": "sardonyx.ops.operator",
    "Trainer": "sardonyx.training.trainer",
    "compare": "sardonyx.comparison.search",
    "grad": "sardonyx.autodiff.grad",
    "infer_shapes": "sardonyx.shapes.annotation",
}


def __getattr__(name: str) -> Any:
    if name == "optim":
        return importlib.import_module("sardonyx.optim")
    if name not in _HOMES:
        raise AttributeError(f"module 'sardonyx' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
