"""Everything that training changes, which is what a checkpoint holds."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from sardonyx.formats.alignment import Slabs
from sardonyx.ir.dtypes import Array, DType
from sardonyx.optim import Optimizer
from sardonyx.training.network import Network

#: Each accumulated gradient starts at a multiple of this many elements, to keep vectors aligned.
_ALIGNMENT = 16


@dataclass
class History:
    """One entry for each finished epoch. Accuracy is kept if the targets are labels."""

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    validation_accuracy: list[float] = field(default_factory=list)


@dataclass
class Counters:
    #: Updates made, and batches seen. They differ when gradients accumulate.
    steps: int = 0
    batches: int = 0
    #: The batches whose gradients wait in the accumulators, and how many terms their losses have.
    pending: int = 0
    pending_terms: float = 0
    #: The position of `fit`: finished epochs, and batches into the next one.
    epoch: int = 0
    position: int = 0
    #: The summed loss of those batches, its number of terms, and how the epoch was cut into batches.
    epoch_total: float = 0
    epoch_terms: float = 0
    batching: str = ""


@dataclass(frozen=True)
class Best:
    """The epoch, counted from 1, that has done best on the validation data."""

    epoch: int
    loss: float
    accuracy: float | None
    #: Its weights and running statistics.
    arrays: dict[str, Array]


class State:
    """Compiled steps are bound to these arrays, so they are only ever written in place."""

    def __init__(self, network: Network, optimizer: Optimizer) -> None:
        self.weights = network.weights
        self.statistics = network.statistics
        slabs = Slabs()
        self.slots = {
            slot: {name: slabs.filled(weight.shape, weight.dtype, first) for name, weight in self.weights.items()}
            for slot, first in optimizer.slots().items()
        }
        self.counters = Counters()
        self.history = History()
        self.best: Best | None = None
        #: The memory of the accumulators: one array for each element type, once they exist.
        self.blocks: list[Array] = []

    @cached_property
    def accumulators(self) -> dict[str, Array]:
        """A sum of gradients for each weight. A trainer that updates after every batch never asks for them."""
        starts = {}
        lengths: dict[DType, int] = defaultdict(int)
        for name, weight in self.weights.items():
            starts[name] = lengths[weight.dtype]
            lengths[weight.dtype] += -(-weight.size // _ALIGNMENT) * _ALIGNMENT
        blocks = {dtype: Slabs().filled((length,), dtype, 0) for dtype, length in lengths.items()}
        self.blocks = list(blocks.values())
        return {
            name: blocks[weight.dtype][starts[name] :][: weight.size].reshape(weight.shape)
            for name, weight in self.weights.items()
        }

    def clear_accumulators(self) -> None:
        self.counters.pending = self.counters.pending_terms = 0
        for block in self.blocks:
            block.fill(0)

    def restore_best(self) -> int | None:
        """Go back to the best epoch's weights, and say which that is. Later epochs are not compared with it."""
        if (best := self.best) is None:
            return None
        for name, array in (self.weights | self.statistics).items():
            array[...] = best.arrays[name]
        self.best = None
        return best.epoch

    def arrays(self, *, accumulators: bool) -> dict[str, Array]:
        """Every array, by its name in a checkpoint."""
        groups = {"weights": self.weights, "statistics": self.statistics}
        groups |= {f"optimizer/{slot}": arrays for slot, arrays in self.slots.items()}
        if accumulators:
            groups["accumulated"] = self.accumulators
        return {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}
