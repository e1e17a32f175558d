"""Connectionist temporal classification: the likelihood of a transcript, summed over all its alignments with frames."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sardonyx.errors import InputError
from sardonyx.formats.feeds import as_array
from sardonyx.ir import dims, dtypes
from sardonyx.ir.builder import Builder, Value
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.types import TensorType
from sardonyx.training.losses.base import Hits, Loss
from sardonyx.training.losses.logits import feature_axis, logits_of
from sardonyx.training.losses.targets import checked_axis
from sardonyx.training.network import Network

#: The feed that says how many frames of each example are not padding. The model never sees it.
LENGTHS = "output_lengths"
#: The logarithm of a probability of 0. Unlike -inf, it gives no NaN in a difference.
_IMPOSSIBLE = -1e30
_ALL_FRAMES = np.iinfo(np.int64).max


class Ctc(Loss):
    """As PyTorch's `ctc_loss`: each example's loss is divided by its number of labels, and these are averaged.

    In the graph, a target's row is the number of frames, the number of labels, and then the *path*: the labels with
    a blank before, between and after them.
    """

    def __init__(self, ignore_index: int, class_axis: int | None, blank: int) -> None:
        self._ignored, self._given_axis, self._blank = ignore_index, class_axis, blank
        #: The output's axes of the frames, the examples and the classes.
        self._axes = 1, 0, 2

    def adapt(self, feeds: Mapping[str, Any], target: Any) -> tuple[Mapping[str, Any], Any]:
        if target is None:
            return feeds, None
        labels = as_array("target", target)
        if labels.ndim != 2 or not dtypes.is_integer(labels.dtype):
            raise InputError(
                f"ctc takes integer labels of shape [examples, labels], padded with {self._ignored}; "
                f"the target is {TensorType(labels.dtype, labels.shape)}"
            )
        rows = np.full((len(labels), 2 * labels.shape[1] + 3), self._blank, INT64)
        rows[:, 0] = _frames(feeds[LENGTHS], len(labels)) if LENGTHS in feeds else _ALL_FRAMES
        for index, (row, padded) in enumerate(zip(rows, labels, strict=True)):
            own = padded[padded != self._ignored]
            if self._blank in own or (own < 0).any():
                raise InputError(
                    f"example {index} of the batch has the label {self._blank if self._blank in own else own.min()}: "
                    f"labels are classes other than the blank, {self._blank}, and padding is {self._ignored}"
                )
            row[1], row[3::2][: len(own)] = len(own), own
        return {name: value for name, value in feeds.items() if name != LENGTHS}, rows

    def prepare(self, network: Network, shape: Sequence[dims.Dim] | None, target: Array) -> None:
        if shape is None or len(shape) != 3:
            raise InputError(f"ctc needs axes of examples, frames and classes, but the output is {network.output_type}")
        forward = network.forward(training=False)
        if self._given_axis is None:
            classes = (logits_of(forward.output).axis or feature_axis(forward.output) or -1) + 3
        else:
            classes = checked_axis(self._given_axis, 3) + 3
        first, second = (axis for axis in range(3) if axis != classes)
        batch = next((each.dims[0] for each in forward.inputs if getattr(each.type, "shape", None)), None)

        def evidence_of_examples(axis: int) -> tuple[bool, bool]:
            return dims.equal(shape[axis], len(target)) is not False, forward.output.dims[axis] == batch

        examples = max(first, second, key=evidence_of_examples)
        self._axes = first + second - examples, examples, classes
        if isinstance(count := shape[classes], int) and self._blank >= count:
            raise InputError(f"blank is {self._blank}, but the output has {count} classes")

    def scores(self, output: Value) -> Value:
        return logits_of(output).value

    def target_type(self, output: TensorType, target: Array) -> TensorType:
        return TensorType(INT64, (output.dims[self._axes[1]], dims.unknown("the target")))

    def build(self, b: Builder, output: Value, target: Value | None) -> tuple[Value, Value]:
        assert target is not None
        logarithms = b.LogSoftmax(b.Transpose(output, perm=self._axes), axis=-1)
        frames, count = b.Slice(target, [0], [1], [1]), b.Slice(target, [1], [2], [1])
        path = b.Slice(target, [2], b.size(target, 1), [1])
        classes, length = b.size(logarithms, 2), b.size(logarithms, 0)
        indices = b.Expand(b.Min(path, classes - 1), [length, b.shape(path)])
        emissions = b.GatherElements(logarithms, indices, axis=2)
        places = b.Range(0, b.Squeeze(b.size(path, 1)), 1)
        # A blank may be skipped only between two different labels.
        may_skip = ~b.Equal(path, _shifted(path, 2, self._blank))

        def advance(alpha: Value, emission: Value, time: Value) -> list[Value]:
            """`alpha` is the log-probability of having reached each place of the path."""
            skipping = b.Where(may_skip, _shifted(alpha, 2, _IMPOSSIBLE), _IMPOSSIBLE)
            ways = b.Concat(*(b.Unsqueeze(x, [0]) for x in (alpha, _shifted(alpha, 1, _IMPOSSIBLE), skipping)), axis=0)
            return [b.Where(time < frames, b.ReduceLogSumExp(ways, [0], keepdims=0) + emission, alpha)]

        start = b.Expand(b.Where(b.Equal(places, 0), b.like(0, output), _IMPOSSIBLE), b.shape(path))
        row = TensorType(output.dtype, emissions.dims[1:])
        body = b.subgraph([row, row, TensorType(INT64, ())], advance)
        alpha = b.Scan(start, emissions, b.Range(0, b.Squeeze(length), 1), body=body, num_scan_inputs=2)
        is_end = (places <= 2 * count) & (places >= 2 * count - 1)
        losses = -b.ReduceLogSumExp(b.Where(is_end, alpha, _IMPOSSIBLE), [1])
        # NaN stops the update; `check` then says why.
        fits = (b.ReduceMax(path, [1]) < classes) & b.Or(frames <= length, b.Equal(frames, _ALL_FRAMES))
        losses = b.Where(fits & (losses < -_IMPOSSIBLE / 2), losses, np.nan)
        return b.ReduceSum(losses / b.CastLike(b.Max(count, 1), losses), keepdims=0), b.Size(losses)

    def check(self, scores: Array, target: Array) -> None:
        length, _, classes = (scores.shape[axis] for axis in self._axes)
        for index, (frames, labels) in enumerate(map(_unpacked, target)):
            example, needed = f"example {index} of the batch", len(labels) + np.sum(labels[1:] == labels[:-1])
            if (labels >= classes).any():
                raise InputError(f"{example} has the label {labels.max()}, but the output has {classes} classes")
            if length < frames != _ALL_FRAMES:
                raise InputError(f"{LENGTHS} gives {example} {frames} frames, but the output has {length}")
            if needed > min(frames, length):
                raise InputError(f"{example} has {min(frames, length)} frames, but its labels need {needed}")

    def hits(self, scores: Array, target: Array) -> Hits:
        """Whether the best class of each frame, without repeats and blanks, spells the transcript."""
        is_right = []
        for best, (frames, labels) in zip(
            scores.transpose(self._axes).argmax(2).T, map(_unpacked, target), strict=True
        ):
            kept = (best != self._blank) & (np.diff(best, prepend=-1) != 0)
            is_right.append(np.array_equal(best[:frames][kept[:frames]], labels))
        return Hits(np.array(is_right, bool))


def _frames(given: Any, examples: int) -> Array:
    frames = as_array(LENGTHS, given)
    if frames.shape != (examples,) or not dtypes.is_integer(frames.dtype) or (frames < 0).any():
        raise InputError(
            f"{LENGTHS} must hold a number of frames for each of the {examples} examples, not {frames!r:.80}"
        )
    return frames


def _unpacked(row: Array) -> tuple[int, Array]:
    """The number of frames, and the labels."""
    return int(row[0]), row[3::2][: row[1]]


def _shifted(rows: Value, places: int, fill: float) -> Value:
    """Each row, moved to the right."""
    b = rows.builder
    return b.Slice(b.Pad(rows, [0, places, 0, 0], b.like(fill, rows)), [0], [-places], [1])
