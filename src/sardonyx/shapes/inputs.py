"""The types of a model's inputs, as declared or as the user overrides them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TypeAlias

import onnx

from sardonyx.errors import InputError
from sardonyx.formats.from_proto import is_placeholder_name, read_type
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.types import TensorType, ValueType
from sardonyx.shapes.outline import size_names, tensor_part
from sardonyx.shapes.spelling import identifier, parse

#: Maps an input's name to a shape, or a dimension's name to a size.
InputShapes: TypeAlias = Mapping[str, Sequence[int | str | None] | int]


def declare_inputs(graph: onnx.GraphProto, overrides: InputShapes) -> None:
    """Write `overrides` into the inputs of `graph`, and name each axis that has neither a size nor a name."""
    inputs = {each.name: each.type for each in graph.input}
    sizes: dict[str, int] = {}
    for name, given in overrides.items():
        if isinstance(given, Integral | int):
            sizes[name] = _size(name, given)
        elif name in inputs:
            _set_shape(name, inputs[name], given)
        else:
            raise InputError(f"the model has no input named {name!r}; its inputs are {list(inputs)}")

    names = size_names(inputs.values())
    for name in sizes:
        if name not in names:
            hint = "give an input's shape as a sequence" if name in inputs else f"the names are {sorted(names)}"
            raise InputError(f"no input has a dimension named {name!r}: {hint}")
    known = {**_symbols(names), **sizes}
    for name, declared in inputs.items():
        for axis, dim in enumerate(tensor_part(declared).shape.dim):
            _substitute(dim, sizes, known)
            # The items of a sequence may differ along an unnamed axis, and a name would claim that they are equal.
            if _is_open(dim) and not declared.HasField("sequence_type"):
                dim.dim_param = f"{identifier(name)}_dim{axis}"
                while dim.dim_param in names:
                    dim.dim_param += "_"
                names.add(dim.dim_param)


def input_types(graph: onnx.GraphProto) -> dict[str, ValueType]:
    """A name such as "past + 1" is read as arithmetic if its parts name other axes, and is otherwise just a name."""
    names = size_names(each.type for each in graph.input)
    symbols = _symbols(names)
    meanings: dict[Dim, Dim] = {
        dims.symbol(name): dim for name in names if isinstance(dim := parse(name, symbols), dims.Expression)
    }
    types = {each.name: read_type(each.type, f"input {each.name!r}") for each in graph.input}
    for name, declared in types.items():
        if isinstance(declared, TensorType) and declared.shape:
            types[name] = type(declared)(declared.dtype, tuple(meanings.get(dim, dim) for dim in declared.shape))
    return types


def _substitute(dim: onnx.TensorShapeProto.Dimension, sizes: Mapping[str, int], known: Mapping[str, Dim]) -> None:
    """Put the given `sizes` into a named dimension. A name that is just a number becomes that number."""
    size = sizes[dim.dim_param] if dim.dim_param in sizes else parse(dim.dim_param, known)
    if isinstance(size, int):
        if 0 <= size < dims.UNREACHABLE:
            dim.dim_value = size
    elif sizes and size is not None:
        dim.dim_param = str(size)


def _is_open(dim: onnx.TensorShapeProto.Dimension) -> bool:
    return dim.dim_value < 0 if dim.HasField("dim_value") else is_placeholder_name(str(dim.dim_param))


def _symbols(names: set[str]) -> dict[str, Dim]:
    return {name: dims.symbol(name) for name in names if name.isidentifier()}


def _set_shape(name: str, declared: onnx.TypeProto, shape: Sequence[int | str | None]) -> None:
    if not isinstance(shape, Sequence) or isinstance(shape, str):
        raise InputError(f"the shape of {name!r} must be a sequence of sizes, names and None, not {shape!r}")
    target = tensor_part(declared).shape
    target.SetInParent()
    del target.dim[:]
    for given in shape:
        dim = target.dim.add()
        if isinstance(given, str):
            dim.dim_param = given
        elif given is not None:
            dim.dim_value = _size(name, given)


def _size(name: str, given: object) -> int:
    if not isinstance(given, Integral) or not 0 <= int(given) < dims.UNREACHABLE:
        raise InputError(f"{given!r}, given for {name!r}, is not a size")
    return int(given)
