"""Functions that step from one whole number to the next."""

from __future__ import annotations

import numpy as np

from sardonyx import scalar
from sardonyx.ir import dims
from sardonyx.ir.dims import Dim
from sardonyx.ops.elementwise.family import Stepwise
from sardonyx.ops.registry import register
from sardonyx.scalar import Scalar


@register
class Ceil(Stepwise):
    since = 6
    evaluate = np.ceil
    formula = staticmethod(scalar.ceil)


@register
class Floor(Stepwise):
    since = 6
    evaluate = np.floor
    formula = staticmethod(scalar.floor)


@register
class Round(Stepwise):
    evaluate = np.rint
    formula = staticmethod(scalar.round_even)


@register
class Sign(Stepwise):
    evaluate = np.sign

    def formula(self, x: Scalar) -> Scalar:
        # Zero and NaN stay what they are.
        return scalar.where(x > 0, 1, x if x.dtype.kind == "u" else scalar.where(x < 0, -1, x))

    def on_sizes(self, x: Dim) -> Dim:
        return dims.minimum(dims.maximum(x, -1), 1)
