"""Choosing among overlapping boxes."""

from __future__ import annotations

import numpy as np

from sardonyx.errors import RunError
from sardonyx.graph.dtypes import INT64, Array
from sardonyx.graph.types import TensorType
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register
from sardonyx.ops.spatial.checks import check_choice, expect_shape


@register
class NonMaxSuppression(Operator):
    center_point_box: int

    def validate(self) -> None:
        check_choice("center_point_box", self.center_point_box, (0, 1))

    def infer(self, boxes: TensorType, scores: TensorType, *limits: TensorType | None) -> TensorType:
        batch, count, _ = expect_shape(boxes, (None, None, 4), "boxes")
        expect_shape(scores, (batch, None, count), "scores")
        return TensorType(INT64, (self.unknown(), 3))

    def reference(
        self,
        boxes: Array,
        scores: Array,
        most: Array | None = None,
        iou_threshold: Array | None = None,
        score_threshold: Array | None = None,
    ) -> Array:
        self.infer(TensorType(shape=boxes.shape), TensorType(shape=scores.shape))
        limit = 0 if most is None else most.item()
        tolerated = 0 if iou_threshold is None else iou_threshold.item()
        if not 0 <= tolerated <= 1:
            raise RunError(f"iou_threshold must lie between 0 and 1, but is {tolerated}")
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.center_point_box:
            lows, highs = first - second / 2, first + second / 2
        else:
            lows, highs = np.minimum(first, second), np.maximum(first, second)
        is_candidate = np.ones(scores.shape, bool) if score_threshold is None else scores > score_threshold.item()
        selected: list[tuple[int, int, int]] = []
        for image, label in np.argwhere(is_candidate.any(2)):
            candidates = np.flatnonzero(is_candidate[image, label])
            ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
            selected += ((image, label, box) for box in _survivors(lows[image], highs[image], ranked, limit, tolerated))
        return np.array(selected, INT64).reshape(-1, 3)


def _survivors(lows: Array, highs: Array, ranked: Array, limit: int, tolerated: float) -> list[int]:
    """The best boxes, each of which strikes out all that overlap it by more than is tolerated."""
    areas = (highs - lows).prod(1)
    kept: list[int] = []
    while ranked.size and len(kept) < limit:
        best, ranked = ranked[0], ranked[1:]
        kept.append(best)
        sides = np.maximum(np.minimum(highs[best], highs[ranked]) - np.maximum(lows[best], lows[ranked]), 0)
        shared = sides[:, 0] * sides[:, 1]
        # Boxes without area give NaN, which exceeds nothing.
        ranked = ranked[~(shared / (areas[best] + areas[ranked] - shared) > tolerated)]
    return kept
