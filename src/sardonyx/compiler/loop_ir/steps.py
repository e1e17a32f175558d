"""The steps of the loop IR. Nearly all are loop nests, some of which are the epilogue of a GEMM.

A loop nest has an iteration space, and stores. The values that it stores are typed scalar expressions (`ir.scalar`),
with these further operations:

    load       an element of the tensor in `detail`, or with an operand, the element that many bytes further
    count      the value of a view of `COUNTING`: a linear function of the loop's indices
    reduce     its operand, combined over the loop's reduced axes by the operation in `detail`
    gemm       an element of C, in a loop that is the epilogue of a GEMM
    index      its first operand as an index into an axis as long as the second; it traps if that is out of range
    finite     its operand; it traps unless that is finite
    low_bits   the lowest 8 or 16 bits of a float32
    sigmoid    1 / (1 + exp(-x)) of a float32

The operand of a "load" is int64, or uint8 if the tensor is the start of a table of 256 bytes and has no strides.

A "multiply" whose `detail` is "unrounded" may be contracted into a fused multiply-add, with the sum over it, or with
an addition or a subtraction that has it as its first operand. No other multiplication may. One of int32 whose `detail`
is "narrow" has a first operand in 0..32767, and a second that fits in int16.

An "exp" of float32 whose `detail` is "not positive" has such an operand.

Two kinds of "reduce" are statistics of floats, and have further operands, which are constant along the reduced axes:

    mean               sum(x) / count
    root mean square   sqrt(sum(x * x) / count + epsilon), for an epsilon that is not negative

Unlike those formulas spelled out, they overflow or underflow only if their result does. For that a back end may
evaluate `x` more than once, so a loop that reduces never reads a buffer that it writes.

Every tensor in a loop has the shape of the iteration space, so moving a loop to another space only changes strides.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from sardonyx import scalar
from sardonyx.compiler.loop_ir.tensors import COUNTING, Buffer, Tensor, count_of
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import FLOAT16, FLOAT32, INT32, INT64, DType
from sardonyx.ir.graph import Node
from sardonyx.ir.narrow import BFLOAT16, INT8, INT16, UINT8
from sardonyx.ir.primitives import Routine
from sardonyx.ir.routines.blocks import BlockFormat
from sardonyx.ir.scalar import Scalar, ordered, substitute
from sardonyx.ops.operator import Operator

#: The `detail` of each "reduce" that is a statistic.
MEAN, ROOT_MEAN_SQUARE = "mean", "root mean square"


def load(tensor: Tensor, offset: Scalar | None = None) -> Scalar:
    """An element of `tensor`, or the one `offset` bytes further."""
    if tensor.buffer is COUNTING:
        return Scalar("count", INT64, detail=tensor)
    if offset is None and tensor.buffer.constant is not None and tensor.buffer.size == 1:
        return scalar.constant(tensor.buffer.elements.item(), tensor.dtype)
    return Scalar("load", tensor.dtype, () if offset is None else (offset,), tensor)


def size(dim: Dim, space: Shape) -> Scalar:
    return scalar.constant(dim, INT64) if isinstance(dim, int) else load(count_of(space, dim))


def as_float(dim: Dim, space: Shape, dtype: DType) -> Scalar:
    """As `size`, but of a floating-point type."""
    return scalar.constant(dim, dtype) if isinstance(dim, int) else size(dim, space).astype(dtype)


def fusable_multiply(a: Scalar, b: Scalar) -> Scalar:
    """A multiplication that may be contracted into a fused multiply-add, unlike a Mul node of the model."""
    return Scalar("multiply", a.dtype, (a, b), "unrounded")


def narrow_multiply(a: Scalar, b: Scalar) -> Scalar:
    return Scalar("multiply", INT32, (a, b), "narrow")


def reduce(combine: str, value: Scalar) -> Scalar:
    return Scalar("reduce", value.dtype, (value,), combine)


def mean(value: Scalar, count: Scalar) -> Scalar:
    return Scalar("reduce", value.dtype, (value, count), MEAN)


def root_mean_square(value: Scalar, count: Scalar, epsilon: float) -> Scalar:
    return Scalar("reduce", value.dtype, (value, count, scalar.constant(epsilon, value.dtype)), ROOT_MEAN_SQUARE)


def has_divisor(expression: Scalar) -> bool:
    """Whether the expression's second operand is a divisor."""
    is_statistic = expression.operation == "reduce" and expression.detail in (MEAN, ROOT_MEAN_SQUARE)
    return is_statistic or expression.operation in ("divide", "remainder")


def identity(combine: str, dtype: DType) -> float:
    """The value that a reduction starts from."""
    if combine in ("add", "multiply"):
        return int(combine == "multiply")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if combine == "maximum" else np.iinfo(dtype).max
    lowest, highest = (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)
    return lowest if combine == "maximum" else highest


class Store(NamedTuple):
    tensor: Tensor
    value: Scalar
    #: For a scatter: bytes to add to each address, and the operation, if any, that combines with the old element.
    offset: Scalar | None = None
    combine: str | None = None
    #: Whether to skip writing a vector that memory holds already, so that its cache line stays clean.
    if_changed: bool = False


class GemmTypes(NamedTuple):
    """The element types of C = A @ B. A back end has one weight format for each."""

    a: DType
    b: DType
    c: DType
    #: How many adjacent elements along K are multiplied at once. A and B are viewed with one element for each such
    #: group: its first.
    group: int = 1
    #: If B is block-quantized, its format. If a group is a block, tiles decode B, and A is float32 or the bytes of
    #: `QuantizeActivations`. If it is 1, packing decodes B, whose view then has stride 0 along the blocks.
    blocks: BlockFormat | None = None
    blocks_along_n: bool = False


FLOAT32_GEMM = GemmTypes(FLOAT32, FLOAT32, FLOAT32)
FLOAT16_WEIGHT_GEMM = GemmTypes(FLOAT32, FLOAT16, FLOAT32)
BFLOAT16_WEIGHT_GEMM = GemmTypes(FLOAT32, BFLOAT16, FLOAT32)
BFLOAT16_GEMM = GemmTypes(BFLOAT16, BFLOAT16, FLOAT32, 2)
INT16_GEMM = GemmTypes(INT16, INT16, INT32, 2)
INT16_BYTE_GEMM = GemmTypes(INT16, INT8, INT32, 2)
BYTE_GEMM = GemmTypes(UINT8, INT8, INT32, 4)
SIGNED_BYTE_GEMM = GemmTypes(INT8, INT8, INT32, 4)


@dataclass(frozen=True)
class GemmOp:
    """A batched GEMM, C = A @ B. Each of batch, M and K may be several axes.

    `a` has the axes batch, M and K. `b` has batch, K and N, and the epilogue's iteration space has batch, M and N.
    """

    a: Tensor
    b: Tensor
    #: The numbers of batch axes, and of M axes.
    batch_rank: int
    row_rank: int
    types: GemmTypes = FLOAT32_GEMM

    def result(self) -> Scalar:
        return Scalar("gemm", self.types.c)


@dataclass(eq=False)
class LoopNest:
    space: Shape
    stores: list[Store]
    #: The axes that "reduce" runs over. A store of a reduced value has stride 0 along them.
    reduced: frozenset[int] = frozenset()
    gemm: GemmOp | None = None
    #: In a back-to-back GEMM, the first one. Its result is `gemm.a`, which exists only a few rows at a time.
    a_producer: LoopNest | None = None
    nodes: list[Node] = field(default_factory=list)
    _ordered: tuple[list[Scalar], list[Scalar]] = field(default=([], []), init=False, repr=False)

    @property
    def is_map(self) -> bool:
        return not self.reduced and self.gemm is None and not self.scatters

    @property
    def scatters(self) -> bool:
        return any(store.offset is not None for store in self.stores)

    def expressions(self) -> list[Scalar]:
        """All expressions in topological order. The list is cached until the stores change."""
        roots = [root for store in self.stores for root in (store.value, store.offset) if root is not None]
        if roots != self._ordered[0]:
            self._ordered = roots, ordered(roots)
        return self._ordered[1]

    def can_trap(self) -> bool:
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
        if self.gemm:
            buffers += [
                self.gemm.b.buffer,
                *(self.a_producer.reads() if self.a_producer else [self.gemm.a.buffer]),
            ]
        return buffers + self.writes() if self.scatters else buffers

    def writes(self) -> list[Buffer]:
        return [store.tensor.buffer for store in self.stores]

    def rewritten(self, view: Callable[[Tensor], Tensor], known: Mapping[Tensor, Scalar]) -> list[Store]:
        """The stores with `view` applied to every tensor, and with `known` values in place of loads."""

        def replacement(old: Scalar) -> Scalar:
            if not isinstance(old.detail, Tensor):
                return old
            tensor = view(old.detail)
            return known[tensor] if tensor in known else Scalar(old.operation, old.dtype, old.operands, tensor)

        roots = [root for store in self.stores for root in (store.value, store.offset) if root is not None]
        new = dict(zip(roots, substitute(roots, replacement), strict=True))
        return [
            Store(view(tensor), new[value], None if offset is None else new[offset], combine, if_changed)
            for tensor, value, offset, combine, if_changed in self.stores
        ]

    def substitute(self, replacement: Callable[[Scalar], Scalar]) -> None:
        """Applies `replacement` to every expression, from the leaves up."""
        roots = [root for store in self.stores for root in (store.value, store.offset) if root is not None]
        new = dict(zip(roots, substitute(roots, replacement), strict=True))
        self.stores = [
            store._replace(value=new[store.value], offset=None if store.offset is None else new[store.offset])
            for store in self.stores
        ]

    def viewed(self, view: Callable[[Tensor], Tensor]) -> LoopNest:
        """A loop like this one, with `view` applied to every tensor but B."""
        assert self.a_producer is None
        stores = self.rewritten(view, {})
        gemm = self.gemm and replace(self.gemm, a=view(self.gemm.a))
        return LoopNest(stores[0].tensor.shape, stores, self.reduced, gemm, nodes=self.nodes)


@dataclass(eq=False)
class RoutineStep:
    """A call of a routine. Nothing fuses with it. An output that it changes in place is among the inputs too."""

    routine: Routine
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor | None]
    #: Sizes that the tensors' shapes do not tell.
    sizes: Shape = ()
    nodes: list[Node] = field(default_factory=list)

    def reads(self) -> list[Buffer]:
        return [tensor.buffer for tensor in self.inputs if tensor]

    def writes(self) -> list[Buffer]:
        return [tensor.buffer for tensor in self.outputs if tensor]


@dataclass(eq=False)
class Fallback:
    """A node that runs on the reference. Values that are not in `inputs` or `outputs` live as Python objects."""

    operator: Operator
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    reason: str
    #: Whether an output may be a container, which would hold on to the inputs after their memory is reused.
    may_keep_inputs: bool
    #: The outputs that are new sequences of maps, as ZipMap's are. They share memory with nothing.
    map_outputs: Sequence[str] = ()

    @property
    def nodes(self) -> Sequence[Node]:
        return [self.operator.node]

    def reads(self) -> list[Buffer]:
        return [tensor.buffer for tensor in self.inputs.values()]

    def writes(self) -> list[Buffer]:
        return [tensor.buffer for tensor in self.outputs.values()]


@dataclass(eq=False)
class ForLoop:
    """Steps that run `iterations` times, with the number of the iteration in `counter`.

    With a `condition`, the loop ends as soon as that is false before an iteration. `iterations` is then the capacity of
    its stacked results, and it is a trap if the condition still holds after so many.
    """

    iterations: Dim
    counter: Tensor
    body: list[Step]
    #: The copies that end each iteration: to the stacked results, and to the loop-carried state. Nothing may fuse with
    #: them.
    latch: list[Step]
    nodes: list[Node] = field(default_factory=list)
    condition: Tensor | None = None

    def reads(self) -> list[Buffer]:
        """The states are among them, since a loop that never runs leaves their first values."""
        states = [buffer for step in self.latch for buffer in step.writes()]
        tested = [self.condition.buffer] if self.condition else []
        return [*tested, *states, *(buffer for step in (*self.body, *self.latch) for buffer in step.reads())]

    def writes(self) -> list[Buffer]:
        return [self.counter.buffer, *(buffer for step in (*self.body, *self.latch) for buffer in step.writes())]


@dataclass(eq=False)
class Branch:
    """One of two lists of steps, as `condition` says. Either writes all of `outputs`."""

    condition: Tensor
    if_true: list[Step]
    if_false: list[Step]
    outputs: Sequence[Tensor]
    nodes: list[Node] = field(default_factory=list)

    @property
    def sides(self) -> tuple[list[Step], list[Step]]:
        return self.if_true, self.if_false

    def reads(self) -> list[Buffer]:
        return [self.condition.buffer, *(buffer for side in self.sides for step in side for buffer in step.reads())]

    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for side in self.sides for step in side for buffer in step.writes()))


Step: TypeAlias = LoopNest | RoutineStep | ForLoop | Branch | Fallback
