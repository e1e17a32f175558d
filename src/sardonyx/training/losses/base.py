"""What every loss provides. It is a total and a count of terms, so that batches add up to the mean of their union."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import Array, DType
from sardonyx.ir.types import TensorType
from sardonyx.training.losses.means import mean_as_ratio
from sardonyx.training.network import Forward, Network


class Objective(NamedTuple):
    """The loss of one batch, in a graph."""

    total: Value
    terms: Value
    #: What `Loss.check` and `Loss.hits` are given.
    scores: Value
    #: Where the backward pass begins, if not at `total`: values, each with the gradient of `total` with respect to it.
    roots: Sequence[tuple[Value, Value]] = ()


class Hits(NamedTuple):
    """For each prediction of a batch, whether it is right and, if it is a choice among classes, its true label."""

    is_right: Array
    labels: Array | None = None


class Loss:
    #: Whether a step must be given a target.
    needs_target = True

    def adapt(self, feeds: Mapping[str, Any], target: Any) -> tuple[Mapping[str, Any], Any]:
        """The user's batch as the graph takes it. The other methods see only this form of the target."""
        return feeds, target

    def prepare(self, network: Network, shape: Sequence[dims.Dim] | None, target: Array) -> None:
        """Settle what the first batch decides. The model's output has `shape` in that batch."""

    def target_type(self, output: TensorType, target: Array) -> TensorType:
        """The type in which targets such as this one enter the graph."""
        dtype = output.dtype if dtypes.is_float(target.dtype) and output.dtype is not None else target.dtype
        return TensorType(dtype, tuple(dims.unknown("the target") for _ in target.shape))

    def objective(self, forward: Forward, target: Value | None, dtype: DType) -> Objective:
        """The total and the count are scalars of `dtype`. A loss that shows no count is a mean over the examples."""
        b, scores = forward.b, self.scores(forward.output)
        loss, terms = self.build(b, widened(scores), None if target is None else widened(target))
        if terms is not None:
            return Objective(b.cast(loss, dtype), b.cast(terms, dtype), scores)
        if ratio := mean_as_ratio(loss, forward.weights, dtype):
            return Objective(ratio.total, ratio.terms, scores)
        mean = b.cast(b.ReduceMean(loss, keepdims=0), dtype)
        batched = [each for each in (target, *forward.inputs) if each is not None and getattr(each.type, "shape", None)]
        examples = b.cast(b.Squeeze(b.size(batched[0], 0), [0]), dtype) if batched else b.like(1, mean)
        return Objective(mean * examples, examples, scores)

    def scores(self, output: Value) -> Value:
        """What the loss judges: the model's output, or the logits from which it makes that."""
        return output

    def build(self, b: Builder, output: Value, target: Value | None) -> tuple[Value, Value | None]:
        """The sum of the terms and their number; or a value whose mean is the loss, and None."""
        raise NotImplementedError

    def check(self, scores: Array, target: Array) -> None:
        """Raise `InputError` if the target is why the loss was not finite."""

    def hits(self, scores: Array, target: Array) -> Hits | None:
        """None unless the target holds labels."""
        return None


def label_hits(predicted: Array, target: Array, ignored: int) -> Hits:
    counts = target.ravel() != ignored
    labels = target.ravel()[counts]
    return Hits(predicted.ravel()[counts] == labels, labels)


def shaped(b: Builder, target: Value, like: Value) -> Value:
    """Reshaping, unlike broadcasting, fails on a target of the wrong size."""
    same = like.tensor.shape is not None and target.tensor.shape == like.tensor.shape
    return target if same else b.Reshape(target, b.shape(like), allowzero=1)


def widened(value: Value) -> Value:
    """A loss sums many terms, which 16-bit floats cannot hold."""
    dtype = value.tensor.dtype
    return value if dtype is None else value.builder.cast(value, dtypes.working(dtype))
