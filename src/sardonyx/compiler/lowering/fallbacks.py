"""Why a node cannot be compiled, and the step that then runs it on NumPy."""

from __future__ import annotations

from collections.abc import Mapping

from sardonyx.compiler.loop_ir.steps import Fallback
from sardonyx.compiler.lowering.values import Values
from sardonyx.compiler.options import Capabilities
from sardonyx.ir.dtypes import STRING
from sardonyx.ir.types import MapType, SequenceType, TensorType, ValueType
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry
from sardonyx.transforms.enclosing import enclose


def obstacle(output: TensorType | None, capabilities: Capabilities) -> str | None:
    """Why no kernel can write such an output, if none can."""
    if output is None:
        return "the shape of its output depends on data, or it is no tensor"
    if output.dtype not in capabilities.element_types:
        return f"there are no kernels for {output.dtype}"
    return "its output is empty" if 0 in output.dims else None


def gives_only_strings(operator: Operator, values: Values) -> bool:
    types = (values.types[name] for name in operator.node.outputs if name)
    return all(isinstance(each, TensorType) and each.dtype == STRING for each in types)


def has_nothing_to_do(operator: Operator, outputs: Mapping[str, TensorType | None], values: Values) -> bool:
    """Whether its outputs are empty, and it has no indices from data, which it would still have to check."""
    if not all(each and 0 in each.dims for each in outputs.values()) or operator.node.subgraphs:
        return False
    inputs = operator.node.inputs
    parameters = {*inputs} - {"", *inputs[operator.moves or slice(0)]}
    has_indices = not operator.broadcasts and any(map(values.holds_unknown_integers, parameters))
    return (operator.has("lower") or operator.can_expand) and not has_indices


def fallback_step(operator: Operator, reason: str, values: Values, registry: Registry) -> Fallback:
    """Those of its outputs that kernels can read get memory."""
    node, types = operator.node, values.types
    if node.subgraphs:  # So that outer weights are packed once, and outer sizes are symbolic from the first run.
        node = enclose(node, values.constant_tensors(node.captures), types)
        operator = registry.bind(node)
    inputs = {name: values.tensor(name) for name in node.reads if values.is_computed(name)}
    outputs = {name: tensor for name in node.outputs if name and (tensor := values.allocate(name))}
    containers = [name for name in node.outputs if name and not isinstance(types[name], TensorType)]
    reads_only_arrays = not node.subgraphs and all(isinstance(types[name], TensorType) for name in node.reads)
    maps = [name for name in containers if reads_only_arrays and _is_sequence_of_maps(types[name])]
    return Fallback(operator, inputs, outputs, reason, containers != maps, maps)


def _is_sequence_of_maps(value_type: ValueType) -> bool:
    return isinstance(value_type, SequenceType) and isinstance(value_type.item, MapType)
