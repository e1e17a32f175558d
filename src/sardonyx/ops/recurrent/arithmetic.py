"""The operations that a cell's equations need, for both arrays and graph values, so that each is written once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from sardonyx.errors import ModelError
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import Array


class _ActivationFunction(NamedTuple):
    name: str
    compute: Callable[..., Array]
    defaults: Mapping[str, float] = {}


_FUNCTIONS = {
    each.name.lower(): each
    for each in (
        _ActivationFunction("Relu", lambda x: np.maximum(x, 0)),
        _ActivationFunction("Tanh", np.tanh),
        _ActivationFunction("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        _ActivationFunction("Softsign", lambda x: x / (1 + np.abs(x))),
        _ActivationFunction("Softplus", lambda x: np.logaddexp(x, 0)),
        _ActivationFunction("Affine", lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
        _ActivationFunction(
            "ScaledTanh", lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}
        ),
        _ActivationFunction(
            "HardSigmoid", lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), {"alpha": 0.2, "beta": 0.5}
        ),
        _ActivationFunction("LeakyRelu", lambda x, alpha: np.where(x < 0, alpha * x, x), {"alpha": 0.01}),
        _ActivationFunction("ThresholdedRelu", lambda x, alpha: np.where(x > alpha, x, 0), {"alpha": 1.0}),
        _ActivationFunction("Elu", lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), {"alpha": 1.0}),
    )
}


class Activation(NamedTuple):
    function: _ActivationFunction
    parameters: Mapping[str, Any]


def read_activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each function that has an alpha or a beta takes the next one given, and then its default."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    activations = []
    for name in names:
        if (function := _FUNCTIONS.get(name.lower())) is None:
            known = ", ".join(each.name for each in _FUNCTIONS.values())
            raise ModelError(f"unknown activation {name!r}; there are {known}")
        parameters = {key: next(given[key], default) for key, default in function.defaults.items()}
        activations.append(Activation(function, parameters))
    return activations


class Arithmetic(Protocol):
    def split(self, x: Any, parts: int) -> Sequence[Any]:
        """Equal parts of the last axis."""

    def join(self, *parts: Any) -> Any: ...

    def clip(self, x: Any, limit: float) -> Any: ...

    def activate(self, activation: Activation, x: Any) -> Any: ...


class OnArrays:
    def split(self, x: Array, parts: int) -> list[Array]:
        width = x.shape[-1] // parts
        return [x[..., at * width : (at + 1) * width] for at in range(parts)]

    def join(self, *parts: Array) -> Array:
        return np.concatenate(parts, axis=-1)

    def clip(self, x: Array, limit: float) -> Array:
        return np.clip(x, -limit, limit)

    def activate(self, activation: Activation, x: Array) -> Array:
        return activation.function.compute(x, **activation.parameters)


@dataclass(frozen=True)
class OnValues:
    b: Builder

    def split(self, x: Value, parts: int) -> list[Value]:
        return self.b.multi("Split", x, outputs=parts, axis=-1, num_outputs=parts)

    def join(self, *parts: Value) -> Value:
        return self.b.Concat(*parts, axis=-1)

    def clip(self, x: Value, limit: float) -> Value:
        return self.b.Clip(x, -limit, limit)

    def activate(self, activation: Activation, x: Value) -> Value:
        name, given = activation.function.name, activation.parameters
        # These two are no longer operators of the standard.
        if name == "Affine":
            return x * float(given["alpha"]) + float(given["beta"])
        if name == "ScaledTanh":
            return self.b.Tanh(x * float(given["beta"])) * float(given["alpha"])
        return self.b.op(name, x, **given)
