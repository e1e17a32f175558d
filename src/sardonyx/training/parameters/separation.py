"""Dividing the uses of each stored tensor among the tensors of the original network.

Exporters store equal tensors once, and a new network is full of equal tensors. TorchScript leaves an Identity node for
each tensor that it merged. torch.export, tf2onnx and graph simplifiers make all nodes read the one that they keep.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph
from sardonyx.training.parameters.contents import is_filled, is_vector
from sardonyx.training.parameters.names import Naming, called_module, module_path, naming, scoped_name
from sardonyx.training.parameters.provenance import Provenance, Source, name_for
from sardonyx.training.parameters.stored import Edit, Use, first_output, producers_in, stored_floats, unused_name
from sardonyx.training.parameters.usage import LAYERS, Role, other_operand, role_at


@dataclass(eq=False)
class Part:
    """The uses of a stored tensor that belong to one tensor of the original network."""

    #: The name of its own tensor. One part of each stored tensor keeps that tensor's name.
    name: str
    #: The stored tensor, and its elements.
    origin: str
    array: Array
    is_filled: bool
    source: Source
    naming: Naming
    uses: list[Use] = field(default_factory=list)
    #: Whether a subgraph or the graph's outputs read it by this name, which therefore must stay.
    is_pinned: bool = False


def is_from_torchscript(graph: Graph, producer: str) -> bool:
    """Whether the file is as TorchScript's exporter wrote it: parameters and buffers in initializers, the rest not."""
    has_its_names = any(re.fullmatch(r"/.*_output_\d+|onnx::.*", name) for name in graph.defined)
    return producer == "pytorch" and has_its_names and bool(graph.initializers)


def separate(graph: Graph, provenance: Provenance, *, is_torchscript: bool) -> list[Part]:
    separation = _Separation(graph, provenance, is_torchscript)
    return [part for origin in separation.stored for part in separation.parts_of(origin)]


def edit_for(parts: Iterable[Part]) -> Edit:
    """The edit after which each part has a tensor of its own."""
    edit = Edit()
    parts = list(parts)
    for part in parts:
        if part.name != part.origin:
            edit.copy_tensor(part.name, part.origin, part.array)
    for part in parts:
        for use in part.uses:
            if use.name != part.name:
                edit.rewire(use, part.name)
    return edit


class _Separation:
    def __init__(self, graph: Graph, provenance: Provenance, is_torchscript: bool) -> None:
        self._provenance = provenance
        self.stored = {name: array for name, array in stored_floats(graph).items() if array.size}
        self._producers = producers_in(graph.nodes)
        self._taken = {name for each in graph.walk() for name in each.defined}
        self._pinned = {*graph.outputs, *(name for node in graph.nodes for name in node.captures)}
        self._uses: dict[str, list[Use]] = defaultdict(list)
        self._aliases: dict[str, list[str]] = defaultdict(list)
        origins = {name: name for name in self.stored}
        for node in graph.nodes:
            is_alias = (node.domain, node.op_type) == ("", "Identity") and not provenance.call(node)
            if is_alias and node.inputs[0] in origins and node.outputs[0] not in graph.outputs:
                origins[node.outputs[0]] = origins[node.inputs[0]]
                self._aliases[origins[node.inputs[0]]].append(node.outputs[0])
                continue
            for position, name in enumerate(node.inputs):
                if name in origins:
                    self._uses[origins[name]].append(Use(node, position))
        # Simplifiers remove both the aliases and the Constant nodes.
        self._keeps_aliases = is_torchscript and any(node.op_type in ("Constant", "Identity") for node in graph.nodes)

    def parts_of(self, origin: str) -> list[Part]:
        array, uses, aliases = self.stored[origin], self._uses[origin], self._aliases[origin]
        filled = is_filled(array)
        # A merged tensor is named after one of its owners. A running statistic's name says nothing about the others.
        is_statistic = any(role_at(use) == Role.STATISTIC for use in uses)
        shared_naming = Naming.OTHER if is_statistic else naming(origin)
        may_hide_owners = filled and not (aliases or self._keeps_aliases)
        modules = {module_path(use.node) for use in uses}

        parts: dict[Hashable, Part] = {}
        for name in filter(self._pinned.__contains__, (origin, *aliases)):
            source = self._provenance.of_tensor(name)
            parts[name] = Part(name, origin, array, filled, source, naming(name), is_pinned=True)
        for use in uses:
            source = self._provenance.of_use(use, origin, array, may_be_merged=len(uses) > 1, is_filled=filled)
            key: Hashable = use.name
            if use.name == origin and origin not in self._pinned:
                if source.identity is not None:
                    key = "identity", source.identity
                elif filled and role_at(use) == Role.STATISTIC:
                    key = use
                elif source.is_parameter is False:
                    key = "literal", None
                elif may_hide_owners:
                    key = self._presumed_owner(use, array, modules)
            if key not in parts:
                name = use.name if use.name != origin else ""
                parts[key] = Part(name, origin, array, filled, source, naming(name) if name else shared_naming)
            parts[key].uses.append(use)
        self._name(origin, list(parts.values()))
        return list(parts.values())

    def _presumed_owner(self, use: Use, array: Array, modules: set[str]) -> Hashable:
        """Each use of a constant-filled tensor is its own parameter, unless the same layer evidently runs again."""
        if array.size == 1 and role_at(use) == Role.MATRIX:
            return use.name
        if (scoped := scoped_name(use.node)).startswith("/"):
            return called_module(use.node, modules), scoped.rpartition("/")[2], use.position
        layer = self._producers.get(other_operand(use)) if use.node.op_type == "Add" else None
        layer = use.node if role_at(use) == Role.BIAS else layer
        if layer and layer.op_type in LAYERS and (matrix := layer.inputs[1]) in self.stored:
            return use if is_filled(self.stored[matrix]) else ("bias of", matrix)
        return use

    def _name(self, origin: str, parts: list[Part]) -> None:
        """One part keeps the tensor's name, aliases keep theirs, and the rest are named after what they are."""
        if parts and all(part.name != origin for part in parts):
            recorded = self._provenance.of_tensor(origin)

            def claim(part: Part) -> tuple[bool, ...]:
                is_same = recorded.identity is not None and recorded.identity == part.source.identity
                shares_parameters = not set(recorded.parameters).isdisjoint(part.source.parameters)
                is_statistic = role_at(part.uses[0]) == Role.STATISTIC
                return not part.name, is_same, shares_parameters, is_statistic == (naming(origin) == Naming.FIXED)

            if movable := [part for part in parts if not part.is_pinned]:
                max(movable, key=claim).name = origin
        for part in parts:
            part.name = part.name or unused_name(self._describe(part), self._taken)

    def _describe(self, part: Part) -> str:
        use, source = part.uses[0], part.source
        if source.is_whole and isinstance(source.identity, str):
            return name_for(source.identity, use, self._provenance.call(use.node))
        is_table = role_at(use) == Role.OPERAND and (use.node.op_type == "Concat" or not is_vector(part.array))
        slot = f"input_{use.position}" if is_table else slot_name(use)
        return f"{self._provenance.module(use.node) or first_output(use.node.outputs)}.{slot}"


_SLOTS: Mapping[tuple[str, int], str] = {
    ("BatchNormalization", 3): "running_mean",
    ("BatchNormalization", 4): "running_var",
    ("SkipLayerNormalization", 3): "bias",
    ("EmbedLayerNormalization", 6): "bias",
}


def slot_name(use: Use) -> str:
    """What PyTorch would call the tensor that a module uses in this way."""
    op_type, role = use.node.op_type, role_at(use)
    if role == Role.AFFINE and not op_type.startswith(("Skip", "Embed")):
        return "bias" if use.position == 2 else "weight"
    is_bias = op_type == "Add" or (role == Role.BIAS and op_type != "PRelu")
    return _SLOTS.get((op_type, use.position), "bias" if is_bias else "weight")
