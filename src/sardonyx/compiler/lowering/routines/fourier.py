"""Lowering of Fourier transforms. The frames of a short-time transform are a view of its signal."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import Emitter, require
from sardonyx.compiler.lowering.operands import Operands
from sardonyx.compiler.lowering.routines import lower_routine
from sardonyx.ir import dims
from sardonyx.ir.routines.fourier import FourierTransform, ShortTimeFourierTransform


@lower_routine.register
def _transform(primitive: FourierTransform, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    source = operands[0]
    require(dims.at_most(1, primitive.length), "the length of a transform")
    *others, parts = range(len(source.shape))
    order = [*sorted(others, key=lambda axis: axis == primitive.axis), parts]
    result = Tensor.fresh(source.dtype, operands.output.dims, order)
    signals = _contiguous(emitter, source.permuted(order))
    emitter.steps.append(RoutineStep(primitive, [signals, None], [result.permuted(order)], (primitive.length,)))
    return [result]


@lower_routine.register
def _short_time(primitive: ShortTimeFourierTransform, emitter: Emitter, operands: Operands) -> Sequence[Tensor | None]:
    signal, window, length = operands[0], operands.optional(2), primitive.length
    signal = _contiguous(emitter, signal.with_axes([*signal.axes, (1, 0)][:3]))
    result = Tensor.fresh(signal.dtype, operands.output.dims)
    (batch, (samples, stride), parts), count = signal.axes, result.shape[1]
    require(dims.at_most(length, samples) and dims.at_most(1, primitive.step), "the bounds of the frames")
    require(window is None or dims.equal(window.size, length), "the length of the window")
    frames = signal.with_axes([batch, (count, stride * primitive.step), (length, stride), parts])
    routine = FourierTransform(2, length, inverse=False, onesided=primitive.onesided)
    emitter.steps.append(RoutineStep(routine, [frames, window and emitter.arranged(window)], [result], (length,)))
    return [result]


def _contiguous(emitter: Emitter, signals: Tensor) -> Tensor:
    """`signals`, or a copy, with a static number of parts and with the last two axes contiguous."""
    parts = 1 if dims.equal(signals.shape[-1], 1) else 2
    require(dims.equal(signals.shape[-1], parts), "the number of parts of a number")
    if signals.strides[-2:] != Tensor.fresh(signals.dtype, signals.shape[-2:]).strides:
        signals = emitter.arranged(signals)
    return signals.with_axes([*signals.axes[:-2], (signals.shape[-2], parts), (parts, 1)])
