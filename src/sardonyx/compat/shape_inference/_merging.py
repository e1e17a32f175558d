"""Merges inferred and declared types as onnx does: a number replaces a name, and a declared name is kept."""

from __future__ import annotations

from dataclasses import replace

import onnx

from sardonyx.errors import ShapeError
from sardonyx.ir import dims
from sardonyx.ir.algebra import Symbol
from sardonyx.ir.dims import Dim
from sardonyx.ir.types import UNKNOWN, MapType, OptionalType, SequenceType, TensorType, ValueType
from sardonyx.shapes.outline import tensor_part


def bare_name(dim: Dim) -> str | None:
    """The name that the model gives to `dim`. ONNX has no spelling for an expression."""
    atom = dim.atom if isinstance(dim, dims.Expression) else None
    return atom.text if isinstance(atom, Symbol) and atom.origin is None else None


def merged(declared: ValueType, inferred: ValueType) -> ValueType:
    if declared == UNKNOWN or inferred == UNKNOWN:
        return inferred if declared == UNKNOWN else declared
    match declared, inferred:
        case SequenceType(theirs), SequenceType(ours):
            return SequenceType(merged(theirs, ours))
        case OptionalType(theirs), OptionalType(ours):
            return OptionalType(merged(theirs, ours))
        case MapType(key, theirs), MapType(our_key, ours) if key == our_key:
            return MapType(key, merged(theirs, ours))
        case TensorType(dtype, shape), TensorType() if _fit(declared, inferred):
            if shape is not None and inferred.shape is not None:
                shape = tuple(map(_merged_dim, shape, inferred.shape))
            return replace(
                inferred,
                dtype=inferred.dtype if dtype is None else dtype,
                shape=inferred.shape if shape is None else shape,
            )
    raise ShapeError(f"the inferred type {inferred} differs from the declared {declared}")


def _fit(left: TensorType, right: TensorType) -> bool:
    if left.dtype is not None and right.dtype is not None and left.dtype != right.dtype:
        return False
    if left.shape is None or right.shape is None:
        return True
    pairs = zip(left.shape, right.shape, strict=False)
    return left.rank == right.rank and all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))


def _merged_dim(declared: Dim, inferred: Dim) -> Dim:
    is_open = not isinstance(declared, int) and bare_name(declared) is None
    return inferred if is_open or isinstance(inferred, int) else declared


def merge_into(target: onnx.TypeProto, source: onnx.TypeProto) -> None:
    """Fill in `target`, which keeps its denotations. `source` is at least as precise as `target`."""
    old, new = tensor_part(target), tensor_part(source)
    if not old.HasField("shape"):
        target.MergeFrom(source)
        return
    old.elem_type = new.elem_type
    for old_dim, new_dim in zip(old.shape.dim, new.shape.dim, strict=False):
        old_dim.MergeFrom(new_dim)
