"""Recovers a weight from its packed form. Artifacts refer to these functions, so this imports none of the compiler."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sardonyx.ir.dtypes import Array


def unpack_panels(geometry: tuple[list[int], list[int], int], shape: tuple[int, ...], packed: Array) -> Array:
    """The axes of `packed` are batch, panel, K, column and group. `geometry` is the weight as it was packed."""
    sizes, strides, _ = geometry
    *_, panels, k, width, group = packed.shape
    rows = packed.reshape(-1, panels, k, width, group).swapaxes(1, 2).reshape(-1, k, panels * width, group)
    weight = np.empty(shape, packed.dtype)
    view = np.lib.stride_tricks.as_strided(weight, sizes, [stride * weight.itemsize for stride in strides])
    view[...] = rows[:, :, : sizes[-2]].reshape(sizes)
    weight.flags.writeable = False
    return weight


def then(first: Callable[[Array], Array], second: Callable[[Array], Array], array: Array) -> Array:
    return second(first(array))
