"""The five nodes that skl2onnx writes for a CountVectorizer or a TfidfVectorizer become one, which runs in Python."""

from __future__ import annotations

from sardonyx.ir.graph import Graph, Node
from sardonyx.ops.registry import Registry
from sardonyx.ops.text.patterns import Tokenizer
from sardonyx.ops.text.vectorizer import text_vectorizer
from sardonyx.transforms.patterns.matching import Edits, Match, Op, replace_matches

#: Patterns take only standard operators, so the Tokenizer and what comes before it are looked up by hand.
_COUNTING = Op("TfIdfVectorizer", Op("Flatten", "tokens", name="flatten"))


def merge_text_vectorizers(graph: Graph, registry: Registry) -> Graph:
    return replace_matches(graph, registry, _COUNTING, _merged)


def _merged(match: Match) -> Edits | None:
    index, counter = match.index, match.root

    def producer(node: Node, op_type: str) -> Node | None:
        found = index.producers.get(node.inputs[0])
        return found if found and found.op_type == op_type and index.is_standard(found) else None

    tokenizer = index.producers.get(match.values["tokens"])
    if not (tokenizer and index.registry.find(tokenizer) is Tokenizer):
        return None
    if not ((normalizer := producer(tokenizer, "StringNormalizer")) and (reshape := producer(normalizer, "Reshape"))):
        return None
    shape = index.small_constant(reshape.inputs[-1])
    words = counter.attributes.get("pool_strings")
    is_plain = (
        shape is not None
        and shape.tolist() == [-1]
        and not normalizer.attributes.get("stopwords")
        and not tokenizer.attributes.get("mark")
        and match.nodes["flatten"].attributes.get("axis", 1) == 1
        and words
        and tokenizer.attributes.get("pad_value", "") not in words
    )
    return {counter: [text_vectorizer(reshape.inputs[0], normalizer, tokenizer, counter)]} if is_plain else None
