"""Sardonyx runs, trains and checks ONNX models.

Names are imported on first use, so that `sardonyx --help` does not wait for the engine.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from sardonyx.errors import Error

if TYPE_CHECKING:
    from sardonyx.autodiff.grad import grad
    from sardonyx.comparison.search import compare
    from sardonyx.evaluator import Evaluator
    from sardonyx.ops.operator import Operator

__all__ = ["Error", "Evaluator", "Operator", "compare", "grad"]

_HOMES = {
    "Evaluator": "sardonyx.evaluator",
    "Operator": "sardonyx.ops.operator",
    "compare": "sardonyx.comparison.search",
    "grad": "sardonyx.autodiff.grad",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sardonyx' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
