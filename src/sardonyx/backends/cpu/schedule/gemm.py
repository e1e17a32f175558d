"""Schedules a GEMM: any calls that pack its operands, then the call that multiplies and runs the epilogue."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, TypeAlias

from sardonyx.backends.cpu.block_formats import Panels
from sardonyx.backends.cpu.codegen.arguments import C_BYTES, axes_buffer, innermost_stride
from sardonyx.backends.cpu.codegen.block_decoding import DecodeArguments, DecodeKernel
from sardonyx.backends.cpu.codegen.block_tiles import BlockTileConfig
from sardonyx.backends.cpu.codegen.builder import Kernel
from sardonyx.backends.cpu.codegen.gemm_blocks import MacroKernel
from sardonyx.backends.cpu.codegen.gemm_tasks import (
    MAX_OPERANDS,
    EpilogueOperand,
    GemmArguments,
    GemmTask,
    GemmTaskArguments,
)
from sardonyx.backends.cpu.codegen.gemm_tiles import TileConfig, widest_panel
from sardonyx.backends.cpu.codegen.packing import PackKernel
from sardonyx.backends.cpu.codegen.saturating_tiles import SaturatingTileConfig, find_hazards
from sardonyx.backends.cpu.options import ScheduleTuning
from sardonyx.backends.cpu.schedule.calls import KernelAddress, KernelCall, address, in_bytes, scratch_memory
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.schedule.gemm_blocking import Tiling, block_gemm, block_whole_rows, k_block
from sardonyx.backends.cpu.schedule.loops import schedule_loop
from sardonyx.backends.cpu.schedule.packing import pack, pack_block_quantized, packer
from sardonyx.backends.cpu.weight_formats import FORMATS, WeightFormat
from sardonyx.compiler.loop_ir.steps import BYTE_GEMM, FLOAT32_GEMM, GemmOp, GemmTypes, LoopNest
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor, merged_axes, nominal
from sardonyx.ir import dims
from sardonyx.ir.constants import Constant
from sardonyx.ir.dims import Dim
from sardonyx.ir.dtypes import FLOAT32
from sardonyx.ir.narrow import UINT8
from sardonyx.ir.types import static

_Config: TypeAlias = TileConfig | BlockTileConfig
#: The tiles for B's format, the tensor that tasks read and, if they pack it, the kernel for that and its arguments.
_OperandB: TypeAlias = tuple[_Config, Tensor, tuple[Kernel, tuple[Any, ...]] | None]


class GemmScheduler:
    """Makes the calls of one step. In a for loop, packing always gets calls of its own, so that it can be hoisted."""

    def __init__(self, context: Context) -> None:
        self._context, self._target, self._tuning = context, context.target, context.tuning
        self._packing: list[KernelCall] = []
        self._reads: list[Buffer] = []

    def calls(self, loop: LoopNest) -> list[KernelCall]:
        stages = [loop.a_producer, loop] if loop.a_producer else [loop]
        gemms, configs = zip(
            *(self._gemm_arguments(each, writes_next_a=each is not loop) for each in stages), strict=True
        )
        gemm, space, first, last = stages[0].gemm, stages[0].space, gemms[0], gemms[-1]
        assert gemm is not None
        batches, rows = dims.product(space[: gemm.batch_rank]), dims.product(space[gemm.batch_rank : -1])
        k = first.segments * first.segment_length
        config, context = configs[0], self._context
        has_groups = 0 < nominal(innermost_stride(first.a_batch_axes)) < nominal(innermost_stride(first.a_row_axes))
        tiling = Tiling(
            config.height(self._target),
            first.panel_width,
            config.a_bytes,
            config.b_bytes,
            first.pack_kernel != 0,
            has_groups,
            config.step_cost,
        )
        if loop.a_producer or loop.reduced:
            padded = [dims.ceil_divide(each.columns, each.panel_width) * each.panel_width for each in gemms]
            second_b_bytes = padded[-1] * first.columns * config.b_bytes if loop.a_producer and last.pack_kernel else 0
            row_length = dims.maximum(padded[0], padded[-1])
            blocks = context.blocks(
                block_whole_rows, tiling, batches, rows, first.columns, k, row_length, second_b_bytes
            )
        else:
            blocks = context.blocks(
                block_gemm,
                tiling,
                batches,
                rows,
                first.columns,
                first.segments,
                first.segment_length,
                innermost_stride(first.a_row_axes),
                first.k_stride,
            )
        scratch = scratch_memory()
        arguments = GemmTaskArguments(
            first=first._replace(packed_b_offset=blocks.packed_b_offset, packed_b_k=blocks.packed_b_k),
            second=last._replace(packed_b_offset=blocks.second_packed_b_offset) if loop.a_producer else 0,
            rows=rows,
            task_rows=blocks.task_rows,
            task_columns=blocks.task_columns,
            m_block=blocks.m_block,
            a_prefetch_per_panel=blocks.a_prefetch_per_panel,
            a_prefetch_per_iteration=blocks.a_prefetch_per_iteration,
            m_innermost=blocks.m_innermost,
            interleaved_batches=blocks.interleaved_batches,
            prefetches_operands=blocks.prefetches_operands,
            scratch=address(scratch),
            scratch_bytes=blocks.scratch_per_thread,
            c_stride=blocks.c_stride,
            loop_counter=address(self._context.counter) if self._context.counter else 0,
        )
        multiply_adds_per_row = (
            sum(each.segments * each.segment_length * each.columns for each in gemms) * gemm.types.group
        )
        call = KernelCall(
            GemmTask(),
            blocks.tasks,
            arguments,
            inputs=[*self._reads, *(tensor.buffer for stage in stages for _, tensor in stage.loads())],
            outputs=loop.writes(),
            kind="attention" if loop.a_producer else _kind(gemm.types),
            sizes=(
                *([] if batches == 1 else [batches]),
                rows,
                k * gemm.types.group,
                *(each.columns for each in gemms),
            ),
            nodes=loop.nodes,
            operations=2 * batches * rows * multiply_adds_per_row,
            scratch={scratch.buffer: blocks.scratch},
        )
        return [*self._packing, call]

    def _gemm_arguments(self, loop: LoopNest, *, writes_next_a: bool) -> tuple[GemmArguments, _Config]:
        """`writes_next_a` marks the first GEMM of a back-to-back pair. `calls` fills in the scratch layout later."""
        gemm, columns = loop.gemm, loop.space[-1]
        assert gemm is not None
        config, b, packing = self._operand_b(gemm, columns)
        width, height = config.width(self._target), config.height(self._target)
        hazards = _hazards_of(b) if isinstance(config, SaturatingTileConfig) else None
        self._reads += [each.buffer for each in (b, hazards) if each]
        if not loop.a_producer:
            gemm = self._with_packed_a(gemm, height)
            self._reads.append(gemm.a.buffer)
        a, batch_rank, outer = gemm.a, gemm.batch_rank, gemm.batch_rank + gemm.row_rank
        k_axes = [(loop.a_producer.space[-1], C_BYTES)] if loop.a_producer else in_bytes(a, a.axes[outer:])
        *segment_axes, (length, k_stride) = k_axes or [(1, config.a_bytes)]
        segments = dims.product(size for size, _ in segment_axes)
        blocks = self._context.blocks(k_block, segments, length)
        operands = () if writes_next_a else _prefetched_operands(loop)
        needs_epilogue = not (operands and _only_stores(loop, width))
        epilogue = schedule_loop(loop, self._context, width, writes_next_a=writes_next_a) if needs_epilogue else None
        if isinstance(config, TileConfig):
            fixed_k_stride = next(
                (each for each in (config.a_bytes, config.a_bytes * height) if each == k_stride), None
            )
            is_hot = segment_axes or nominal(dims.product(loop.space[:-1])) >= self._tuning.min_unrolled_rows
            is_short = isinstance(length, int) and length <= self._tuning.short_k
            unrolled_length = length if is_hot and k_stride == config.a_bytes and is_short else 0
            config = replace(config, k_stride=fixed_k_stride, unrolled_length=static(unrolled_length))
        arguments = GemmArguments(
            macro_kernel=KernelAddress(MacroKernel(config)),
            a=0 if loop.a_producer else address(a),
            a_batch_axes=axes_buffer(in_bytes(a, a.axes[:batch_rank])),
            a_row_axes=axes_buffer(in_bytes(a, a.axes[batch_rank:outer])),
            a_segment_axes=axes_buffer(segment_axes),
            segments=segments,
            segment_length=length,
            k_stride=k_stride,
            columns=columns,
            panel_width=width,
            panel_row_bytes=width * config.b_bytes,
            k_block_segments=blocks.segments,
            k_block_length=blocks.length,
            b=0 if packing else address(b),
            b_batch_axes=0 if packing else axes_buffer(in_bytes(b, b.axes[:batch_rank])),
            hazards=address(hazards) if hazards else 0,
            pack_kernel=KernelAddress(packing[0]) if packing else 0,
            pack_arguments=packing[1] if packing else 0,
            packed_b_offset=0,
            packed_b_k=segments * length,
            epilogue=KernelAddress(epilogue.kernel) if epilogue else 0,
            epilogue_arguments=epilogue.arguments if epilogue else 0,
            operands=operands,
            operand_count=len(operands),
        )
        return arguments, config

    def _operand_b(self, gemm: GemmOp, columns: Dim) -> _OperandB:
        if gemm.types.blocks:
            return self._block_quantized_b(gemm, Panels.on(self._target, gemm.types.blocks))
        weight_format = FORMATS[gemm.types]
        tiles = SaturatingTileConfig if gemm.types == BYTE_GEMM and self._target.adds_bytes_in_int16 else TileConfig
        config = tiles(self._panel_vectors(columns, weight_format), None, weight_format)
        width = config.width(self._target)
        packing = packer(gemm.b, gemm.batch_rank, width, weight_format, self._target.lanes)
        if self._context.counter is None and _should_pack_in_tasks(gemm, packing[0], self._tuning):
            return config, gemm.b, packing
        return config, self._packed(gemm.b, gemm.batch_rank, width, weight_format), None

    def _block_quantized_b(self, gemm: GemmOp, panels: Panels) -> _OperandB:
        rows = static(gemm.b.shape[0 if gemm.types.blocks_along_n else 1])
        packed = pack_block_quantized(self._context, gemm.b.buffer, rows, panels)
        if gemm.types.group > 1:
            return BlockTileConfig(panels, gemm.a.dtype != FLOAT32), packed, None
        kernel = DecodeKernel(panels, gemm.types.blocks_along_n)
        config = TileConfig(kernel.width // self._target.lanes, None, FORMATS[FLOAT32_GEMM])
        return config, packed, (kernel, DecodeArguments(address(packed), packed.shape[1]))

    def _with_packed_a(self, gemm: GemmOp, height: int) -> GemmOp:
        """Packs a large transposed A, as in a weight's gradient. Unpacked, it would cost a cache line per step of K."""
        a, batch_rank, outer = gemm.a, gemm.batch_rank, gemm.batch_rank + gemm.row_rank
        rows = merged_axes(a.axes[batch_rank:outer])
        is_transposed = len(rows) == 1 and rows[0][1] == 1 and len(a.shape) > outer and gemm.types == FLOAT32_GEMM
        if not is_transposed or min(nominal(rows[0][0]), nominal(gemm.b.shape[-1])) < self._tuning.min_packed_a:
            return gemm
        packed = self._packed(
            a.with_axes([*a.axes[:batch_rank], *a.axes[outer:], *rows]),
            batch_rank,
            height,
            FORMATS[gemm.types],
        )
        *batches, panels, k, lanes = packed.axes
        return replace(gemm, a=packed.with_axes([*batches, panels, lanes, k]), row_rank=2)

    def _packed(self, source: Tensor, batch_rank: int, width: int, weight_format: WeightFormat) -> Tensor:
        if (key := (source, batch_rank, width)) in self._context.packed:
            return self._context.packed[key]
        packed, call = pack(self._context, source, batch_rank, width, weight_format)
        if source.buffer not in self._context.changing:
            self._context.packed[key] = packed
        if call:
            self._packing.append(call)
        return packed

    def _panel_vectors(self, columns: Dim, weight_format: WeightFormat) -> int:
        """The panel width in vectors: the widest, unless a narrower one wastes much less on padding."""
        widest = widest_panel(self._target)
        if not isinstance(columns, int):
            return widest
        needed = -(-columns // self._target.lanes)
        # One panel with a vector more, and so fewer rows in a tile, beats several narrow panels or two padded ones.
        if needed == widest + 1 and weight_format.types == FLOAT32_GEMM:
            return needed
        return min(range(widest, 0, -1), key=lambda vectors: -(-needed // vectors) * (vectors + 0.4))


def _hazards_of(packed: Tensor) -> Tensor:
    panels = packed.buffer.constant
    assert panels
    return Tensor.of_constant(
        Constant.derived("hazards", find_hazards, [panels], UINT8, (math.prod(panels.shape[:-2]),))
    )


def _kind(types: GemmTypes) -> str:
    if types.blocks:
        return f"{types.blocks.bits}-bit {'gemm' if types.a == FLOAT32 else 'integer gemm'}"
    return "gemm" if types.c.kind == "f" else "integer gemm"


def _should_pack_in_tasks(gemm: GemmOp, kernel: PackKernel, tuning: ScheduleTuning) -> bool:
    """Whether each task should pack its own block of B, which then stays in cache and is never written to memory.

    Tasks with the same columns repeat that work. That costs too much if packing needs gathers, or if N is so small that
    all tasks have the same columns and K is too large for a thread to keep its packed B for the next task.
    """
    b, batch_rank = gemm.b, gemm.batch_rank
    if b.is_constant or kernel.contiguous is None:
        return False
    batches, k = (nominal(dims.product(each)) for each in (b.shape[:batch_rank], b.shape[batch_rank:-1]))
    return k <= tuning.max_k_block or batches * nominal(b.shape[-1]) >= tuning.many_columns


def _only_stores(loop: LoopNest, width: int) -> bool:
    """Whether the epilogue only copies C, to a tensor that the macro-kernel can write whole tiles to."""
    assert loop.gemm is not None
    into, value, *_ = loop.stores[0]
    rows = merged_axes(into.axes[loop.gemm.batch_rank : -1])
    return len(loop.stores) == len(rows) == 1 and value.operation == "gemm" and loop.space[-1] % width == 0


def _prefetched_operands(loop: LoopNest) -> tuple[EpilogueOperand, ...]:
    """The tensors of an epilogue that are worth prefetching. Those that it stores come first."""
    tensors = [
        *(store.tensor for store in loop.stores),
        *(tensor for each, tensor in loop.loads() if not each.operands),
    ]
    operands = []
    for tensor in dict.fromkeys(tensors):
        rows = in_bytes(tensor, tensor.axes[:-1])
        if tensor.dtype.itemsize == C_BYTES and tensor.strides[-1] == 1 and rows and rows[-1][1] != 0:
            operands.append(EpilogueOperand(address(tensor), axes_buffer(rows), rows[-1][1]))
    return tuple(operands[:MAX_OPERANDS])
