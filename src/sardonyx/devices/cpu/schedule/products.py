"""Calls for a matrix product: packing its right side, then multiplying with the loop as the epilogue."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from sardonyx.devices.cpu.codegen.packing import PackArguments, PackKernel
from sardonyx.devices.cpu.codegen.products import Factors, MultiplyKernel, tile_height, widest_panel
from sardonyx.devices.cpu.codegen.records import axes_record
from sardonyx.devices.cpu.codegen.tasks import ProductTask, ProductTaskArguments
from sardonyx.devices.cpu.plan.steps import Loop, Product
from sardonyx.devices.cpu.plan.tensors import Buffer, Tensor, merged_axes
from sardonyx.devices.cpu.schedule.blocking import Machine, depth_blocks, pack_blocks, product_blocks
from sardonyx.devices.cpu.schedule.calls import Call, Entry, address, choose
from sardonyx.devices.cpu.schedule.loops import fit
from sardonyx.devices.cpu.target import Target
from sardonyx.graph import dims
from sardonyx.graph.dims import Dim
from sardonyx.graph.dtypes import FLOAT32

#: Given a constant right side and the call that packs it, makes that call now, and fills in its output buffer.
PackNow = Callable[[Tensor, Call], None]

_BYTE = np.dtype(np.uint8)


class ProductScheduler:
    def __init__(self, target: Target, machine: Machine, pack_now: PackNow) -> None:
        self._target, self._machine, self._pack_now = target, machine, pack_now

    def calls(self, loop: Loop) -> list[Call]:
        first = loop.feeder or loop
        assert first.product is not None
        packing: list[Call] = []
        packed: list[Buffer] = []
        factors = [self._factors(each, loop, packing, packed) for each in ((first, loop) if loop.feeder else (loop,))]
        batch_rank = first.product.batch_rank
        batches, rows = dims.product(first.space[:batch_rank]), dims.product(first.space[batch_rank:-1])
        depths = [each.runs * each.run_length for each in factors]
        padded = [dims.ceil_divide(each.columns, each.panel_width) * each.panel_width for each in factors]
        row_length = dims.maximum(padded[0], padded[-1]) if loop.feeder or loop.reduced else 0
        width = factors[0].panel_width
        blocks = choose(
            product_blocks,
            *(self._machine, batches, rows, factors[0].columns, depths[0]),
            *(tile_height(self._target, width // self._target.lanes, first.product.group), width, row_length),
        )
        scratch = Tensor(Buffer(_BYTE, 0), (), ())
        arguments = ProductTaskArguments(
            factors[0],
            factors[1] if loop.feeder else 0,
            *(rows, blocks.rows, blocks.columns, blocks.rows_first),
            *(address(scratch), blocks.scratch_per_thread, blocks.tile_stride),
        )
        loads = [tensor.buffer for each in {first: 0, loop: 0} for _, tensor in each.loads()]
        products = sum(depth * each.columns for depth, each in zip(depths, factors, strict=True))
        call = Call(
            *(ProductTask(), blocks.tasks, arguments, [first.product.left.buffer, *packed, *loads], loop.writes()),
            title="attention" if loop.feeder else "integer product" if first.product.group > 1 else "product",
            sizes=(*([] if batches == 1 else [batches]), rows, depths[0], *(each.columns for each in factors)),
            nodes=loop.nodes,
            operations=batches * rows * products * 2 * first.product.group,
            scratch={scratch.buffer: blocks.scratch},
        )
        return [*packing, call]

    def _factors(self, loop: Loop, whole: Loop, packing: list[Call], packed: list[Buffer]) -> Factors:
        """`loop` is `whole` or its feeder. Adds to `packing` what must run first, and to `packed` what that makes."""
        product, columns = loop.product, loop.space[-1]
        assert product is not None
        vectors = self._panel_vectors(columns)
        width = vectors * self._target.lanes
        right, pack = self._pack(product, vectors)
        packed.append(right.buffer)
        if product.right.array is None:
            packing.append(pack)
        else:
            self._pack_now(product.right, pack)

        left, outer = product.left, product.batch_rank + product.row_rank
        depth = _in_bytes(left, left.axes[outer:]) or [(1, 4)]
        if loop.feeder:
            depth = [(loop.feeder.space[-1], 4)]
        *run_axes, (length, step) = depth
        runs = dims.product(size for size, _ in run_axes)
        epilogue = fit(loop, self._target.lanes, width, writes_tile=loop is not whole)
        return Factors(
            Entry(MultiplyKernel(vectors, step == 4, product.group)),
            0 if loop.feeder else address(left),
            axes_record(_in_bytes(left, left.axes[: product.batch_rank])),
            axes_record(_in_bytes(left, left.axes[product.batch_rank : outer])),
            *(axes_record(run_axes), runs, length, step),
            *(address(right), axes_record(_in_bytes(right, right.axes)), columns, width),
            *choose(depth_blocks, self._machine, runs, length),
            *(Entry(epilogue.kernel), epilogue.arguments),
        )

    def _pack(self, product: Product, vectors: int) -> tuple[Tensor, Call]:
        """Where each batch's panels start, and the call that fills them. Repeated batches are packed once."""
        source, width = product.right, vectors * self._target.lanes
        batch_axes = source.axes[: product.batch_rank]
        distinct = [(1 if stride == 0 else size, stride) for size, stride in batch_axes]
        *depth_axes, (columns, column_stride) = source.axes[product.batch_rank :]
        *run_axes, (length, step) = _in_bytes(source, depth_axes) or [(1, 0)]
        runs, batches = (dims.product(size for size, _ in axes) for axes in (run_axes, distinct))
        panels, column_step = dims.ceil_divide(columns, width), column_stride * source.dtype.itemsize
        packed = Tensor.fresh(FLOAT32, (*(size for size, _ in distinct), panels * runs * length * width))

        contiguous: Literal["columns", "depth"] | None = (
            "columns" if column_step == 4 else "depth" if step == 4 else None
        )
        blocks = choose(pack_blocks, self._machine, batches, panels, runs * length, width, contiguous == "columns")
        arguments = PackArguments(
            *(address(source), address(packed), axes_record(_in_bytes(source, distinct))),
            *(axes_record(run_axes), runs, length, step, columns, column_step, panels, blocks.panels, blocks.depth),
        )
        sizes = (*([] if batches == 1 else [batches]), runs * length, columns)
        call = Call(
            PackKernel(vectors, contiguous),
            blocks.tasks,
            arguments,
            [source.buffer],
            [packed.buffer],
            "pack",
            sizes,
            [],
        )
        return packed.with_axes(zip((size for size, _ in batch_axes), packed.strides, strict=False)), call

    def _panel_vectors(self, columns: Dim) -> int:
        """The widest panel, unless a narrower one wastes much less on padding."""
        lanes, widest = self._target.lanes, widest_panel(self._target)
        if not isinstance(columns, int):
            return widest
        needed = -(-columns // lanes)
        return min(range(widest, 0, -1), key=lambda vectors: -(-needed // vectors) * (vectors + 0.4))


def _in_bytes(tensor: Tensor, axes: Iterable[tuple[Dim, Dim]]) -> list[tuple[Dim, Any]]:
    return [(size, stride * tensor.dtype.itemsize) for size, stride in merged_axes(axes)]
