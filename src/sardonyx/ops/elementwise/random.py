"""Operators that draw random numbers. A node with a `seed` draws the same ones in every run, on every device."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from sardonyx.errors import ModelError, RunError
from sardonyx.ir import dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dims import Shape
from sardonyx.ir.dtypes import FLOAT32, FLOAT64, Array, DType
from sardonyx.ir.types import TensorType, Unknown, static
from sardonyx.ops.checks import check_rank
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register

#: The most numbers that are drawn once, at compile time, and then kept as a constant.
_MAX_KEPT = 1 << 24

#: The source of seeds for the nodes that have none. None stands for the operating system's entropy.
_process_seeds: np.random.SeedSequence | None = None


def seed_process(seed: int | None) -> None:
    """From here on, nodes without a `seed` draw a sequence that depends only on this one. None undoes that."""
    global _process_seeds
    _process_seeds = None if seed is None else np.random.SeedSequence(seed % 2**64)


def generator(seed: float | None) -> np.random.Generator | np.random.RandomState:
    if seed is None:
        return np.random.default_rng(_process_seeds.spawn(1)[0] if _process_seeds else None)
    # NumPy promises never to change this generator's stream, and the standard's cases were drawn from it.
    whole = int(seed) if float(seed).is_integer() else int(np.float32(seed).view(np.uint32))
    return np.random.RandomState(whole % 2**32)


class Random(Operator):
    """Draws a tensor like its input or, if it has none, of the shape that an attribute gives."""

    grows = True
    seed: float | None
    dtype: int | None
    shape: tuple[int, ...]

    @property
    def is_random(self) -> bool:
        return True

    def validate(self) -> None:
        if self.dtype is not None:
            self.check_dtype(dtypes.from_code(self.dtype))
        if any(size < 0 for size in self.attributes.get("shape", ())):
            raise ModelError(f"shape {list(self.shape)} has a negative size")

    def check_dtype(self, dtype: DType) -> None:
        assert self.schema is not None
        if f"tensor({dtypes.onnx_name(dtype)})" not in self.schema.outputs[0].allowed:
            raise ModelError(f"it cannot draw numbers of type {dtype}")

    def draw(self, shape: Any, dtype: DType, x: Any) -> Any:
        raise NotImplementedError

    def output_shape(self, x: TensorType | None) -> Shape | None:
        return self.shape if x is None else x.shape

    def infer(self, x: TensorType | None = None) -> TensorType:
        default = FLOAT32 if x is None else x.dtype
        dtype = default if self.dtype is None else dtypes.from_code(self.dtype)
        if dtype is not None:
            self.check_dtype(dtype)
        return TensorType(dtype, self.output_shape(x))

    def reference(self, x: Array | None = None) -> Array:
        output = self.infer(None if x is None else TensorType(x.dtype, x.shape))
        return np.asarray(self.draw(output.shape, output.element, x)).astype(output.element)

    def kept_shape(self, x: Value | None) -> tuple[int, ...]:
        """The output's shape. Raises `Unknown` unless the node's numbers can be a constant."""
        if self.seed is None:
            raise Unknown("numbers that are new in each run")
        shape = tuple(map(static, self.infer(None if x is None else x.tensor).dims))
        if math.prod(shape) > _MAX_KEPT:
            raise Unknown("too many numbers to keep")
        return shape

    def gradient(self, b: Builder, back: Backward, *inputs: Value) -> None:
        return None


class Noise(Random):
    """Its numbers do not depend on the elements of its input."""

    def decompose(self, b: Builder, x: Value | None = None) -> Value:
        dtype = self.infer(None if x is None else x.tensor).element
        return b.constant(np.asarray(self.draw(self.kept_shape(x), dtype, None)).astype(dtype))


@register
class RandomNormal(Noise):
    mean: float
    scale: float

    def draw(self, shape: Any, dtype: DType, x: Any) -> Any:
        return generator(self.seed).standard_normal(shape) * self.scale + self.mean


@register
class RandomNormalLike(RandomNormal):
    pass


@register
class RandomUniform(Noise):
    low: float
    high: float

    def draw(self, shape: Any, dtype: DType, x: Any) -> Any:
        drawn = np.asarray(generator(self.seed).random(shape) * (self.high - self.low) + self.low).astype(dtype)
        # Rounding may reach `high`, which the interval excludes.
        return np.where(drawn == dtype.type(self.high), np.nextafter(drawn, dtype.type(self.low)), drawn)


@register
class RandomUniformLike(RandomUniform):
    pass


@register
class Bernoulli(Random):
    def draw(self, shape: Any, dtype: DType, x: Any) -> Any:
        return generator(self.seed).random(shape) < dtypes.widen(x)

    def decompose(self, b: Builder, x: Value) -> Value:
        drawn = b.constant(generator(self.seed).random(self.kept_shape(x)), FLOAT64)
        return b.cast(drawn < b.cast(x, FLOAT64), self.infer(x.tensor).element)


@register
class Multinomial(Random):
    sample_size: int

    def validate(self) -> None:
        super().validate()
        if self.sample_size < 0:
            raise ModelError(f"sample_size must not be negative, but is {self.sample_size}")

    def output_shape(self, x: TensorType | None) -> Shape:
        if x is None or x.shape is None:
            return self.unknown(), self.sample_size
        check_rank(x.shape, 2, "the input")
        return x.dims[0], self.sample_size

    def draw(self, shape: Any, dtype: DType, x: Any) -> Any:
        logits = x.astype(FLOAT64)
        largest = logits.max(axis=1, keepdims=True, initial=-np.inf)
        if not np.isfinite(largest).all():
            row = int(np.argmin(np.isfinite(largest)))
            raise RunError(f"row {row} is no distribution: its largest log-probability is {largest[row, 0]}")
        totals = np.exp(logits - largest).cumsum(axis=1)
        targets = generator(self.seed).random(shape) * totals[:, -1:]
        return np.reshape([row.searchsorted(each, "right") for row, each in zip(totals, targets, strict=True)], shape)
