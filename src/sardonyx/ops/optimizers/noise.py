"""Noise that is a pure function of a key, so that a resumed training run drops the very same units."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from sardonyx import scalar
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import FLOAT32, Array
from sardonyx.ir.primitives import Map
from sardonyx.ir.types import TensorType
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.optimizers.steps import DOMAIN
from sardonyx.ops.registry import register


@register
class KeyedUniformLike(Operator):
    """Float32 numbers in [0, 1) of the first input's shape: a hash of a uint32 key, `salt` and the position."""

    domain = DOMAIN
    salt: int = 0

    def reference(self, like: Array, key: Array) -> Array:
        positions = np.indices(like.shape, np.uint32, sparse=True)
        return np.asarray(self._uniform(key, positions))

    def infer(self, like: TensorType, key: TensorType) -> TensorType:
        return like.with_dtype(FLOAT32)

    def lower(self, like: TensorType, key: TensorType) -> Map:
        positions = [scalar.position(axis).astype(np.uint32) for axis in range(like.rank)]
        return Map.of(lambda _, key: self._uniform(key, positions), like, key)

    def gradient(self, b: Builder, back: Backward, like: Value, key: Value) -> None:
        return None

    def _uniform(self, state: Any, positions: Iterable[Any]) -> Any:
        for word in (self.salt, *positions):
            # MurmurHash3's finalizer, after a step of the golden ratio that keeps neighbouring words apart.
            state = (state + word) * 0x9E3779B1
            state = (state ^ state >> 16) * 0x85EBCA6B
            state = (state ^ state >> 13) * 0xC2B2AE35
            state = state ^ state >> 16
        return (state >> 8).astype(FLOAT32) * 2.0**-24
