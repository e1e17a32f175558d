"""From texts to n-gram counts in one step, as an operator that only a rewrite uses."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.dtypes import FLOAT32, STRING, Array
from sardonyx.ir.graph import Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.types import TensorType
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register
from sardonyx.ops.statistics.graphs import DOMAIN
from sardonyx.ops.text.ngrams import TfIdfVectorizer
from sardonyx.ops.text.patterns import Tokenizer
from sardonyx.ops.text.strings import StringNormalizer

_Part = TypeVar("_Part", bound=Operator)


def text_vectorizer(source: str, normalizer: Node, tokenizer: Node, counter: Node) -> Node:
    """The node that takes the place of `counter`. It has the three nodes' attributes, prefixed by their operators."""
    attributes = {
        f"{node.op_type}.{name}": value
        for node in (normalizer, tokenizer, counter)
        for name, value in node.attributes.items()
    }
    return replace(counter, op_type="TextVectorizer", inputs=(source,), attributes=attributes, domain=DOMAIN, version=1)


@register
class TextVectorizer(Operator):
    """A row for each text of a tensor: a StringNormalizer's change of case, a Tokenizer's tokens, and their n-grams.

    The tokens never become a tensor, so they are not padded. As from StringNormalizer, no texts give one empty text.
    """

    domain = DOMAIN
    input_names = ("X",)
    output_names = ("Y",)
    grows = True

    def validate(self) -> None:
        self.change_case = self._part(StringNormalizer).change_case
        self.tokenizer, self.counter = self._part(Tokenizer), self._part(TfIdfVectorizer)
        if not self.counter.pool_strings:
            raise ModelError("its pool must hold strings")

    def _part(self, definition: type[_Part]) -> _Part:
        op_type, domain = definition.op_type, definition.domain
        pairs = ((*name.partition("."), value) for name, value in self.attributes.items())
        own = {name: value for owner, _, name, value in pairs if owner == op_type}
        return definition(
            replace(self.node, op_type=op_type, attributes=own, domain=domain, version=NEWEST.get(domain, 1))
        )

    def reference(self, x: Array) -> Array:
        return self.counter.count([*map(self.tokenizer.tokens, map(self.change_case, x.ravel().tolist() or [""]))])

    def infer(self, x: TensorType) -> TensorType:
        if x.element != STRING:
            raise ShapeError("the input must hold strings")
        return TensorType(FLOAT32, (dims.maximum(x.size, 1), self.counter.width))
