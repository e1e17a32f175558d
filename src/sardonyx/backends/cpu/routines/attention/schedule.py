"""Schedules attention. How the keys are split never depends on the threads, and so neither does the result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from sardonyx.backends.cpu.codegen.builder import Kernel
from sardonyx.backends.cpu.routines import schedule_routine
from sardonyx.backends.cpu.routines.attention import backward, decoding, tiled
from sardonyx.backends.cpu.routines.attention.panel import panel_width
from sardonyx.backends.cpu.routines.attention.scores import UNBOUNDED, AttentionArguments, AttentionConfig
from sardonyx.backends.cpu.schedule.blocking import loop_blocks, thread_share
from sardonyx.backends.cpu.schedule.calls import KernelCall, address, scratch_memory, strided
from sardonyx.backends.cpu.schedule.context import Context
from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ir.narrow import UINT8
from sardonyx.ir.routines.attention import Attention, AttentionGradient
from sardonyx.ir.types import static

#: Costs in vector operations: of the softmax for a vector of scores, and of loading a vector from memory.
_SOFTMAX_COST, _LOAD_COST = 20, 12
#: When decoding, keys are split until there are this many pieces for each query.
_WANTED_PIECES = 8


@schedule_routine.register
def _schedule(routine: Attention, step: RoutineStep, context: Context) -> list[KernelCall]:
    config, arguments = _describe(routine, [*step.inputs, *step.outputs])
    query, _, value, *_ = step.inputs
    assert query and value
    (batch, heads, queries, size), (_, key_heads, keys, value_size) = query.shape, value.shape
    group, lanes = arguments.group, context.machine.lanes
    call = partial(_call, step, context)
    if routine.is_decoding:
        splits = 1 << (-(-_WANTED_PIECES // static(key_heads)) - 1).bit_length()
        pieces, length = batch * key_heads * queries * splits, decoding.padded_keys(keys, splits)
        partials = Tensor.fresh(UINT8, (pieces * group * decoding.partial_bytes(config),))
        arguments = arguments._replace(splits=splits, partials=address(partials))
        cost = length * (-(-(config.size + config.value_size) // lanes) * (group + _LOAD_COST))
        first = call(decoding.DecodingTask(config, group), arguments, pieces, cost, group * length * 4)
        cost = splits * (_SOFTMAX_COST + config.value_size // lanes)
        last = call(decoding.CombiningTask(config), arguments, batch * heads * queries, cost, 0)
        first.outputs, last.inputs, last.kind = [partials.buffer], [*last.inputs, partials.buffer], "combine"
        calls = [first, last]
    else:
        width = panel_width(context.target)
        pieces = batch * heads * dims.ceil_divide(queries, width)
        cost = (keys + width) * (width // lanes * (config.size + config.value_size + _SOFTMAX_COST))
        kernel = tiled.TiledAttentionTask(config)
        calls = [call(kernel, arguments, pieces, cost, tiled.scratch_bytes(config, context.target))]
    calls[0].sizes = batch * heads, queries, size, keys, value_size
    calls[0].operations = 2 * batch * heads * queries * keys * (size + value_size)
    return calls


@schedule_routine.register
def _schedule_gradient(routine: AttentionGradient, step: RoutineStep, context: Context) -> list[KernelCall]:
    config, arguments = _describe(routine.forward, step.inputs)
    query_gradient, key_gradient, value_gradient = (strided(each) for each in step.outputs if each)
    arguments = arguments._replace(
        query_gradient=query_gradient, key_gradient=key_gradient, value_gradient=value_gradient
    )
    assert step.inputs[0]
    pieces, queries, keys = dims.product(step.inputs[0].shape[:2]), arguments.queries, arguments.keys
    multiply_adds = queries * keys * (3 * config.size + 2 * config.value_size)
    kernel, scratch_bytes = backward.AttentionGradientTask(config), backward.scratch_bytes(config, context.target, keys)
    call = _call(step, context, kernel, arguments, pieces, multiply_adds // context.machine.lanes, scratch_bytes)
    call.kind, call.sizes = routine.name, (pieces, queries, config.size, keys, config.value_size)
    call.operations = 2 * pieces * multiply_adds
    return [call]


def _describe(routine: Attention, tensors: Sequence[Tensor | None]) -> tuple[AttentionConfig, AttentionArguments]:
    """`tensors` are the routine's inputs, and then its output or that output's gradient."""
    query, key, value, bias, *_ = tensors
    assert query and key and value
    (_, heads, queries, size), (_, key_heads, keys, value_size) = query.shape, value.shape
    config = AttentionConfig(
        static(size),
        static(value_size),
        key.dtype,
        is_capped=routine.softcap > 0,
        is_windowed=(routine.before, routine.after) != (None, None),
        bias_varies=bias.strides[3 if routine.is_decoding else 2] != 0 if bias else None,
        bias_hides=routine.bias_hides,
        zero_rows=routine.zero_rows,
    )
    scale, softcap = np.array([routine.scale, routine.softcap], np.float32).view(np.int32).tolist()
    before, after = (
        2 * UNBOUNDED if each is None else min(each, 2 * UNBOUNDED) for each in (routine.before, routine.after)
    )
    fields = [strided(each) if each else 0 for each in tensors]
    group = static(heads // key_heads)
    return config, AttentionArguments(*[*fields, heads, queries, keys, group, scale, softcap, before, after])


def _call(
    step: RoutineStep,
    context: Context,
    kernel: Kernel,
    arguments: AttentionArguments,
    pieces: Dim,
    cost: Dim,
    scratch_bytes: Dim,
) -> KernelCall:
    """`cost` is the vector operations for each piece, and `scratch_bytes` what each thread needs."""
    blocks, scratch = context.blocks(loop_blocks, pieces, 1, cost, 0, 0), scratch_memory()
    share = context.sizes.call(thread_share, scratch_bytes)
    arguments = arguments._replace(
        pieces=pieces, piece_block=blocks.rows, scratch=address(scratch), scratch_bytes=share
    )
    memory = {scratch.buffer: share * context.machine.threads}
    return KernelCall(
        kernel, blocks.tasks, arguments, step.reads(), step.writes(), "attention", (), step.nodes, 0, memory
    )
