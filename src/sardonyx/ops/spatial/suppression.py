"""Choosing among overlapping boxes."""

from __future__ import annotations

from typing import Any

import numpy as np

from sardonyx.errors import RunError
from sardonyx.graph.dtypes import INT64, Array
from sardonyx.graph.types import TensorType
from sardonyx.ops.checks import agreed_shape, check_inputs, check_one_element
from sardonyx.ops.operator import Operator
from sardonyx.ops.registry import register


@register
class NonMaxSuppression(Operator):
    center_point_box: int

    def validate(self) -> None:
        self.choice("center_point_box", ("0", "1"))

    def infer(self, boxes: TensorType, scores: TensorType, *limits: TensorType | None) -> TensorType:
        batch, count, _ = agreed_shape(boxes, (None, None, 4), "boxes")
        agreed_shape(scores, (batch, None, count), "scores")
        return TensorType(INT64, (self.unknown(), 3))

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
