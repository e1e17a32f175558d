"""The graphs that a trainer compiles. A step is one graph: forward pass, backward pass and update."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from functools import partial, reduce

import numpy as np

from sardonyx.backends.protocol import Device, Executable
from sardonyx.errors import GradientError
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import TensorType
from sardonyx.ops.optimizers.steps import DOMAIN
from sardonyx.optim import Optimizer
from sardonyx.training.losses.base import Loss, Objective
from sardonyx.training.network import Forward, Network
from sardonyx.training.rates import Rates
from sardonyx.training.state import State
from sardonyx.transforms.autodiff.reverse import differentiate
from sardonyx.transforms.inference import TypedBuilder


class Program:
    """A compiled graph, with the arrays that it is given after the batch."""

    def __init__(self, executable: Executable, bound: list[Array]) -> None:
        self.executable, self.bound, self.run = executable, bound, executable.holding(bound)


class Programs:
    """Builds programs over one state. The caller fills in the scalars before each run.

    A program that changes the state writes its results into a report, as one more of its in-place updates, and sets
    the report's first element to 1. So the caller can tell that it ran, even if an exception took the place of its
    return. That is what Ctrl-C does: Python raises KeyboardInterrupt only once native code has finished.
    """

    def __init__(
        self,
        network: Network,
        loss: Loss,
        optimizer: Optimizer,
        rates: Rates,
        state: State,
        device: Device,
        clip_norm: float | None,
    ) -> None:
        self._network, self._loss, self._optimizer = network, loss, optimizer
        self._state, self._device, self._clip_norm = state, device, clip_norm
        self._dtype = np.result_type(*(weight.dtype for weight in state.weights.values()))
        self._rates = rates
        self._scalars = np.zeros((len(rates.cohorts), len(optimizer.rates(0, 0))), self._dtype)
        #: Takes `rates.scalars`. NumPy's own assignment would cost a small model's step a percent more.
        self.set_rates = partial(struct.Struct(self._dtype.char * self._scalars.size).pack_into, self._scalars.data, 0)
        #: What turns the accumulated gradients into those of the mean loss.
        self.scale = np.ones((), self._dtype)
        self.key = np.zeros((), np.uint32)
        #: (has run, total loss, terms, is finite, gradient norm), from `step` or `accumulation`.
        self.batch_report = np.zeros(5, self._dtype)
        #: (has run, is finite, gradient norm), from `application`.
        self.update_report = np.zeros(3, self._dtype)

    def step(self, target: TensorType | None) -> Program:
        """Learns from a batch."""
        draft, forward = self._forward(target, training=True)
        objective = self._loss.objective(forward, draft.target, self._dtype)
        total, terms = objective.total, objective.terms
        grads = self._gradients(forward, _roots(objective, 1 / terms))
        weights = {name: forward.held[name] for name in grads}
        gate, norm = self._update(draft, weights, grads, _is_finite(forward.b, total / terms), None)
        self._update_statistics(draft, forward, gate)
        draft.report(self.batch_report, total, terms, gate, norm)
        return self._compile(draft, [])

    def accumulation(self, target: TensorType | None) -> Program:
        """Adds the gradients of a batch's total loss to the accumulators."""
        draft, forward = self._forward(target, training=True)
        objective = self._loss.objective(forward, draft.target, self._dtype)
        total, terms = objective.total, objective.terms
        for name, grad in self._gradients(forward, _roots(objective, forward.b.like(1, total))).items():
            earlier = draft.bind(self._state.accumulators[name])
            draft.overwrite(earlier, earlier + grad)
        gate = _is_finite(forward.b, total)
        self._update_statistics(draft, forward, gate)
        draft.report(self.batch_report, total, terms, gate, forward.b.like(0, total))
        return self._compile(draft, [])

    def application(self) -> Program:
        """Updates the weights from the accumulators."""
        draft = _Draft(TypedBuilder(self._network.inference), [])
        weights = {name: draft.bind(array) for name, array in self._state.weights.items()}
        grads = {name: draft.bind(self._state.accumulators[name]) for name in self._reached_weights()}
        draft.report(self.update_report, *self._update(draft, weights, grads, None, draft.bind(self.scale)))
        return self._compile(draft, [])

    def evaluation(self, target: TensorType | None) -> Program:
        """Changes nothing, and gives (total loss, terms, the scores that the loss judges)."""
        draft, forward = self._forward(target, training=False)
        total, terms, scores, _ = self._loss.objective(forward, draft.target, self._dtype)
        return self._compile(draft, [total, terms, scores])

    def prediction(self) -> Program:
        draft, forward = self._forward(None, training=False, any_rank=True)
        return self._compile(draft, [forward.output])

    def _compile(self, draft: _Draft, results: Sequence[Value]) -> Program:
        graph = self._network.runnable(draft.finish(results))
        return Program(self._device.compile(graph, draft.updates), list(draft.bound.values()))

    def _forward(self, target: TensorType | None, *, training: bool, any_rank: bool = False) -> tuple[_Draft, Forward]:
        forward = self._network.forward(training=training, any_rank=any_rank)
        b = forward.b
        draft = _Draft(b, forward.inputs)
        draft.target = None if target is None else b.declare(target)
        for name, array in (self._state.weights | self._state.statistics).items():
            draft.bind(array, forward.held[name])
        draft.bind(self.key, forward.key)
        return draft, forward

    def _gradients(self, forward: Forward, roots: Sequence[tuple[Value, Value]]) -> dict[str, Value]:
        """As in PyTorch, a weight that no gradient reaches is not updated, and does not decay."""
        names, (results, seeds) = list(self._state.weights), zip(*roots, strict=True)
        grads = differentiate(forward.b, results, seeds, forward.weights, recompute=self._network.decoder is not None)
        found = {name: grad for name, grad in zip(names, grads, strict=True) if grad is not None}
        if not found:
            raise GradientError(
                "no gradient reaches a trainable weight: between them and the loss lie only operators that are "
                "piecewise constant, such as ArgMax, Round or a comparison"
            )
        return found

    def _reached_weights(self) -> list[str]:
        """Found without the loss, since a process that has had no batch does not know the target's type."""
        forward = self._network.forward(training=True)
        return list(self._gradients(forward, [(forward.output, forward.output)]))

    def _update(
        self,
        draft: _Draft,
        weights: Mapping[str, Value],
        grads: Mapping[str, Value],
        gate: Value | None,
        scale: Value | None,
    ) -> tuple[Value, Value]:
        """Adds the optimizer's nodes. The results are whether they change anything, and the gradient's norm."""
        b = draft.b
        squares = [b.cast(b.ReduceSumSquare(grad, keepdims=0), self._dtype) for grad in grads.values()]
        factor = b.constant(1, self._dtype) if scale is None else scale
        norm = b.Sqrt(reduce(b.Add, squares)) * factor
        gate = _is_finite(b, norm) if gate is None else gate & _is_finite(b, norm)
        if self._clip_norm is not None:
            factor = factor * b.Min(self._clip_norm / (norm + 1e-6), 1.0)
        dtypes = {grad.dtype for grad in grads.values()}
        scalars: dict[str, dict[DType, list[Value]]] = {}
        for row, names in zip(self._scalars, self._rates.cohorts.values(), strict=True):
            bound = [factor, *(draft.bind(row[index, ...]) for index in range(len(row)))]
            typed = {dtype: [b.cast(each, dtype) for each in bound] for dtype in dtypes}
            scalars |= dict.fromkeys(names, typed)
        for (name, grad), square in zip(grads.items(), squares, strict=True):
            # The weights of a branch that was not taken neither decay nor move on with their momentum.
            is_updated = gate & (square > 0) if name in self._network.nested else gate
            weight, state = weights[name], [draft.bind(slot[name]) for slot in self._state.slots.values()]
            factor, *rates = scalars[name][grad.dtype]
            inputs = is_updated, factor, weight, grad, *state, *rates
            attributes = self._rates.attributes(name)
            results = b.multi(self._optimizer.op_type, *inputs, outputs=1 + len(state), domain=DOMAIN, **attributes)
            for old, new in zip((weight, *state), results, strict=True):
                draft.overwrite(old, new)
        return gate, norm

    def _update_statistics(self, draft: _Draft, forward: Forward, gate: Value) -> None:
        for name, new in forward.statistics.items():
            draft.overwrite(forward.held[name], draft.b.Where(gate, new, forward.held[name]))


class _Draft:
    """A graph in the making, with the arrays that its inputs stand for."""

    def __init__(self, b: Builder, batch: list[Value]) -> None:
        self.b = b
        self.batch = batch
        self.target: Value | None = None
        self.bound: dict[str, Array] = {}
        self.updates: dict[str, str] = {}

    def bind(self, array: Array, value: Value | None = None) -> Value:
        value = self.b.declare(TensorType(array.dtype, array.shape)) if value is None else value
        self.bound[value.name] = array
        return value

    def overwrite(self, old: Value, new: Value) -> None:
        self.updates[new.name] = old.name

    def report(self, report: Array, *numbers: Value) -> None:
        """Overwrite `report` with 1 and then the numbers.

        They are selected, not concatenated: a device can do element-wise work in place, along with the optimizer's.
        """
        b, places = self.b, np.arange(len(report))
        new = b.constant(1, report.dtype)
        for place, number in enumerate(numbers, 1):
            new = b.Where(places == place, b.cast(number, report.dtype), new)
        self.overwrite(self.bind(report), new)

    def finish(self, results: Sequence[Value]) -> Graph:
        b = self.b
        batch = [each.name for each in (*self.batch, self.target) if each is not None]
        inputs, outputs = [*batch, *self.bound], [*(each.name for each in results), *self.updates]
        return b.finish(map(b.value, inputs), map(b.value, outputs))


def _is_finite(b: Builder, x: Value) -> Value:
    return b.Abs(x) < np.inf


def _roots(objective: Objective, factor: Value) -> list[tuple[Value, Value]]:
    """Where the backward pass of `factor` times the total begins, and the gradients there."""
    scaled = [(value, grad * factor.builder.cast(factor, grad.dtype)) for value, grad in objective.roots]
    return scaled or [(objective.total, factor)]
