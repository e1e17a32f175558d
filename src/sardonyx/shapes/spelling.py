"""Dimensions as the text of a `dim_param`, in both directions.

The text is arithmetic that SymPy reads: integers, names, `+ - *`, `floor(a/b)`, `Min(a, b)` and `Max(a, b)`.
"""

from __future__ import annotations

import ast
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce

from sardonyx.ir import algebra, dims
from sardonyx.ir.algebra import Atom, Call, Symbol
from sardonyx.ir.dims import Dim, Expression

_ARITHMETIC: dict[type[ast.operator], Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_EXTREMES = {"min": dims.minimum, "max": dims.maximum}
#: Products of sums grow fast when they are multiplied out, and no exporter writes one this long.
_LONGEST = 120


def parse(text: str, sizes: Mapping[str, Dim]) -> Dim | None:
    """The dimension that `text` spells in terms of the named `sizes`, or None if it is no such expression."""

    def read(tree: ast.expr) -> Dim:
        match tree:
            case ast.Constant(int(number)):
                return int(number)
            case ast.Name(name):
                return sizes[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, sign, right):
                return _ARITHMETIC[type(sign)](read(left), read(right))
            case ast.Call(ast.Name("floor"), [ast.BinOp(left, ast.Div(), right)], []):
                return read(left) // read(right)
            case ast.Call(ast.Name(name), [_, *_] as operands, []):
                return reduce(_EXTREMES[name.lower()], map(read, operands))
        raise ValueError(text)

    try:
        return read(ast.parse(text.strip(), mode="eval").body) if len(text) <= _LONGEST else None
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None


def identifier(text: str) -> str:
    word = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
    return word if word.isidentifier() else f"size_{word}"


class Speller:
    """Writes the dimensions of one model as text. A data-dependent size is named after the node that makes it."""

    def __init__(self, taken: set[str]) -> None:
        #: Where each such size comes from, by its name.
        self.origins: dict[str, str] = {}
        self._taken = taken
        self._counts: Counter[str] = Counter()
        self._atoms: dict[Atom, Dim] = {}
        self._texts: dict[Dim, str] = {}

    def __call__(self, dim: Dim) -> str:
        if dim not in self._texts:
            self._texts[dim] = str(self.public(dim))
        return self._texts[dim]

    def public(self, dim: Dim) -> Dim:
        """`dim` rewritten with the symbol names and the functions that users see."""
        terms = algebra.terms_of(dim).items()
        return sum(dims.product(map(self._public_atom, monomial)) * factor for monomial, factor in terms)

    def _public_atom(self, atom: Atom) -> Dim:
        if atom not in self._atoms:
            self._atoms[atom] = self._rewritten(atom)
        return self._atoms[atom]

    def _rewritten(self, atom: Atom) -> Dim:
        match atom:
            case Symbol(origin=str(origin)):
                return dims.symbol(self._name_for(origin))
            case Call(function="broadcast"):
                # Sizes that broadcast give the largest, unless one of them is 0.
                sizes = [self.public(each) for each in dict.fromkeys(_broadcast_operands(algebra.from_atom(atom)))]
                largest = reduce(partial(algebra.call, "Max"), sizes)
                return largest * algebra.call("Min", 1, reduce(partial(algebra.call, "Min"), sizes))
            case Call(function=function, left=left, right=right):
                return algebra.call(function, self.public(left), self.public(right))
        return algebra.from_atom(atom)

    def _name_for(self, origin: str) -> str:
        quoted = re.search(r"""['"](.*)['"]""", origin)
        stem = identifier(quoted[1] if quoted else origin)
        while (name := f"{stem}__{self._counts[stem]}") in self._taken or name in self.origins:
            self._counts[stem] += 1
        self.origins[name] = origin
        return name


def _broadcast_operands(dim: Dim) -> Iterator[Dim]:
    if isinstance(dim, Expression) and isinstance(atom := dim.atom, Call) and atom.function == "broadcast":
        yield from _broadcast_operands(atom.left)
        yield from _broadcast_operands(atom.right)
    else:
        yield dim
