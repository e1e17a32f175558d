"""Putting back the parameters that torch.export's optimizer removed because their first values changed nothing."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph, Node
from sardonyx.training.parameters.provenance import ModuleCall, Provenance, name_for
from sardonyx.training.parameters.stored import Edit, Use, first_output, producers_in, stored_floats, unused_name


def restore(graph: Graph, provenance: Provenance) -> Edit:
    restoration = _Restoration(graph, provenance)
    for node in graph.nodes:
        if call := provenance.call(node):
            restoration.restore_bias(node, call)
            for position in range(len(node.inputs)):
                restoration.restore_call(Use(node, position), call)
    return restoration.edit


class _Restoration:
    def __init__(self, graph: Graph, provenance: Provenance) -> None:
        self.edit = Edit()
        self._provenance = provenance
        self._stored = stored_floats(graph)
        self._taken = {name for each in graph.walk() for name in each.defined}
        self._producers = producers_in(graph.nodes)
        self._nodes_of: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if call := provenance.call(node):
                self._nodes_of[call.name].append(node)
        self._unused = [name for name in provenance.unused_parameters() if name not in self._taken]
        #: For each call that has been restored, the new names of its values.
        self._restored: dict[str, dict[str, str]] = {}

    def restore_bias(self, node: Node, call: ModuleCall) -> None:
        """A Conv or Gemm loses a bias that is all zeros, but its call still names it."""
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm") or len(node.inputs) != 2:
            return
        name = self._provenance.targets.get(call.argument(Use(node, 2)) or "", "")
        is_added_apart = any(each.op_type == "Add" for each in self._nodes_of[call.name])
        if not self._provenance.is_parameter(name) or node.inputs[1] not in self._stored or is_added_apart:
            return
        zeros = _zero_bias(node, self._stored[node.inputs[1]])
        if name not in self._taken:
            self.edit.tensors[name] = zeros
        elif not np.array_equal(self._stored.get(name, ()), zeros):
            return
        self.edit.rewire(Use(node, 2), name)

    def restore_call(self, use: Use, call: ModuleCall) -> None:
        """Two new norms of one input, as in a parallel transformer block, become one common subexpression.

        Then `use` reads the result of the first, while its call names the second, whose parameters nothing uses.
        """
        lost, producer = call.argument(use), self._producers.get(use.name)
        kept = producer and self._provenance.call(producer)
        if not (lost and kept) or lost in self._nodes_of or _stem(lost) != _stem(kept.name):
            return
        if lost not in self._restored:
            self._restored[lost] = self._repeat(kept, lost)
        if name := self._restored[lost].get(use.name):
            self.edit.rewire(use, name)

    def _repeat(self, call: ModuleCall, name: str) -> dict[str, str]:
        """Copy the nodes of `call`, with unused parameters in the place of its own."""
        twins = self._twins(call)
        if not twins:
            return {}
        renamed: dict[str, str] = {}
        for node in self._nodes_of[call.name]:
            inputs = [renamed.get(each, each) for each in node.inputs]
            for position, read in enumerate(node.inputs):
                twin = twins.get(call.argument(Use(node, position)) or "")
                if twin and read in self._stored:
                    inputs[position] = unused_name(name_for(twin, Use(node, position), call), self._taken)
                    self.edit.copy_tensor(inputs[position], read, self._stored[read])
            renamed |= {each: unused_name(name, self._taken) for each in node.outputs if each}
            outputs = tuple(renamed.get(each, "") for each in node.outputs)
            repeated = replace(node, inputs=tuple(inputs), outputs=outputs, name="")
            self.edit.insertions.setdefault(first_output(node.outputs), []).append(repeated)
        return renamed

    def _twins(self, call: ModuleCall) -> dict[str, str]:
        """For each parameter of `call`, the unused one that is declared nearest to it, preferably of the same kind."""
        targets = self._provenance.targets
        order = {target: index for index, target in enumerate(targets.values())}
        twins = {}
        for argument in call.arguments:
            own = targets.get(argument, "")
            if self._provenance.is_parameter(own) and self._unused:
                distances = {
                    other: (_leaf(other) != _leaf(own), abs(order[other] - order[own] - 0.5)) for other in self._unused
                }
                twins[argument] = min(distances, key=distances.__getitem__)
                self._unused.remove(twins[argument])
        return twins


def _zero_bias(node: Node, weight: Array) -> Array:
    if node.op_type == "ConvTranspose":
        return np.zeros(weight.shape[1] * node.attributes.get("group", 1), weight.dtype)
    return np.zeros(weight.shape[node.op_type == "Gemm" and not node.attributes.get("transB")], weight.dtype)


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
