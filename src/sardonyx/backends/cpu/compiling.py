"""From a graph to an artifact, through the compiler, the scheduler and the code generator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sardonyx.backends.cpu import jit
from sardonyx.backends.cpu.block_formats import dot_product
from sardonyx.backends.cpu.codegen.binder import BinderKernel
from sardonyx.backends.cpu.codegen.builder import Kernel
from sardonyx.backends.cpu.codegen.elements import STORED
from sardonyx.backends.cpu.codegen.gemm_tasks import GemmTask
from sardonyx.backends.cpu.codegen.gemm_tiles import widest_panel
from sardonyx.backends.cpu.codegen.runner import RunnerKernel
from sardonyx.backends.cpu.codegen.tasks import LoopTask, PackTask
from sardonyx.backends.cpu.linking import link, standalone
from sardonyx.backends.cpu.routines.top_k import MAX_ROW_LENGTH
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.specialization import Uncompiled
from sardonyx.backends.cpu.target import Target
from sardonyx.backends.cpu.weight_formats import FORMATS
from sardonyx.compiler.loop_ir.plan import Plan
from sardonyx.compiler.options import Capabilities
from sardonyx.compiler.pipeline import Compiler
from sardonyx.ir.constants import Initializers
from sardonyx.ir.dims import Example
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import SMALL, ValueType
from sardonyx.runtime.artifact import Artifact
from sardonyx.runtime.guards import Signature, with_equalities
from sardonyx.runtime.sizes import SizeBuilder

if TYPE_CHECKING:
    from sardonyx.backends.cpu.device import CpuDevice


class GraphCompiler:
    """Compiles the specializations of one graph. The graph rewrites run once for all of them."""

    def __init__(self, device: CpuDevice, graph: Graph, updates: Mapping[str, str], *, may_break: bool) -> None:
        self._device, self._names, self._updates, self._may_break = device, graph.inputs, updates, may_break
        self._compiler = compiler_for(device)
        if device.threads > 1:
            jit.compile_in_background(_usual_kernels(graph), device.options.target)
        self._graph = self._compiler.rewrite(graph)

    def compile(
        self, types: Sequence[ValueType], inputs: Sequence[Any], inherited: Mapping[str, int]
    ) -> Artifact | Uncompiled:
        device = self._device
        plan, example = self._lower(types, inputs, inherited)
        if (simpler := with_equalities(types, example.guards)) != types:
            plan, example = self._lower(types := simpler, inputs, inherited)
        self._compiler.optimize(plan, example)
        context = Context(device.options.target, device.machine, SizeBuilder(), example, standalone, device.slabs)
        try:
            return link(plan, self._names, types, context, device.weights)
        except jit.NotCompilable as reason:
            return Uncompiled(Signature(types, list(example.guards)), str(reason))

    def _lower(
        self, types: Sequence[ValueType], inputs: Sequence[Any], inherited: Mapping[str, int]
    ) -> tuple[Plan, Example]:
        sizes = Signature(types).sizes_for(inputs, inherited)
        assert sizes is not None
        example = Example(sizes)
        return self._compiler.lower(self._graph, types, self._updates, example, self._may_break), example


def _usual_kernels(graph: Graph) -> list[Kernel]:
    """The kernels that do not depend on the graph. Only a graph with weights is likely to need the last two."""
    kernels: list[Kernel] = [RunnerKernel(), BinderKernel(), LoopTask()]
    has_weights = any(each.size > SMALL for each in Initializers.of(graph.initializers).constants.values())
    return [*kernels, PackTask(), GemmTask()] if has_weights else kernels


def compiler_for(device: CpuDevice) -> Compiler:
    return Compiler(device.runner, _capabilities_of(device.options.target), device.options, device.precision)


def _capabilities_of(target: Target) -> Capabilities:
    return Capabilities(
        lanes=target.lanes,
        element_types=frozenset(STORED),
        converts_float16=target.converts_float16,
        gemm_types=frozenset(types for types, each in FORMATS.items() if each.microkernel(target)),
        saturating_panel=widest_panel(target) * target.lanes if target.adds_bytes_in_int16 else 0,
        quantizes_activations=dot_product(target) is not None,
        longest_top_k=MAX_ROW_LENGTH,
    )
