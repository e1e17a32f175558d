"""Questions about symbolic dimensions: is this one larger, are these equal, how do they broadcast?

An answer holds for every run that succeeds. Where it depends on the actual sizes, the answer is None,
or an expression that keeps both cases. A compiler wants a definite answer, so inside `with Example(sizes)`
such questions are settled by the example, and each answer is recorded as a guard that later runs must pass.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple, Self, TypeAlias

from sardonyx.errors import ShapeError
from sardonyx.ir.algebra import (
    Atom,
    Call,
    Dim,
    Expression,
    Symbol,
    call,
    evaluate,
    from_atom,
    symbols,
    terms_of,
)

__all__ = ["Dim", "Expression"]

Shape: TypeAlias = tuple[Dim, ...]

#: No tensor has an axis this long, so a bound beyond it (exporters write 2**63 - 1) is no bound.
UNREACHABLE = 2**62
#: Each residual connection can double the formula of a size. One that would have more characters is taken as unknown.
_LONGEST_BROADCAST = 1000
#: The symbol for the bytes that are set aside for a result whose size depends on data. If a run traps for lack of room,
#: it is repeated with a larger value. No guard depends on it.
CAPACITY = "?capacity"

#: Unknown sizes are identified by name, so they get names that no model uses. Converters do use `unk__7`.
_all_names = map("?{}".format, itertools.count())
_names: ContextVar[Iterator[str]] = ContextVar("names", default=_all_names)
_example: ContextVar[Example | None] = ContextVar("example", default=None)


def symbol(name: str) -> Expression:
    """The size that a model calls `name`."""
    return from_atom(Symbol(name))


def unknown(origin: str, *, signed: bool = False) -> Expression:
    """A fresh symbol for a data-dependent size. `origin` says where it comes from; a `signed` one may be negative."""
    return from_atom(Symbol(next(_names.get()), origin, signed))


def fresh_names(taken: Collection[str]) -> Iterator[str]:
    """The names that ONNX gives to unknown sizes, without those in `taken`."""
    return (name for serial in itertools.count() if (name := f"unk__{serial}") not in taken)


@contextmanager
def numbering(taken: Collection[str]) -> Iterator[None]:
    """Inside the block, unknown sizes are numbered afresh, so that results do not depend on earlier work.

    They avoid the names in `taken`, and must never meet an unknown size that was made outside the block.
    """
    token = _names.set(fresh_names(taken))
    try:
        yield
    finally:
        _names.reset(token)


def is_determined(dim: Dim) -> bool:
    """Whether `dim` follows from named sizes alone."""
    return all(each.origin is None for each in symbols(dim))


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def ceil_divide(dividend: Dim, divisor: Dim) -> Dim:
    """Division that rounds up, for a positive divisor."""
    return (dividend + divisor - 1) // divisor


def at_most(left: Dim, right: Dim) -> bool | None:
    """Whether left <= right, or None if that depends on the run."""
    difference = right - left
    if isinstance(difference, int):
        return difference >= 0
    if is_nonnegative(difference):
        return True
    if is_nonnegative(-difference - 1):
        return False
    return _ask_example(difference, ">=")


def equal(left: Dim, right: Dim) -> bool | None:
    """Whether left == right, or None if that depends on the run."""
    if left == right:
        return True
    difference = left - right
    if isinstance(difference, int) or is_nonnegative(difference - 1) or is_nonnegative(-difference - 1):
        return False
    return _ask_example(difference, "==")


def minimum(left: Dim, right: Dim) -> Dim:
    if any(isinstance(dim, int) and dim >= UNREACHABLE for dim in (left, right)):
        return _unbounded_minimum(left, right)
    if is_nonnegative(left - right):
        return right
    ordered = at_most(left, right)
    return call("Min", left, right) if ordered is None else left if ordered else right


def maximum(left: Dim, right: Dim) -> Dim:
    if any(isinstance(dim, int) and dim <= -UNREACHABLE for dim in (left, right)):
        return -_unbounded_minimum(-left, -right)
    if is_nonnegative(right - left):
        return right
    ordered = at_most(right, left)
    return call("Max", left, right) if ordered is None else left if ordered else right


def agree(left: Dim, right: Dim, what: str = "dimensions") -> Dim:
    """Unify two dimensions that must be equal: the more precise of the two, or an error if they differ."""
    if equal(left, right) is False:
        raise DimensionClash(f"{what} must be equal, but are {left} and {right}", left, right)
    return left if left == right else min(left, right, key=_vagueness)


def broadcast(left: Dim, right: Dim) -> Dim:
    """The size that two dimensions broadcast to."""
    if left == right or right == 1:
        return left
    if left == 1:
        return right
    if equal(left, right):
        return min(left, right, key=_vagueness)
    left_is_one, right_is_one = equal(left, 1), equal(right, 1)
    if left_is_one or right_is_one:
        return right if left_is_one else left
    if left_is_one is False and right_is_one is False:
        if equal(left, right) is False:
            raise DimensionClash(f"dimensions {left} and {right} do not broadcast", left, right)
        return min(left, right, key=_vagueness)
    if left_is_one is False or _absorbs(left, right):
        return left
    if right_is_one is False or _absorbs(right, left):
        return right
    if len(str(left)) + len(str(right)) > _LONGEST_BROADCAST:
        return unknown("a broadcast")
    return call("broadcast", left, right)


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            result[axis] = broadcast(result[axis], dim)
    return tuple(result)


def is_nonnegative(dim: Dim, depth: int = 3) -> bool:
    """Whether dim >= 0 can be proved. An example plays no part in this."""
    if not isinstance(dim, Expression):
        return dim >= 0
    if _lower_bound(dim) >= 0:
        return True
    if depth == 0:
        return False
    for monomial, factor in dim.terms.items():
        if len(monomial) != 1 or not isinstance(atom := monomial[0], Call):
            continue
        rest = dim - from_atom(atom) * factor
        if atom.function == "floor":
            if isinstance(atom.right, int):
                # divisor * floor(x / divisor) lies between x - divisor + 1 and x; and an integer > -1 is >= 0.
                bound = atom.left - (atom.right - 1 if factor > 0 else 0)
                return is_nonnegative(rest * atom.right + bound * factor + atom.right - 1, depth - 1)
            continue
        cases = (is_nonnegative(rest + side * factor, depth - 1) for side in (atom.left, atom.right))
        one_suffices = atom.function == ("Max" if factor > 0 else "Min")
        if any(cases) if one_suffices else all(cases):
            return True
    return False


def is_nonnegative_given(dim: Dim, size: Dim) -> bool:
    """Whether dim >= 0 can be proved from size >= 0: if an axis is 2*n - 1 long, n - 1 is not negative."""
    if is_nonnegative(dim):
        return True
    own = terms_of(dim)
    for monomial, factor in terms_of(size).items():
        if monomial and factor * (share := own.get(monomial, 0)) > 0:
            # Scaled so that this term cancels. An integer > -1 is >= 0.
            return is_nonnegative((dim + 1) * abs(factor) - 1 - size * abs(share))
    return False


class DimensionClash(ShapeError):
    """Dimensions that contradict each other. The error holds them, so that a report can trace their sources."""

    def __init__(self, message: str, *dims: Dim) -> None:
        super().__init__(message)
        self.dims = dims


class Guard(NamedTuple):
    """The claim that `difference <relation> 0` has the truth value `expected`."""

    difference: Dim
    relation: Literal["==", ">="]
    expected: bool

    def holds(self, sizes: Mapping[str, int]) -> bool:
        value = evaluate(self.difference, sizes)
        return (value == 0 if self.relation == "==" else value >= 0) == self.expected


class Example:
    """The sizes of one run. Inside the `with` block they decide comparisons, and each decision adds a guard."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self.guards: dict[Guard, None] = {}

    def __enter__(self) -> Self:
        self._token = _example.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _example.reset(self._token)


def _ask_example(difference: Dim, relation: Literal["==", ">="]) -> bool | None:
    example = _example.get()
    if example is None:
        return None
    try:
        answer = Guard(difference, relation, True).holds(example.sizes)
    except KeyError:
        return None
    example.guards[Guard(difference, relation, answer)] = None
    return answer


def _unbounded_minimum(left: Dim, right: Dim) -> Dim:
    if isinstance(left, int) and isinstance(right, int):
        return min(left, right)
    return right if isinstance(left, int) else left


def _absorbs(whole: Dim, part: Dim) -> bool:
    """Whether `whole` can be 1 only if `part` is, so that their broadcast is `whole`."""
    if isinstance(whole, Expression):
        match whole.atom:
            case Call(function="broadcast", left=left, right=right):
                return part in (left, right) or _absorbs(left, part) or _absorbs(right, part)
    if isinstance(part, Expression):
        match part.atom:
            case Call(function="Min", left=int(limit), right=inner) if inner == whole:
                return limit >= 1
    return False


def _vagueness(dim: Dim) -> tuple[bool, bool, int]:
    return isinstance(dim, Expression), not is_determined(dim), len(str(dim))


def _lower_bound(dim: Dim) -> float:
    total: float = 0
    for monomial, coefficient in terms_of(dim).items():
        bounds = [_atom_lower_bound(atom) for atom in monomial]
        if bounds and (coefficient < 0 or (len(bounds) > 1 and min(bounds) < 0)):
            return -math.inf
        total += coefficient * math.prod(bounds)
    return total


def _atom_lower_bound(atom: Atom) -> float:
    if not isinstance(atom, Call):
        return -math.inf if isinstance(atom, Symbol) and atom.signed else 0
    left, right = _lower_bound(atom.left), _lower_bound(atom.right)
    if atom.function == "floor":
        return 0 if min(left, right) >= 0 else -math.inf
    return max(left, right) if atom.function == "Max" else min(left, right)
