"""Inference that keeps the types of every subgraph, and traces a contradiction back to its sources."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sardonyx.errors import ShapeError
from sardonyx.ir import algebra, dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import TensorType, ValueType
from sardonyx.ops.registry import Registry
from sardonyx.transforms.inference import Inference, Types

#: An expression can double in length at every node, so beyond these limits it is replaced by a fresh symbol.
_LONGEST = 600
_MOST_BROADCASTS = 6


class Survey(Inference):
    def __init__(self, registry: Registry, *, trusts_bodies: bool = False) -> None:
        super().__init__(registry, trusts_bodies=trusts_bodies)
        #: The types in each graph. A loop's body is inferred repeatedly, to a fixed point, and the last pass is kept.
        self.found: dict[Graph, dict[str, ValueType]] = {}
        self._open: list[Graph] = []
        self._explained: ShapeError | None = None
        self._kept: dict[Dim, Dim] = {}

    def graph(
        self, graph: Graph, inputs: Sequence[ValueType] | None = None, outer: Types | None = None
    ) -> dict[str, ValueType]:
        self.found.pop(graph, None)
        self._open.append(graph)
        try:
            self.found[graph] = super().graph(graph, inputs, outer)
        finally:
            self._open.pop()
        return self.found[graph]

    def walked(self, graph: Graph) -> Iterator[Graph]:
        """`graph` and those inside it, apart from any that are unreachable or always fail."""
        if graph in self.found:
            yield graph
            for node in graph.nodes:
                for subgraph in node.subgraphs:
                    yield from self.walked(subgraph)

    def step(self, graph: Graph, node: Node, scope: Types) -> dict[str, ValueType]:
        try:
            return self.node(node, scope)
        except ShapeError as error:
            if error is not self._explained:  # The same error passes through the enclosing nodes too.
                self._explained = error
                error.args = ("; ".join([str(error), *self._sources(error, node, scope)]),)
            raise

    def node(self, node: Node, scope: Types) -> dict[str, ValueType]:
        try:
            found = super().node(node, scope)
        except OverflowError as error:
            raise ShapeError(f"{node}: a size overflows int64 ({error})") from error
        return {name: self._shortened(each, node) for name, each in found.items()}

    def _shortened(self, found: ValueType, node: Node) -> ValueType:
        if not isinstance(found, TensorType) or found.shape is None:
            return found
        if any(isinstance(dim, int) and abs(dim) >= 2**63 for dim in found.shape):
            raise ShapeError(f"{node}: a size of its output, {found}, overflows int64")
        if found.is_symbolic and any(map(_is_unwieldy, found.elements())):
            return found.plain()
        for dim in found.shape:
            if dim not in self._kept:
                self._kept[dim] = dims.unknown(str(node)) if _is_unwieldy(dim) else dim
        shape = tuple(self._kept[dim] for dim in found.shape)
        return found if shape == found.shape else found.with_shape(shape)

    def _sources(self, error: ShapeError, node: Node, scope: Types) -> Iterator[str]:
        producers = {name: each for graph in self._open for each in graph.nodes for name in each.outputs}
        weights = {name for graph in self._open for name in graph.initializers}

        def describe(name: str) -> str:
            if name in producers:
                return f"{producers[name]}, which gives {scope.get(name)}"
            return f"{'initializer' if name in weights else 'input'} {name!r}: {scope.get(name)}"

        operands = list(dict.fromkeys(filter(None, node.inputs)))
        untraced = list(operands)
        for dim in error.dims if isinstance(error, dims.DimensionClash) else ():
            if name := _holder(dim, [*untraced, *operands], scope):
                untraced = [each for each in untraced if each != name]
                while name in producers and (earlier := _holder(dim, producers[name].inputs, scope)):
                    name = earlier
                yield f"{dim} comes from {describe(name)}"
        yield from (f"{name!r} comes from {describe(name)}" for name in untraced if name in producers)


def _is_unwieldy(dim: Dim) -> bool:
    text = "*".join(atom.text for monomial in algebra.terms_of(dim) for atom in monomial)
    overflows = any(abs(coefficient) >= 2**63 for coefficient in algebra.terms_of(dim).values())
    return overflows or len(text) > _LONGEST or text.count("broadcast(") > _MOST_BROADCASTS


def _holder(dim: Dim, names: Sequence[str], scope: Types) -> str | None:
    """The first of these values to have `dim` in its shape or, as a computed shape does, among its elements."""
    for name in names:
        if isinstance(tensor := scope.get(name), TensorType):
            holds_sizes = tensor.value is not None and tensor.value.dtype.kind in "iO"
            if dim in (tensor.shape or ()) or (holds_sizes and tensor.value is not None and dim in tensor.value.flat):
                return name
    return None
