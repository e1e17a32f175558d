"""The end of the tree kernel: from one row's combined votes to its label and its transformed scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from sardonyx.backends.cpu.codegen import elements
from sardonyx.backends.cpu.codegen.arguments import WORD, ArgumentBuffer
from sardonyx.backends.cpu.codegen.builder import DOUBLE, IRValue
from sardonyx.backends.cpu.routines.arrays import IRArray
from sardonyx.ir.dtypes import FLOAT32, FLOAT64, DType
from sardonyx.ir.routines.forest import ForestPrediction
from sardonyx.ops.ml.transforms import NEGLIGIBLE, WINITZKI


@dataclass(frozen=True)
class ScoreRule:
    """What the code depends on of a `ForestPrediction`, and the type of its scores."""

    dtype: DType
    aggregate: str
    transform: str
    is_classifier: bool
    sole_class: int | None
    gives_probability: bool
    output: DType

    @staticmethod
    def of(routine: ForestPrediction, output: DType) -> ScoreRule:
        classes = routine.labels is not None, routine.sole_class, routine.gives_probability
        return ScoreRule(routine.dtype, routine.aggregate, routine.transform, *classes, output)

    @property
    def is_extreme(self) -> bool:
        """Whether votes are combined by MIN or MAX, for which NaN stands for no vote."""
        return self.aggregate in ("MIN", "MAX")

    def write(self, arguments: ArgumentBuffer, votes: IRValue, row: IRValue) -> None:
        scores = IRArray(votes, elements.STORED[self.dtype], arguments["targets"])
        self._complete(scores, arguments)
        if self.is_classifier:
            label = votes.code.load(arguments.address("label_values") + _argmax(scores) * WORD)
            votes.code.store(arguments.address("labels") + row * WORD, label)
        start = arguments.address("scores") + row * scores.length * self.output.itemsize
        results, transform = IRArray(start, elements.STORED[self.output], scores.length), self._transform(scores)
        for index in scores.positions():
            results[index] = elements.cast(transform(scores[index].convert("fpext", DOUBLE)), FLOAT64, self.output)

    def _complete(self, scores: IRArray, arguments: ArgumentBuffer) -> None:
        """Turns the votes into scores, in place. A classifier's are rounded to float32."""
        code, base = scores.code, IRArray(arguments.address("base"), scores.element, scores.length)

        def rounded(score: IRValue) -> IRValue:
            is_needed = self.is_classifier and self.dtype != FLOAT32
            return elements.cast(elements.cast(score, FLOAT64, FLOAT32), FLOAT32, FLOAT64) if is_needed else score

        for index in scores.positions():
            score = scores[index]
            if self.is_extreme:
                score = code.select(score.equals(score), score, 0)
            elif self.aggregate == "AVERAGE":
                score /= arguments["divisor"].convert("sitofp", score.type)
            scores[index] = rounded(score + base[index])
        if self.sole_class is not None:
            score = scores[self.sole_class]
            scores[0], scores[1] = rounded(1 - score) if self.gives_probability else -score, score

    def _transform(self, scores: IRArray) -> Callable[[IRValue], IRValue]:
        """The function from each of the row's scores to its result, in float64."""
        if self.transform in ("SOFTMAX", "SOFTMAX_ZERO"):
            return _softmax(scores, skips_zeros=self.transform == "SOFTMAX_ZERO")
        return {"LOGISTIC": _logistic, "PROBIT": _probit}.get(self.transform, lambda score: score)


def _argmax(scores: IRArray) -> IRValue:
    """The position of the first NaN, or else of the first of the highest elements."""
    code = scores.code
    position = code.variable(0)
    for index in code.loop(1, scores.length):
        best = scores[position.value]
        position.value = code.select(~(scores[index] <= best) & best.equals(best), index, position.value)
    return position.value


def _exp(x: IRValue) -> IRValue:
    return elements.apply("exp", FLOAT64, x)


def _logistic(score: IRValue) -> IRValue:
    return 1 / (1 + _exp(-score))


def _softmax(scores: IRArray, *, skips_zeros: bool) -> Callable[[IRValue], IRValue]:
    code = scores.code

    def folded(initial: float, combine: Callable[[IRValue, IRValue], IRValue]) -> IRValue:
        return scores.fold(initial, lambda so_far, index: combine(so_far, scores[index].convert("fpext", DOUBLE)))

    largest = folded(0, lambda most, score: code.maximum(most, code.intrinsic("fabs", score))) if skips_zeros else None

    def counted(score: IRValue) -> IRValue:
        if largest is None:
            return score
        return code.select((code.intrinsic("fabs", score) <= NEGLIGIBLE) & (largest > NEGLIGIBLE), -math.inf, score)

    highest = folded(-math.inf, lambda most, score: code.maximum(most, counted(score)))
    total = folded(0, lambda so_far, score: so_far + _exp(counted(score) - highest))
    return lambda score: _exp(counted(score) - highest) / total


def _probit(score: IRValue) -> IRValue:
    code, centred = score.code, 2 * score - 1
    logarithm = code.call("log1p", DOUBLE, -(centred * centred))
    middle = 2 / (math.pi * WINITZKI) + logarithm / 2
    root = code.intrinsic("sqrt", middle * middle - logarithm / WINITZKI)
    return code.intrinsic("copysign", code.intrinsic("sqrt", 2 * (root - middle)), centred)
