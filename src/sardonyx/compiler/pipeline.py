"""The whole compiler, from a graph to optimized loop IR, as lists of named stages.

`SARDONYX_DUMP=lower,fuse_into_producers` prints the IR after those stages, and `SARDONYX_DUMP=all` after each.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.loop_ir.printer import format_plan
from sardonyx.compiler.loop_ir.verifier import verify
from sardonyx.compiler.lowering.constant_nodes import Host
from sardonyx.compiler.lowering.emitter import Emitter
from sardonyx.compiler.lowering.planner import Planner
from sardonyx.compiler.options import Capabilities, Options, Precision, Tuning
from sardonyx.compiler.passes import (
    attention_operands,
    back_to_back,
    dead_code,
    dead_rows,
    fusion,
    in_place,
    numerics,
    rematerialization,
    reordering,
    requantization,
)
from sardonyx.errors import InputError
from sardonyx.ir import dims
from sardonyx.ir.dims import Example
from sardonyx.ir.graph import Graph
from sardonyx.ir.printer import format_graph
from sardonyx.ir.types import ValueType
from sardonyx.limits import check_time
from sardonyx.ops.registry import Registry
from sardonyx.transforms import common_subexpressions, folding, inlining, pointwise_convolutions, pruning
from sardonyx.transforms.patterns import attention, identities, padded_convolution, text_vectorizer, transposes
from sardonyx.transforms.quantization import blocks, integers, precision, qoperators

#: Graph to graph. These run once for a graph, whatever its input shapes.
REWRITES: Sequence[Callable[[Graph, Registry], Graph]] = (
    inlining.inline_functions,
    folding.fold_constants,
    qoperators.expand_qoperators,
    identities.remove_identities,
    transposes.merge_transposes,
    padded_convolution.merge_padding_into_convolutions,
    common_subexpressions.eliminate_common_subexpressions,
    pointwise_convolutions.convolve_at_lower_resolution,
    integers.compute_in_integers,
    blocks.pack_block_quantized_weights,
    pruning.remove_dead_nodes,
    attention.fuse_attention,
    text_vectorizer.merge_text_vectorizers,
    pruning.remove_dead_nodes,
)

#: These follow `REWRITES` if the user asks for a lower precision.
LOSSY_REWRITES: Mapping[Precision, Sequence[Callable[[Graph, Registry], Graph]]] = {
    "float32": (),
    "bfloat16": (precision.round_weights_to_bfloat16, identities.remove_identities),
    "int8": (
        precision.quantize_dynamically,
        identities.remove_identities,
        common_subexpressions.eliminate_common_subexpressions,
    ),
}

#: On the loop IR, in place. These run after lowering, once for each specialization.
PASSES: Sequence[Callable[[Plan, Tuning], None]] = (
    in_place.update_caches_in_place,
    in_place.split_off_updates,
    dead_code.eliminate_dead_code,
    rematerialization.rematerialize_activations,
    requantization.fuse_dequantization_into_readers,
    fusion.fuse_into_reductions,
    fusion.fuse_into_producers,
    fusion.fuse_into_consumers,
    fusion.fuse_sibling_reductions,
    fusion.fuse_loop_bodies_again,
    attention_operands.read_attention_operands_in_place,
    requantization.simplify_requantization,
    requantization.look_up_bytes_in_registers,
    numerics.multiply_by_reciprocals,
    numerics.widen_means,
    numerics.shorten_exponentials,
    back_to_back.fuse_back_to_back_gemms,
    dead_rows.eliminate_dead_rows,
    reordering.hoist_reductions,
    reordering.group_independent_scans,
    rematerialization.rematerialize_cheap_values,
    dead_code.eliminate_dead_code,
    in_place.carry_states_in_place,
    in_place.update_inputs_in_place,
)

STAGES = ("load", *(each.__name__ for each in REWRITES), "lower", *(each.__name__ for each in PASSES))


@dataclass(frozen=True)
class Compiler:
    host: Host
    capabilities: Capabilities
    options: Options
    precision: Precision = "float32"

    def __post_init__(self) -> None:
        for name in self._dumped - {*self._stages}:
            raise InputError(f"SARDONYX_DUMP names no stage {name!r}; use 'all' or some of {', '.join(self._stages)}")

    def rewrite(self, graph: Graph) -> Graph:
        self._dump("load", partial(format_graph, graph))
        for rewrite in (*REWRITES, *LOSSY_REWRITES[self.precision]):
            check_time()
            graph = rewrite(graph, self.host.registry)
            self._dump(rewrite.__name__, partial(format_graph, graph))
        return graph

    def lower(
        self, graph: Graph, types: Sequence[ValueType], updates: Mapping[str, str], example: Example, may_break: bool
    ) -> Plan:
        """`types` are those of the inputs and captures. What they leave open, `example` settles and guards."""
        # Unknown sizes are numbered afresh, so that a plan does not depend on what the process did before.
        with example, dims.numbering(example.sizes):
            emitter = Emitter(
                self.capabilities, self.options.tuning, may_round_to_bfloat16=self.precision == "bfloat16"
            )
            plan = Planner(graph, types, self.host, emitter, example.sizes, may_break, self.rewrite).plan(updates)
        self._check("lower", plan, example)
        return plan

    def optimize(self, plan: Plan, example: Example) -> None:
        for each in PASSES:
            check_time()
            each(plan, self.options.tuning)
            self._check(each.__name__, plan, example)

    @property
    def _stages(self) -> list[str]:
        return [*dict.fromkeys((*STAGES, *(each.__name__ for each in LOSSY_REWRITES[self.precision])))]

    @cached_property
    def _dumped(self) -> set[str]:
        names = set(self.options.dump.replace(",", " ").split()) - {"0"}
        return set(self._stages) if names & {"all", "1"} else names

    def _check(self, stage: str, plan: Plan, example: Example) -> None:
        self._dump(stage, partial(format_plan, plan))
        if self.options.verify:
            verify(plan, example.sizes, stage)

    def _dump(self, stage: str, text: Callable[[], str]) -> None:
        if stage in self._dumped:
            print(f"# after {stage}\n{text()}\n", file=sys.stderr)
