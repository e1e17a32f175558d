"""Sardonyx runs, trains and checks ONNX models.

Names are imported on first use, so that `sardonyx --help` does not wait for the engine.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from sardonyx.errors import Error

if TYPE_CHECKING:
    from sardonyx import optim, scalar
    from sardonyx.comparison.search import compare
    from sardonyx.evaluator import Evaluator
    from sardonyx.generation.generator import Generator
    from sardonyx.ir.builder import Builder, Value
    from sardonyx.ir.primitives import Map
    from sardonyx.ir.types import TensorType
    from sardonyx.limits import Limits
    from sardonyx.ops.operator import Backward, Operator
    from sardonyx.shapes.annotation import infer_shapes
    from sardonyx.training.heads import with_new_head
    from sardonyx.training.trainer import Trainer
    from sardonyx.transforms.autodiff.grad import grad
    from sardonyx.transforms.lora import LoRA
    from sardonyx.transforms.optimizer_bodies import with_optimizer_bodies

__all__ = [
    "Backward",
    "Builder",
    "Error",
    "Evaluator",
    "Generator",
    "Limits",
    "LoRA",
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
    "with_new_head",
    "with_optimizer_bodies",
]

_HOMES = {
    "Backward": "sardonyx.ops.operator",
    "Builder": "sardonyx.ir.builder",
    "Evaluator": "sardonyx.evaluator",
    "Generator": "sardonyx.generation.generator",
    "Limits": "sardonyx.limits",
    "LoRA": "sardonyx.transforms.lora",
    "Map": "sardonyx.ir.primitives",
    "Operator": "sardonyx.ops.operator",
    "TensorType": "sardonyx.ir.types",
    "Trainer": "sardonyx.training.trainer",
    "Value": "sardonyx.ir.builder",
    "compare": "sardonyx.comparison.search",
    "grad": "sardonyx.transforms.autodiff.grad",
    "infer_shapes": "sardonyx.shapes.annotation",
    "with_new_head": "sardonyx.training.heads",
    "with_optimizer_bodies": "sardonyx.transforms.optimizer_bodies",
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
