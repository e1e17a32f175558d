"""Calls for a matrix product: packing what needs it, then multiplying with the loop as the epilogue."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sardonyx.backends.cpu.codegen.packing import PackKernel
from sardonyx.backends.cpu.codegen.product_tasks import MOST_STREAMS, Factors, ProductTask, ProductTaskArguments, Stream
from sardonyx.backends.cpu.codegen.products import MultiplyKernel
from sardonyx.backends.cpu.codegen.records import axes_record, innermost_stride
from sardonyx.backends.cpu.codegen.tiles import Tiles, tile_height, widest_panel
from sardonyx.backends.cpu.plan.steps import Loop, Product
from sardonyx.backends.cpu.plan.tensors import Buffer, Tensor, merged_axes, nominal
from sardonyx.backends.cpu.schedule.blocking import Machine
from sardonyx.backends.cpu.schedule.calls import Call, Entry, address, choose, in_bytes, scratch_memory
from sardonyx.backends.cpu.schedule.loops import fit
from sardonyx.backends.cpu.schedule.packing import pack_call, packer
from sardonyx.backends.cpu.schedule.product_blocks import DEEPEST, Tiling, block_product, block_whole_rows, depth_blocks
from sardonyx.backends.cpu.target import Target
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim

#: Given a constant right side, the call that packs it and the panels' width, makes that call now, and fills in its
#: output buffer.
PackNow = Callable[[Tensor, Call, int], None]

#: A transposed left side is worth packing if it has this many rows, and meets this many columns.
_WORTH_PACKING = 128
_MANY_COLUMNS = 384
#: As in a network's first convolution, with its few channels.
_SHORT_RUN = 12
#: Rows from which a single short run is worth a kernel of its own.
_WORTH_UNROLLING = 8192


class Setting(NamedTuple):
    """Where a step runs."""

    machine: Machine
    #: The sides that calls have packed so far, by their source, its batch rank and the panels' width.
    packed: dict[tuple[Tensor, int, int], Tensor]
    #: In a recurrence: its counter, and what changes from turn to turn.
    counter: Tensor | None = None
    changing: frozenset[Buffer] = frozenset()


class ProductScheduler:
    """Makes the calls of one step. In a recurrence all packing gets calls of its own, which can be moved out."""

    def __init__(self, target: Target, pack_now: PackNow, setting: Setting) -> None:
        self._target, self._pack_now, self._setting, self._machine = target, pack_now, setting, setting.machine
        self._packing: list[Call] = []
        self._reads: list[Buffer] = []

    def calls(self, loop: Loop) -> list[Call]:
        stages = [loop.feeder, loop] if loop.feeder else [loop]
        factors = [self._factors(stage, writes_tile=stage is not loop) for stage in stages]
        product, space, first, last = stages[0].product, stages[0].space, factors[0], factors[-1]
        assert product is not None
        batches, rows = dims.product(space[: product.batch_rank]), dims.product(space[product.batch_rank : -1])
        depth = first.runs * first.run_length
        height = tile_height(self._target, first.panel_width // self._target.lanes, product.group)
        has_groups = 0 < nominal(innermost_stride(first.left_batches)) < nominal(innermost_stride(first.left_rows))
        tiling = Tiling(self._machine, height, first.panel_width, first.pack != 0, has_groups)
        if loop.feeder or loop.reduced:
            padded = [dims.ceil_divide(each.columns, each.panel_width) * each.panel_width for each in factors]
            second_room = padded[-1] * first.columns * 4 if loop.feeder and last.pack else 0
            row_length = dims.maximum(padded[0], padded[-1])
            blocks = choose(block_whole_rows, tiling, batches, rows, first.columns, depth, row_length, second_room)
        else:
            blocks = choose(
                block_product,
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
        arguments = ProductTaskArguments(
            first=first._replace(room=blocks.room, room_depth=blocks.room_depth),
            second=last._replace(room=blocks.second_room) if loop.feeder else 0,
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
            turn=address(self._setting.counter) if self._setting.counter else 0,
        )
        products_per_row = sum(each.runs * each.run_length * each.columns for each in factors) * product.group
        call = Call(
            ProductTask(),
            blocks.tasks,
            arguments,
            inputs=[*self._reads, *(tensor.buffer for stage in stages for _, tensor in stage.loads())],
            outputs=loop.writes(),
            title="attention" if loop.feeder else "integer product" if product.group > 1 else "product",
            sizes=(
                *([] if batches == 1 else [batches]),
                rows,
                depth * product.group,
                *(each.columns for each in factors),
            ),
            nodes=loop.nodes,
            operations=2 * batches * rows * products_per_row,
            scratch={scratch.buffer: blocks.scratch},
        )
        return [*self._packing, call]

    def _factors(self, loop: Loop, *, writes_tile: bool) -> Factors:
        product, columns = loop.product, loop.space[-1]
        assert product is not None
        vectors = self._panel_vectors(columns, product.group)
        width, height = vectors * self._target.lanes, tile_height(self._target, vectors, product.group)
        pack, pack_arguments = packer(product.right, product.batch_rank, width, self._target.lanes)
        tasks_pack = self._setting.counter is None and _suits_tasks(product, pack)
        right = product.right if tasks_pack else self._packed(product.right, product.batch_rank, width)
        self._reads.append(right.buffer)
        if not loop.feeder:
            product = self._with_packed_left(product, height)
            self._reads.append(product.left.buffer)
        left, batch_rank, outer = product.left, product.batch_rank, product.batch_rank + product.row_rank
        depth = [(loop.feeder.space[-1], 4)] if loop.feeder else in_bytes(left, left.axes[outer:])
        *run_axes, (length, step) = depth or [(1, 4)]
        runs = dims.product(size for size, _ in run_axes)
        blocks = choose(depth_blocks, runs, length)
        streams = () if writes_tile else _streams(loop)
        needs_epilogue = not (streams and _only_stores(loop, width))
        epilogue = fit(loop, self._target.lanes, width, writes_tile=writes_tile) if needs_epilogue else None
        fixed_step = next((each for each in (4, 4 * height) if each == step), None)
        is_often = run_axes or nominal(dims.product(loop.space[:-1])) >= _WORTH_UNROLLING
        short_runs = length if is_often and step == 4 and isinstance(length, int) and length <= _SHORT_RUN else 0
        return Factors(
            multiply=Entry(MultiplyKernel(Tiles(vectors, fixed_step, product.group, short_runs))),
            left=0 if loop.feeder else address(left),
            left_batches=axes_record(in_bytes(left, left.axes[:batch_rank])),
            left_rows=axes_record(in_bytes(left, left.axes[batch_rank:outer])),
            left_runs=axes_record(run_axes),
            runs=runs,
            run_length=length,
            step=step,
            columns=columns,
            panel_width=width,
            runs_per_block=blocks.runs,
            piece_length=blocks.length,
            right=0 if tasks_pack else address(right),
            right_batches=0 if tasks_pack else axes_record(in_bytes(right, right.axes[:batch_rank])),
            pack=Entry(pack) if tasks_pack else 0,
            pack_arguments=pack_arguments if tasks_pack else 0,
            room=0,
            room_depth=runs * length,
            epilogue=Entry(epilogue.kernel) if epilogue else 0,
            epilogue_arguments=epilogue.arguments if epilogue else 0,
            streams=streams,
            stream_count=len(streams),
        )

    def _with_packed_left(self, product: Product, height: int) -> Product:
        """Read where it lies, a transposed left side, as in a weight's gradient, costs a cache line at each step."""
        left, batch_rank, outer = product.left, product.batch_rank, product.batch_rank + product.row_rank
        rows = merged_axes(left.axes[batch_rank:outer])
        is_transposed = len(rows) == 1 and rows[0][1] == 1 and len(left.shape) > outer
        if not is_transposed or min(nominal(rows[0][0]), nominal(product.right.shape[-1])) < _WORTH_PACKING:
            return product
        packed = self._packed(left.with_axes([*left.axes[:batch_rank], *left.axes[outer:], *rows]), batch_rank, height)
        *batches, panels, depth, lanes = packed.axes
        return replace(product, left=packed.with_axes([*batches, panels, lanes, depth]), row_rank=2)

    def _packed(self, source: Tensor, batch_rank: int, width: int) -> Tensor:
        if (key := (source, batch_rank, width)) in self._setting.packed:
            return self._setting.packed[key]
        packed, call = pack_call(source, batch_rank, width, self._machine)
        if source.buffer not in self._setting.changing:
            self._setting.packed[key] = packed
        if source.array is None:
            self._packing.append(call)
        else:
            self._pack_now(source, call, width)
        return packed

    def _panel_vectors(self, columns: Dim, group: int) -> int:
        """The widest panel, unless another wastes much less on padding."""
        widest = widest_panel(self._target)
        if not isinstance(columns, int):
            return widest
        needed = -(-columns // self._target.lanes)
        if needed == 3 and group == 1:  # Even with sixteen registers, that beats three panels or two padded ones.
            return needed
        return min(range(widest, 0, -1), key=lambda vectors: -(-needed // vectors) * (vectors + 0.4))


def _suits_tasks(product: Product, pack: PackKernel) -> bool:
    """Whether each task should pack its own block of the right side, which then never travels to memory and back.

    Tasks that share their columns repeat that work. It is too much if they gather, or if the columns are so few that
    all tasks share them and the depth is too great for a thread to keep what it has packed.
    """
    right, batch_rank = product.right, product.batch_rank
    if right.array is not None or pack.contiguous is None:
        return False
    batches, depth = (nominal(dims.product(each)) for each in (right.shape[:batch_rank], right.shape[batch_rank:-1]))
    return depth <= DEEPEST or batches * nominal(right.shape[-1]) >= _MANY_COLUMNS


def _only_stores(loop: Loop, width: int) -> bool:
    """Whether the loop merely copies the product to a place that whole tiles can be written to."""
    assert loop.product is not None
    into, value, *_ = loop.stores[0]
    rows = merged_axes(into.axes[loop.product.batch_rank : -1])
    return len(loop.stores) == len(rows) == 1 and value.operation == "tile" and loop.space[-1] % width == 0


def _streams(loop: Loop) -> tuple[Stream, ...]:
    """The operands of an epilogue that are worth fetching ahead of it."""
    tensors = [
        *(store.tensor for store in loop.stores),
        *(tensor for each, tensor in loop.loads() if not each.operands),
    ]
    streams = []
    for tensor in dict.fromkeys(tensors):
        rows = in_bytes(tensor, tensor.axes[:-1])
        if tensor.dtype.itemsize == 4 and tensor.strides[-1] == 1 and rows and rows[-1][1] != 0:
            streams.append(Stream(address(tensor), axes_record(rows), rows[-1][1]))
    return tuple(streams[:MOST_STREAMS])
