"""A set of examples that stays on the disk, and is read a batch at a time."""

from __future__ import annotations

import marshal
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from sardonyx.errors import InputError
from sardonyx.ir.dtypes import Array
from sardonyx.training.data.classes import positions_in

if TYPE_CHECKING:
    from sardonyx.training.data.metadata import Preprocessing

#: Gives the feeds of the examples with these numbers, and their targets if it has them. A generator augments them.
Loader: TypeAlias = Callable[[Array, np.random.Generator | None], tuple[dict[str, Array], Array | None]]


@dataclass(frozen=True, eq=False)
class Examples:
    """What `Trainer.fit` and `Trainer.evaluate` take in place of arrays."""

    load: Loader
    #: The examples that belong to this set, by their numbers in the file or the folder.
    numbers: Array
    #: Their labels, as positions in `classes`, or the numbers to predict. None if `load` gives the targets.
    targets: Array | None = None
    #: The names of the classes, by label.
    classes: list[str] = field(default_factory=list)
    #: How the examples become the model's inputs. The trained model's metadata records it.
    preprocessing: Preprocessing | None = None
    #: What was assumed, and what was left out.
    notes: list[str] = field(default_factory=list)
    #: For chats, the tokens of the longest.
    longest: int = 0
    is_augmented: bool = False

    def __len__(self) -> int:
        return len(self.numbers)

    def batch(self, rows: Array, seeds: Sequence[int] = (0,)) -> tuple[dict[str, Array], Array | None]:
        """The feeds and the targets of the examples at these positions. `seeds` decide any flips and crops."""
        feeds, own_targets = self.load(self.numbers[rows], np.random.default_rng(seeds) if self.is_augmented else None)
        return feeds, own_targets if self.targets is None else self.targets[rows]

    def split(self, share: float = 0.1, seed: int = 0) -> tuple[Examples, Examples]:
        """A training set and a validation set, which gets `share` of each class and is not augmented.

        A class with several examples has at least one in each set. A class with one is only trained on.
        """
        if not 0 < share < 1:
            raise InputError(f"the validation share must lie between 0 and 1, unlike {share!r}")
        groups = self.targets if self.classes and self.targets is not None else np.zeros(len(self), np.int64)
        order = np.random.default_rng(seed).permutation(len(self))
        order = order[np.argsort(groups[order], kind="stable")]
        is_held_out = np.zeros(len(self), bool)
        for members in np.split(order, np.cumsum(np.bincount(groups))[:-1]):
            is_held_out[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
        return self._subset(~is_held_out), replace(self._subset(is_held_out), is_augmented=False)

    def with_classes(self, classes: Sequence[str]) -> Examples:
        """The same examples, labelled by positions in another list of names, such as the training set's."""
        if list(classes) == self.classes:
            return self
        targets = np.array(positions_in(classes, self.classes), np.int64)[self.targets]
        return replace(self, targets=targets, classes=list(classes))

    def _subset(self, is_member: Array) -> Examples:
        targets = None if self.targets is None else self.targets[is_member]
        return replace(self, numbers=self.numbers[is_member], targets=targets)


class Spool:
    """A list of plain Python values in a temporary file. Shuffling needs any row at any time, which no table gives."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = array("q")

    def __len__(self) -> int:
        return len(self._starts)

    def append(self, value: Any) -> None:
        self._starts.append(self._file.seek(0, os.SEEK_END))
        marshal.dump(value, self._file)

    def __getitem__(self, number: int) -> Any:
        start = self._file.seek(self._starts[number])
        return marshal.loads(self._file.read(self._starts[number + 1] - start if number + 1 < len(self) else -1))
