"""The base class of operators. One class holds all the rules of one operator."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from sardonyx.errors import ModelError, ShapeError
from sardonyx.ir import dims
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.graph import Graph, Node
from sardonyx.ir.primitives import Primitive
from sardonyx.ir.types import MAX_RANK, Unknown, ValueType
from sardonyx.ops.gradients import zeros_like
from sardonyx.ops.schema import Schema, find_schema


class Operator:
    """The meaning of an operator. An instance represents one node, and has its attributes as fields.

    A definition needs `reference` or `decompose`; every other rule is optional, and any that is missing is
    derived from the decomposition. Each rule takes the node's inputs in order, with None for an absent one, and
    returns one result or a tuple. Results beyond the node's outputs are dropped.

        class Scale(Operator):
            domain = "my.domain"
            factor: float = 2.0

            def reference(self, x):
                return x * self.factor

    For a standard operator, attribute defaults and type constraints come from its schema. An attribute that
    is not given and has no default, there or in the class, is None. (One named like a member of this class,
    such as `gradient`, is found only in `attributes`.)
    """

    #: The name in a model; the class's own name unless it is set.
    op_type: ClassVar[str]
    domain: ClassVar[str] = ""
    #: The rules hold from this opset on: such a node means the same, and is valid, in the newest opset.
    #: Older nodes go through `upgrade`.
    since: ClassVar[int] = 1
    #: For `upgrade`: the attributes that later became inputs, with the position of each.
    promoted: ClassVar[Mapping[str, int]] = {}
    #: Formal names, for an operator that has no schema.
    input_names: ClassVar[Sequence[str]] = ()
    output_names: ClassVar[Sequence[str]] = ()
    #: The inputs whose elements are only copied to the output. Symbolic values propagate through these.
    moves: ClassVar[slice | None] = None
    #: Whether attributes or input values, and not only input shapes, decide the size of a result, as for Tile.
    grows: ClassVar[bool] = False
    #: Whether small inputs and outputs can still need much work or memory, as a pooling with huge pads and strides
    #: does. Inference never evaluates such a node.
    may_be_costly: ClassVar[bool] = False
    #: Whether the inputs broadcast. If so, `gradient` may return gradients of the broadcast shape.
    broadcasts: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.op_type = vars(cls).get("op_type", cls.__name__)

    def __init__(self, node: Node) -> None:
        self.node = node
        self.schema: Schema | None = find_schema(node.domain, node.op_type, node.version)
        self.attributes: Mapping[str, Any] = self.schema.bind(node) if self.schema else node.attributes
        self.is_outdated = node.version < self.since
        for name, value in self.attributes.items():
            if name not in _MEMBERS and (value is not None or not hasattr(self, name)):
                setattr(self, name, value)
        self.validate()

    def validate(self) -> None:
        """Raise `ModelError` for attribute values that no input could make right."""

    def choice(self, attribute: str, options: Collection[str]) -> str:
        """The option that an attribute picks, by its name or by its position. Anything else is refused."""
        given = getattr(self, attribute)
        for position, option in enumerate(options):
            if given in (option, position):
                return option
        raise ModelError(f"{attribute} must be one of {', '.join(options)}, but is {given!r}")

    @property
    def is_random(self) -> bool:
        """Whether two runs on the same inputs may differ, so that the node must not be folded."""
        return False

    def reference(self, *inputs: Any, **context: Any) -> Any:
        """Compute the outputs with NumPy, leaving the inputs as they are.

        A node with subgraphs also gets `scope`, a `RunScope`.
        """
        raise NotImplementedError

    def infer(self, *inputs: Any, **context: Any) -> Any:
        """The types of the outputs, from those of the inputs. Raises `ShapeError` on a contradiction.

        If `Unknown` escapes, the outputs get the element types that the schema implies, and no shape.
        A node with subgraphs also gets `scope`, a `TypeScope`.
        """
        raise NotImplementedError

    def lower(self, *inputs: Any, **context: Any) -> Primitive | None:
        """The primitive that a compiling device lowers the node to, given the inputs' types and shapes.

        On None or `Unknown` the device tries `decompose`, and then runs `reference`.
        """
        return None

    def decompose(self, *builder_and_inputs: Any, **context: Any) -> Any:
        """`decompose(b, *inputs)` builds the outputs from other operators. `Unknown` means that it cannot."""
        raise NotImplementedError

    def gradient(self, *builder_backward_and_inputs: Any, **context: Any) -> Any:
        """`gradient(b, back, *inputs)` builds the gradient of each input; see `Backward`.

        None, or a tuple that ends early, says that a gradient is truly zero or that the input is discrete.
        Where one exists but cannot be built, raise `GradientError`.
        """
        raise NotImplementedError

    def upgrade(self, *builder_and_inputs: Any, **context: Any) -> Any:
        """`upgrade(b, *inputs)` builds the outputs of a node older than `since` from the newest operators."""
        b, *inputs = builder_and_inputs
        attributes = {name: value for name, value in self.attributes.items() if name != "consumed_inputs"}
        for name, index in self.promoted.items():
            if (value := attributes.pop(name, None)) is not None:
                inputs += [None] * (index + 1 - len(inputs))
                with np.errstate(over="ignore"):  # Clip's default bounds are infinite in float16, as they should be.
                    inputs[index] = b.like(value, inputs[0]) if isinstance(value, float) else np.array(value, np.int64)
        return tuple(b.multi(self.op_type, *inputs, outputs=len(self.node.outputs), **attributes))

    def operations(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> dims.Dim | None:
        """How many arithmetic operations a run takes, from the types. With None, it is derived from other rules."""
        return None

    def has(self, rule: str) -> bool:
        """Whether the class overrides the rule of this name, and the node is new enough for it to apply."""
        return not self.is_outdated and getattr(type(self), rule) is not getattr(Operator, rule)

    @property
    def can_expand(self) -> bool:
        return self.is_outdated or self.has("decompose")

    def expand(self, b: Builder, inputs: Sequence[Value | None]) -> tuple[Value | None, ...]:
        """The node in terms of others, by `upgrade` or by `decompose`: one value for each output."""
        return self.results((self.upgrade if self.is_outdated else self.decompose)(b, *inputs))

    def results(self, returned: Any) -> tuple[Any, ...]:
        """What a rule returned, as one entry for each output of the node."""
        results = returned if isinstance(returned, tuple) else (returned,)
        count = len(self.node.outputs)
        if len(results) < count and any(self.node.outputs[len(results) :]):
            raise ModelError(f"{count} outputs are wanted, but {self.op_type} gives {len(results)}")
        return results[:count] + (None,) * (count - len(results))

    def compute(self, inputs: Sequence[Any], **context: Any) -> tuple[Any, ...]:
        """`reference`, with one result for each output, and arrays in place of NumPy's scalars."""
        results = self.results(self.reference(*inputs, **context))
        return tuple(np.asarray(each) if isinstance(each, np.generic) else each for each in results)

    def wants(self, output: int) -> bool:
        """Whether the node has this optional output."""
        return output < len(self.node.outputs) and bool(self.node.outputs[output])

    def unknown(self, *, signed: bool = False) -> dims.Dim:
        """A size that depends on this node's data."""
        return dims.unknown(str(self.node), signed=signed)

    def unknown_shape(self, rank: int) -> dims.Shape:
        """A shape of `rank` data-dependent sizes. `rank` may be a length that a model declares, and so any number."""
        if rank < 0:
            raise ShapeError(f"its output would have rank {rank}")
        if rank > MAX_RANK:
            raise Unknown(f"a shape of rank {rank}")
        return tuple(self.unknown() for _ in range(rank))


_MEMBERS = frozenset((*dir(Operator), *Operator.__annotations__, "node", "schema", "attributes", "is_outdated"))


class RunScope(Protocol):
    """Runs a node's subgraphs on the current device, with the outer values in reach."""

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]: ...

    def keep(self, values: Sequence[Any]) -> None:
        """Count `values`, which are held to be stacked at the end, against the limit on memory."""

    def infer(self, graph: Graph, inputs: Sequence[ValueType]) -> list[ValueType]:
        """The types that `run` would give: a loop that never runs needs them for its empty outputs."""


class TypeScope(Protocol):
    """Infers the outputs of a node's subgraphs, with the outer types in reach."""

    def infer(self, graph: Graph, inputs: Sequence[ValueType]) -> list[ValueType]: ...

    def declared(self, graph: Graph, name: str) -> ValueType:
        """What `graph` declares for one of its values, if declarations are trusted, and otherwise `UNKNOWN`."""


@dataclass(frozen=True)
class Backward:
    """What reverse-mode differentiation passes to a gradient rule."""

    outputs: Sequence[Value | None]
    #: The gradient of each output; None where nothing flows back.
    grads: Sequence[Value | None]
    #: For each input, whether its gradient is wanted. Unwanted ones may be built: they are pruned.
    #: The outer values that subgraphs capture count as further inputs, here and in what the rule returns.
    needed: Sequence[bool]
    #: `differentiate(outputs, grads, variables)` differentiates the subgraph that is being built.
    differentiate: Callable[[Sequence[Value], Sequence[Value | None], Sequence[Value]], list[Value | None]]

    @property
    def output(self) -> Value:
        """The first output."""
        assert self.outputs[0] is not None
        return self.outputs[0]

    @property
    def grad(self) -> Value:
        """The gradient of the first output; zeros if only other outputs have one."""
        grad = self.grads[0]
        return zeros_like(self.output) if grad is None else grad
