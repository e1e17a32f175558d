"""Refuses a node whose results would not fit in memory, before anything is allocated.

The system overcommits memory, and kills the process once it is used. So the results' sizes are inferred first. That
costs more than running a small node, so it is done only where a large result is possible.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sardonyx.errors import Error
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import TensorType, type_of
from sardonyx.ops.operator import Operator
from sardonyx.transforms.inference import Inference

#: A result below this fraction of the limit, 1 / 1024, is not checked together with the run's other values.
_NEGLIGIBLE = 1024
_WIDEST_ELEMENT = 16


def check_memory(inference: Inference, operator: Operator, inputs: Sequence[Any], values: Mapping[str, Any]) -> None:
    """`values` are all that the run holds, the node's `inputs` among them."""
    limits = inference.registry.limits
    # Unless `operator.grows`, a result has at most one element for each combination of the inputs' elements.
    combinations = largest = _WIDEST_ELEMENT
    for each in inputs:
        if type(each) is np.ndarray:
            size = each.size or math.prod(filter(None, each.shape))
            combinations *= size
            largest = max(largest, size * _WIDEST_ELEMENT)
    if not (operator.grows or combinations > limits.memory or largest * _NEGLIGIBLE > limits.memory):
        return
    if operator.node.subgraphs:  # The nodes inside are checked as they run.
        return
    try:
        types = inference.operator(operator, {name: type_of(values[name]) for name in operator.node.reads})
    except Error:  # Running the node will report the error.
        return
    results = [each for each in types.values() if isinstance(each, TensorType)]
    needed = sum(map(_known_bytes, results))
    if needed * _NEGLIGIBLE > limits.memory:
        what = f"a result of {' and '.join(map(str, results))}"
        limits.check_memory(needed, what)
        if operator.grows or operator.moves is None:  # An operator that only moves elements may return a view.
            limits.check_memory(needed + _held_bytes(values.values()), f"{what}, with the run's other values,")


def _known_bytes(tensor: TensorType) -> int:
    sizes = [dim for dim in tensor.shape or () if isinstance(dim, int)]
    if tensor.dtype is None or len(sizes) != len(tensor.shape or ()):
        return 0
    return math.prod(sizes) * tensor.dtype.itemsize


def _held_bytes(values: Iterable[Any]) -> int:
    """Inputs and weights are read-only and do not count. Views of one array count once."""
    items = (item for value in values for item in (value if isinstance(value, list) else (value,)))
    arrays: list[Array] = [each for each in items if isinstance(each, np.ndarray) and each.flags.writeable]
    return sum({id(each if each.base is None else each.base): each.nbytes for each in arrays}.values())
