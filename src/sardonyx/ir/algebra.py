"""Integer expressions in a canonical form, so that equal sizes are equal objects.

An expression is a polynomial with integer coefficients. Its variables are *atoms*: symbols, and calls
(floor division, min, max, broadcast) that a polynomial cannot express. A constant is a plain `int`.

Expanding (a + 2)*(b + 2)*... doubles the number of terms with each factor. Beyond `_MOST_TERMS`, a product stays
factored instead, with each sum as one atom.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import reduce
from numbers import Integral
from typing import Literal, TypeAlias

Dim: TypeAlias = "int | Expression"
FunctionName: TypeAlias = Literal["floor", "Min", "Max", "broadcast"]


@dataclass(frozen=True, order=True, slots=True)
class Atom:
    """A variable of a polynomial. Two atoms are equal if their texts are."""

    text: str


@dataclass(frozen=True, slots=True)
class Symbol(Atom):
    """A named size or, if it has an `origin`, a data-dependent one. `origin` says which node makes it."""

    origin: str | None = field(default=None, compare=False)
    signed: bool = field(default=False, compare=False)


@dataclass(frozen=True, slots=True)
class Call(Atom):
    """A function of two expressions."""

    function: FunctionName = field(compare=False)
    left: Dim = field(compare=False)
    right: Dim = field(compare=False)


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = Mapping[Monomial, int]

_FUNCTIONS: dict[FunctionName, Callable[[int, int], int]] = {
    "floor": lambda left, right: left // right if right else 0,
    "Min": min,
    "Max": max,
    "broadcast": lambda left, right: right if left == 1 else left,
}
_text = operator.attrgetter("text")
_MOST_TERMS = 64


class Expression:
    """A polynomial that is not constant. `==` compares terms; `dims.equal` compares values."""

    __slots__ = ("_hash", "_products", "factors", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        #: What was multiplied to give this. It lets a factored product be the same in any order of multiplication.
        self.factors: tuple[Dim, ...] = ()
        #: A cache of products, by the other factor: every layer of a model computes the same few strides.
        self._products: dict[Dim, Dim] = {}

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self._hash == other._hash and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expression | Integral):
            return NotImplemented
        total = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            total[monomial] = total.get(monomial, 0) + coefficient
        return from_terms(total)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expression | Integral):
            return NotImplemented
        if other == 1:
            return self
        if (known := self._products.get(other)) is not None:
            return known
        factors = (*_factors(self), *_factors(other))
        if _is_too_large_to_expand(factors):
            product = reduce(_expanded_product, map(_as_one_term, factors))
        else:
            product = _expanded_product(self, other)
        if isinstance(product, Expression) and any(map(_is_sum, factors)):
            product.factors = factors
        self._products[other] = product
        return product

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other if isinstance(other, Expression) else int(other))

    def __rfloordiv__(self, other: int) -> Dim:
        return _floor_divide(int(other), self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        if (atom := self.atom) is not None:
            return atom.text
        ordered = sorted(self.terms.items(), key=lambda term: (not term[0], term[1] < 0, _rank(term[0])))
        text = "".join(
            f" {'-' if coefficient < 0 else '+'} {_term_text(monomial, abs(coefficient))}"
            for monomial, coefficient in ordered
        )
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    @property
    def atom(self) -> Atom | None:
        """The atom, if this expression is exactly one atom."""
        if len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms.items()
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None


def terms_of(dim: Dim) -> Terms:
    if isinstance(dim, Expression):
        return dim.terms
    return {(): int(dim)} if dim else {}


def from_terms(terms: Terms) -> Dim:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expression(kept) if any(kept) else kept.get((), 0)


def from_atom(atom: Atom) -> Expression:
    return Expression({(atom,): 1})


def call(function: FunctionName, left: Dim, right: Dim) -> Dim:
    """`function(left, right)` as an atom, with no attempt to simplify it."""
    if isinstance(left, int) and isinstance(right, int):
        return _FUNCTIONS[function](left, right)
    if function == "floor":
        text = f"({left})" if right == 1 else f"floor({_operand_text(left)}/{_operand_text(right)})"
    else:
        left, right = sorted((left, right), key=str)
        text = f"{function}({left}, {right})"
    return from_atom(Call(text, function, left, right))


def symbols(dim: Dim) -> Iterator[Symbol]:
    """Every symbol that `dim` mentions. One that occurs inside several calls is repeated."""
    for atom in dict.fromkeys(atom for monomial in terms_of(dim) for atom in monomial):
        if isinstance(atom, Call):
            yield from symbols(atom.left)
            yield from symbols(atom.right)
        elif isinstance(atom, Symbol):
            yield atom


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The value of `dim`. Raises `KeyError` for a symbol that `sizes` lacks."""
    if not isinstance(dim, Expression):
        return dim
    total = 0
    for monomial, product in dim.terms.items():
        for atom in monomial:
            if isinstance(atom, Call):
                product *= _FUNCTIONS[atom.function](evaluate(atom.left, sizes), evaluate(atom.right, sizes))
            else:
                product *= sizes[atom.text]
        total += product
    return total


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial q with q * divisor == dividend, if there is one."""
    if divisor == 0:
        return None
    if _is_too_large_to_expand(factors := _factors(dividend)):
        return _factored_quotient(factors, divisor)
    lead, lead_coefficient = _leading_term(divisor)
    quotient: Dim = 0
    while dividend != 0:
        monomial, coefficient = _leading_term(dividend)
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        ratio = Fraction(coefficient, lead_coefficient)
        if ratio.denominator != 1:
            return None
        term = from_terms({tuple(rest): ratio.numerator})
        quotient, dividend = quotient + term, dividend - _expanded_product(term, divisor)
    return quotient


def _factors(dim: Dim) -> tuple[Dim, ...]:
    return dim.factors if isinstance(dim, Expression) and dim.factors else (dim,)


def _is_sum(dim: Dim) -> bool:
    return isinstance(dim, Expression) and len(dim.terms) > 1


def _is_too_large_to_expand(factors: Iterable[Dim]) -> bool:
    lengths = [len(terms_of(factor)) for factor in factors if _is_sum(factor)]
    return len(lengths) > 1 and math.prod(lengths) > _MOST_TERMS


def _as_one_term(dim: Dim) -> Dim:
    """A sum becomes the atom floor(sum/1), which has the same value and is never expanded."""
    return call("floor", dim, 1) if _is_sum(dim) else dim


def _expanded_product(left: Dim, right: Dim) -> Dim:
    product: dict[Monomial, int] = {}
    for first, a in terms_of(left).items():
        for second, b in terms_of(right).items():
            monomial = tuple(sorted(first + second, key=_text)) if second else first
            product[monomial] = product.get(monomial, 0) + a * b
    return from_terms(product)


def _factored_quotient(factors: Iterable[Dim], divisor: Dim) -> Dim | None:
    """`exact_quotient` of a product that was kept factored: each factor of `divisor` must divide one of `factors`."""
    rest = list(factors)
    for part in _factors(divisor):
        quotients = ((index, exact_quotient(factor, part)) for index, factor in enumerate(rest))
        index, quotient = next((pair for pair in quotients if pair[1] is not None), (0, None))
        if quotient is None:
            return None
        rest[index] = quotient
    return reduce(operator.mul, rest)


def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if divisor == 0:
        raise ZeroDivisionError(f"{dividend} is divided by zero")
    if isinstance(divisor, Expression):
        exact = exact_quotient(dividend, divisor)
        return call("floor", dividend, divisor) if exact is None else exact
    if divisor < 0:
        dividend, divisor = -dividend, -divisor
    whole: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, coefficient in terms_of(dividend).items():
        if not monomial or coefficient % divisor == 0:
            whole[monomial], rest[monomial] = divmod(coefficient, divisor)
        else:
            rest[monomial] = coefficient
    common = math.gcd(divisor, *(coefficient for monomial, coefficient in rest.items() if monomial))
    remainder = from_terms({monomial: coefficient // common for monomial, coefficient in rest.items()})
    return from_terms(whole) + _merge_floors(remainder, divisor // common)


def _merge_floors(dividend: Dim, divisor: int) -> Dim:
    """floor((floor(x/a) + y)/b) is floor((x + a*y)/(a*b)), which keeps a chain of strides short."""
    for monomial, coefficient in terms_of(dividend).items():
        match monomial:
            case (Call(function="floor", left=inner, right=int(a)) as atom,) if coefficient == 1:
                return (inner + (dividend - from_atom(atom)) * a) // (a * divisor)
    return call("floor", dividend, divisor)


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    return -len(monomial), [atom.text for atom in monomial]


def _leading_term(dim: Dim) -> tuple[Monomial, int]:
    return min(terms_of(dim).items(), key=lambda term: _rank(term[0]))


def _term_text(monomial: Monomial, coefficient: int) -> str:
    factors = [_operand_text(from_atom(atom)) for atom in monomial]
    return "*".join(factors if coefficient == 1 and factors else [str(coefficient), *factors])


def _operand_text(dim: Dim) -> str:
    text = str(dim)
    bare = text.isidentifier() or text.isdigit() or (isinstance(dim, Expression) and isinstance(dim.atom, Call))
    return text if bare else f"({text})"
