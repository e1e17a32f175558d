"""Writing graphs in Python: `b.Relu(x @ w + bias)`.

Decompositions, gradients and losses are all written against `Builder`. Each value has its type as soon as it
is made, so a rule can look at ranks and constants. What adding a node *does* is left to a subclass: inference
works out its types, and the reference device computes it on the spot.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from sardonyx.ir import dtypes
from sardonyx.ir.dims import Shape
from sardonyx.ir.dtypes import INT64, Array, DType
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.opsets import NEWEST
from sardonyx.ir.rename import rename_node, resolve_node
from sardonyx.ir.types import UNKNOWN, SequenceType, TensorType, Unknown, ValueType, type_of

#: None is an absent input. An int is an int64 scalar, and a float takes the type of the node's first
#: floating-point input. A list is an int64 vector, joined from ints and one-dimensional values.
Operand: TypeAlias = "Value | Array | np.generic | float | Sequence[int | Value] | None"


def _binary(op_type: str, *, reflected: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        if other is None:  # NumPy would make NaN of it.
            raise TypeError(f"{op_type} of {self} needs a second operand, not None")
        other = other if isinstance(other, Value) else self.builder.like(other, self)
        return self.builder.op(op_type, *((other, self) if reflected else (self, other)))

    return method


class Value:
    """A value in the graph being built. In arithmetic, a Python number takes the other side's type."""

    __slots__ = ("builder", "name")
    __array_ufunc__ = None

    def __init__(self, builder: Builder, name: str) -> None:
        self.builder = builder
        self.name = name

    @property
    def type(self) -> ValueType:
        return self.builder.types.get(self.name, UNKNOWN)

    @property
    def tensor(self) -> TensorType:
        if not isinstance(value_type := self.type, TensorType):
            raise Unknown(f"{self.name!r} is not a tensor")
        return value_type

    @property
    def dtype(self) -> DType:
        return self.tensor.element

    @property
    def dims(self) -> Shape:
        return self.tensor.dims

    @property
    def rank(self) -> int:
        return self.tensor.rank

    @property
    def constant(self) -> Array | None:
        """The elements, of any size, if they are known while the graph is built."""
        known = self.builder.constants.get(self.name)
        return self.tensor.constant if known is None else known

    __add__, __radd__ = _binary("Add"), _binary("Add", reflected=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", reflected=True)
    __pow__, __rpow__ = _binary("Pow"), _binary("Pow", reflected=True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__, __matmul__ = _binary("And"), _binary("Or"), _binary("MatMul")

    def __neg__(self) -> Value:
        return self.builder.op("Neg", self)

    def __invert__(self) -> Value:
        return self.builder.op("Not", self)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no truth value while the graph is built; use Where or `is None`")

    def __repr__(self) -> str:
        return f"Value({self.name!r}: {self.type})"


class Builder(ABC):
    """Collects nodes of the newest opset. `b.Transpose(x, perm=[1, 0])` is `b.op("Transpose", ...)`."""

    def __init__(self, types: Mapping[str, ValueType] | None = None, taken: Iterable[str] = ()) -> None:
        """`types` are those of the values that exist already; no new value gets a name from `taken`."""
        self.nodes: list[Node] = []
        self.types: ChainMap[str, ValueType] = ChainMap({}, types or {})  # type: ignore[arg-type]
        self.constants: ChainMap[str, Array] = ChainMap()
        self._taken = set(taken)
        self._serial = itertools.count()

    @abstractmethod
    def add(self, node: Node) -> None:
        """Append `node`, and enter the types of its outputs in `types`."""

    def fresh_name(self, hint: str) -> str:
        while (name := f"{hint}__{next(self._serial)}") in self._taken or name in self.types:
            pass
        return name

    def value(self, name: str) -> Value:
        return Value(self, name)

    def producer(self, value: Value) -> Node | None:
        """The node that computes `value`, if it is in the graph or subgraph being built."""
        return next((node for node in reversed(self.nodes) if value.name in node.outputs), None)

    def declare(self, value_type: ValueType, name: str | None = None) -> Value:
        """A value that comes from outside, such as an input of the graph."""
        name = name or self.fresh_name("input")
        self.types[name] = value_type
        return Value(self, name)

    def constant(self, data: Any, dtype: DType | type | None = None, name: str | None = None) -> Value:
        array = np.asarray(data, dtype)
        value = self.declare(type_of(array), name or self.fresh_name("constant"))
        self.constants[value.name] = array
        return value

    def op(self, op_type: str, /, *inputs: Operand, domain: str = "", **attributes: Any) -> Value:
        """Add a node with one output. Attributes that are None are left out."""
        return self.multi(op_type, *inputs, outputs=1, domain=domain, **attributes)[0]

    def multi(
        self, op_type: str, /, *inputs: Operand, outputs: int, domain: str = "", **attributes: Any
    ) -> list[Value]:
        """Add a node with several outputs."""
        names = [self._operand(operand, inputs) for operand in inputs]
        while names and not names[-1]:
            names.pop()
        results = tuple(self.fresh_name(op_type) for _ in range(outputs))
        given = {name: as_attribute(value) for name, value in attributes.items() if value is not None}
        self.add(Node(op_type, tuple(names), results, given, domain, NEWEST.get(domain, 1)))
        return [Value(self, name) for name in results]

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.op(op_type, *inputs, **attributes)

    def like(self, data: Any, other: Value) -> Value:
        """A constant with the element type of `other`."""
        if other.tensor.dtype is None:
            return self.op("CastLike", self.constant(data), other)
        return self.constant(np.asarray(data).astype(other.dtype))

    def cast(self, value: Value, dtype: DType) -> Value:
        same = value.tensor.dtype is not None and value.dtype == dtype
        return value if same else self.op("Cast", value, to=dtypes.to_code(dtype))

    def shape(self, value: Value, start: int = 0, end: int | None = None) -> Value:
        """`value.shape[start:end]` as a vector; a constant if those dimensions are static."""
        shape = value.tensor.shape
        if shape is not None and all(isinstance(dim, int) for dim in shape[start:end]):
            return self.constant(shape[start:end], INT64)
        return self.op("Shape", value, start=start, end=end)

    def size(self, value: Value, axis: int) -> Value:
        """The length of one axis, as a vector of one element."""
        return self.shape(value, axis, axis + 1 or None)

    def full_like(self, value: Value, fill: float) -> Value:
        return self.op("Expand", self.like(fill, value), self.shape(value))

    def inline(
        self, body: Graph, inputs: Sequence[Value | None], attributes: Mapping[str, Any] | None = None
    ) -> list[Value]:
        """Add a copy of `body` under fresh names. `attributes` give values to its `Link` attributes."""
        names = {formal: self.constant(array).name for formal, array in body.initializers.items()}
        for formal, actual in itertools.zip_longest(body.inputs, inputs[: len(body.inputs)]):
            names[formal] = names.get(formal, "") if actual is None else actual.name
        for node in body.nodes:
            names.update((name, self.fresh_name(node.op_type)) for name in node.outputs if name)
            # Links are filled in last: a graph that the caller passes reads the caller's names, not the body's.
            renamed = rename_node(node, names, self.fresh_name)
            self.add(renamed if attributes is None else resolve_node(renamed, attributes))
        return [Value(self, names.get(name, name)) for name in body.outputs]

    def subgraph(self, input_types: Iterable[ValueType], write: Callable[..., Sequence[Value]]) -> Graph:
        """The graph that `write(*inputs)` builds with this builder. It may read any value made so far."""
        outer = self.nodes, self.constants
        self.nodes, self.constants = [], self.constants.new_child()
        try:
            inputs = [self.declare(value_type) for value_type in input_types]
            # Each output gets a node of its own: ONNX wants them distinct, and computed inside.
            return self.finish(inputs, [self.op("Identity", result) for result in write(*inputs)])
        finally:
            self.nodes, self.constants = outer

    def map_items(self, write: Callable[..., Value], *sequences: Value) -> Value:
        """The sequence of `write(*items)`, for the items at each position of `sequences`."""
        types = [each.type for each in sequences]
        items = [each.any_item("a sequence") if isinstance(each, SequenceType) else UNKNOWN for each in types]
        return self.op("SequenceMap", *sequences, body=self.subgraph(items, lambda *values: [write(*values)]))

    def finish(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> Graph:
        """The graph of all the nodes added so far."""
        input_names, output_names = (tuple(value.name for value in values) for values in (inputs, outputs))
        types = {name: self.types.get(name, UNKNOWN) for name in (*input_names, *output_names)}
        return Graph(list(self.nodes), input_names, output_names, dict(self.constants.maps[0]), types)

    def _operand(self, operand: Operand, siblings: Sequence[Operand]) -> str:
        if operand is None or isinstance(operand, Value):
            return "" if operand is None else operand.name
        if isinstance(operand, np.ndarray | np.generic | int):
            return self.constant(operand).name
        if isinstance(operand, Sequence):
            return self._vector(operand).name
        for other in siblings:
            if isinstance(other, Value) and (other.tensor.dtype is None or dtypes.is_float(other.dtype)):
                return self.like(operand, other).name
        return self.constant(operand, np.float32).name

    def _vector(self, parts: Sequence[int | Value]) -> Value:
        if not any(isinstance(part, Value) for part in parts):
            return self.constant(parts, INT64)
        return self.op("Concat", *(part if isinstance(part, Value) else [part] for part in parts), axis=0)


def as_attribute(value: Any) -> Any:
    """A Python value in the form that a `Node` holds."""
    if isinstance(value, list | tuple | range):
        return tuple(map(as_attribute, value))
    if isinstance(value, np.generic):
        value = value.item()
    return int(value) if isinstance(value, bool) else value
