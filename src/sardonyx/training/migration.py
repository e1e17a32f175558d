"""Opening version 1 checkpoints, which hold new values for tensors as the model's file stores them.

Such a run may have trained several parameters as one, a tied weight as two, and tables that are no weights. The model
that it reached is restored exactly, and training goes on from there with the present choice of weights.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from sardonyx.ir.dtypes import Array
from sardonyx.training.network import Inheritance, Network
from sardonyx.training.parameters.selection import choose, evident

_WEIGHTS = "weights/"


class Migration:
    def __init__(self, network: Network, keys: Collection[str]) -> None:
        """`keys` are the names of the checkpoint's arrays."""
        self._parameters = parameters = network.parameters
        self._keys = keys
        #: The file's tensors that the run trained.
        self._held = {key.removeprefix(_WEIGHTS) for key in keys if key.startswith(_WEIGHTS)}
        self._untied = frozenset(
            name for name, view in parameters.views.items() if self._is_held(name) or self._is_held(view.weight)
        )
        self._trained = set(choose(parameters, network.patterns, self._untied))
        #: What any run on this model, with these patterns, has trained.
        self._required = set(evident(parameters, network.patterns))

    def inheritance(self, read: Callable[[str, str], Array]) -> Inheritance:
        """`read(key, name)` gives the checkpoint's array `key`, if it fits the tensor `name`."""
        parameters = self._parameters
        frozen = (name for name in parameters.tensors if self._is_held(name) and name not in self._trained)
        return Inheritance(self._untied, {name: read(_WEIGHTS + parameters.origin(name), name) for name in frozen})

    def sources(self, names: Iterable[str]) -> dict[str, str]:
        """For the arrays of a trainer's state, the keys that they are read from. The rest keep their first values."""
        sources = {}
        for key in names:
            group, name = split_key(key)
            if group == "statistics/" or name in self._required or self._is_held(name):
                sources[key] = group + self._parameters.origin(name)
        return sources

    def foreign_keys(self, names: Iterable[str]) -> set[str]:
        """The keys that show the checkpoint to be that of another model, choice of weights or optimizer."""
        names = list(names)
        groups, parameters = {split_key(key)[0] for key in names}, self._parameters
        retired = {name for name in self._held if name in parameters.tensors and name not in parameters.weights}
        unread = set(self._keys) - set(self.sources(names).values())
        return {key for key in unread if split_key(key)[0] not in groups or split_key(key)[1] not in retired}

    def _is_held(self, name: str) -> bool:
        return self._parameters.origin(name) in self._held


def split_key(key: str) -> tuple[str, str]:
    """A key's group, such as `optimizer/exp_avg/`, and the tensor's name, which may have slashes of its own."""
    name = key.split("/", 2 if key.startswith("optimizer/") else 1)[-1]
    return key.removesuffix(name), name
