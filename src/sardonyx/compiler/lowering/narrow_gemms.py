"""GEMMs whose weights were widened from 16 bits. They read the narrow weights, and widen them in registers."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from sardonyx.compiler.loop_ir.steps import BFLOAT16_GEMM, GemmOp, GemmTypes
from sardonyx.compiler.loop_ir.tensors import Tensor, nominal
from sardonyx.ir import dims
from sardonyx.ir.dtypes import FLOAT32
from sardonyx.ir.narrow import BFLOAT16

if TYPE_CHECKING:
    from sardonyx.compiler.lowering.emitter import Emitter


def with_narrow_weights(emitter: Emitter, gemm: GemmOp) -> GemmOp:
    if (narrow := gemm.b.buffer.narrow) is None or not gemm.b.is_constant:
        return gemm
    types, b = GemmTypes(FLOAT32, narrow.dtype, FLOAT32), gemm.b._replace(buffer=narrow)
    if emitter.may_round_to_bfloat16 and narrow.dtype == BFLOAT16 and _suits_dot_products(emitter, gemm):
        return _in_pairs(emitter, replace(gemm, b=b))
    return replace(gemm, b=b, types=types) if types in emitter.capabilities.gemm_types else gemm


def _suits_dot_products(emitter: Emitter, gemm: GemmOp) -> bool:
    """Pairs along K must be adjacent in A. All of its buffer is rounded, so the GEMM should read most of that."""
    a = gemm.a
    if BFLOAT16_GEMM not in emitter.capabilities.gemm_types or len(a.shape) == gemm.batch_rank + gemm.row_rank:
        return False
    length, stride = a.axes[-1]
    is_paired = isinstance(length, int) and length % 2 == 0 and stride == 1
    return is_paired and nominal(a.buffer.size) <= 4 * nominal(dims.product(a.shape))


def _in_pairs(emitter: Emitter, gemm: GemmOp) -> GemmOp:
    """Both operands as bfloat16, in groups of two along K."""
    whole = Tensor(gemm.a.buffer, (gemm.a.buffer.size,), (1,))
    rounded = emitter.shared(("round", whole), lambda: emitter.mapped(whole, lambda each: each.astype(BFLOAT16)))
    rank, pairs = len(gemm.b.shape), gemm.a.shape[-1] // 2
    order = [*range(rank - 2), rank - 1, rank - 2]
    source = gemm.b.permuted(order)
    b = Tensor.derived("copy", np.asarray, [source], BFLOAT16, source.shape).permuted(order)
    a = gemm.a._replace(buffer=rounded.buffer)
    return replace(gemm, a=a.sliced(-1, 0, pairs, 2), b=b.sliced(-2, 0, pairs, 2), types=BFLOAT16_GEMM)
