"""A language model's loss: the cross-entropy of each token, given those before it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from sardonyx.errors import InputError
from sardonyx.formats.feeds import as_array
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import INT64, Array
from sardonyx.ir.types import TensorType
from sardonyx.training.decoder import MASK
from sardonyx.training.losses.cross_entropy import CrossEntropy
from sardonyx.training.losses.vocabulary import OutputLayer


class NextToken(CrossEntropy):
    """As in transformers, labels lie at the places of their own tokens, and are shifted here."""

    def adapt(self, feeds: Mapping[str, Any], target: Any) -> tuple[Mapping[str, Any], Any]:
        if target is None:
            return feeds, None
        labels = as_array("target", target)
        if labels.ndim != 2 or not dtypes.is_integer(labels.dtype):
            raise InputError(
                f"next_token takes integer labels shaped like the tokens, with {self._ignored} where nothing is to "
                f"be learned; the target is {TensorType(labels.dtype, labels.shape)}"
            )
        labels = labels.astype(INT64)
        if MASK in feeds and (mask := as_array(MASK, feeds[MASK]) != 0).shape == labels.shape:
            labels[~mask] = self._ignored
            if (mask[:, 1:] > mask[:, :-1]).any():
                feeds, labels = _padded_on_the_right(feeds, labels, mask)
        return feeds, np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=self._ignored)

    def _wants_chunks(self, layer: OutputLayer) -> bool:
        return True


def _padded_on_the_right(feeds: Mapping[str, Any], labels: Array, mask: Array) -> tuple[Mapping[str, Any], Array]:
    """Many exports read only the number of ones in the mask, and would attend to padding on the left."""
    order = np.argsort(~mask, axis=1, kind="stable")
    moved = {
        name: np.take_along_axis(np.asarray(value), order, 1) if np.shape(value) == mask.shape else value
        for name, value in feeds.items()
    }
    return moved, np.take_along_axis(labels, order, 1)
