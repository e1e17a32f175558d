"""The kernels around a block-quantized GEMM: rounding its activations, and dequantizing rows of its weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sardonyx.backends.cpu.block_formats import Panels
from sardonyx.backends.cpu.codegen.arguments import TASK, WORD, ArgumentBuffer
from sardonyx.backends.cpu.codegen.block_decoding import decode_words
from sardonyx.backends.cpu.codegen.builder import FLOAT, I8, I32, Module
from sardonyx.backends.cpu.codegen.tasks import split_block
from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.schedule.blocking import loop_blocks
from sardonyx.backends.cpu.schedule.calls import KernelCall, address
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.backends.cpu.schedule.packing import pack_block_quantized
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.ir.routines.blocks import DequantizeRows, QuantizeActivations
from sardonyx.ir.types import static

#: Costs in vector operations: of quantizing a chunk, and of dequantizing a word.
_CHUNK_COST, _WORD_COST = 60, 6
#: Adding this rounds a float to an integer, which is then found in its lowest bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
#: The least magnitude that a chunk is scaled for. It keeps the reciprocal of its scale finite.
_TINY = 1e-35


class QuantizeArguments(NamedTuple):
    source: Any
    result: Any
    #: The chunks in all, and in each task.
    chunks: Any
    chunk_block: Any


@schedule_routine.register
def _quantize(routine: QuantizeActivations, step: RoutineStep, context: Context) -> list[KernelCall]:
    source, result = filter(None, (*step.inputs, *step.outputs))
    chunks = source.shape[0] * (source.shape[1] // routine.size)
    blocks = context.blocks(loop_blocks, chunks, 1, _CHUNK_COST, 0, 0)
    arguments = QuantizeArguments(address(source), address(result), chunks, blocks.rows)
    kernel = QuantizeTask(routine)
    return [
        KernelCall(kernel, blocks.tasks, arguments, step.reads(), step.writes(), routine.name, source.shape, step.nodes)
    ]


@dataclass(frozen=True)
class QuantizeTask:
    routine: QuantizeActivations

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, task, *_) = module.function(name, TASK)
        arguments, size = ArgumentBuffer(buffer, frame, QuantizeArguments._fields), self.routine.size
        source, result, per_byte = arguments.address("source"), arguments.address("result"), 8 // self.routine.bits
        order = [
            first + place + byte * per_byte
            for first in range(0, size, 4 * per_byte)
            for place in range(per_byte)
            for byte in range(4)
        ]
        for chunk in code.loop(*split_block(task, arguments["chunks"], arguments["chunk_block"])[1:]):
            x, into = code.load(source + chunk * (size * 4), FLOAT.times(size)), result + chunk * self.routine.bytes
            # As integers, NaNs are the largest magnitudes. So one makes the scale NaN, and with it every result.
            magnitudes = x.convert("bitcast", I32) & 0x7FFFFFFF
            largest = code.call(f"llvm.vector.reduce.smax.{magnitudes.type.suffix}", I32, magnitudes)
            scale = code.maximum(largest.convert("bitcast", FLOAT), _TINY) / 127
            levels = code.intrinsic("fmuladd", x, 1 / scale, _ROUNDER).convert("bitcast", I32) - _ROUNDER_BITS
            total = code.call(f"llvm.vector.reduce.add.{levels.type.suffix}", I32, levels)
            # The clamp changes no finite level. It lets LLVM narrow with packing instructions, which saturate.
            code.store(into, code.minimum(code.maximum(levels, -128), 127).convert("trunc", I8).shuffle(order))
            code.store(into + size, scale)
            code.store(into + (size + 4), total.convert("sitofp", FLOAT) * scale * -(2.0 ** (self.routine.bits - 1)))


class DequantizeArguments(NamedTuple):
    #: The packed matrix, its rows, and the blocks in each.
    panels: Any
    matrix_rows: Any
    blocks: Any
    indices: Any
    result: Any
    #: The rows of the result in all, and in each task.
    rows: Any
    row_block: Any


@schedule_routine.register
def _dequantize(routine: DequantizeRows, step: RoutineStep, context: Context) -> list[KernelCall]:
    codes, indices, result = filter(None, (*step.inputs, *step.outputs))
    panels, (matrix_rows, count, code_bytes) = Panels.on(context.target, routine.format), codes.shape
    packed = pack_block_quantized(context, codes.buffer, static(matrix_rows), panels)
    blocks = context.blocks(loop_blocks, result.shape[0], 1, count * code_bytes // 4 * _WORD_COST, 0, 0)
    arguments = DequantizeArguments(
        address(packed),
        matrix_rows,
        count,
        address(indices),
        address(result),
        result.shape[0],
        blocks.rows,
    )
    reads = [packed.buffer, indices.buffer]
    kernel = DequantizeTask(panels)
    return [KernelCall(kernel, blocks.tasks, arguments, reads, step.writes(), routine.name, result.shape, step.nodes)]


@dataclass(frozen=True)
class DequantizeTask:
    panels: Panels

    def write(self, module: Module, name: str) -> None:
        code, (buffer, frame, task, *_) = module.function(name, TASK)
        arguments, panels = ArgumentBuffer(buffer, frame, DequantizeArguments._fields), self.panels
        size, count, matrix_rows = panels.format.size, arguments["blocks"], arguments["matrix_rows"]
        source, per_word = arguments.address("panels"), 32 // panels.format.bits
        for row in code.loop(*split_block(task, arguments["rows"], arguments["row_block"])[1:]):
            given = code.load(arguments.address("indices") + row * WORD)
            index = code.select(given < 0, given + matrix_rows, given)
            is_valid = (index >= 0) & (index < matrix_rows)
            for k in code.loop(0, count * size, per_word):
                into = arguments.address("result") + (row * count * size + k) * 4
                with code.when(is_valid):
                    decode_words(panels, source, count, index, k // size, [k % size // per_word], into)
                with code.when(~is_valid):
                    code.store(into, code.constant(0, FLOAT.times(per_word)))
