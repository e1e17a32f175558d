"""One task of a GEMM: it computes a rectangle of C, and runs the epilogue on it.

    for each K block:
        pack that block of B, unless it is packed already
        for each M block:
            call the macro-kernel, which accumulates into the C buffer
            after the last K block, run the epilogue on those rows of the C buffer, while they are in cache

If M is small, one M block holds all the task's rows and stays in cache while the panels of B stream through. If M is
large, the panels stay in the L2 cache, and M blocks of a few tiles stream through.

Each thread has its own scratch memory, which holds in this order:

    tables      the offsets of A's rows and segments, and the addresses of the epilogue's operands
    C buffer    the sums, until the epilogue takes them
    next A      in a back-to-back GEMM, what the first epilogue writes and the second GEMM reads
    packed B    if tasks pack B themselves
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.codegen.arguments import C_BYTES, TASK, WORD, ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import I64, POINTER, VOID, IRValue, Module
from sardonyx.backends.cpu.codegen.gemm_blocks import MacroKernelArguments
from sardonyx.backends.cpu.codegen.tasks import split_block

#: The capacities of the tables in scratch memory: rows of a task, segments of a K block, and epilogue operands.
MAX_ROWS = MAX_SEGMENTS = 512
MAX_OPERANDS = 8
TABLE_BYTES = (MAX_ROWS + MAX_SEGMENTS + 2 * MAX_OPERANDS) * WORD


class EpilogueOperand(NamedTuple):
    """A tensor that the epilogue reads or writes, and that can be prefetched: like C, it has contiguous rows."""

    start: Any
    #: Its batch axes and M axes, as an `axes_buffer`, and the stride of the innermost of them.
    row_axes: Any
    row_stride: Any


class GemmArguments(NamedTuple):
    """The argument buffer of one GEMM. Strides are in bytes, and each `*_axes` field is an `axes_buffer`.

    K is counted in steps, each of which is one group of elements; see `weight_formats`.
    """

    #: The address of the `MacroKernel`.
    macro_kernel: Any
    #: The address of A, and the axes that give the offset of a batch, of a row, and of a segment of K.
    a: Any
    a_batch_axes: Any
    a_row_axes: Any
    a_segment_axes: Any
    #: K is `segments * segment_length`. Within a segment, A has the stride `k_stride`.
    segments: Any
    segment_length: Any
    k_stride: Any
    #: N, the columns of one panel (NR), and the bytes of one row of a panel.
    columns: Any
    panel_width: Any
    panel_row_bytes: Any
    #: A K block (KC) is either several whole segments or a part of one: the most segments, and the most of each.
    k_block_segments: Any
    k_block_length: Any
    #: The address of packed B, and its batch axes. Both are 0 if tasks pack B themselves.
    b: Any
    b_batch_axes: Any
    #: For `saturating_tiles`, the address of a `Hazard` for each row of packed B; otherwise 0.
    hazards: Any
    #: If tasks pack B, the address of the `PackKernel` and its `PackArguments`; otherwise 0.
    pack_kernel: Any
    pack_arguments: Any
    #: Where in scratch memory a task packs B, and how much of K a packed panel holds: all of it, or one K block.
    packed_b_offset: Any
    packed_b_k: Any
    #: The address of the `LoopKernel` and its `LoopArguments`. Both are 0 if the epilogue would only store C. The
    #: macro-kernel then writes straight to the first of `operands`, and the C buffer is not used.
    epilogue: Any
    epilogue_arguments: Any
    #: `EpilogueOperand`s, and their number.
    operands: Any
    operand_count: Any


class GemmTaskArguments(NamedTuple):
    """The argument buffer of `GemmTask`. `schedule.gemm_blocking` chooses the block sizes."""

    #: `GemmArguments`. The second is 0 except in a back-to-back GEMM, such as attention. Its A is the result of the
    #: first GEMM's epilogue, and each task then has whole rows.
    first: Any
    second: Any
    #: M.
    rows: Any
    #: The size of a task's rectangle of C, and the rows of an M block within it.
    task_rows: Any
    task_columns: Any
    m_block: Any
    #: See `MacroKernelArguments`.
    a_prefetch_per_panel: Any
    a_prefetch_per_iteration: Any
    #: Whether consecutive tasks, which normally run on one thread, advance along M and so share their panels of B.
    #: Otherwise they advance along N, and share their rows of A.
    m_innermost: Any
    #: This many consecutive tasks take the same rectangle of different batches.
    interleaved_batches: Any
    #: Whether to prefetch the epilogue's operands, because they may not be in this core's cache.
    prefetches_operands: Any
    #: The address of the scratch memory, and each thread's share of it.
    scratch: Any
    scratch_bytes: Any
    #: The row stride of the C buffer, and of the next A.
    c_stride: Any
    #: The address of the enclosing for loop's counter, or 0.
    loop_counter: Any


@dataclass(frozen=True)
class GemmTask:
    def write(self, module: Module, name: str) -> None:
        _Writer(module, name).write()


class _KRange(NamedTuple):
    """One K block."""

    #: Its bounds along K.
    first: IRValue
    end: IRValue
    #: The number of its segments, and the part of each that it covers.
    segments: IRValue
    start: IRValue
    length: IRValue
    is_last: IRValue


class _Writer:
    def __init__(self, module: Module, name: str) -> None:
        self.code, (buffer, self.frame, self.task, thread, self.previous) = module.function(name, TASK)
        self.arguments = arguments = ArgumentBuffer(buffer, self.frame, GemmTaskArguments._fields)
        self.scratch = self.row_offsets = arguments.address("scratch") + thread * arguments["scratch_bytes"]
        self.segment_offsets = self.row_offsets + MAX_ROWS * WORD
        self.operands = self.segment_offsets + MAX_SEGMENTS * WORD
        self.c_buffer, self.c_stride = self.scratch + TABLE_BYTES, arguments["c_stride"]
        self.next_a = self.c_buffer + arguments["task_rows"] * self.c_stride
        self.first = arguments.nested("first", GemmArguments._fields)
        self.batch, self.first_row, end_row, self.first_column, self.end_column = self.rectangle_of(self.task)
        self.rows = end_row - self.first_row
        self.iteration = self.code.variable(-1)
        with self.code.when(arguments["loop_counter"].differs(0)):
            self.iteration.value = self.code.load(arguments.address("loop_counter"))

    def write(self) -> None:
        code, first = self.code, self.first
        # If this thread's previous task had the same batch and columns, the B that it packed may be reused.
        has_packed = code.variable(self.previous >= 0)
        with code.when(has_packed.value):
            batch, _, _, first_column, _ = self.rectangle_of(self.previous)
            has_packed.value = batch.equals(self.batch) & first_column.equals(self.first_column)

        first.list_offsets("a_row_axes", self.first_row, self.rows, self.row_offsets)
        a = first.address("a") + first.offset("a_batch_axes", self.batch)
        # Stage 1 is the second GEMM of a back-to-back pair. `stage` also indexes the fields `first` and `second`.
        for stage in code.loop(0, 1 + self.arguments["second"].differs(0).convert("zext", I64)):
            is_first = stage.equals(0)
            with code.when(~is_first):
                for row in code.loop(0, self.rows):
                    code.store(self.row_offsets + row * WORD, row * self.c_stride)
            gemm = self.arguments.nested(stage, GemmArguments._fields)
            columns = (
                code.select(is_first, self.first_column, 0),
                code.select(is_first, self.end_column, gemm["columns"]),
            )
            self.multiply(gemm, code.select(is_first, a, self.next_a), *columns, has_packed.value)

    def rectangle_of(self, task: IRValue) -> tuple[IRValue, IRValue, IRValue, IRValue, IRValue]:
        """A task's batch, its first row and end row, and its first column and end column."""
        code, arguments, columns = self.code, self.arguments, self.first["columns"]
        rows, task_rows, task_columns = arguments["rows"], arguments["task_rows"], arguments["task_columns"]
        m_tasks, n_tasks = (rows - 1) // task_rows + 1, (columns - 1) // task_columns + 1
        interleaved, blocks = arguments["interleaved_batches"], m_tasks * n_tasks
        batch, within = task // interleaved // blocks * interleaved + task % interleaved, task // interleaved % blocks
        m_innermost = arguments["m_innermost"].differs(0)
        _, first_row, end_row = split_block(code.select(m_innermost, within, within // n_tasks), rows, task_rows)
        _, first, end = split_block(code.select(m_innermost, within // m_tasks, within), columns, task_columns)
        return batch, first_row, end_row, first, end

    def multiply(
        self, gemm: ArgumentBuffer, a: IRValue, first_column: IRValue, end_column: IRValue, has_packed: IRValue
    ) -> None:
        """Writes the loops over K blocks and M blocks. `has_packed`: the thread's previous task had the same B."""
        code, arguments, has_epilogue = self.code, self.arguments, gemm["epilogue"].differs(0)
        width, row_bytes, m_block = gemm["panel_width"], gemm["panel_row_bytes"], arguments["m_block"]
        first_panel, panels = first_column // width, (end_column - first_column - 1) // width + 1
        hazards = code.variable(0)
        with code.when(gemm["hazards"].differs(0)):
            table, packed = (gemm.address(each).convert("ptrtoint", I64) for each in ("hazards", "b"))
            hazards.value = table - packed // row_bytes
        for k in self.k_blocks(gemm):
            b, panel_stride = self.b_panels(gemm, first_panel, panels, k, has_packed)
            after_panels = panels * panel_stride - k.first * row_bytes
            next_b = b + code.select(k.is_last, after_panels, (k.end - k.first) * row_bytes)
            prefetches = (k.is_last | ~has_epilogue) & arguments["prefetches_operands"].differs(0)
            operand_count = code.select(prefetches, gemm["operand_count"], 0)
            for row in code.loop(0, self.rows, m_block):
                rows = code.minimum(self.rows - row, m_block)
                # With a single K block the epilogue consumes the sums at once, so all M blocks reuse the same rows of
                # the C buffer, which stay in cache.
                c = self.c_buffer + code.select(k.is_last & k.first.equals(0), 0, row * self.c_stride)
                number = self.batch * arguments["rows"] + self.first_row + row
                self.locate_operands(gemm, code.select(has_epilogue, operand_count, 1), number, first_column)
                block = MacroKernelArguments(
                    a=a + k.start * gemm["k_stride"],
                    row_offsets=self.row_offsets + row * WORD,
                    rows=rows,
                    segment_offsets=self.segment_offsets,
                    segments=k.segments,
                    segment_length=k.length,
                    k_stride=gemm["k_stride"],
                    b=b,
                    panels=panels,
                    panel_stride=panel_stride,
                    hazards=hazards.value,
                    c=code.select(has_epilogue, c, code.load(self.operands, POINTER)),
                    c_stride=code.select(has_epilogue, self.c_stride, code.load(self.operands + WORD)),
                    accumulate=k.first,
                    operands=self.operands,
                    operand_count=operand_count,
                    a_prefetch_per_panel=arguments["a_prefetch_per_panel"],
                    a_prefetch_per_iteration=arguments["a_prefetch_per_iteration"],
                    rows_in_table=self.rows - row,
                    next_b=next_b,
                    iteration=self.iteration.value,
                )
                code.call(gemm.pointer("macro_kernel"), VOID, *block)
                with code.when(k.is_last & has_epilogue):
                    buffer, c_buffers = gemm.nested("epilogue_arguments").start, (c, self.next_a, self.c_stride)
                    ranges = number, number + rows, first_column, end_column
                    code.call(gemm.pointer("epilogue"), VOID, buffer, self.frame, *ranges, *c_buffers)

    def k_blocks(self, gemm: ArgumentBuffer) -> Iterator[_KRange]:
        """Writes the loop over K blocks, which also fills the table of segment offsets for each."""
        code, segments, length = self.code, gemm["segments"], gemm["segment_length"]
        for first_segment in code.loop(0, segments, gemm["k_block_segments"]):
            count = code.minimum(segments - first_segment, gemm["k_block_segments"])
            gemm.list_offsets("a_segment_axes", first_segment, count, self.segment_offsets)
            for start in code.loop(0, length, gemm["k_block_length"]):
                piece, first = code.minimum(length - start, gemm["k_block_length"]), first_segment * length + start
                end = first + count * piece
                yield _KRange(first, end, count, start, piece, end.equals(segments * length))

    def b_panels(
        self, gemm: ArgumentBuffer, first_panel: IRValue, panels: IRValue, k: _KRange, has_packed: IRValue
    ) -> tuple[IRValue, IRValue]:
        """The address of the task's panels for a K block, and their stride. They are packed here if necessary."""
        code, row_bytes = self.code, gemm["panel_row_bytes"]
        total, packs = gemm["segments"] * gemm["segment_length"], gemm["pack_kernel"].differs(0)
        keeps_all = gemm["packed_b_k"].equals(total)
        panel_stride = gemm["packed_b_k"] * row_bytes
        b = code.variable(self.scratch + (gemm["packed_b_offset"] + code.select(keeps_all, k.first * row_bytes, 0)))
        with code.when(~packs):
            within = first_panel * panel_stride + k.first * row_bytes
            b.value = gemm.address("b") + (gemm.offset("b_batch_axes", self.batch) + within)
        with code.when(packs & ~(has_packed & keeps_all)):
            buffer, ranges = gemm.nested("pack_arguments").start, (first_panel, first_panel + panels, *k[:2])
            code.call(gemm.pointer("pack_kernel"), VOID, buffer, self.frame, self.batch, *ranges, b.value, panel_stride)
        return b.value, panel_stride

    def locate_operands(self, gemm: ArgumentBuffer, count: IRValue, row: IRValue, column: IRValue) -> None:
        """Fills the table of epilogue operands with the address of each at `row` and `column`, and its row stride."""
        code, operands = self.code, gemm.nested("operands")
        for index in code.loop(0, count):
            operand, entry = operands.nested(index, EpilogueOperand._fields), self.operands + index * (2 * WORD)
            code.store(entry, operand.address("start") + (operand.offset("row_axes", row) + column * C_BYTES))
            code.store(entry + WORD, operand["row_stride"])
