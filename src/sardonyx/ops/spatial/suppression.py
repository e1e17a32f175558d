"""Choosing among overlapping boxes."""

from __future__ import annotations

from typing import Any

import numpy as np

from sardonyx.errors import RunError
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.routines.selections import BoxSuppression
from sardonyx.ir.types import TensorType
from sardonyx.ops.checks import agreed_shape, check_inputs, check_one_element
from sardonyx.ops.registry import register
from sardonyx.ops.tensor.selections import Selection

#: Boxes are compared in batches: as many as are still needed and a few more, up to a limit.
_SPARE_RIVALS, _MOST_RIVALS = 24, 128


@register
class NonMaxSuppression(Selection):
    center_point_box: int

    def validate(self) -> None:
        self.choice("center_point_box", ("0", "1"))

    def infer(self, boxes: TensorType, scores: TensorType, *limits: TensorType | None) -> TensorType:
        batch, count, _ = agreed_shape(boxes, (None, None, 4), "boxes")
        agreed_shape(scores, (batch, None, count), "scores")
        return TensorType(INT64, (self.unknown(), 3))

    def lower(self, boxes: TensorType, scores: TensorType, *limits: TensorType | None) -> BoxSuppression:
        return BoxSuppression(bool(self.center_point_box))

    def reference(
        self,
        boxes: Array,
        scores: Array,
        most: Array | None = None,
        iou_threshold: Array | None = None,
        score_threshold: Array | None = None,
    ) -> Array:
        check_inputs(self, boxes, scores)
        limit = 0 if most is None else _number("max_output_boxes_per_class", most)
        tolerated = 0 if iou_threshold is None else _number("iou_threshold", iou_threshold)
        if not 0 <= tolerated <= 1:
            raise RunError(f"iou_threshold must lie between 0 and 1, but is {tolerated}")
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.center_point_box:
            lows, highs = first - second / 2, first + second / 2
        else:
            lows, highs = np.minimum(first, second), np.maximum(first, second)
        if score_threshold is None:
            is_candidate = np.ones(scores.shape, bool)
        else:
            is_candidate = scores > _number("score_threshold", score_threshold)
        selected: list[tuple[int, int, int]] = []
        for image, label in np.argwhere(is_candidate.any(2)):
            candidates = np.flatnonzero(is_candidate[image, label])
            ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
            selected += ((image, label, box) for box in _survivors(lows[image], highs[image], ranked, limit, tolerated))
        return np.array(selected, INT64).reshape(-1, 3)


def _number(name: str, tensor: Array) -> Any:
    check_one_element(tensor.shape, name)
    return tensor.item()


def _survivors(lows: Array, highs: Array, ranked: Array, limit: int, tolerated: float) -> list[int]:
    """Greedy suppression: each kept box removes the later ones whose IoU with it exceeds `tolerated`."""
    kept: list[int] = []
    while ranked.size and len(kept) < limit:
        rivals, ranked = np.split(ranked, [min(limit - len(kept) + _SPARE_RIVALS, _MOST_RIVALS)])
        if kept:
            rivals = rivals[~_overlaps(lows, highs, np.array(kept), rivals, tolerated).any(0)]
        # The boxes that each candidate suppresses are the bits of one integer.
        strikes, struck = np.packbits(_overlaps(lows, highs, rivals, rivals, tolerated), 1, bitorder="little"), 0
        for place, box in enumerate(rivals.tolist()):
            if not struck >> place & 1:
                kept.append(box)
                struck |= int.from_bytes(strikes[place], "little")
    return kept[:limit]


def _overlaps(lows: Array, highs: Array, firsts: Array, seconds: Array, tolerated: float) -> Array:
    """Whether each of `firsts` overlaps each of `seconds` by more than is tolerated."""
    (low, high), (other_low, other_high) = ((lows[each].T.copy(), highs[each].T.copy()) for each in (firsts, seconds))
    sides = np.minimum(high[..., None], other_high[:, None]) - np.maximum(low[..., None], other_low[:, None])
    shared = np.multiply(*np.maximum(sides, 0, out=sides))
    areas = np.multiply(*(high - low))[:, None] + np.multiply(*(other_high - other_low))
    # Boxes without area give NaN, which exceeds nothing.
    return np.asarray(shared / (areas - shared) > tolerated)
