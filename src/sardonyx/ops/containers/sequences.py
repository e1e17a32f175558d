"""Making sequences, and reading or changing their items. A sequence's gradient is a sequence of the same shapes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sardonyx.errors import ShapeError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT32, INT64, Array
from sardonyx.ir.types import UNKNOWN, OptionalType, SequenceType, TensorType, ValueType, either
from sardonyx.ops.checks import check_one_element
from sardonyx.ops.gradients import zeros_like
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register

_LAST = TensorType.holding(-1)


class SequenceOperator(Operator):
    """What the operators on sequences share."""

    def sequence_type(self, value_type: ValueType) -> SequenceType:
        """What is known of an input that must be a sequence."""
        if isinstance(value_type, OptionalType):
            value_type = value_type.content
        if value_type == UNKNOWN:
            return SequenceType(UNKNOWN)
        if not isinstance(value_type, SequenceType):
            raise ShapeError(f"it needs a sequence, not {value_type}")
        return value_type

    def sequence_of(self, items: Sequence[ValueType]) -> SequenceType:
        return SequenceType(either(items, str(self.node)), tuple(items))

    def known_index(self, sequence: SequenceType, position: TensorType, *, inserts: bool = False) -> int | None:
        check_one_element(position.shape, "a position")
        if sequence.items is None or position.constant is None:
            return None
        return index_of(position.constant, len(sequence.items), inserts=inserts)


def index_of(position: Array, length: int, *, inserts: bool = False) -> int:
    """`position` counted from the front. One that `inserts` may also be the end."""
    check_one_element(position.shape, "a position")
    index = int(position.item())
    if not -length <= index < length + inserts:
        raise ShapeError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


def _build_index(b: Builder, sequence: Value, position: Value) -> Value:
    """`position` counted from the front, so that it names the same place in a longer or shorter sequence."""
    position = b.cast(position, INT64)
    return b.Where(position < 0, position + b.SequenceLength(sequence), position)


@register
class SequenceEmpty(Operator):
    dtype: int | None

    def reference(self) -> list[Array]:
        return []

    def infer(self) -> SequenceType:
        return SequenceType(TensorType(FLOAT32 if self.dtype is None else dtypes.from_code(self.dtype)), ())


@register
class SequenceConstruct(SequenceOperator):
    def reference(self, *items: Array) -> list[Array]:
        return list(items)

    def infer(self, *items: TensorType) -> SequenceType:
        return self.sequence_of(items)

    def gradient(self, b: Builder, back: Backward, *items: Value) -> tuple[Value, ...]:
        return tuple(b.SequenceAt(back.grad, index) for index in range(len(items)))


@register
class SequenceLength(SequenceOperator):
    def reference(self, sequence: list[Array]) -> Array:
        return np.array(len(sequence), INT64)

    def infer(self, sequence: ValueType) -> TensorType:
        items = self.sequence_type(sequence).items
        return TensorType.holding(self.unknown() if items is None else len(items))


@register
class SequenceAt(SequenceOperator):
    def reference(self, sequence: list[Array], position: Array) -> Array:
        return sequence[index_of(position, len(sequence))]

    def infer(self, sequence: ValueType, position: TensorType) -> ValueType:
        sequence = self.sequence_type(sequence)
        index = self.known_index(sequence, position)
        if sequence.items is None or index is None:
            return sequence.any_item(str(self.node))
        return sequence.items[index]

    def gradient(self, b: Builder, back: Backward, sequence: Value, position: Value) -> Value:
        index = _build_index(b, sequence, position)
        zeros = zeros_like(sequence)
        return b.SequenceInsert(b.SequenceErase(zeros, index), back.grad, index)


@register
class SequenceInsert(SequenceOperator):
    def reference(self, sequence: list[Array], item: Array, position: Array | None = None) -> list[Array]:
        if sequence and sequence[0].dtype != item.dtype:
            raise ShapeError(f"a sequence of {sequence[0].dtype} cannot take {item.dtype}")
        index = len(sequence) if position is None else index_of(position, len(sequence), inserts=True)
        return [*sequence[:index], item, *sequence[index:]]

    def infer(self, sequence: ValueType, item: TensorType, position: TensorType | None = None) -> ValueType:
        sequence = self.sequence_type(sequence)
        longer = either([sequence, SequenceType(item.plain())], str(self.node))
        if sequence.items is None:
            return longer
        index = len(sequence.items) if position is None else self.known_index(sequence, position, inserts=True)
        if index is None:
            return longer
        assert isinstance(longer, SequenceType)
        return SequenceType(longer.item, (*sequence.items[:index], item, *sequence.items[index:]))

    def gradient(
        self, b: Builder, back: Backward, sequence: Value, item: Value, position: Value | None = None
    ) -> tuple[Value, Value]:
        index = -1 if position is None else _build_index(b, sequence, position)
        return b.SequenceErase(back.grad, index), b.SequenceAt(back.grad, index)


@register
class SequenceErase(SequenceOperator):
    def reference(self, sequence: list[Array], position: Array | None = None) -> list[Array]:
        index = index_of(_LAST.array() if position is None else position, len(sequence))
        return sequence[:index] + sequence[index + 1 :]

    def infer(self, sequence: ValueType, position: TensorType | None = None) -> SequenceType:
        sequence = self.sequence_type(sequence)
        index = self.known_index(sequence, position or _LAST)
        if sequence.items is None or index is None:
            return SequenceType(sequence.item)
        rest = sequence.items[:index] + sequence.items[index + 1 :]
        return self.sequence_of(rest) if rest else SequenceType(sequence.item, ())

    def gradient(self, b: Builder, back: Backward, sequence: Value, position: Value | None = None) -> Value:
        index = _build_index(b, sequence, b.constant(-1, INT64) if position is None else position)
        return b.SequenceInsert(back.grad, b.full_like(b.SequenceAt(sequence, index), 0), index)
