"""What `onnx.defs` says about an operator: its attributes, its arity and the types that it takes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from sardonyx.errors import ModelError
from sardonyx.formats.from_proto import ProtoReader
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import DType
from sardonyx.ir.graph import Graph, Link, Node
from sardonyx.ir.types import MapType, OptionalType, SequenceType, TensorType, ValueType

_PYTHON_TYPES: dict[str, Any] = {
    "INT": int,
    "FLOAT": float,
    "STRING": str,
    "TENSOR": np.ndarray,
    "SPARSE_TENSOR": np.ndarray,
    "GRAPH": Graph,
    "TYPE_PROTO": ValueType,
}
_TENSOR_DTYPES = {
    f"tensor({dtypes.onnx_name(dtype)})": dtype for dtype in map(dtypes.from_code, onnx.helper.get_all_tensor_dtypes())
}


class Schema:
    """One version of a standard operator, read once from onnx's slower objects."""

    def __init__(self, source: OpSchema) -> None:
        self.source = source
        self.since: int = source.since_version
        self.inputs = tuple(map(_Formal, source.inputs))
        self.outputs = tuple(map(_Formal, source.outputs))
        self._input_counts = source.min_input, source.max_input
        self._output_counts = source.min_output, source.max_output
        attributes: Any = source.attributes
        self._kinds = {name: attribute.type.name for name, attribute in attributes.items()}
        self._required = [name for name, attribute in attributes.items() if attribute.required]
        self.defaults = {
            name: ProtoReader({}).attribute(attribute.default_value) if attribute.default_value.type else None
            for name, attribute in attributes.items()
        }

    def bind(self, node: Node) -> dict[str, Any]:
        """Check that `node` is well formed, and return its attributes with the defaults filled in."""
        for what, names, formals, (least, most) in (
            ("input", node.inputs, self.inputs, self._input_counts),
            ("output", node.outputs, self.outputs, self._output_counts),
        ):
            if not least <= len(names) <= most:
                is_unbounded = bool(formals) and formals[-1].is_list
                allowed = f"at least {least}" if is_unbounded else least if least == most else f"{least} to {most}"
                raise ModelError(f"it has {len(names)} {what}s, but takes {allowed}")
            for name, formal in zip(names, formals, strict=False):
                if not name and formal.is_required:
                    raise ModelError(f"its {what} {formal.name!r} is required")
        if self.inputs and self.inputs[-1].is_list and not all(node.inputs[len(self.inputs) - 1 :]):
            raise ModelError(f"none of its inputs {self.inputs[-1].name!r} can be absent")
        for name in self._required:
            if name not in node.attributes:
                raise ModelError(f"attribute {name!r} is required")
        for name, value in node.attributes.items():
            if name not in self._kinds:
                if not name.startswith("__"):
                    raise ModelError(f"{node.op_type}-{self.since} has no attribute {name!r}")
            elif not _is_of_kind(value, self._kinds[name]):
                raise ModelError(f"attribute {name!r} must be {self._kinds[name]}, but is {value!r:.80}")
        return {**self.defaults, **node.attributes}

    def check_types(self, inputs: Sequence[ValueType | None]) -> None:
        """Refuse types that the operator does not take, and differing ones where it wants the same."""
        bound: dict[str, str] = {}
        for index, value_type in enumerate(inputs):
            if value_type is None:
                continue
            formal = _formal_at(self.inputs, index)
            if (spelling := spell(value_type)) is None:
                if isinstance(value_type, SequenceType) and not formal.takes_sequences:
                    raise ModelError(f"input {formal.name!r} cannot be a sequence")
                continue
            if spelling not in formal.allowed and f"optional({spelling})" not in formal.allowed:
                raise ModelError(f"input {formal.name!r} cannot be {spelling}")
            if formal.is_homogeneous and bound.setdefault(formal.variable, spelling) != spelling:
                raise ModelError(f"inputs must have one type, but are {bound[formal.variable]} and {spelling}")

    def check_results(self, outputs: Sequence[ValueType | None]) -> None:
        """Refuse a type, such as the target of a Cast, that this version of the operator cannot give."""
        for index, value_type in enumerate(outputs):
            formal = _formal_at(self.outputs, index)
            if isinstance(value_type, TensorType) and (spelling := spell(value_type)) not in (None, *formal.allowed):
                raise ModelError(f"output {formal.name!r} cannot be {spelling}")

    def output_dtype(self, index: int, inputs: Sequence[ValueType | None]) -> DType | None:
        """The element type that the constraints alone imply for a tensor output."""
        formal = _formal_at(self.outputs, index)
        if len(formal.allowed) == 1:
            return _TENSOR_DTYPES.get(next(iter(formal.allowed)))
        for position, value_type in enumerate(inputs):
            source = _formal_at(self.inputs, position)
            tied = source.variable == formal.variable and source.is_homogeneous and formal.is_homogeneous
            if tied and isinstance(value_type, TensorType) and value_type.dtype is not None:
                return value_type.dtype
        return None


class _Formal:
    def __init__(self, source: OpSchema.FormalParameter) -> None:
        self.name = source.name
        self.variable = source.type_str
        self.allowed = frozenset(spelling.replace(" ", "") for spelling in source.types)
        self.takes_sequences = any("seq(" in spelling for spelling in self.allowed)
        self.is_homogeneous = source.is_homogeneous
        self.is_list = source.option == OpSchema.FormalParameterOption.Variadic
        self.is_required = source.option == OpSchema.FormalParameterOption.Single


def _formal_at(formals: Sequence[_Formal], position: int) -> _Formal:
    """A variadic last parameter takes all further positions."""
    return formals[min(position, len(formals) - 1)]


@lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, version: int) -> Schema | None:
    try:
        return Schema(onnx.defs.get_schema(op_type, version, domain))
    except (onnx.defs.SchemaError, TypeError):
        return None


def spell(value_type: ValueType) -> str | None:
    """A type as schemas write it, such as "seq(tensor(float))"; None if a part of it is not known."""
    match value_type:
        case TensorType(dtype) if dtype is not None:
            return f"tensor({dtypes.onnx_name(dtype)})"
        case SequenceType(inner) | OptionalType(inner) if text := spell(inner):
            return f"{'seq' if isinstance(value_type, SequenceType) else 'optional'}({text})"
        case MapType(key, TensorType(dtype)) if dtype is not None:
            return f"map({dtypes.onnx_name(key)},tensor({dtypes.onnx_name(dtype)}))"
    return None


def _is_of_kind(value: Any, kind: str) -> bool:
    if kind in _PYTHON_TYPES:
        return isinstance(value, _PYTHON_TYPES[kind] | Link)
    if isinstance(value, tuple):
        return not value or isinstance(value[0], _PYTHON_TYPES[kind.removesuffix("S")])
    return isinstance(value, Link)
