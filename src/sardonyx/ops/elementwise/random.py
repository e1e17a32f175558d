"""Operators that draw random numbers. A node with a `seed` draws the same ones in every run, on every device."""

from __future__ import annotations

from typing import Any

import numpy as np

from sardonyx import scalar
from sardonyx.errors import ModelError, RunError, ShapeError
from sardonyx.graph import dtypes
from sardonyx.graph.builder import Builder, Value
from sardonyx.graph.dims import Shape
from sardonyx.graph.dtypes import BOOL, FLOAT32, FLOAT64, Array, DType
from sardonyx.graph.types import TensorType
from sardonyx.ops.kinds import Map, Reshaping
from sardonyx.ops.operator import Backward, Operator
from sardonyx.ops.registry import register


def _generator(seed: float | None) -> np.random.Generator | np.random.RandomState:
    if seed is None:
        return np.random.default_rng()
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
        dtype = x.dtype if self.dtype is None and x is not None else dtypes.from_code(self.dtype or 1)
        if dtype is not None:
            self.check_dtype(dtype)
        return TensorType(dtype, self.output_shape(x))

    def reference(self, x: Array | None = None) -> Array:
        output = self.infer(None if x is None else TensorType(x.dtype, x.shape))
        return np.asarray(self.draw(output.shape, output.element, x)).astype(output.element)

    def gradient(self, b: Builder, back: Backward, *inputs: Value) -> None:
        return None


@register
class RandomNormal(Random):
    mean: float
    scale: float

    def draw(self, shape: Any, dtype: DType, x: Any) -> Any:
        return _generator(self.seed).standard_normal(shape) * self.scale + self.mean


@register
class RandomNormalLike(RandomNormal):
    pass


@register
class RandomUniform(Random):
    low: float
    high: float

    def draw(self, shape: Any, dtype: DType, x: Any) -> Any:
        drawn = np.asarray(_generator(self.seed).random(shape) * (self.high - self.low) + self.low).astype(dtype)
        # Rounding may reach `high`, which the interval excludes.
        return np.where(drawn == dtype.type(self.high), np.nextafter(drawn, dtype.type(self.low)), drawn)


@register
class RandomUniformLike(RandomUniform):
    pass


@register
class Bernoulli(Random):
    def draw(self, shape: Any, dtype: DType, x: Any) -> Any:
        return _generator(self.seed).random(shape) < dtypes.widen(x)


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
        if x.rank != 2:
            raise ShapeError(f"the input must have rank 2, but has rank {x.rank}")
        return x.dims[0], self.sample_size

    def draw(self, shape: Any, dtype: DType, x: Any) -> Any:
        logits = x.astype(FLOAT64)
        largest = logits.max(axis=1, keepdims=True, initial=-np.inf)
        if not np.isfinite(largest).all():
            row = int(np.argmin(np.isfinite(largest)))
            raise RunError(f"row {row} is no distribution: its largest log-probability is {largest[row, 0]}")
        totals = np.exp(logits - largest).cumsum(axis=1)
        targets = _generator(self.seed).random(shape) * totals[:, -1:]
        return np.reshape([row.searchsorted(each, "right") for row, each in zip(totals, targets, strict=True)], shape)


@register
class Dropout(Operator):
    since = 12
    seed: int | None

    @property
    def is_random(self) -> bool:
        return self.attributes.get("is_test") == 0 or any(self.node.inputs[2:])

    def upgrade(self, b: Builder, x: Value) -> tuple[Value, ...]:
        training = (np.float32(self.attributes["ratio"]), np.True_) if self.is_random else ()
        y, *mask = b.multi("Dropout", x, *training, outputs=1 + self.wants(1))
        return y, *(b.CastLike(each, x) if self.node.version < 10 else each for each in mask)

    def infer(self, x: TensorType, *parameters: TensorType | None) -> tuple[TensorType, TensorType]:
        for name, parameter in zip(("ratio", "training_mode"), parameters, strict=False):
            if parameter is not None and parameter.shape:
                raise ShapeError(f"{name} must be a scalar, but is {parameter}")
        return x.plain(), x.with_dtype(BOOL)

    def reference(self, x: Array, ratio: Array | None = None, training: Array | None = None) -> tuple[Array, Array]:
        if training is None or not training.item():
            return x, np.ones(x.shape if self.wants(1) else (), BOOL)
        rate = _checked(0.5 if ratio is None else float(ratio.item()))
        mask = np.asarray(np.asarray(_generator(self.seed).random(x.shape), FLOAT32) >= rate)
        return np.asarray(dtypes.widen(x) * mask * (1 / (1 - rate)), x.dtype), mask

    def lower(
        self, x: TensorType, ratio: TensorType | None = None, training: TensorType | None = None
    ) -> Map | Reshaping | None:
        if training is not None and training.array().item():
            return None
        return Map.of(lambda element: (element, scalar.constant(True, BOOL)), x) if self.wants(1) else Reshaping()

    def decompose(
        self, b: Builder, x: Value, ratio: Value | None = None, training: Value | None = None
    ) -> tuple[Value, Value]:
        """The backward pass needs the mask even where the node does not give it out, so this is also the gradient."""
        if training is None or (training.constant is not None and not training.constant.item()):
            return b.Identity(x), b.Expand(np.True_, b.shape(x))
        if training.constant is not None and ratio is not None and ratio.constant is not None:
            _checked(float(ratio.constant.item()))
        rate = b.Where(training, b.constant(0.5, FLOAT32) if ratio is None else b.cast(ratio, FLOAT32), 0.0)
        if ratio is not None and (ratio.constant is None or not 0 <= ratio.constant.item() < 1):
            # A graph has no assertions, but an index out of range stops a run as well.
            is_refused = b.Not(b.And(rate >= 0, rate < 1))
            rate = b.Gather(b.Unsqueeze(rate, [0]), b.cast(is_refused, dtypes.INT64))
        seed = None if self.seed is None else float(self.seed % 2**32)
        mask = b.RandomUniformLike(x, dtype=dtypes.to_code(FLOAT32), seed=seed) >= rate
        wide = b.cast(x, dtypes.working(x.dtype))
        return b.cast(wide * b.CastLike(mask, wide) * (1 / (1 - b.CastLike(rate, wide))), x.dtype), mask


def _checked(ratio: float) -> float:
    if not 0 <= ratio < 1:
        raise RunError(f"ratio must be in [0, 1), but is {ratio}")
    return ratio
