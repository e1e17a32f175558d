"""What each input and output of a decoder is for, by the names that exporters give them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from sardonyx.errors import InputError, ModelError, UnsupportedError
from sardonyx.generation.folder import ModelFolder
from sardonyx.ir.dtypes import DType
from sardonyx.ir.graph import Graph
from sardonyx.ir.types import TensorType

#: The inputs that an encoder's run supplies.
ENCODER_OUTPUT, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
_LENGTH_NAME = re.compile("seq|past|length")
_CAUSAL_ARCHITECTURE = re.compile("CausalLM$|LMHeadModel$")


class State(NamedTuple):
    """A tensor that one step hands to the next, such as the keys of one layer."""

    past: str
    present: str
    dtype: DType
    #: For a batch of one, before the first token.
    shape: tuple[int, ...]
    #: The axis with a row for each token. A recurrent layer's state has none.
    axis: int | None

    def shape_with(self, rows: int) -> tuple[int, ...]:
        return tuple(rows if axis == self.axis else size for axis, size in enumerate(self.shape))

    def first(self, rows: int) -> tuple[slice, ...]:
        """The index of the first `rows` rows."""
        return tuple(slice(rows if axis == self.axis else None) for axis in range(len(self.shape)))


@dataclass(frozen=True)
class Interface:
    tokens: str
    logits: str
    #: These are None where the decoder has no such input.
    mask: str | None
    positions: str | None
    cache_positions: str | None
    logits_to_keep: str | None
    #: In a merged Optimum export, whether this is a later step and not the first.
    switch: str | None
    #: A decoder that can also read pictures takes several positions for each token. For text they are all the same.
    position_axes: int | None
    states: tuple[State, ...]
    #: The keys and values of the encoder's output. The first step computes them, and they never change.
    cross_attention: tuple[State, ...]
    #: Those of `ENCODER_OUTPUT` and `ENCODER_MASK` that the decoder takes.
    encoder_inputs: tuple[str, ...]


def describe(graph: Graph, folder: ModelFolder) -> Interface:
    """Refuses a graph that is no decoder, or that needs an input which is no function of the tokens."""
    settings = folder.genai_decoder
    renamed = {**settings.get("inputs", {}), **settings.get("outputs", {})}
    inputs = [name for name in graph.inputs if name not in graph.initializers]
    unexplained = set(inputs)

    def take(role: str) -> str | None:
        """The name of the input for `role`, if there is one. It then counts as explained."""
        name: str = renamed.get(role, role)
        unexplained.discard(name)
        return name if name in inputs else None

    tokens, logits = take("input_ids"), renamed.get("logits", "logits")
    what = f"{str(folder.decoder)!r} is no decoder of text"
    if tokens is None or logits not in graph.outputs:
        raise InputError(
            f"{what}, which would take 'input_ids' and give 'logits': it takes {inputs[:6]} "
            f"and gives {list(graph.outputs[:6])}"
        )
    pairs = {name: present for name in inputs if (present := _present_of(name, renamed))}
    cross = [name for name in pairs if ".encoder." in name]
    own = [name for name in pairs if name not in cross and pairs[name] in graph.outputs]
    # Without a cache, only the settings tell a decoder from a masked language model or a classifier.
    architectures = " or ".join(map(str, folder.config.get("architectures") or ["model of unknown architecture"]))
    if not (own or folder.encoder or folder.first_decoder or _CAUSAL_ARCHITECTURE.search(architectures)):
        raise InputError(f"{what}: it is a {architectures}, and takes no past keys and values")
    positions = take("position_ids")
    interface = Interface(
        tokens,
        logits,
        mask=take("attention_mask") or take("decoder_attention_mask"),
        positions=positions,
        cache_positions=take("cache_position"),
        logits_to_keep=take("num_logits_to_keep") or take("logits_to_keep"),
        switch=take("use_cache_branch"),
        position_axes=_position_axes(graph, positions),
        states=tuple(_state(graph, folder, name, pairs[name]) for name in own if take(name)),
        cross_attention=tuple(_state(graph, folder, name, pairs[name]) for name in cross if take(name)),
        encoder_inputs=tuple(filter(take, (ENCODER_OUTPUT, ENCODER_MASK))),
    )
    if unexplained:
        raise UnsupportedError(f"the decoder takes {sorted(unexplained)[:6]}, which cannot be made from a text")
    if (cross or interface.encoder_inputs) and not folder.encoder:
        raise InputError(f"{str(folder.decoder)!r} reads an encoder's output, but has no encoder_model.onnx beside it")
    return interface


def _position_axes(graph: Graph, positions: str | None) -> int | None:
    match graph.types.get(positions or ""):
        case TensorType(shape=(int(count), _, _)):
            return count
    return None


def _present_of(name: str, renamed: dict[str, str]) -> str | None:
    """The name of the output that becomes the input `name` in the next step."""
    for kind in ("key", "value"):
        past, present = (renamed.get(f"{tense}_{kind}_names", "") for tense in ("past", "present"))
        if match := re.fullmatch(re.escape(past).replace("%d", r"(?P<layer>\d+)", 1), name):
            return present.replace("%d", match.groupdict().get("layer", ""))
    return re.sub("^past(_key_values)?", "present", name) if name.startswith("past") else None


def _state(graph: Graph, folder: ModelFolder, past: str, present: str) -> State:
    declared = graph.types.get(past)
    if not isinstance(declared, TensorType) or declared.dtype is None or not declared.shape:
        raise ModelError(f"the decoder does not declare the type and shape of its input {past!r}")
    open_axes = [axis for axis, size in enumerate(declared.shape) if axis and not isinstance(size, int)]
    named = [axis for axis in open_axes if _LENGTH_NAME.search(str(declared.shape[axis]))]
    rows = next(iter(named or open_axes), None)
    # GenAI's builder leaves the size of a head open, and writes it in the settings.
    known = {0: 1, declared.rank - 1: folder.genai_decoder.get("head_size") or folder.config.get("head_dim"), rows: 0}
    shape = [size if isinstance(size, int) else known.get(axis) for axis, size in enumerate(declared.shape)]
    sizes = tuple(size for size in shape if isinstance(size, int) and size >= 0)
    if len(sizes) < len(shape):
        raise ModelError(f"neither the decoder nor its settings give all the sizes of {past!r}, which is {declared}")
    return State(past, present, declared.dtype, sizes, rows)
