"""Graph breaks. Nodes that wait for a size which depends on data form a second graph, compiled once it is known.

To that graph such a size is a symbol like any other, with guards. It is either the length of an axis of an input, or a
*measured* value: an element of a small tensor, such as the ends of a Slice or the condition of an If.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from sardonyx.compiler.lowering.values import Values
from sardonyx.ir import algebra, dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import BOOL, INT32, INT64
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.types import TensorType, static

#: For the standard operators whose shape rules can work with symbols there, the inputs that give sizes.
_SIZE_INPUTS: Mapping[str, Sequence[int]] = {
    **dict.fromkeys(("ConstantOfShape", "If"), (0,)),
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Split", "Tile", "TopK"), (1,)),
    "Range": (0, 1),
    "Resize": (3,),
    "Slice": (1, 2),
}
#: Those of them that take any integers. The others take sizes, and Reshape also -1.
_SIGNED = ("Pad", "Range", "Slice")
_MAX_MEASURED_ELEMENTS = 16
#: Each measured condition may double the number of specializations. These are the symbols for all that a run may have.
_CONDITIONS = tuple(f"?if{number}" for number in range(4))


class GraphBreak:
    def __init__(self, values: Values, sizes: Collection[str], fresh_name: Callable[[str], str]) -> None:
        """`sizes` are the symbols that are known before the break."""
        self._values, self._fresh_name = values, fresh_name
        #: The values that fallbacks compute, and whose shapes only the run can tell.
        self.unshaped: set[str] = set()
        #: The values that nothing before the break can read.
        self.late: set[str] = set()
        self._nodes: list[Node] = []
        #: For each measured value, the name under which its elements are symbols.
        self._aliases: dict[str, str] = {}
        self._free_conditions = [name for name in _CONDITIONS if name not in sizes]

    @property
    def measured(self) -> dict[str, str]:
        """The inputs of `graph` whose elements are symbols, each with the value that they are read from."""
        return {alias: name for name, alias in self._aliases.items()}

    def add(self, node: Node) -> None:
        self._nodes.append(node)
        self.late.update(filter(None, node.outputs))

    def note_unshaped(self, outputs: Iterable[str]) -> None:
        """Notes which of a fallback's outputs are tensors of unknown shape."""
        tensors = (name for name in outputs if name and isinstance(self._values.types[name], TensorType))
        self.unshaped.update(name for name in tensors if not self._values.settle(name))

    def add_with_measured_inputs(self, node: Node) -> bool:
        """Adds the node if it would have a known shape once its inputs are measured."""
        positions, types = _size_positions(node), self._values.types
        unknown = [
            (position, name)
            for position, name in enumerate(node.inputs)
            if name and isinstance(known := types[name], TensorType) and not self._values.has_known_elements(name)
            if position in positions or (position > 0 and known.dtype in (INT32, INT64))
        ]
        if not unknown or not all(position in positions and self._can_measure(name) for position, name in unknown):
            return False
        for _, name in unknown:
            if name not in self._aliases:
                self._aliases[name] = self._fresh_name(name)
                types[self._aliases[name]] = self._as_symbols(name)
        self.add(node)
        return True

    def settle_signs(self, node: Node) -> None:
        """After a break, guards the sign of each size that was measured for the node, since its rules depend on it."""
        types = self._values.types
        for name in (name for at, name in enumerate(node.inputs) if name and at in _size_positions(node)):
            known = types[name]
            if node.op_type not in _SIGNED and isinstance(known, TensorType) and known.is_symbolic:
                elements = np.array([*map(self._with_known_sign, known.elements())], object)
                types[name] = TensorType.holding(elements.reshape([*map(static, known.dims)]), known.dtype)

    def graph(self, wanted: Sequence[str]) -> Graph | None:
        """The graph after the break. It computes those of `wanted` that wait, from what the first graph delivers."""
        if not self._nodes:
            return None
        nodes = [*map(self._reading_aliases, self._nodes)]
        computed = {name for node in nodes for name in node.outputs}
        read = dict.fromkeys(name for node in nodes for name in node.reads if name not in computed)
        initializers = self._values.constant_tensors(read)
        inputs = tuple(name for name in read if name not in initializers)
        outputs = tuple(name for name in dict.fromkeys(wanted) if name in computed)
        return Graph(nodes, inputs, outputs, initializers, {name: self._values.types[name] for name in inputs})

    def _can_measure(self, name: str) -> bool:
        known = self._values.settle(name)
        if not (known and isinstance(known.size, int) and 0 < known.size <= _MAX_MEASURED_ELEMENTS):
            return False
        if known.dtype == BOOL:
            return known.size == 1 and (name in self._aliases or bool(self._free_conditions))
        return known.dtype in (INT32, INT64)

    def _as_symbols(self, name: str) -> TensorType:
        known = self._values.settle(name)
        assert known is not None
        elements: list[Dim]
        if known.dtype == BOOL:
            elements = [dims.symbol(self._free_conditions.pop(0))]
        else:  # Inference may know some, such as a batch size that a Concat has put before two computed sizes.
            inferred = [None] * static(known.size) if known.value is None else known.elements()
            elements = [
                each if each is not None and self._values.is_known(each) else dims.unknown(name, signed=True)
                for each in inferred
            ]
        return TensorType.holding(np.array(elements, object).reshape([*map(static, known.dims)]), known.dtype)

    def _with_known_sign(self, size: Dim) -> Dim:
        """The same number, in a form that shows its sign. -2 stands for all below it, which are errors alike."""
        is_signed = not isinstance(size, int) and isinstance(size.atom, algebra.Symbol) and size.atom.signed
        if not (is_signed and self._values.is_known(size)):
            return size
        if dims.at_most(1, size):
            return algebra.call("Max", size, 1)
        return next((each for each in (0, -1) if dims.equal(size, each)), -2)

    def _reading_aliases(self, node: Node) -> Node:
        positions = _size_positions(node)
        inputs = [self._aliases.get(name, name) if at in positions else name for at, name in enumerate(node.inputs)]
        return replace(node, inputs=tuple(inputs)) if positions else node


def _size_positions(node: Node) -> Sequence[int]:
    return () if node.domain else _SIZE_INPUTS.get(node.op_type, ())
