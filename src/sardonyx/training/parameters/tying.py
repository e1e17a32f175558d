"""Finding the stored tensors that are copies of one parameter, and so must change together.

Constant folding makes them: it transposes a tied embedding for the output layer, repeats a layer's matrix for each
call, and broadcasts a class token over a fixed batch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from sardonyx.ir.builder import Value
from sardonyx.ir.dtypes import Array
from sardonyx.training.parameters.contents import is_vector, without_repeats
from sardonyx.training.parameters.names import Naming, called_module, module_path, scoped_name
from sardonyx.training.parameters.separation import Part
from sardonyx.training.parameters.usage import Role, Usage


@dataclass(frozen=True, eq=False)
class TiedView:
    """How a stored tensor follows from a weight: `weight[rows].transpose(perm)`."""

    weight: str
    perm: tuple[int, ...]
    rows: Array | None = None

    @property
    def is_transposed(self) -> bool:
        return list(self.perm) != sorted(self.perm)

    def of_array(self, weight: Array) -> Array:
        return np.asarray((weight if self.rows is None else weight[self.rows]).transpose(self.perm), order="C")

    def of_value(self, weight: Value) -> Value:
        b = weight.builder
        value = weight if self.rows is None else b.Gather(weight, self.rows)
        return b.Transpose(value, perm=self.perm) if self.is_transposed else value


def find_ties(weights: Mapping[Part, Role], usage: Usage) -> Iterator[tuple[Part, Part, TiedView]]:
    """Each weight that copies another, with that other."""
    similar: dict[Hashable, list[Part]] = defaultdict(list)
    for part in sorted(weights, key=lambda part: (weights[part] != Role.LOOKUP, _is_folded(part))):
        array = part.array
        leaders = similar[array.dtype, *sorted(array.shape), float(array.flat[0]), float(array.flat[-1])]
        ties = ((leader, view) for leader in leaders if (view := _tie(leader, part, weights, usage)))
        if tie := next(ties, None):
            yield part, *tie
        else:
            leaders.append(part)


def _tie(leader: Part, part: Part, roles: Mapping[Part, Role], usage: Usage) -> TiedView | None:
    ours, theirs, axes = part.source, leader.source, tuple(range(part.array.ndim))
    may_be_equal = may_be_transposed = False
    if ours.is_parameter and theirs.is_parameter:
        is_same = bool(ours.parameters) and ours.parameters == theirs.parameters
        may_be_equal = may_be_transposed = is_same and (not part.is_filled or (ours.is_whole and theirs.is_whole))
    elif not part.is_filled and (roles[leader], roles[part]) == (Role.LOOKUP, Role.MATRIX):
        may_be_equal = may_be_transposed = True
    else:
        may_be_equal = _is_called_again(leader, part, usage)
        may_be_transposed = _is_folded(part) and not np.array_equal(part.array, part.array.T)
        # Weight standardization takes a kernel as a batch of one, and its statistics from a transposed copy of that.
        is_batch = len(axes) == 3 and len(part.array) == 1 and not is_vector(part.array) and not part.is_filled
        if is_batch and _is_folded(part) and np.array_equal(part.array, leader.array.swapaxes(1, 2)):
            return TiedView(leader.name, (0, 2, 1))
    is_equal = may_be_equal and np.array_equal(part.array, leader.array)
    # A symmetric matrix, such as one of zeros, fits both ways. Two folded copies have the same layout.
    is_transposable = may_be_transposed and len(axes) == 2 and not (is_equal and _is_folded(leader))
    if is_transposable and np.array_equal(part.array, leader.array.T):
        return TiedView(leader.name, (1, 0))
    return TiedView(leader.name, axes) if is_equal else None


def _is_called_again(leader: Part, part: Part, usage: Usage) -> bool:
    """TorchScript folds a module's weight anew for each call. Copies of a module differ in their scopes or biases."""
    if Naming.PARAMETER in (leader.naming, part.naming) or not (leader.uses and part.uses):
        return False
    biases = [usage.companion_bias(each.name, each.array) for each in (leader, part)]
    if any(biases):
        return biases[0] == biases[1]
    first, second = leader.uses[0].node, part.uses[0].node
    if not (_is_folded(leader) and _is_folded(part) and scoped_name(first).startswith("/")):
        return False
    if module_path(first) == module_path(second):
        return not part.is_filled
    return called_module(second, [module_path(first)]) == module_path(first)


def _is_folded(part: Part) -> bool:
    return part.naming == Naming.GENERATED


def unfold(part: Part, name: str, batch: int | None) -> tuple[TiedView, Array] | None:
    """If the tensor repeats vectors, as a broadcast or a lookup by constant indices does: a table with each once.

    `name` is for that table, and `batch` is the batch size that the model fixes.
    """
    array = part.array
    if part.source.is_whole or part.naming == Naming.PARAMETER or is_vector(array):
        return None
    if part.is_filled:  # Its elements cannot tell what was repeated, but no parameter has an axis for the batch.
        if len(array) != batch or batch == 1 or (array.ndim < 3 and not part.source.parameters):
            return None
        table = array[0].reshape(-1, array.shape[-1])
        rows = np.broadcast_to(np.arange(len(table)).reshape(array.shape[1:-1]), array.shape[:-1])
        return TiedView(name, tuple(range(array.ndim)), rows.copy()), table
    if not (part.source.parameters or _is_folded(part) or without_repeats(array).size < array.size):
        return None  # Nothing shows that it was folded, and a parameter too may have equal rows.
    # Relative position biases have their vectors along the axis of the heads.
    found = [_distinct_vectors(array, axis, name) for axis in reversed(range(array.ndim)) if array.shape[axis] > 1]
    view, table = min(found, key=lambda each: each[1].size)
    return (view, table) if table.size <= 0.75 * array.size else None


def _distinct_vectors(array: Array, axis: int, name: str) -> tuple[TiedView, Array]:
    moved = np.moveaxis(array, axis, -1)
    numbers: dict[bytes, int] = {}
    vectors = np.ascontiguousarray(moved).reshape(-1, moved.shape[-1])
    rows = np.array([numbers.setdefault(vector.tobytes(), len(numbers)) for vector in vectors], np.int64)
    perm = (*range(axis), array.ndim - 1, *range(axis, array.ndim - 1))
    return TiedView(name, perm, rows.reshape(moved.shape[:-1])), vectors[np.unique(rows, return_index=True)[1]]
