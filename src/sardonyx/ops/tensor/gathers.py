"""Operators that read elements at given indices."""

from __future__ import annotations

from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import Array
from sardonyx.ir.primitives import Indexed, Lookup
from sardonyx.ir.types import TensorType, Unknown, normalize_axis, static
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register
from sardonyx.ops.tensor.addressing import Addressing, AlongAxis, ByTuples
from sardonyx.ops.tensor.parameters import checked_indices, replaced
from sardonyx.ops.tensor.routing import add_rows, embed, route_back


@register
class Gather(Operator):
    moves = slice(1)
    axis: int

    def reference(self, data: Array, indices: Array) -> Array:
        axis = normalize_axis(self.axis, data.ndim)
        taken = data.take(checked_indices(indices.reshape(-1), data.shape[axis], axis), axis)
        return taken.reshape(data.shape[:axis] + indices.shape + data.shape[axis + 1 :])

    def infer(self, data: TensorType, indices: TensorType) -> TensorType:
        return data.with_shape(replaced(data.dims, normalize_axis(self.axis, data.rank), *indices.dims))

    def only_index(self, data: TensorType, indices: TensorType) -> int | None:
        """The index, if it is a constant scalar that is sure to be in range. The result is then a view."""
        if indices.shape != () or indices.constant is None:
            return None
        index = int(indices.constant)
        return index if dims.at_most(max(index + 1, -index), data.dims[self.axis]) else None

    def lower(self, data: TensorType, indices: TensorType) -> Lookup | None:
        if self.only_index(data, indices) is not None:
            return None
        axis = normalize_axis(self.axis, data.rank)
        end = axis + indices.rank
        return Lookup((*range(axis), Indexed(), *range(end, end + data.rank - axis - 1)), tuple(range(axis, end)))

    def decompose(self, b: Builder, data: Value, indices: Value) -> Value:
        if (index := self.only_index(data.tensor, indices.tensor)) is None:
            raise Unknown("the index")
        return b.Squeeze(b.Slice(data, [index], [index + 1 or dims.UNREACHABLE], [self.axis]), [self.axis])

    def gradient(self, b: Builder, back: Backward, data: Value, indices: Value) -> Value:
        is_one_slice = indices.tensor.shape == () and indices.constant is not None and data.tensor.shape is not None
        if self.axis == 0 and not is_one_slice:
            return add_rows(b, b.full_like(data, 0), indices, back.grad)
        if data.tensor.shape is None or indices.tensor.shape is None:
            return route_back(b, back.grad, data, lambda numbers: b.Gather(numbers, indices, axis=self.axis))
        axis = normalize_axis(self.axis, data.rank)
        if indices.rank == 0 and indices.constant is not None:
            index = int(indices.constant)
            start = b.size(data, axis) + index if index < 0 else b.constant([index])
            return embed(b, b.Unsqueeze(back.grad, [axis]), data, axis, start)
        # With the indexed axis in front, whole rows are added at once.
        end = axis + indices.rank
        rows = b.Transpose(back.grad, perm=[*range(axis, end), *range(axis), *range(end, end + data.rank - axis - 1)])
        zeros = b.Expand(b.like(0, data), [b.size(data, axis), b.shape(data, 0, axis), b.shape(data, axis + 1)])
        return b.Transpose(
            add_rows(b, zeros, indices, rows), perm=[*range(1, axis + 1), 0, *range(axis + 1, data.rank)]
        )


class _AddressedGather(Operator):
    moves = slice(1)

    @property
    def addressing(self) -> Addressing:
        raise NotImplementedError

    def reference(self, data: Array, indices: Array) -> Array:
        shape = self.addressing.selection(data.shape, indices.shape)
        table, rows = self.addressing.rows(data, indices)
        return table.take(rows, 0).reshape([static(size) for size in shape])

    def infer(self, data: TensorType, indices: TensorType) -> TensorType:
        return data.with_shape(self.addressing.selection(data.dims, indices.dims))

    def lower(self, data: TensorType, indices: TensorType) -> Lookup:
        return self.addressing.lookup(data.dims, indices.dims)


@register
class GatherElements(_AddressedGather):
    axis: int

    @property
    def addressing(self) -> Addressing:
        return AlongAxis(self.axis)

    def infer(self, data: TensorType, indices: TensorType) -> TensorType:
        if data.shape is None:
            return data.with_shape(indices.shape)
        if indices.shape is None:
            return data.with_shape(self.unknown_shape(data.rank))
        return super().infer(data, indices)

    def gradient(self, b: Builder, back: Backward, data: Value, indices: Value) -> Value:
        return b.ScatterElements(b.full_like(data, 0), indices, back.grad, axis=self.axis, reduction="add")


@register
class GatherND(_AddressedGather):
    batch_dims: int = 0

    @property
    def addressing(self) -> Addressing:
        return ByTuples(self.batch_dims)

    def gradient(self, b: Builder, back: Backward, data: Value, indices: Value) -> Value:
        if self.batch_dims == 0:
            return b.ScatterND(b.full_like(data, 0), indices, back.grad, reduction="add")
        return route_back(b, back.grad, data, lambda numbers: b.GatherND(numbers, indices, batch_dims=self.batch_dims))
