"""The building blocks of lowering: each adds the loops for one small job, and returns the tensor they fill."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from sardonyx import scalar
from sardonyx.compiler.loop_ir.steps import GemmOp, LoopNest, Step, Store, fusable_multiply, load, reduce
from sardonyx.compiler.loop_ir.tensors import Tensor, merged_axes, nominal
from sardonyx.compiler.lowering.narrow_gemms import with_narrow_weights
from sardonyx.compiler.lowering.reshaping import Finer, finer_view
from sardonyx.compiler.options import Capabilities, Tuning
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from sardonyx.ir.scalar import Scalar, substitute
from sardonyx.ir.types import TensorType, Unknown

#: Sums longer than this are kept in float64, since the error of float32 grows with the length.
_LONG_SUM = 1 << 17


def require(fact: bool | None, what: str) -> None:
    """Kernels trust their strides, so what keeps them within their buffers is proved or guarded here."""
    if not fact:
        raise Unknown(what)


def summing_type(dtype: DType, terms: Dim) -> DType:
    return FLOAT64 if dtype == FLOAT32 and not dims.at_most(terms, _LONG_SUM) else dtype


def broadcast(tensor: Tensor, shape: Sequence[Dim]) -> Tensor:
    if tensor.shape == shape:
        return tensor
    extra = len(shape) - len(tensor.shape)
    require(all(size == 1 for size in tensor.shape[: max(-extra, 0)]), "the rank of an operand")
    axes = [(1, 0)] * extra + tensor.axes[max(-extra, 0) :]
    return tensor.with_axes(stretched(axis, size) for axis, size in zip(axes, shape, strict=True))


def stretched(axis: tuple[Dim, Dim], size: Dim) -> tuple[Dim, Dim]:
    """An axis as one of `size`: itself, or its one element repeated."""
    if axis[0] != 1 and dims.equal(axis[0], size):
        return size, axis[1]
    require(dims.equal(axis[0], 1), "whether an axis broadcasts")
    return size, 0


def layout_like(tensors: Sequence[Tensor], rank: int) -> Sequence[int]:
    """The memory order for a result of `tensors`: that of the largest, so that no loop needs to transpose."""
    if not tensors:
        return range(rank)
    return max(tensors, key=lambda each: (rank - each.strides.count(0), each.buffer.constant is None)).memory_order()


class Emitter:
    def __init__(
        self, capabilities: Capabilities, tuning: Tuning, *, may_round_to_bfloat16: bool, is_repeated: bool = False
    ) -> None:
        self.capabilities, self.tuning, self._is_repeated = capabilities, tuning, is_repeated
        #: Whether a GEMM with bfloat16 weights may round its activations to that type too.
        self.may_round_to_bfloat16 = may_round_to_bfloat16
        self.steps: list[Step] = []
        #: Whether the result of the node that is being lowered will leave the graph, and so must end up in C order.
        self.is_delivering = False
        #: For reshaped copies, the same elements as a view of their source.
        self.finer: dict[Tensor, Finer] = {}
        self._copies: dict[Hashable, Tensor] = {}

    def discard(self) -> None:
        """Drops the loops of a lowering that failed, and whatever may refer to their results."""
        self.steps.clear()
        self.finer.clear()
        self._copies.clear()

    def for_loop_body(self) -> Emitter:
        return Emitter(self.capabilities, self.tuning, may_round_to_bfloat16=False, is_repeated=True)

    def shape_tensor(self, known: TensorType) -> Tensor:
        """A tensor whose elements follow from the input shapes."""
        tensor = Tensor.fresh(INT64, known.dims)
        tensor.buffer.symbolic = known.elements()
        return tensor if known.dtype == INT64 else self.mapped(tensor, lambda each: each.astype(known.element))

    def write(self, into: Tensor, value: Scalar) -> Tensor:
        self.steps.append(LoopNest(into.shape, [Store(into, value)]))
        return into

    def arranged(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """`tensor`, or a copy of it, with its elements side by side in `order`."""
        order = range(len(tensor.shape)) if order is None else order
        if merged_axes(tensor.permuted(order).axes) in ([], [(tensor.size, 1)]):
            return tensor
        if tensor.is_constant:
            source = tensor.permuted(order)
            copy = Tensor.derived("copy", np.asarray, [source], tensor.dtype, source.shape)
            return copy.permuted(np.argsort(order).tolist())
        return self.write(Tensor.fresh(tensor.dtype, tensor.shape, order), load(tensor))

    def shared_copy(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        """As `arranged`, but all who ask for the same get one copy."""
        return self.shared((tensor, tuple(order)), lambda: self.arranged(tensor, order))

    def shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """`make()`, unless an earlier node has made the tensor that `key` describes."""
        if key not in self._copies:
            self._copies[key] = make()
        return self._copies[key]

    def mapped(self, tensor: Tensor, function: Callable[[Scalar], Scalar]) -> Tensor:
        """`function` of each element, in the same layout. What `tensor` repeats is computed once."""
        distinct = tensor.distinct()
        value = function(load(distinct))
        result = self.write(Tensor.fresh(value.dtype, distinct.shape, distinct.memory_order()), value)
        return result._replace(shape=tensor.shape)

    def reshaped(self, tensor: Tensor, shape: Shape) -> Tensor:
        source = self.finer[tensor].view if tensor in self.finer else tensor
        if (view := source.reshaped(shape) or tensor.reshaped(shape)) is not None:
            return view
        require(dims.equal(tensor.size, dims.product(shape)), "the size of a reshaped tensor")
        if source.is_constant or (finer := finer_view(source, shape)) is None:
            return self.arranged(tensor).with_axes(Tensor.fresh(tensor.dtype, shape).axes)
        result = Tensor.fresh(tensor.dtype, shape, finer.order(len(shape)))
        into = self.write(finer.split(result), load(finer.view))
        if into.strides[finer.innermost] != 1:
            self.finer[result] = finer
        return result

    def padded(self, tensor: Tensor, before: Shape, shape: Shape, fill: float | Tensor, order: Sequence[int]) -> Tensor:
        """`tensor` starting at `before` in a tensor of `shape` that is otherwise `fill`; what overhangs is cut."""
        ranges = []
        for axis, (start, size) in enumerate(zip(before, shape, strict=True)):
            first, end = dims.maximum(start, 0), dims.minimum(start + tensor.shape[axis], size)
            require(dims.at_most(first + 1, end), "padding that keeps nothing")
            tensor = tensor.sliced(axis, first - start, end - first)
            ranges.append((first, end))
        if tensor.shape == shape:
            return tensor
        result = inside = Tensor.fresh(tensor.dtype, shape, order)
        for axis in order:
            first, end = ranges[axis]
            for start, length in ((0, first), (end, shape[axis] - end)):
                if length != 0:
                    border = inside.sliced(axis, start, length)
                    self.write(
                        border,
                        load(broadcast(fill, border.shape))
                        if isinstance(fill, Tensor)
                        else scalar.constant(fill, tensor.dtype),
                    )
            inside = inside.sliced(axis, first, end - first)
        self.write(inside, load(tensor))
        return result

    def write_reduced(self, into: Tensor, space: Shape, value: Scalar) -> None:
        """`into` has the leading axes of `space`, and `value` is reduced over the others."""
        rank = len(into.shape)
        target = into.with_axes([*into.axes, *((size, 0) for size in space[rank:])])
        reduced = frozenset(axis for axis in range(rank, len(space)) if space[axis] != 1)
        if not reduced:
            (value,) = substitute([value], lambda each: each.operands[0] if each.operation == "reduce" else each)
        self.steps.append(LoopNest(space, [Store(target, value)], reduced))

    def write_gemm(self, into: Tensor, gemm: GemmOp, bias: Tensor | None = None) -> None:
        """`into` and `bias` have the GEMM's batch axes, M axes and N."""
        a, b, batch_rank = gemm.a, gemm.b, gemm.batch_rank
        # Attention for one new token reads its keys and values once, so packing them would not pay.
        is_one_row = dims.product(into.shape[batch_rank:-1]) == 1
        is_read_once = is_one_row and b.buffer.constant is None and (batch_rank > 0 or not self._is_repeated)
        if a.dtype == FLOAT32 and nominal(into.shape[-1]) >= self.tuning.min_gemm_columns and not is_read_once:
            gemm = with_narrow_weights(self, gemm)
            value = gemm.result() if bias is None else gemm.result() + load(bias)
            self.steps.append(LoopNest(into.shape, [Store(into, value)], gemm=gemm))
        else:
            self._write_untiled(into, gemm, bias)

    def _write_untiled(self, into: Tensor, gemm: GemmOp, bias: Tensor | None) -> None:
        a, b, batch_rank = gemm.a, gemm.b, gemm.batch_rank
        outer = batch_rank + gemm.row_rank
        space = (*into.shape, *a.shape[outer:])
        if a.dtype == FLOAT64 and min(map(nominal, (into.shape[-1], dims.product(into.shape[batch_rank:-1])))) >= 32:
            is_small = dims.at_most(dims.product(space) + 1, self.tuning.float64_blas_work)
            require(is_small, "its size in float64, where NumPy is faster")
        *k_axes, columns = b.axes[batch_rank:]
        a = a.with_axes([*a.axes[:outer], (into.shape[-1], 0), *a.axes[outer:]])
        rows = [(size, 0) for size in into.shape[batch_rank:outer]]
        b = b.with_axes([*b.axes[:batch_rank], *rows, columns, *k_axes])
        working = summing_type(into.dtype, dims.product(size for size, _ in k_axes))
        # With K = 1 the product is the result itself. It must be rounded, so that all its readers see the same number.
        multiply = operator.mul if all(size == 1 for size, _ in k_axes) else fusable_multiply
        terms = multiply(load(a).astype(working), load(b).astype(working))
        rank, moving = len(into.shape), [axis for axis in range(len(into.shape), len(space)) if space[axis] != 1]
        has_large_k = len(moving) > 1 and nominal(dims.product(space[rank:])) > self.tuning.deep_sum
        if has_large_k and dims.at_most(dims.product(space[: moving[0] + 1]), 4 * a.buffer.size):
            # As for the gradient of a depthwise kernel: all taps take a row of the image before any goes on.
            space = space[: moving[0] + 1]
            parts = Tensor.fresh(working, space, a.with_axes(a.axes[: len(space)]).memory_order())
            self.write_reduced(parts, a.shape, reduce("add", terms))
            terms = load(parts)
        value = reduce("add", terms).astype(into.dtype)
        if bias is not None:
            value += load(bias.with_axes([*bias.axes, *((size, 0) for size in space[rank:])]))
        self.write_reduced(into, space, value)
