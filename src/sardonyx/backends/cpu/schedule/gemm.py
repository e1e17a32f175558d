"""Calls for a matrix product: packing what needs it, then multiplying with the loop as the epilogue."""

from __future__ import annotations

from dataclasses import replace

from sardonyx.backends.cpu.codegen.arguments import C_BYTES, axes_buffer, innermost_stride
from sardonyx.backends.cpu.codegen.gemm_blocks import MultiplyKernel
from sardonyx.backends.cpu.codegen.gemm_tasks import MOST_STREAMS, Factors, GemmTask, GemmTaskArguments, Stream
from sardonyx.backends.cpu.codegen.gemm_tiles import Tiles, tile_height, widest_panel
from sardonyx.backends.cpu.codegen.packing import PackKernel
from sardonyx.backends.cpu.options import ScheduleTuning
from sardonyx.backends.cpu.schedule.calls import Entry, KernelCall, address, in_bytes, scratch_memory
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.schedule.gemm_blocking import Tiling, block_gemm, block_whole_rows, k_block
from sardonyx.backends.cpu.schedule.loops import fit
from sardonyx.backends.cpu.schedule.packing import pack, packer
from sardonyx.backends.cpu.weight_formats import FORMATS, WeightFormat
from sardonyx.compiler.loop_ir.steps import FLOAT32_GEMM, GemmOp, LoopNest
from sardonyx.compiler.loop_ir.tensors import Buffer, Tensor, merged_axes, nominal
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.types import static


class GemmScheduler:
    """Makes the calls of one step. In a for loop all packing gets calls of its own, which can be hoisted."""

    def __init__(self, context: Context) -> None:
        self._context, self._target, self._tuning = context, context.target, context.tuning
        self._packing: list[KernelCall] = []
        self._reads: list[Buffer] = []

    def calls(self, loop: LoopNest) -> list[KernelCall]:
        stages = [loop.a_producer, loop] if loop.a_producer else [loop]
        factors = [self._factors(stage, writes_tile=stage is not loop) for stage in stages]
        gemm, space, first, last = stages[0].gemm, stages[0].space, factors[0], factors[-1]
        assert gemm is not None
        batches, rows = dims.product(space[: gemm.batch_rank]), dims.product(space[gemm.batch_rank : -1])
        depth = first.runs * first.run_length
        form, context = FORMATS[gemm.types], self._context
        height = tile_height(self._target, first.panel_width // self._target.lanes, form)
        has_groups = 0 < nominal(innermost_stride(first.left_batches)) < nominal(innermost_stride(first.left_rows))
        tiling = Tiling(height, first.panel_width, form.a_bytes, form.b_bytes, first.pack != 0, has_groups)
        if loop.a_producer or loop.reduced:
            padded = [dims.ceil_divide(each.columns, each.panel_width) * each.panel_width for each in factors]
            second_room = padded[-1] * first.columns * form.b_bytes if loop.a_producer and last.pack else 0
            row_length = dims.maximum(padded[0], padded[-1])
            blocks = context.blocks(
                block_whole_rows, tiling, batches, rows, first.columns, depth, row_length, second_room
            )
        else:
            blocks = context.blocks(
                block_gemm,
                tiling,
                batches,
                rows,
                first.columns,
                first.runs,
                first.run_length,
                innermost_stride(first.left_rows),
                first.step,
            )
        scratch = scratch_memory()
        arguments = GemmTaskArguments(
            first=first._replace(room=blocks.room, room_depth=blocks.room_depth),
            second=last._replace(room=blocks.second_room) if loop.a_producer else 0,
            rows=rows,
            row_block=blocks.rows,
            column_block=blocks.columns,
            strip_rows=blocks.strip_rows,
            fetch_stride=blocks.fetch_stride,
            fetch_pace=blocks.fetch_pace,
            rows_first=blocks.rows_first,
            interleaved=blocks.interleaved,
            fetches_streams=blocks.fetches_streams,
            scratch=address(scratch),
            scratch_bytes=blocks.scratch_per_thread,
            tile_stride=blocks.tile_stride,
            turn=address(self._context.counter) if self._context.counter else 0,
        )
        products_per_row = sum(each.runs * each.run_length * each.columns for each in factors) * gemm.types.group
        call = KernelCall(
            GemmTask(),
            blocks.tasks,
            arguments,
            inputs=[*self._reads, *(tensor.buffer for stage in stages for _, tensor in stage.loads())],
            outputs=loop.writes(),
            kind="attention" if loop.a_producer else "gemm" if gemm.types == FLOAT32_GEMM else "integer gemm",
            sizes=(
                *([] if batches == 1 else [batches]),
                rows,
                depth * gemm.types.group,
                *(each.columns for each in factors),
            ),
            nodes=loop.nodes,
            operations=2 * batches * rows * products_per_row,
            scratch={scratch.buffer: blocks.scratch},
        )
        return [*self._packing, call]

    def _factors(self, loop: LoopNest, *, writes_tile: bool) -> Factors:
        gemm, columns = loop.gemm, loop.space[-1]
        assert gemm is not None
        form = FORMATS[gemm.types]
        vectors = self._panel_vectors(columns, form)
        width, height = vectors * self._target.lanes, tile_height(self._target, vectors, form)
        pack_kernel, pack_arguments = packer(gemm.b, gemm.batch_rank, width, form, self._target.lanes)
        tasks_pack = self._context.counter is None and _suits_tasks(gemm, pack_kernel, self._tuning)
        right = gemm.b if tasks_pack else self._packed(gemm.b, gemm.batch_rank, width, form)
        self._reads.append(right.buffer)
        if not loop.a_producer:
            gemm = self._with_packed_left(gemm, height)
            self._reads.append(gemm.a.buffer)
        left, batch_rank, outer = gemm.a, gemm.batch_rank, gemm.batch_rank + gemm.row_rank
        depth = [(loop.a_producer.space[-1], C_BYTES)] if loop.a_producer else in_bytes(left, left.axes[outer:])
        *run_axes, (length, step) = depth or [(1, form.a_bytes)]
        runs = dims.product(size for size, _ in run_axes)
        blocks = self._context.blocks(k_block, runs, length)
        streams = () if writes_tile else _streams(loop)
        needs_epilogue = not (streams and _only_stores(loop, width))
        epilogue = fit(loop, self._context, width, writes_tile=writes_tile) if needs_epilogue else None
        fixed_step = next((each for each in (form.a_bytes, form.a_bytes * height) if each == step), None)
        is_often = run_axes or nominal(dims.product(loop.space[:-1])) >= self._tuning.min_unrolled_rows
        is_short = isinstance(length, int) and length <= self._tuning.short_k
        short_runs = length if is_often and step == form.a_bytes and is_short else 0
        return Factors(
            multiply=Entry(MultiplyKernel(Tiles(vectors, fixed_step, form, static(short_runs)))),
            left=0 if loop.a_producer else address(left),
            left_batches=axes_buffer(in_bytes(left, left.axes[:batch_rank])),
            left_rows=axes_buffer(in_bytes(left, left.axes[batch_rank:outer])),
            left_runs=axes_buffer(run_axes),
            runs=runs,
            run_length=length,
            step=step,
            columns=columns,
            panel_width=width,
            panel_row_bytes=width * form.b_bytes,
            runs_per_block=blocks.runs,
            piece_length=blocks.length,
            right=0 if tasks_pack else address(right),
            right_batches=0 if tasks_pack else axes_buffer(in_bytes(right, right.axes[:batch_rank])),
            pack=Entry(pack_kernel) if tasks_pack else 0,
            pack_arguments=pack_arguments if tasks_pack else 0,
            room=0,
            room_depth=runs * length,
            epilogue=Entry(epilogue.kernel) if epilogue else 0,
            epilogue_arguments=epilogue.arguments if epilogue else 0,
            streams=streams,
            stream_count=len(streams),
        )

    def _with_packed_left(self, gemm: GemmOp, height: int) -> GemmOp:
        """Read where it lies, a transposed left side, as in a weight's gradient, costs a cache line at each step."""
        left, batch_rank, outer = gemm.a, gemm.batch_rank, gemm.batch_rank + gemm.row_rank
        rows = merged_axes(left.axes[batch_rank:outer])
        is_transposed = len(rows) == 1 and rows[0][1] == 1 and len(left.shape) > outer and gemm.types == FLOAT32_GEMM
        if not is_transposed or min(nominal(rows[0][0]), nominal(gemm.b.shape[-1])) < self._tuning.min_packed_a:
            return gemm
        packed = self._packed(
            left.with_axes([*left.axes[:batch_rank], *left.axes[outer:], *rows]),
            batch_rank,
            height,
            FORMATS[gemm.types],
        )
        *batches, panels, depth, lanes = packed.axes
        return replace(gemm, a=packed.with_axes([*batches, panels, lanes, depth]), row_rank=2)

    def _packed(self, source: Tensor, batch_rank: int, width: int, form: WeightFormat) -> Tensor:
        if (key := (source, batch_rank, width)) in self._context.packed:
            return self._context.packed[key]
        packed, call = pack(self._context, source, batch_rank, width, form)
        if source.buffer not in self._context.changing:
            self._context.packed[key] = packed
        if call:
            self._packing.append(call)
        return packed

    def _panel_vectors(self, columns: Dim, form: WeightFormat) -> int:
        """The widest panel, unless another wastes much less on padding."""
        widest = widest_panel(self._target)
        if not isinstance(columns, int):
            return widest
        needed = -(-columns // self._target.lanes)
        if (
            needed == 3 and form.types == FLOAT32_GEMM
        ):  # Even with sixteen registers, that beats three panels or two padded ones.
            return needed
        return min(range(widest, 0, -1), key=lambda vectors: -(-needed // vectors) * (vectors + 0.4))


def _suits_tasks(gemm: GemmOp, kernel: PackKernel, tuning: ScheduleTuning) -> bool:
    """Whether each task should pack its own block of the right side, which then never travels to memory and back.

    Tasks that share their columns repeat that work. It is too much if they gather, or if the columns are so few that
    all tasks share them and the depth is too great for a thread to keep what it has packed.
    """
    right, batch_rank = gemm.b, gemm.batch_rank
    if right.is_constant or kernel.contiguous is None:
        return False
    batches, depth = (nominal(dims.product(each)) for each in (right.shape[:batch_rank], right.shape[batch_rank:-1]))
    return depth <= tuning.max_k_block or batches * nominal(right.shape[-1]) >= tuning.many_columns


def _only_stores(loop: LoopNest, width: int) -> bool:
    """Whether the loop merely copies the product to a place that whole tiles can be written to."""
    assert loop.gemm is not None
    into, value, *_ = loop.stores[0]
    rows = merged_axes(into.axes[loop.gemm.batch_rank : -1])
    return len(loop.stores) == len(rows) == 1 and value.operation == "gemm" and loop.space[-1] % width == 0


def _streams(loop: LoopNest) -> tuple[Stream, ...]:
    """The operands of an epilogue that are worth fetching ahead of it."""
    tensors = [
        *(store.tensor for store in loop.stores),
        *(tensor for each, tensor in loop.loads() if not each.operands),
    ]
    streams = []
    for tensor in dict.fromkeys(tensors):
        rows = in_bytes(tensor, tensor.axes[:-1])
        if tensor.dtype.itemsize == C_BYTES and tensor.strides[-1] == 1 and rows and rows[-1][1] != 0:
            streams.append(Stream(address(tensor), axes_buffer(rows), rows[-1][1]))
    return tuple(streams[:MOST_STREAMS])
