"""Nodes whose inputs are all constant, and which the rewrite stage has left: they need shapes, or read weights."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np

from sardonyx.compiler.lowering.values import Values
from sardonyx.errors import Error, TimeLimitError
from sardonyx.ir.constants import Constant
from sardonyx.ir.dtypes import Array
from sardonyx.ir.fingerprint import operation_of
from sardonyx.ir.types import SMALL, TensorType, static
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference


class Host(Protocol):
    """Runs single nodes in Python."""

    registry: Registry
    inference: Inference

    def run(self, operator: Operator, values: Mapping[str, Any]) -> dict[str, Any]: ...


def fold(operator: Operator, values: Values, host: Host) -> bool:
    """Evaluates the node now. False if that fails: it may lie on a path that never runs, and otherwise fails then."""
    try:
        results = host.run(operator, {name: values.evaluate(name) for name in operator.node.reads})
    except TimeLimitError:
        raise
    except Error:
        return False
    for name, value in results.items():
        values.define(name, value)
    return True


def defer(operator: Operator, outputs: Mapping[str, TensorType | None], values: Values, host: Host) -> bool:
    """Defines large outputs as constants that are evaluated when a kernel needs them, and then not kept."""
    node = operator.node
    large = {name: each for name, each in outputs.items() if each and _is_large(each)}
    operands = [values.constant(name) for name in node.reads]
    if len(large) < len(outputs) or not all(isinstance(each, Constant) for each in operands):
        return False

    def compute(output: str, *arrays: Array) -> Array:
        return np.asarray(host.run(operator, dict(zip(node.reads, arrays, strict=True)))[output])

    for name, each in large.items():
        recipe = operation_of(node), [*map(bool, (*node.inputs, *node.outputs))], node.outputs.index(name)
        shape = tuple(map(static, each.dims))
        values.define(name, Constant.derived(recipe, partial(compute, name), operands, each.element, shape))
    return True


def _is_large(tensor: TensorType) -> bool:
    return isinstance(tensor.size, int) and tensor.size > SMALL and not tensor.element.hasobject
