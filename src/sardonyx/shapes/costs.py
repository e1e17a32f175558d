"""How many arithmetic operations a node takes. A multiply-add is two, and any element-wise function is one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from sardonyx.errors import Error
from sardonyx.ir import dims, primitives
from sardonyx.ir.dims import Dim
from sardonyx.ir.graph import Node
from sardonyx.ir.types import UNKNOWN, TensorType, Unknown
from sardonyx.ops.elementwise.family import Elementwise
from sardonyx.ops.operator import Operator
from sardonyx.transforms.inference import Inference, TypedBuilder, Types


def count_operations(node: Node, types: Types, inference: Inference) -> Dim | None:
    """None if the count cannot be told: for control flow, without shapes, or for a black box such as a sort."""
    if inference.registry.find(node) is None or node.subgraphs:
        return None
    inputs, outputs = (
        [types.get(name, UNKNOWN) if name else None for name in each] for each in (node.inputs, node.outputs)
    )
    if not node.inputs or all(isinstance(each, TensorType) and each.value is not None for each in outputs):
        return 0  # It is known before the run.
    operator = inference.registry.bind(node)
    with suppress(Unknown):
        if (count := _own_count(operator, inputs, outputs)) is not None:
            return count
    if operator.can_expand:
        with suppress(Unknown, Error):
            b = TypedBuilder(inference, types)
            operator.expand(b, [b.value(name) if name else None for name in node.inputs])
            return _total(count_operations(part, b.types, inference) for part in b.nodes)
    return None


def _total(counts: Iterable[Dim | None]) -> Dim | None:
    total: Dim = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total


def _own_count(operator: Operator, inputs: Sequence[Any], outputs: Sequence[Any]) -> Dim | None:
    if operator.is_outdated:
        return None
    if (count := operator.operations(inputs, outputs)) is not None:
        return count
    output: TensorType = outputs[0] or UNKNOWN
    if isinstance(operator, Elementwise):
        return output.size
    if operator.moves is not None:
        return 0
    data: TensorType = inputs[0]
    match operator.lower(*inputs):
        case None:
            return None
        case primitives.Map(results):
            return output.size * len(results)
        case primitives.Reduction() | primitives.Statistic():
            return data.size
        case primitives.Contraction(left, _, result):
            summed = (size for label, size in zip(left, data.dims, strict=True) if label not in result)
            return 2 * output.size * dims.product(summed)
        case primitives.Convolution(transposed=transposed):
            return 2 * (data if transposed else output).size * dims.product(inputs[1].dims[1:])
        case primitives.Pooling(window):
            return output.size * dims.product(window.kernel)
        case primitives.Scatter(combine=str()):
            return dims.product(inputs[2].dims)
    return 0
