"""Measuring loss and accuracy over a data set."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from sardonyx.errors import InputError
from sardonyx.ir.dtypes import Array
from sardonyx.training.datasets import Arrays, Stream
from sardonyx.training.learner import Learner


@dataclass(frozen=True)
class Evaluation:
    loss: float
    #: The share of labels that have the highest score; None unless the targets are labels.
    accuracy: float | None
    #: For each label that occurs: how often it is predicted rightly, and how often it occurs.
    by_class: dict[int, tuple[int, int]] = field(default_factory=dict, repr=False, hash=False)


def evaluate(learner: Learner, data: Arrays | Stream) -> Evaluation:
    total = terms = right = judged = 0.0
    found: Counter[int] = Counter()
    occurring: Counter[int] = Counter()
    for batch in filter(None, data.epoch(0)):
        own_total, own_terms, hits = learner.measure(batch)
        total, terms = total + own_total, terms + own_terms
        if hits is not None:
            right, judged = right + int(hits.is_right.sum()), judged + hits.is_right.size
            if hits.labels is not None:
                found.update(_tally(hits.labels[hits.is_right]))
                occurring.update(_tally(hits.labels))
    total, terms, right, judged = learner.group.sum(total, terms, right, judged)
    if not terms:
        raise InputError("there is nothing to evaluate: the data is empty, or every label is ignored")
    found, occurring = (sum(learner.group.gather(each), Counter[int]()) for each in (found, occurring))
    by_class = {label: (found[label], occurring[label]) for label in sorted(occurring)}
    return Evaluation(total / terms, right / judged if judged else None, by_class)


def _tally(labels: Array) -> dict[int, int]:
    distinct, counts = np.unique(labels, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))
