"""Einsum: its equation, and its reduction to contractions of two operands."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Dim, Shape
from sardonyx.ir.dtypes import Array
from sardonyx.ir.primitives import Contraction
from sardonyx.ir.types import TensorType, Unknown
from sardonyx.ops.building import positions
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register

#: One letter for each axis of a tensor.
Term: TypeAlias = str

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
#: The length assumed for a symbolic axis when the order of contractions is chosen.
_TYPICAL_LENGTH = 64


class Equation(NamedTuple):
    inputs: tuple[Term, ...]
    output: Term

    @staticmethod
    def parse(text: str) -> Equation:
        """The terms as written, ellipses included, with the output made explicit."""
        left, arrow, output = text.replace(" ", "").partition("->")
        inputs = tuple(left.split(","))
        for term in (*inputs, output):
            if not _TERM.fullmatch(term):
                raise ModelError(f"{term!r} in equation {text!r} is not letters with at most one ellipsis")
        counts = Counter(filter(str.isalpha, left))
        if not arrow:
            output = "..." * ("..." in left) + "".join(sorted(label for label in counts if counts[label] == 1))
        for label in filter(str.isalpha, output):
            if label not in counts or output.count(label) > 1:
                raise ModelError(f"the output of equation {text!r} repeats {label!r}, or no input has it")
        return Equation(inputs, output)

    def for_ranks(self, ranks: Sequence[int]) -> Equation:
        """The same equation, with letters in place of the ellipses."""
        hidden = set()
        for term, rank in zip(self.inputs, ranks, strict=True):
            spare = rank - len(term.replace("...", ""))
            if spare < 0 or (spare and "..." not in term):
                raise ShapeError(f"the term {term!r} does not fit rank {rank}")
            if "..." in term:
                hidden.add(spare)
        if len(hidden) > 1:
            raise ShapeError(f"the ellipses must stand for one number of axes, but stand for {sorted(hidden)}")
        count, free = max(hidden, default=0), sorted(set(string.ascii_letters).difference(*self.inputs))
        if count > len(free):
            raise ShapeError(f"the equation has more than {len(string.ascii_letters)} different axes")
        *inputs, output = (term.replace("...", "".join(free[:count])) for term in (*self.inputs, self.output))
        return Equation(tuple(inputs), output)

    def lengths(self, shapes: Sequence[Shape]) -> dict[str, Dim]:
        """The length of each label. Operands broadcast against each other, but a diagonal must be square."""
        lengths: dict[str, Dim] = {}
        for term, shape in zip(self.inputs, shapes, strict=True):
            own: dict[str, Dim] = {}
            for label, dim in zip(term, shape, strict=True):
                own[label] = dims.agree(own.get(label, dim), dim, f"the axes labelled {label!r}")
            lengths.update({label: dims.broadcast(lengths.get(label, 1), dim) for label, dim in own.items()})
        return lengths

    @property
    def is_contraction(self) -> bool:
        """Whether this is a product of two operands with no diagonal, and no sum over one operand alone."""
        counts = Counter("".join((*self.inputs, self.output)))
        is_plain = all(len(set(term)) == len(term) for term in self.inputs)
        return len(self.inputs) == 2 and is_plain and 1 not in counts.values()

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"


@register
class Einsum(Operator):
    broadcasts = True
    equation: str

    def validate(self) -> None:
        self.written = Equation.parse(self.equation)
        if len(self.written.inputs) != len(self.node.inputs):
            raise ModelError(
                f"equation {self.equation!r} has {len(self.written.inputs)} terms for {len(self.node.inputs)} inputs"
            )

    def reference(self, *operands: Array) -> Array:
        equation = self.written.for_ranks([each.ndim for each in operands])
        equation.lengths([each.shape for each in operands])
        result = np.einsum(str(equation), *map(dtypes.widen, operands), optimize=len(operands) > 1)
        return np.asarray(result).astype(operands[0].dtype, copy=False)

    def infer(self, *operands: TensorType) -> TensorType:
        shapes = [
            self.unknown_shape(len(term)) if each.shape is None and "..." not in term else each.dims
            for term, each in zip(self.written.inputs, operands, strict=True)
        ]
        equation = self.written.for_ranks([len(shape) for shape in shapes])
        lengths = equation.lengths(shapes)
        dtype = next((each.dtype for each in operands if each.dtype is not None), None)
        return TensorType(dtype, tuple(lengths[label] for label in equation.output))

    def lower(self, *operands: TensorType) -> Contraction | None:
        equation = self.written.for_ranks([each.rank for each in operands])
        if not equation.is_contraction:
            return None
        return Contraction(tuple(equation.inputs[0]), tuple(equation.inputs[1]), tuple(equation.output))

    def decompose(self, b: Builder, *operands: Value) -> Value:
        equation, dtype = self.written.for_ranks([each.rank for each in operands]), operands[0].dtype
        if equation.is_contraction or (dtypes.is_integer(dtype) and dtype.itemsize < 4):
            raise Unknown("a contraction has no simpler form, and ReduceSum takes no narrow integers")
        lengths = equation.lengths([each.dims for each in operands])
        pending = []
        for index, (term, operand) in enumerate(zip(equation.inputs, operands, strict=True)):
            others = "".join((*equation.inputs[:index], *equation.inputs[index + 1 :], equation.output))
            pending.append(_sum_alone(b, term, b.cast(operand, dtypes.working(dtype)), others))
        while len(pending) > 1:
            first, second, term = _cheapest_pair([term for term, _ in pending], equation.output, lengths)
            (right_term, right), (left_term, left) = pending.pop(second), pending.pop(first)
            pending.append((term, b.Einsum(left, right, equation=f"{left_term},{right_term}->{term}")))
        ((term, result),) = pending
        if term != equation.output:
            result = b.Transpose(result, perm=[term.index(label) for label in equation.output])
        return b.cast(result, dtype)

    def gradient(self, b: Builder, back: Backward, *operands: Value) -> tuple[Value, ...]:
        equation = self.written.for_ranks([each.rank for each in operands])
        grads = []
        for index, (term, operand) in enumerate(zip(equation.inputs, operands, strict=True)):
            # The gradient is the same equation with this operand and the output swapped.
            terms = (*equation.inputs[:index], equation.output, *equation.inputs[index + 1 :])
            shared = "".join(label for label in dict.fromkeys(term) if label in "".join(terms))
            factors = (*operands[:index], back.grad, *operands[index + 1 :])
            grad = back.grad if terms == (shared,) else b.Einsum(*factors, equation=str(Equation(terms, shared)))
            if lacking := [axis for axis, label in enumerate(term) if label not in shared or term.index(label) < axis]:
                grad = b.Unsqueeze(grad, lacking)
            grad = _on_diagonals(b, term, operand, grad)
            grads.append(grad if grad.tensor.shape == operand.dims else b.Expand(grad, b.shape(operand)))
        return tuple(grads)

    def operations(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim | None:
        equation = self.written.for_ranks([each.rank for each in inputs])
        if not equation.is_contraction:
            return None
        return 2 * dims.product(equation.lengths([each.dims for each in inputs]).values())


def _on_diagonals(b: Builder, term: Term, operand: Value, x: Value) -> Value:
    """`x`, with zeros wherever two axes of `operand` that share a label are at different indices."""
    for axis, label in enumerate(term):
        if (first := term.index(label)) < axis:
            x = b.Where(b.Equal(positions(b, operand, first), positions(b, operand, axis)), x, b.like(0, x))
    return x


def _sum_alone(b: Builder, term: Term, operand: Value, needed: str) -> tuple[Term, Value]:
    """An operand with its diagonals taken, and summed over the labels that are not `needed` elsewhere."""
    summed = [axis for axis, label in enumerate(term) if label not in needed or term.index(label) < axis]
    if not summed:
        return term, operand
    kept = "".join(label for axis, label in enumerate(term) if axis not in summed)
    return kept, b.ReduceSum(_on_diagonals(b, term, operand, operand), summed, keepdims=0)


def _cheapest_pair(terms: Sequence[Term], output: Term, lengths: dict[str, Dim]) -> tuple[int, int, Term]:
    """The two operands whose product is the smallest, and its term."""
    if len(terms) == 2:
        return 0, 1, output
    choices = []
    for first, second in itertools.combinations(range(len(terms)), 2):
        needed = output + "".join(term for index, term in enumerate(terms) if index not in (first, second))
        kept = "".join(label for label in dict.fromkeys(terms[first] + terms[second]) if label in needed)
        size = math.prod(dim if isinstance(dim := lengths[label], int) else _TYPICAL_LENGTH for label in kept)
        choices.append((size, first, second, kept))
    return min(choices)[1:]
