"""From text to a text encoder's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

import numpy as np

from sardonyx.errors import InputError, ModelError
from sardonyx.generation.extras import text_extra
from sardonyx.ir import dtypes
from sardonyx.ir.dtypes import Array
from sardonyx.ir.types import TensorType
from sardonyx.training.data.model import ModelOutline

#: The ids of a text's tokens, and for each the number of its segment: 1 in the second text of a pair.
Tokens: TypeAlias = tuple[list[int], list[int]]

_USUAL_LENGTH = 512
#: Batches are padded to a multiple of this, so that they have few different shapes.
_LENGTH_STEP = 8
_ROLES = {"mask": "mask", "type": "segments", "segment": "segments", "position": "positions"}


@dataclass(frozen=True)
class TextPreprocessing:
    kind: ClassVar[str] = "text"
    #: The content of tokenizer.json.
    tokenizer: str = field(repr=False)
    #: Longer texts are cut to so many tokens.
    max_length: int
    #: The column of the text, or the two of a pair.
    columns: Sequence[str] = ()


def takes_tokens(model: ModelOutline) -> bool:
    """Whether the model's inputs are those of a text encoder, and not the integer columns of a table."""
    inputs = model.inputs
    ids = [name for name in inputs if _role(name) == "ids"]
    is_fitting = len(ids) == 1 and dtypes.is_integer(inputs[ids[0]].dtype)
    return is_fitting and ("input_ids" in ids[0] or (model.folder.path / "tokenizer.json").is_file())


def find_text_preprocessing(model: ModelOutline) -> TextPreprocessing:
    """From the tokenizer.json beside the model."""
    path = model.folder.path / "tokenizer.json"
    if not path.is_file():
        raise InputError(f"{str(model.folder.path)!r} has no tokenizer.json, which text needs; copy it from the model")
    given = model.folder.read_json("tokenizer_config.json").get("model_max_length")
    limits = [each for each in (given, model.folder.context_length) if isinstance(each, int)]
    return TextPreprocessing(path.read_text("utf-8-sig", "replace"), min([_USUAL_LENGTH, *limits]))


class TextEncoder:
    def __init__(self, preprocessing: TextPreprocessing, inputs: Mapping[str, TensorType]) -> None:
        with text_extra("text"):
            import tokenizers
        self._inputs = inputs
        fixed = (each.dims[1] for each in inputs.values() if len(each.shape or ()) == 2)
        self._fixed_length = next((size for size in fixed if isinstance(size, int)), None)
        try:
            self.max_length = min(preprocessing.max_length, self._fixed_length or preprocessing.max_length)
            self._tokenizer = tokenizers.Tokenizer.from_str(preprocessing.tokenizer)
            self._tokenizer.enable_truncation(self.max_length)
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"cannot use the model's tokenizer.json: {error}") from error
        usual = (self._tokenizer.token_to_id(name) for name in ("[PAD]", "<pad>"))
        self._padding = (self._tokenizer.padding or {}).get("pad_id") or next(filter(None, usual), 0)
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # A special token's name in a text stays text.
        if "mask" not in map(_role, inputs):  # The model sees the padding, which must then not depend on the batch.
            self._fixed_length = self._fixed_length or self.max_length
        #: How many of the texts so far have been cut.
        self.cut_count = 0

    def encode(self, *columns: Sequence[str]) -> list[Tokens]:
        """The tokens of each text, or of each pair."""
        encodings = [self._tokenizer.encode(*texts) for texts in zip(*columns, strict=True)]
        self.cut_count += sum(bool(each.overflowing) for each in encodings)
        return [(each.ids, each.type_ids) for each in encodings]

    def feeds(self, examples: Sequence[Tokens]) -> dict[str, Array]:
        lengths = np.array([len(ids) for ids, _ in examples])
        length = self._fixed_length or min(rounded_length(lengths.max()), self.max_length)
        positions = np.broadcast_to(np.arange(length), (len(examples), length))
        by_role = {
            "ids": padded([ids for ids, _ in examples], length, self._padding),
            "segments": padded([segments for _, segments in examples], length, 0),
            "mask": positions < lengths[:, None],
            "positions": positions,
        }
        return {name: by_role[_role(name)].astype(each.dtype or np.int64) for name, each in self._inputs.items()}

    @property
    def notes(self) -> list[str]:
        return [f"texts cut to {self.max_length} tokens: {self.cut_count}"] if self.cut_count else []


def rounded_length(longest: int) -> int:
    return max(-(-longest // _LENGTH_STEP), 1) * _LENGTH_STEP


def padded(rows: Sequence[Sequence[int]], length: int, padding: int) -> Array:
    matrix = np.full((len(rows), length), padding, np.int64)
    for index, row in enumerate(rows):
        matrix[index, : len(row)] = row
    return matrix


def _role(name: str) -> str:
    return next((role for word, role in _ROLES.items() if word in name.lower()), "ids")
