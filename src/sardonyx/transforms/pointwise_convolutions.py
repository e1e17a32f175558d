"""A 1x1 convolution mixes channels and a resampling mixes pixels, so the convolution may take the smaller image.

    Conv(Resize(x))               becomes   Resize(Conv(x))
    Conv(Concat(a, Resize(x)))    becomes   Conv(a) + Resize(Conv(x)), each with its part of the weights
    AveragePool(Conv(x))          becomes   Conv(AveragePool(x))

The heads of segmenters and the necks of detectors are built like this. Only the order of a sum changes, so infinities
and NaN come out as before. A resampling's weights sum to one, so the bias may be added before or after it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sardonyx.ir import algebra, dims
from sardonyx.ir.builder import Value
from sardonyx.ir.dtypes import FLOAT32
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import static
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import Registry
from sardonyx.ops.spatial.resize import Resize
from sardonyx.transforms.patterns.matching import GraphIndex
from sardonyx.transforms.rewriter import Rewriter

_RESIZES = "Resize", "Upsample"
#: With fewer input channels, the multiplications that are saved do not pay for one more pass over the result.
_MIN_CHANNELS = 32
#: What a symbolic size is taken to be, to tell which of two images is the smaller.
_TYPICAL_SIZE = 256


def convolve_at_lower_resolution(graph: Graph, registry: Registry) -> Graph:
    if not any(node.op_type in (*_RESIZES, "AveragePool") for node in graph.nodes):
        return graph
    return _Commuter(graph, registry).run()


class _Commuter(Rewriter):
    uses_input_shapes = True

    def __init__(self, graph: Graph, registry: Registry) -> None:
        super().__init__(graph, registry)
        self._index = GraphIndex(graph, registry)

    def rewrite(self, operator: Operator, *inputs: Any) -> Sequence[Value] | None:
        node = operator.node
        if self._is_pointwise(node) and inputs[0].rank > 2:
            return self._before_resizing(*inputs)
        if node.op_type == "AveragePool" and not (node.domain or _is_padded(node) or _counts_overhang(node)):
            conv, (x, y) = self._made_by(inputs[0], "Conv"), (inputs[0], self.value(node.outputs[0]))
            if conv and self._is_pointwise(conv) and self._index.uses[x.name] == 1 and _is_smaller(y, x):
                return [self._again(conv, self._again(node, self.value(conv.inputs[0])))]
        return None

    def _before_resizing(self, x: Value, weights: Value, bias: Value | None = None) -> Sequence[Value] | None:
        concat = self._made_by(x, "Concat")
        parts = [*map(self.value, concat.inputs)] if concat and concat.attributes.get("axis") == 1 else [x]
        resizes = [self._enlargement(part) for part in parts]
        if not any(resizes) or sum(static(part.dims[1]) for part in parts) != weights.dims[1]:
            return None
        terms: list[Value] = []
        first = 0
        for resize, pairs in itertools.groupby(zip(resizes, parts, strict=True), key=lambda pair: pair[0]):
            # Neighbours that stay as they are remain joined, and so do two uses of one resampling.
            sources = [self.value(resize.inputs[0]) if resize else part for _, part in pairs]
            source = self.Concat(*sources, axis=1)
            end = first + static(source.dims[1])
            term = self.Conv(source, self.Slice(weights, [first], [end], [1]), None if terms else bias)
            terms.append(self._resized_like(resize, term) if resize else term)
            first = end
        return [sum(terms[1:], terms[0])]

    def _is_pointwise(self, node: Node) -> bool:
        if node.op_type != "Conv" or node.domain or not self.fixed.issuperset(filter(None, node.inputs[1:])):
            return False
        weights, attributes = self.value(node.inputs[1]), node.attributes
        sizes = *weights.dims[2:], *attributes.get("strides", ()), attributes.get("group", 1)
        return weights.dtype == FLOAT32 and set(sizes) == {1} and not _is_padded(node)

    def _enlargement(self, y: Value) -> Node | None:
        """The node that makes `y` from a smaller image, if it treats all channels alike."""
        if (node := self._made_by(y, *_RESIZES)) is None:
            return None
        resize, x = self.registry.bind(node), self.value(node.inputs[0])
        if isinstance(resize, Resize) and (resize.crops or resize.axes or resize.keep_aspect_ratio_policy != "stretch"):
            return None
        # Scales must be constant. One a little above 1 would keep the number of channels, and yet mix them.
        scales = dict(enumerate(node.inputs)).get(1 if node.version < 11 else 2)
        factors = self.value(scales).tensor.array() if scales else node.attributes.get("scales", ())
        keeps_channels = x.dims[1] == y.dims[1] and all(each == 1 for each in factors[1:2])
        return node if keeps_channels and static(x.dims[1]) >= _MIN_CHANNELS and _is_smaller(x, y) else None

    def _resized_like(self, resize: Node, x: Value) -> Value:
        """`resize` of an image with another number of channels."""
        if len(resize.inputs) == 4 and resize.inputs[3] and (sizes := self.value(resize.inputs[3])).tensor.size:
            sizes = self.Where(np.arange(x.rank) == 1, static(x.dims[1]), sizes)
            resize = replace(resize, inputs=(*resize.inputs[:3], sizes.name))
        return self._again(resize, x)

    def _again(self, node: Node, x: Value) -> Value:
        """A copy of `node`, with `x` as its first input."""
        self.add(replace(node, inputs=(x.name, *node.inputs[1:]), outputs=(name := self.fresh_name(node.op_type),)))
        return self.value(name)

    def _made_by(self, value: Value, *op_types: str) -> Node | None:
        node = self._index.producers.get(value.name)
        return node if node and node.op_type in op_types and self._index.is_standard(node) else None


def _is_padded(node: Node) -> bool:
    return any(node.attributes.get("pads", ())) or node.attributes.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID")


def _counts_overhang(pool: Node) -> bool:
    """A dilated pooling may count what `ceil_mode` adds as zeros. Its weights then sum to less than one."""
    is_dilated = any(each != 1 for each in pool.attributes.get("dilations", ()))
    return is_dilated and all(pool.attributes.get(name) for name in ("ceil_mode", "count_include_pad"))


def _is_smaller(small: Value, large: Value) -> bool:
    """Whether `small` has at most half as many pixels."""
    margin = dims.product(large.dims[2:]) - 2 * dims.product(small.dims[2:])
    return algebra.evaluate(margin, {symbol.text: _TYPICAL_SIZE for symbol in algebra.symbols(margin)}) >= 0
