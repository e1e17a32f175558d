"""Lowering of pooling over regions, whose kernel takes whole vectors of channels."""

from __future__ import annotations

from collections.abc import Sequence

from sardonyx.compiler.loop_ir.steps import RoutineStep
from sardonyx.compiler.loop_ir.tensors import Tensor
from sardonyx.compiler.lowering.emitter import Emitter
from sardonyx.compiler.lowering.images import channels_last
from sardonyx.compiler.lowering.operands import Operands
from sardonyx.compiler.lowering.routines import lower_routine
from sardonyx.ir.routines.regions import RegionMaxPooling, RegionSampling


@lower_routine.register
def _regions(
    primitive: RegionMaxPooling | RegionSampling, emitter: Emitter, operands: Operands
) -> Sequence[Tensor | None]:
    order = channels_last(4)
    image = emitter.arranged(operands[0], order).permuted(order)
    regions = [emitter.arranged(operands[index]) for index in range(1, operands.count)]
    result = Tensor.fresh(image.dtype, operands.output.dims, order)
    emitter.steps.append(RoutineStep(primitive, [image, *regions], [result.permuted(order)]))
    return [result]
