"""Choosing the layers that get LoRA adapters, by the names of their modules."""

from __future__ import annotations

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from sardonyx.errors import InputError, UnsupportedError
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph
from sardonyx.training.parameters.recovery import Parameters, Weight
from sardonyx.training.parameters.stored import stored_tensors, unused_name
from sardonyx.transforms.lora import LoRA
from sardonyx.transforms.lora.adapters import Adapter, Branches, branches_for, merged
from sardonyx.transforms.lora.layers import Layer, final_readers, find_layers

#: What exporters and quantizers append to a module's name to name its weight.
_WEIGHT_SUFFIX = re.compile(r"(\.MatMul)?[._]weight(\.T|_Q\d\w*|_quantized)?$")
#: GenAI's builder shortens transformers' `self_attn`.
_BUILDER_ATTENTION = re.compile(r"^(model\.layers\.\d+)\.attn\.")


class _Module(NamedTuple):
    #: The name that its adapter gets, and then the others that find it.
    names: tuple[str, ...]
    #: Its calls.
    layers: list[Layer]

    def adapters_for(self, pattern: str) -> list[Adapter]:
        """In a fused projection, the parts that the pattern matches; only if it matches none, perhaps the whole."""
        if parts := [each for each in self.parts() if _matches(pattern, _spellings(each.module))]:
            return parts
        return [self.whole()] if _matches(pattern, self.names) else []

    def whole(self) -> Adapter:
        return Adapter(self.names[0], range(self.layers[0].shape[0]))

    def parts(self) -> list[Adapter]:
        """The three layers of the original network that a `qkv_proj` stands for."""
        if not self.names[0].endswith(".qkv_proj"):
            return []
        edges = itertools.pairwise(itertools.accumulate(self.layers[0].qkv, initial=0))
        prefix = self.names[0].removesuffix("qkv_proj")
        return [Adapter(f"{prefix}{part}_proj", range(*each)) for part, each in zip("qkv", edges, strict=False)]


class Adaptation:
    """The adapters of one model."""

    def __init__(
        self, lora: LoRA, parameters: Parameters, file: Graph, trained: Collection[str], *, has_vocabulary: bool
    ) -> None:
        """`file` is the whole graph. Weights that are `trained` in full get no adapter."""
        self.lora = lora
        modules = list(_modules(parameters))
        if lora.targets is None:  # A language model's output layer is left out.
            modules = [each for each in modules[: -1 if has_vocabulary else None] if "lm_head" not in each.names[0]]
        modules = [each for each in modules if _leader(parameters, each.layers[0]) not in trained]
        chosen = _by_default(modules) if lora.targets is None else _by_patterns(modules, lora.targets)
        self._adapted = {layer: adapters for module, adapters in chosen for layer in module.layers}
        self._taken = {name for graph in (*file.walk(), *parameters.graph.walk()) for name in graph.defined}
        self._adapted = {layer: list(map(self._renamed, adapters)) for layer, adapters in self._adapted.items()}
        #: The stored tensors that export merges adapters into.
        self.mergeable = self._find_mergeable(parameters.graph)
        outputs = {name for graph in file.walk() for name in graph.defined}
        for layer, adapters in self._adapted.items():
            if layer.weight not in self.mergeable and layer.output not in outputs:
                raise UnsupportedError(
                    f"the adapter of {adapters[0].module!r} could not be exported: its layer lies inside a function, "
                    "and its weight is quantized or shared. Inline the functions with onnx.inliner first"
                )

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(each.module for adapters in self._adapted.values() for each in adapters))

    def added_to(self, parameters: Parameters, seed: int) -> tuple[Parameters, list[str]]:
        """`parameters` with the adapters among the weights, and the names of those. The graph stays as it is."""
        tensors = {
            name: array
            for layer, adapters in self._adapted.items()
            for each in adapters
            for name, array in each.initial(layer, int(self.lora.rank), seed).items()
        }
        weights = dict.fromkeys(tensors, Weight((), is_matrix=True, is_evident=True))
        both = replace(parameters, tensors={**parameters.tensors, **tensors}, weights={**parameters.weights, **weights})
        return both, list(tensors)

    def branches(self, *, only_unmerged: bool = False) -> Branches:
        adapted = {
            layer: adapters
            for layer, adapters in self._adapted.items()
            if not (only_unmerged and layer.weight in self.mergeable)
        }
        return branches_for(adapted, int(self.lora.rank), self.lora.scale, self._taken)

    def merged_weights(self, parameters: Parameters, values: Mapping[str, Array]) -> dict[str, Array]:
        """The stored tensors into which adapters with these `values` can be merged, after that."""
        return {
            name: merged(parameters.value(name), layer, self._adapted[layer], values, self.lora.scale)
            for name, layer in self.mergeable.items()
        }

    def _renamed(self, adapter: Adapter) -> Adapter:
        """A model that was exported with adapters beside its weights has the usual names already."""
        numbered = (adapter._replace(module=f"{adapter.module}.{serial}") for serial in itertools.count(2))
        return next(each for each in itertools.chain([adapter], numbered) if self._taken.isdisjoint((each.a, each.b)))

    def _find_mergeable(self, graph: Graph) -> dict[str, Layer]:
        """The floating-point tensors that nothing reads but the calls of one module, each with one of those."""
        by_product = {layer.product: adapters for layer, adapters in self._adapted.items()}
        candidates = {layer.weight: layer for layer in self._adapted if layer.is_float}
        readers = final_readers(graph, set(candidates))
        return {
            name: layer
            for name, layer in candidates.items()
            if all(by_product.get(node) == self._adapted[layer] for node in readers[name])
        }


def _by_default(modules: list[_Module]) -> list[tuple[_Module, list[Adapter]]]:
    linear = [each for each in modules if not each.layers[0].is_convolution]
    if not (chosen := linear or modules):
        raise InputError(
            "LoRA found no frozen layer to adapt: it takes MatMul, Gemm, Conv and MatMulNBits nodes with stored "
            "weights, also in dynamically quantized and QDQ models"
        )
    return [(each, each.parts() or [each.whole()]) for each in chosen]


def _by_patterns(modules: list[_Module], targets: Iterable[str]) -> list[tuple[_Module, list[Adapter]]]:
    chosen: list[dict[Adapter, None]] = [{} for _ in modules]
    for pattern in targets:
        found = [each.adapters_for(pattern) for each in modules]
        if not any(found):
            names = [adapter.module for each in modules for adapter in (*each.parts(), each.whole())]
            nearest = difflib.get_close_matches(pattern, names, 3, 0)
            raise InputError(f"the LoRA target {pattern!r} matches no frozen layer; the nearest are {nearest}")
        for adapters, new in zip(chosen, found, strict=True):
            adapters.update(dict.fromkeys(new))
    pairs = zip(modules, chosen, strict=True)
    return [(module, sorted(adapters, key=lambda each: each.outputs.start)) for module, adapters in pairs if adapters]


def _modules(parameters: Parameters) -> Iterator[_Module]:
    """The layers that multiply by one weight in one way are the calls of one module."""
    stored = {name: array for graph in parameters.graph.walk() for name, array in stored_tensors(graph).items()}
    calls: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in find_layers(parameters.graph, stored):
        if not layer.is_float or layer.weight in parameters.weights:  # Not a Fourier basis, say.
            view = parameters.views.get(layer.weight)
            is_transposed = layer.is_transposed != bool(view and view.is_transposed)
            calls[_leader(parameters, layer), is_transposed, layer.dtype].append(layer)
    paths = [parameters.provenance.module(layers[0].product) for layers in calls.values()]
    taken: set[str] = set()
    for path, layers in zip(paths, calls.values(), strict=True):
        weight = layers[0].weight
        aliases = parameters.weights[weight].aliases if weight in parameters.weights else ()
        stems = [_WEIGHT_SUFFIX.sub("", name) for name in (weight, *aliases)]
        # One module may hold several matrices, as PyTorch's MultiheadAttention does.
        own = path if path and paths.count(path) == 1 else stems[1 if stems[0] == weight and aliases else 0]
        name = unused_name(_BUILDER_ATTENTION.sub(r"\1.self_attn.", own), taken)
        yield _Module((*_spellings(name), path, *stems, weight, *aliases), layers)


def _leader(parameters: Parameters, layer: Layer) -> str:
    """The layer's weight, or the weight that it is a copy of."""
    return parameters.views[layer.weight].weight if layer.weight in parameters.views else layer.weight


def _spellings(module: str) -> tuple[str, ...]:
    return module, module.replace(".self_attn.", ".attn.")


def _matches(pattern: str, names: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}") for name in names if name)
