"""A folder's graphs on the cpu device. Each is rewritten and compiled when it is first needed."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sardonyx.backends import open_device
from sardonyx.backends.protocol import Device, Executable
from sardonyx.errors import InputError, ModelError
from sardonyx.evaluator import Evaluator
from sardonyx.generation.branches import length_thresholds, take_branches
from sardonyx.generation.buffers import find_appenders
from sardonyx.generation.editing import is_standard
from sardonyx.generation.folder import ModelFolder
from sardonyx.generation.interface import ENCODER_MASK, ENCODER_OUTPUT, Interface, describe
from sardonyx.generation.kv_cache import KVCache
from sardonyx.generation.step_graphs import StepGraph, accepts_chunks, first_step, later_step
from sardonyx.host import collection_paused
from sardonyx.ir.constants import Initializers
from sardonyx.ir.dtypes import Array
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import TensorType
from sardonyx.transforms.autodiff.loading import load_checked

#: The most tokens of a prompt that one run takes. It bounds the arena, and how long Ctrl-C waits.
CHUNK = 256
#: Attention has another kernel for fewer tokens, so a shorter chunk would need a third plan.
_SHORTEST_CHUNK = 4
#: Some decoders take only single tokens after a past. For more than this many, starting again is faster.
_FEW = 16


class Step(NamedTuple):
    source: StepGraph
    executable: Executable


class _DecoderFile:
    def __init__(self, path: Path, folder: ModelFolder, threads: int | None, *, fallback: bool) -> None:
        model, self.registry = load_checked(path)
        self.graph = model.graph
        self.graph.initializers = Initializers.of(model.graph.initializers)
        self.interface: Interface = describe(self.graph, folder)
        self.device: Device = open_device("cpu", self.registry, threads, fallback=fallback)

    def branch(self, *, has_past: bool) -> Graph:
        return take_branches(self.graph, {self.interface.switch: has_past} if self.interface.switch else {})

    def declared_size(self, name: str) -> int | None:
        """The size of the last axis of an input or an output, if it is fixed."""
        declared = self.graph.types.get(name)
        size = declared.shape[-1] if isinstance(declared, TensorType) and declared.shape else None
        return size if isinstance(size, int) else None


class LanguageModel:
    """What all sequences share. Threads that race to prepare a step each get one that works."""

    @collection_paused()
    def __init__(self, folder: ModelFolder, threads: int | None = None, *, fallback: bool = True) -> None:
        self.context_length = folder.context_length
        self._first = self._later = later = _DecoderFile(folder.decoder, folder, threads, fallback=fallback)
        if folder.first_decoder:
            self._first = _DecoderFile(folder.first_decoder, folder, threads, fallback=fallback)
        self._encoder = _open_encoder(folder.encoder, threads, fallback=fallback) if folder.encoder else None
        self.interface = interface = later.interface
        #: Whether a sequence starts with a graph of its own. The other graph was then traced for a single token.
        self.has_first_step = bool(folder.first_decoder or interface.switch or not interface.states)
        if interface.cross_attention and not self.has_first_step:
            raise InputError(f"{str(folder.decoder)!r} cannot start a text without a decoder_model.onnx beside it")
        size = later.declared_size(interface.logits) or (folder.config | folder.genai).get("vocab_size")
        if type(size) is not int:
            raise ModelError(f"neither {str(folder.decoder)!r} nor its settings give the size of the vocabulary")
        self.vocabulary_size = size

        self._graph = later.branch(has_past=True)
        self._thresholds = length_thresholds(self._graph, interface.mask)
        #: A threshold that only the settings tell of. The graph then decides by the length of each run.
        self._hidden_threshold = None if self._thresholds else folder.short_context_length
        self._regimes = sorted({0, *self._thresholds.values(), self._hidden_threshold or 0})
        self._buffered = tuple(find_appenders(self._graph, interface.states))
        self._passed = tuple(state for state in interface.states if state not in self._buffered)
        self._steps: dict[tuple[int, bool], Step] = {}
        self._first_step: Executable | None = None

    @property
    def has_encoder(self) -> bool:
        return self._encoder is not None

    def new_cache(self) -> KVCache:
        return KVCache(self._passed, self._buffered, self.context_length, self._later.registry.limits)

    def regime(self, length: int) -> int:
        """The greatest threshold that a sequence of `length` tokens exceeds, or 0.

        Across a threshold the model encodes all positions differently, so what it cached before is of no use.
        """
        return self._regimes[bisect_left(self._regimes, length) - 1]

    def chunk_bounds(self, start: int, end: int) -> Sequence[int]:
        """Where the runs that take a cache from `start` to `end` tokens begin and end. The first may begin at 0."""
        one_by_one, from_scratch, count = range(start, end + 1), (0, end), end - start
        if self.has_first_step:
            return one_by_one if start and count <= _FEW and self.interface.states else from_scratch
        if count == 1 or self._later.declared_size(self.interface.tokens) == 1:
            return one_by_one
        # A graph with a hidden threshold must see that the sequence is long in every run.
        least = self.regime(end) if self._hidden_threshold else 0
        if count < _SHORTEST_CHUNK and start >= least:
            return one_by_one
        if not start and end <= CHUNK:
            return from_scratch
        if not self._takes_chunks:
            return one_by_one if count <= _FEW and start >= least else from_scratch
        chunks = math.ceil(count / CHUNK)  # They are even, so that none is tiny.
        stops = (start + count * index // chunks for index in range(1, chunks + 1))
        return [start, *(stop for stop in stops if stop > least)]

    @cached_property
    def _takes_chunks(self) -> bool:
        """Whether several tokens can follow a past. Some exports build a mask that fits only without one."""
        step = self.step(0, one_token=False).source
        if any(is_standard(node, "If") for node in step.graph.nodes):  # It may ask for the whole prompt's length.
            return False
        return step.length_is_value or accepts_chunks(step, self._later.registry)

    def step(self, regime: int, *, one_token: bool) -> Step:
        if (step := self._steps.get((regime, one_token))) is None:
            with collection_paused():
                graph = take_branches(self._graph, {name: regime >= each for name, each in self._thresholds.items()})
                source = later_step(graph, self.interface, self._buffered, one_token=one_token)
            step = Step(source, self._later.device.compile(source.graph, source.updates))
            step = self._steps.setdefault((regime, one_token), step)
        return step

    def run_first_step(self, tokens: Sequence[int], encoded: dict[str, Array]) -> list[Array]:
        """The logits and the states, as `KVCache.fill` takes them. The attention to the encoder goes in `encoded`."""
        first, cross, states = self._first, self.interface.cross_attention, (*self._passed, *self._buffered)
        if self._first_step is None:
            presents = [state.present for state in (*states, *cross)]
            if missing := sorted(set(presents) - set(first.graph.outputs)):
                raise ModelError(f"the decoder's first step does not give {missing[0]!r}, which its later steps need")
            graph = first_step(first.branch(has_past=False), first.interface, presents)
            self._first_step = first.device.compile(graph)
        from_encoder = [encoded[name] for name in first.interface.encoder_inputs]
        results = self._first_step.run([np.array([tokens], np.int64), *from_encoder])
        encoded.update(zip((state.past for state in cross), results[1 + len(states) :], strict=True))
        return results[: 1 + len(states)]

    def encode(self, tokens: Sequence[int]) -> dict[str, Array]:
        """What the decoder reads of the encoder's run on `tokens`, by the names of its inputs."""
        assert self._encoder is not None
        given = {"input_ids": np.array([tokens], np.int64), "attention_mask": np.ones((1, len(tokens)), np.int64)}
        feeds = {name: given[name] for name in self._encoder.input_names}
        (output,) = self._encoder.run(self._encoder.output_names[:1], feeds)
        return {ENCODER_OUTPUT: output, ENCODER_MASK: given["attention_mask"]}


def _open_encoder(path: Path, threads: int | None, *, fallback: bool) -> Evaluator:
    encoder = Evaluator(path, threads=threads, fallback=fallback)
    if {*encoder.input_names} - {"attention_mask"} != {"input_ids"}:
        raise InputError(f"{str(path)!r} is no encoder of text: it takes {encoder.input_names}")
    return encoder
