"""From a file's graph to one in which each parameter is one tensor."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from sardonyx.ir.constants import Constant
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import Unknown, ValueType
from sardonyx.training.parameters.classification import ConstantClassifier, is_fixed_table
from sardonyx.training.parameters.contents import is_filled, is_vector
from sardonyx.training.parameters.names import Naming, naming
from sardonyx.training.parameters.nesting import NestedNames, name_apart
from sardonyx.training.parameters.provenance import Provenance, Source
from sardonyx.training.parameters.restoration import restore
from sardonyx.training.parameters.separation import Part, edit_for, is_from_torchscript, separate, slot_name
from sardonyx.training.parameters.stored import Edit, stored_floats, unused_name
from sardonyx.training.parameters.tying import TiedView, find_ties, unfold
from sardonyx.training.parameters.usage import Role, Usage
from sardonyx.transforms.autodiff.recording import builder_for, expansion
from sardonyx.transforms.inference import Inference
from sardonyx.transforms.pruning import prune

_PACKABLE_BYTES = 4096


@dataclass(frozen=True)
class Weight:
    #: The other names that it goes by: PyTorch's, and those of the modules that use it.
    aliases: tuple[str, ...]
    is_matrix: bool
    #: Whether it is a weight beyond doubt: an unmerged matrix or table of the main graph, as its use alone shows.
    is_evident: bool


@dataclass(frozen=True)
class Parameters:
    #: The part of the edited graph that computes the output, without function calls, and the types of its values.
    graph: Graph
    types: Mapping[str, ValueType]
    #: The changes to the file's graph, in order.
    edits: tuple[Edit, ...]
    #: The floating-point tensors of the whole edited graph, and the tables that `views` look rows up in.
    tensors: Mapping[str, Array]
    #: The tensors of `graph` that are weights, or copies of weights.
    weights: Mapping[str, Weight]
    #: How those copies follow from their weights.
    views: Mapping[str, TiedView]
    #: The weights of a new head.
    new: frozenset[str]
    nested: NestedNames
    provenance: Provenance
    #: Frozen initializers whose elements only these hold, so that a device's packed copies can replace them.
    packable: Mapping[str, Constant] = field(default_factory=dict)

    def origin(self, name: str) -> str:
        """The tensor of the file that `name` is, or was separated from."""
        for edit in reversed(self.edits):
            name = edit.origins.get(name, name)
        return name

    def without_values(self, names: Collection[str]) -> Parameters:
        """A copy that has let go of some tensors' memory, and knows only their types and shapes."""
        stored = {**self.graph.initializers, **self.tensors}
        hollow = {name: np.broadcast_to(np.zeros((), stored[name].dtype), stored[name].shape) for name in names}
        initializers = {name: hollow.get(name, array) for name, array in self.graph.initializers.items()}
        tensors = {name: hollow.get(name, array) for name, array in self.tensors.items()}
        return replace(self, graph=replace(self.graph, initializers=initializers), tensors=tensors)

    def with_packable(self, trained: Collection[str]) -> Parameters:
        """A copy in which the large matrices that are not `trained`, nor copies of such, are `packable`."""
        changing = {*trained, *(name for name, view in self.views.items() if view.weight in trained)}
        packable = {
            name: Constant.of(array)
            for name, array in self.graph.initializers.items()
            if array.ndim > 1 and array.nbytes >= _PACKABLE_BYTES and name not in changing
        }
        return replace(self.without_values(packable), packable=packable)

    def value(self, name: str) -> Array:
        """The file's elements of a frozen floating-point tensor."""
        return self.packable[name].evaluate() if name in self.packable else self.tensors[name]


def recover(
    graph: Graph, proto: onnx.ModelProto, inference: Inference, output: str, new: Collection[str]
) -> Parameters:
    """`proto` is the model that `graph` was read from. The tensors in `new` are weights, whatever they look like."""
    provenance = Provenance(proto.graph)
    is_torchscript = is_from_torchscript(graph, proto.producer_name)
    restoration = restore(graph, provenance)
    graph, nested = name_apart(restoration.applied_to(graph))

    # Separate all that may have been merged, to see the role of each part. Then join what need not be apart.
    parts = separate(graph, provenance, is_torchscript=is_torchscript)
    in_bodies = _nested_parts(graph, nested)
    parts += in_bodies
    flat, types = _flatten(edit_for(parts).applied_to(graph), inference, output)
    usage, classifier = Usage(flat, types), ConstantClassifier(graph, is_torchscript)
    defined = {name for each in flat.walk() for name in each.defined}
    all_roles = {part: usage.role(part.name, part.array) for part in parts if part.name in defined}
    roles = {part: role for part, role in all_roles.items() if part.origin in new or classifier.is_weight(part, role)}
    statistics = {part for part, role in all_roles.items() if role == Role.STATISTIC}
    aliases = {part: _aliases(part, provenance, usage) for part in roles}
    joined = _join_constants(part for part in parts if part not in roles and part not in statistics)
    ties: dict[Part, tuple[Part, TiedView]] = {}
    for part, leader, view in find_ties(roles, usage):
        if part.origin == leader.origin and not (view.is_transposed or part.is_pinned or leader.is_pinned):
            joined[part] = leader
            aliases[leader] += aliases[part]
        else:
            ties[part] = leader, view
    parts = _joined(parts, joined)
    separation = edit_for(parts)
    graph = separation.applied_to(graph)

    # Copies stay in the graph as they are, and are computed from their weights only while those are trained.
    views = {part.name: replace(view, weight=leader.name) for part, (leader, view) in ties.items()}
    tied = {*ties, *(leader for leader, _ in ties.values())}
    tensors, taken = stored_floats(graph), {name for each in graph.walk() for name in each.defined}
    tensors |= {part.name: part.array for part in in_bodies}
    for part in parts:
        may_repeat_rows = roles.get(part) in (Role.OPERAND, Role.SCORE_BIAS) and not classifier.is_module_state(part)
        if may_repeat_rows and part not in tied:
            name = unused_name(_table_name(part), taken)
            if unfolded := unfold(part, name, _fixed_batch(flat)):
                views[part.name], tensors[name] = unfolded

    recovered = {*separation.origins.values(), *separation.tensors, *restoration.tensors, *nested.values()}
    weights = {
        part.name: Weight(
            tuple(name for name in dict.fromkeys(aliases[part]) if name != part.name),
            is_matrix=roles[part] in (Role.MATRIX, Role.LOOKUP),
            is_evident=part.name not in recovered and _is_evident(part, roles[part]),
        )
        for part in parts
        if part in roles
    }
    flat, types = _flatten(graph, inference, output)
    head = frozenset(part.name for part in parts if part in roles and part.origin in new)
    return Parameters(flat, types, (restoration, separation), tensors, weights, views, head, nested, provenance)


def _flatten(graph: Graph, inference: Inference, output: str) -> tuple[Graph, Mapping[str, ValueType]]:
    """The nodes that compute `output`, with the model's functions inlined, and the types of their values."""
    graph = prune(graph, [name for name in graph.inputs if name not in graph.initializers], [output])
    b = builder_for(graph, inference)
    waiting = list(reversed(graph.nodes))
    while waiting:
        node = waiting.pop()
        if (node.domain, node.op_type, node.overload) in inference.registry.functions:
            with suppress(Unknown):
                waiting += reversed(expansion(b, inference.registry.bind(node)))
                continue
        b.add(node)
    return replace(graph, nodes=b.nodes, initializers=dict(b.constants)), b.types


def _nested_parts(graph: Graph, nested: NestedNames) -> list[Part]:
    """A tensor that a body stores is taken as it is, with all its uses."""
    arrays = {name: array for each in graph.walk() if each is not graph for name, array in stored_floats(each).items()}
    return [
        Part(name, name, arrays[name], is_filled(arrays[name]), Source(), naming(own_name), is_pinned=True)
        for (_, own_name), name in nested.items()
    ]


def _join_constants(parts: Iterable[Part]) -> dict[Part, Part]:
    """The parts of a tensor that never change can go on sharing it."""
    leaders: dict[str, Part] = {}
    movable = sorted((part for part in parts if not part.is_pinned), key=lambda part: part.name != part.origin)
    return {part: leader for part in movable if (leader := leaders.setdefault(part.origin, part)) is not part}


def _joined(parts: list[Part], leaders: Mapping[Part, Part]) -> list[Part]:
    for part, leader in leaders.items():
        leader.uses += part.uses
        if part.name == part.origin:
            leader.name = part.name
    return [part for part in parts if part not in leaders]


def _aliases(part: Part, provenance: Provenance, usage: Usage) -> list[str]:
    names = list(part.source.parameters)
    bias = usage.companion_bias(part.name, part.array) or ""
    if not names and naming(part.name) == Naming.GENERATED and bias.endswith("bias"):
        names.append(f"{bias.removesuffix('bias')}weight")
    for use in part.uses:
        names += [use.name] if use.name != part.origin else []
        module = provenance.module(use.node)
        if module and not any(name.startswith(f"{module}.") for name in (part.name, *names)):
            names.append(f"{module}.{slot_name(use)}")
    return names


def _is_evident(part: Part, role: Role) -> bool:
    return not is_vector(part.array) and (
        role == Role.MATRIX or (role == Role.LOOKUP and not is_fixed_table(part.array))
    )


def _table_name(part: Part) -> str:
    return part.source.parameters[0] if len(part.source.parameters) == 1 else f"{part.name}.rows"


def _fixed_batch(graph: Graph) -> int | None:
    shapes = (getattr(graph.types.get(name), "shape", None) for name in graph.inputs)
    first = next((shape[0] for shape in shapes if shape), None)
    return first if isinstance(first, int) else None
