"""Convolutions and poolings of com.microsoft: their attributes, and images whose channels come last."""

from __future__ import annotations

from typing import Any

from sardonyx.ir.builder import Builder, Value
from sardonyx.ops.checks import check_least_rank
from sardonyx.ops.schemaless import Schemaless

_WINDOW = ("auto_pad", "kernel_shape", "dilations", "strides", "pads")


class Windowed(Schemaless):
    """An operator with the attributes that place a sliding window."""

    auto_pad: str = "NOTSET"
    kernel_shape: tuple[int, ...] | None = None
    dilations: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
    pads: tuple[int, ...] | None = None

    @property
    def window(self) -> dict[str, Any]:
        """Those attributes, for the standard operator."""
        return {name: self.attributes[name] for name in _WINDOW if name in self.attributes}


def to_channels_first(b: Builder, x: Value) -> Value:
    check_least_rank(x.dims, 3, "an image")
    return b.Transpose(x, perm=[0, x.rank - 1, *range(1, x.rank - 1)])


def to_channels_last(b: Builder, x: Value) -> Value:
    return b.Transpose(x, perm=[0, *range(2, x.rank), 1])
