"""Lowering of products with block-quantized weights, and of lookups in them. The weights stay packed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from sardonyx.compiler.loop_ir.steps import GemmOp, GemmTypes, LoopNest, RoutineStep, Store, load
from sardonyx.compiler.loop_ir.tensors import BlockScales, Buffer, Tensor, merged_axes
from sardonyx.compiler.lowering.emitter import Emitter, broadcast, require
from sardonyx.compiler.lowering.operands import Operands
from sardonyx.compiler.lowering.routines import lower_routine
from sardonyx.ir import dims
from sardonyx.ir.constants import Constant, Origin
from sardonyx.ir.dtypes import FLOAT16, FLOAT32, INT64, Array
from sardonyx.ir.narrow import BFLOAT16, UINT8
from sardonyx.ir.routines.blocks import BlockContraction, BlockFormat, BlockLookup, DequantizeRows
from sardonyx.ir.types import static


@lower_routine.register
def _contraction(routine: BlockContraction, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    x, bias, k, n = operands[0], operands.optional(5), routine.k, routine.n
    require(x.dtype == FLOAT32, "activations that are not float32")
    codes, blocks = _matrix(emitter, routine, n, operands[1], operands[2], operands.optional(3))
    rows = dims.product(x.shape[:-1])
    a = emitter.reshaped(x, (rows, x.shape[-1]))
    result = Tensor.fresh(FLOAT32, (rows, operands.output.dims[-1]))
    types, (_, count, code_bytes) = GemmTypes(FLOAT32, UINT8, FLOAT32, 1, blocks, routine.transposed), codes.shape
    if routine.transposed:
        b = codes.with_axes([codes.axes[0], (k, 0)])
    else:
        shape = rows, count * blocks.size
        a = emitter.shared((a, shape), lambda: emitter.arranged(emitter.padded(a, (0, 0), shape, 0, (0, 1))))
        if routine.may_quantize and emitter.capabilities.quantizes_activations:
            a = emitter.shared((a, blocks.activations), partial(_quantized, emitter, a, blocks))
        if a.dtype == FLOAT32 and dims.at_most(emitter.tuning.min_decoded_rows, rows):
            b = codes.with_axes([(shape[1], 0), codes.axes[0]])
        else:
            a, b = (
                a.sliced(1, 0, count, static(a.shape[1] // count)),
                codes.with_axes([(count, code_bytes), codes.axes[0]]),
            )
            types = types._replace(a=a.dtype, group=blocks.size)
    gemm = GemmOp(a, b, 0, 1, types)
    value = gemm.result() if bias is None else gemm.result() + load(broadcast(bias, result.shape))
    emitter.steps.append(LoopNest(result.shape, [Store(result, value)], gemm=gemm))
    return [emitter.reshaped(result, operands.output.dims)]


@lower_routine.register
def _lookup(routine: BlockLookup, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    data, indices, shape = operands[0], operands[1], operands.output.dims
    require(data.is_constant and not shape[-1] % routine.block_size, "a table that is no constant of whole blocks")
    codes, blocks = _matrix(emitter, routine, static(data.shape[0]), data, operands[2], operands.optional(3))
    indices = indices if indices.dtype == INT64 else emitter.mapped(indices, lambda each: each.astype(INT64))
    indices = emitter.arranged(emitter.reshaped(indices, (indices.size,)))
    result = Tensor.fresh(FLOAT32, (indices.size, shape[-1]))
    emitter.steps.append(RoutineStep(DequantizeRows(blocks), [codes, indices], [result]))
    return [emitter.reshaped(result, shape)]


def _quantized(emitter: Emitter, a: Tensor, blocks: BlockFormat) -> Tensor:
    routine = blocks.activations
    result = Tensor.fresh(UINT8, (a.shape[0], a.shape[1] // routine.size * routine.bytes))
    emitter.steps.append(RoutineStep(routine, [a], [result]))
    return result


def _matrix(
    emitter: Emitter,
    routine: BlockContraction | BlockLookup,
    rows: int,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
) -> tuple[Tensor, BlockFormat]:
    """The codes with the axes N, block and byte, in a buffer that names the scales, and their format."""
    packed, kept_scales = _constant(codes), _narrowest(emitter, _constant(scales))
    count, zeros = kept_scales.size // rows, None if zero_points is None else _constant(zero_points)
    if zeros is not None and zeros.dtype == UINT8:
        unpack = partial(_unpacked, routine.bits, rows, count)
        zeros = Constant.derived(("unpack", routine.bits), unpack, [zeros], UINT8, (rows, count))
    elif zeros is not None:
        zeros = _narrowest(emitter, zeros)
    blocks = BlockFormat(routine.bits, routine.block_size, kept_scales.dtype, None if zeros is None else zeros.dtype)
    if isinstance(routine, BlockContraction) and routine.codebook:
        stored, blocks = packed, blocks._replace(codebook=routine.codebook)
        packed = Constant.derived("swap nibbles", _swapped_nibbles, [stored], UINT8, stored.shape)
        packed.origin = Origin(stored, _swapped_nibbles)
    buffer = Buffer(UINT8, packed.size, packed, blocks=BlockScales(kept_scales, zeros))
    return Tensor.fresh(UINT8, (rows, count, blocks.code_bytes))._replace(buffer=buffer), blocks


def _constant(tensor: Tensor) -> Constant:
    """A constant with the tensor's elements in C order, in any shape, so that a tied weight is the same constant."""
    require(tensor.is_constant and tensor.dtype in (UINT8, FLOAT32), "weights that are not constant")
    tensor = tensor._replace(buffer=tensor.buffer.narrow or tensor.buffer)
    if tensor.offset or merged_axes(tensor.axes) != [(tensor.buffer.size, 1)]:
        tensor = Tensor.derived("copy", np.asarray, [tensor], tensor.dtype, tensor.shape)
    assert tensor.buffer.constant is not None
    return tensor.buffer.constant


def _narrowest(emitter: Emitter, numbers: Constant) -> Constant:
    """The same numbers in 16 bits, if that loses nothing. It holds for most scales of a model trained in 16 bits."""
    if numbers.dtype != FLOAT32:
        return numbers
    elements = numbers.evaluate()
    for dtype in (BFLOAT16, FLOAT16) if emitter.capabilities.converts_float16 else (BFLOAT16,):
        with np.errstate(all="ignore"):
            is_exact = np.array_equal(elements.astype(dtype).astype(FLOAT32), elements)
        if is_exact:
            convert = partial(np.asarray, dtype=dtype)
            narrow = Constant.derived(("narrow", dtype.name), convert, [numbers], dtype, numbers.shape)
            narrow.origin = Origin(numbers, partial(np.asarray, dtype=FLOAT32))
            return narrow
    return numbers


def _swapped_nibbles(packed: Array) -> Array:
    return packed >> 4 | packed << 4


def _unpacked(bits: int, rows: int, count: int, packed: Array) -> Array:
    numbers = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=UINT8) & np.uint8(2**bits - 1)
    return numbers.reshape(rows, -1)[:, :count]
