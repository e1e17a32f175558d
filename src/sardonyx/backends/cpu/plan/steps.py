"""What every kind of operator comes down to on this device: loops, some of them fed by a matrix product.

A loop's values are scalar expressions, with a few more operations: see `codegen.loops.Instruction`. Its
leaves hold tensors, all of which have the loop's own shape, so moving a loop to another space is a matter of
changing their strides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from sardonyx import scalar
from sardonyx.backends.cpu.plan.tensors import COUNTING, Buffer, Tensor, count_of
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import FLOAT32, INT32, INT64
from sardonyx.ir.graph import Node
from sardonyx.ir.scalar import Scalar, ordered, substitute
from sardonyx.ops.operator import Operator


def load(tensor: Tensor, offset: Scalar | None = None) -> Scalar:
    """An element of `tensor`, or the one `offset` bytes further."""
    if tensor.buffer is COUNTING:
        return Scalar("count", INT64, detail=tensor)
    known = tensor.buffer.constant
    if offset is None and known is not None and known.size == 1:
        return scalar.constant(known.item(), known.dtype)
    return Scalar("load", tensor.dtype, () if offset is None else (offset,), tensor)


def size(dim: Dim, space: Shape) -> Scalar:
    return scalar.constant(dim, INT64) if isinstance(dim, int) else load(count_of(space, dim))


def term(left: Scalar, right: Scalar) -> Scalar:
    """A product within a contraction. Unlike one that a model spells out, it need not be rounded before its sum."""
    return Scalar("multiply", left.dtype, (left, right), "unrounded")


def reduce(combine: str, value: Scalar) -> Scalar:
    return Scalar("reduce", value.dtype, (value,), combine)


class Store(NamedTuple):
    tensor: Tensor
    value: Scalar
    #: For a scatter: bytes to add to each place, and how to combine with what is there.
    #: Any other store may be made only "if changed".
    offset: Scalar | None = None
    combine: str | None = None


@dataclass(frozen=True)
class Product:
    """`left` has batch, row and depth axes; `right` has the batch axes, depth axes of its own, and the columns.

    The loop that it feeds has the batch axes, the row axes and the columns.
    """

    left: Tensor
    right: Tensor
    batch_rank: int
    row_rank: int
    #: If above 1, each element of either side is the first of so many small integers that fill four bytes.
    group: int = 1

    def result(self) -> Scalar:
        return Scalar("tile", INT32 if self.group > 1 else FLOAT32)


@dataclass(eq=False)
class Loop:
    space: Shape
    stores: list[Store]
    #: The axes that "reduce" runs over. A store of a reduced value has stride 0 along them.
    reduced: frozenset[int] = frozenset()
    product: Product | None = None
    #: A loop whose one result is the left side of `product`, and which runs a few rows ahead of it.
    feeder: Loop | None = None
    nodes: list[Node] = field(default_factory=list)
    _ordered: tuple[list[Scalar], list[Scalar]] = field(default=([], []), init=False, repr=False)

    @property
    def is_map(self) -> bool:
        return not self.reduced and self.product is None and not self.scatters

    @property
    def scatters(self) -> bool:
        return any(store.offset is not None for store in self.stores)

    def expressions(self) -> list[Scalar]:
        """Each after its operands. Fusion asks again and again, so the answer is kept while the stores last."""
        roots = [root for store in self.stores for root in (store.value, store.offset) if root is not None]
        if roots != self._ordered[0]:
            self._ordered = roots, ordered(roots)
        return self._ordered[1]

    def can_fault(self) -> bool:
        return any(
            each.operation in ("index", "finite")
            or (each.operation in ("divide", "remainder") and each.dtype.kind != "f")
            for each in self.expressions()
        )

    def loads(self) -> Iterator[tuple[Scalar, Tensor]]:
        for expression in self.expressions():
            if expression.operation == "load":
                assert isinstance(expression.detail, Tensor)
                yield expression, expression.detail

    def reads(self) -> list[Buffer]:
        buffers = [tensor.buffer for _, tensor in self.loads()]
        if self.product:
            buffers += [
                self.product.right.buffer,
                *(self.feeder.reads() if self.feeder else [self.product.left.buffer]),
            ]
        return buffers + self.writes() if self.scatters else buffers

    def writes(self) -> list[Buffer]:
        return [store.tensor.buffer for store in self.stores]

    def rewritten(self, view: Callable[[Tensor], Tensor], known: Mapping[Tensor, Scalar]) -> list[Store]:
        """The stores with `view` applied to every tensor, and `known` values in place of the loads of them."""

        def replacement(old: Scalar) -> Scalar:
            if not isinstance(old.detail, Tensor):
                return old
            tensor = view(old.detail)
            return known[tensor] if tensor in known else Scalar(old.operation, old.dtype, old.operands, tensor)

        roots = [root for store in self.stores for root in (store.value, store.offset) if root is not None]
        new = dict(zip(roots, substitute(roots, replacement), strict=True))
        return [
            Store(
                view(store.tensor), new[store.value], None if store.offset is None else new[store.offset], store.combine
            )
            for store in self.stores
        ]

    def viewed(self, view: Callable[[Tensor], Tensor]) -> Loop:
        """A loop like this one, with `view` applied to every tensor that has its rows: all but a right side."""
        assert self.feeder is None
        stores = self.rewritten(view, {})
        product = self.product and replace(self.product, left=view(self.product.left))
        return Loop(stores[0].tensor.shape, stores, self.reduced, product, nodes=self.nodes)


@dataclass(eq=False)
class Selection:
    """For each row of `source`, which is contiguous, the places of its top elements in order."""

    source: Tensor
    places: Tensor
    largest: bool
    nodes: list[Node] = field(default_factory=list)

    def reads(self) -> list[Buffer]:
        return [self.source.buffer]

    def writes(self) -> list[Buffer]:
        return [self.places.buffer]


@dataclass(eq=False)
class Fallback:
    """A node that runs on the reference. Values that are not in `inputs` or `outputs` live as Python objects."""

    operator: Operator
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    reason: str
    #: Whether an output may be a container, which would hold on to the inputs after their memory is reused.
    may_keep_inputs: bool

    @property
    def nodes(self) -> Sequence[Node]:
        return [self.operator.node]

    def reads(self) -> list[Buffer]:
        return [tensor.buffer for tensor in self.inputs.values()]

    def writes(self) -> list[Buffer]:
        return [tensor.buffer for tensor in self.outputs.values()]


@dataclass(eq=False)
class Repeat:
    """Steps that run `turns` times, with the turn's number in `counter`."""

    turns: Dim
    counter: Tensor
    body: list[Step]
    #: Copies at the end of each turn, to the stacked results and to the state. Nothing may fuse with them.
    ending: list[Step]
    nodes: list[Node] = field(default_factory=list)

    def reads(self) -> list[Buffer]:
        return [buffer for step in (*self.body, *self.ending) for buffer in step.reads()]

    def writes(self) -> list[Buffer]:
        return [self.counter.buffer, *(buffer for step in (*self.body, *self.ending) for buffer in step.writes())]


Step: TypeAlias = Loop | Selection | Repeat | Fallback
