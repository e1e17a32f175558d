"""The constants of one model that are in memory. All its specializations share one copy of each."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial

import numpy as np

from sardonyx.ir.constants import Constant
from sardonyx.ir.dtypes import Array
from sardonyx.runtime.artifact import Artifact


class WeightStore:
    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()

    def find(self, key: str) -> Constant | None:
        return None if (array := self._arrays.get(key)) is None else Constant.of(array, key)

    def keep(self, constant: Constant) -> Constant:
        """Evaluates `constant` in C order, or finds it in the store. The result keeps no reference to its sources."""
        if kept := self.find(constant.key):
            return kept
        array = self._arrays[constant.key] = np.asarray(constant.evaluate(), order="C")
        return Constant.of(array, constant.key)


def drop_unpacked(artifact: Artifact, weights: Iterable[Constant]) -> None:
    """Frees the weights that the artifact has packed completely. They are unpacked if they are ever needed again."""
    packed = {constant.key: constant for constant in artifact.image.constants}
    unpackings = {each.weight: each for each in artifact.unpackings}
    for weight in weights if unpackings else ():
        if unpacking := unpackings.get(weight.key):
            weight.release(partial(unpacking.decode, packed[unpacking.packed].evaluate()))
