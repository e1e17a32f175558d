"""Choosing among the weights by the user's names and glob patterns."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from sardonyx.errors import InputError
from sardonyx.ir import dtypes
from sardonyx.ir.graph import Graph
from sardonyx.training.parameters.recovery import Parameters
from sardonyx.training.parameters.stored import stored_tensors

#: None chooses all weights.
Patterns = Sequence[str] | None


def as_patterns(trainable: str | Iterable[str] | None, what: str = "trainable") -> Patterns:
    if trainable is None:
        return None
    is_several = isinstance(trainable, Iterable) and not isinstance(trainable, str | bytes)
    listed = list(trainable) if is_several else [trainable]
    for pattern in listed:
        if not isinstance(pattern, str):
            raise InputError(f"{what} must be names or glob patterns, not {pattern!r:.80}")
    if not listed:
        raise InputError(f"{what} is empty, so it chooses nothing to train")
    return list(map(str, listed))


def choose(
    parameters: Parameters, patterns: Patterns, untied: Collection[str] = (), what: str = "trainable"
) -> list[str]:
    """The names of the tensors to train. A copy of a weight stands for that weight, unless it is `untied`.

    A pattern picks among the weights; a full name can pick any stored floating-point tensor.
    """
    if patterns is None and not parameters.weights:
        raise InputError(f"the output depends on no floating-point weights. {advice(parameters.graph)}")
    chosen = set(parameters.weights if patterns is None else ())
    for pattern in patterns or ():
        chosen.update(_matches(parameters, pattern, what))
    views = {name: view for name, view in parameters.views.items() if name not in untied}
    trained = {views[name].weight if name in views else name for name in chosen}
    return [name for name in parameters.tensors if name in trained]


def evident(parameters: Parameters, patterns: Patterns) -> list[str]:
    """The chosen weights that are chosen on the file's own tensors and names alone, with nothing recovered."""
    names = (name for name, weight in parameters.weights.items() if weight.is_evident)
    if patterns is None:
        return list(names)
    globs = [pattern for pattern in patterns if pattern not in parameters.tensors]
    return [name for name in names if name in patterns or any(fnmatchcase(name, glob) for glob in globs)]


def aliases(parameters: Parameters, name: str) -> list[str]:
    """The other names by which `trainable` finds a trained weight."""
    copies = [copy for copy, view in parameters.views.items() if view.weight == name]
    known = (parameters.weights[each].aliases for each in (name, *copies) if each in parameters.weights)
    return [alias for alias in dict.fromkeys(alias for each in known for alias in each) if alias != name]


def advice(graph: Graph) -> str:
    """Why a graph has no matrix to train, and what to do about it."""
    matrices = [array for each in graph.walk() for array in stored_tensors(each).values() if array.ndim > 1]
    if any(array.itemsize == 1 and array.dtype != dtypes.BOOL for array in matrices):
        return "Its matrices are quantized: train the floating-point model that it was made from, or adapters with LoRA"
    if any(
        node.domain == "ai.onnx.ml" and node.op_type.endswith(("Classifier", "Regressor", "Ensemble"))
        for node in graph.nodes
    ):
        return "It is a classical model, whose numbers are attributes of a node: fit it again in its own library"
    return "To train a stored tensor that was not taken for a weight, give its full name in `trainable`"


def _matches(parameters: Parameters, pattern: str, what: str) -> list[str]:
    if copies := [name for name, view in parameters.views.items() if view.weight == pattern]:
        return [*copies, pattern] if pattern in parameters.weights else copies
    if pattern in parameters.tensors:
        if pattern not in parameters.weights and not any(pattern in each.defined for each in parameters.graph.walk()):
            raise InputError(f"the output does not depend on {pattern!r}, so it cannot be trained")
        return [pattern]
    known = {}
    for name, weight in parameters.weights.items():
        names = [name, *weight.aliases, *([parameters.views[name].weight] if name in parameters.views else [])]
        known[name] = [*names, *(each.rpartition(".")[0] for each in names if "." in each)]  # And their modules.
    if matches := [name for name, names in known.items() if any(fnmatchcase(each, pattern) for each in names)]:
        return matches
    nearest = difflib.get_close_matches(pattern, sorted({each for names in known.values() for each in names}), 3, 0)
    raise InputError(f"{what} {pattern!r} matches no weight; the nearest are {nearest}")
