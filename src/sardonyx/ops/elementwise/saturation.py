"""Makes tanh and erf exactly 1 wherever their true value rounds to 1, so that Gelu's negative tail is exactly 0."""

from __future__ import annotations

import numpy as np

from sardonyx.ir.dtypes import FLOAT32, Array


def saturate(y: Array, x: Array, limit: float) -> Array:
    """`y`, overwritten with the sign of `x` wherever that lies beyond `limit`."""
    if (beyond := np.abs(x) > limit).any():
        y[beyond] = np.sign(x[beyond])
    return y


def tanh(x: Array) -> Array:
    """NumPy's float32 tanh stays one ulp below 1 up to x = 10."""
    x = np.asarray(x)
    return saturate(np.asarray(np.tanh(x)), x, 9.0109) if x.dtype == FLOAT32 else np.tanh(x)
