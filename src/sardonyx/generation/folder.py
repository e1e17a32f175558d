"""A language model's folder, as ONNX Runtime GenAI's builder or Optimum writes it."""

from __future__ import annotations

import json
import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sardonyx.errors import InputError, ModelError, WriteError
from sardonyx.formats.atomic import replacing
from sardonyx.formats.container import ModelContainer
from sardonyx.formats.model_files import write_model
from sardonyx.generation import hub
from sardonyx.generation.layout import find_layout

#: The files that describe a model, besides its graphs and weights.
_SETTINGS = ("*config.json", "*token*.json", "*.model", "vocab.*", "merges.txt", "chat_template.*")
#: What transformers' configurations call the number of positions.
_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "seq_length")


@dataclass(frozen=True)
class ModelFolder:
    #: Where the settings and the tokenizer are.
    path: Path
    decoder: Path
    #: In an export whose two decoders were not merged, the one for the first step, which takes no cache.
    first_decoder: Path | None = None
    encoder: Path | None = None

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in the file `name`; empty if there is no such file."""
        return _read_json(self.path / name)

    @cached_property
    def genai(self) -> dict[str, Any]:
        """GenAI's description of the model; empty in an Optimum export."""
        return _section(self.read_json("genai_config.json"), "model")

    @cached_property
    def genai_decoder(self) -> dict[str, Any]:
        """The part of that description about the decoder, with the names of its "inputs" and "outputs"."""
        decoder = _section(self.genai, "decoder")
        names = {key: _section(decoder, key).items() for key in ("inputs", "outputs")}
        return decoder | {key: {role: str(name) for role, name in items} for key, items in names.items()}

    @cached_property
    def config(self) -> dict[str, Any]:
        """transformers' description of the model; empty in most GenAI folders."""
        config = self.read_json("config.json")
        return {**config, **_section(config, "text_config")}

    @cached_property
    def search(self) -> dict[str, Any]:
        """How the folder wants tokens chosen. GenAI and transformers use the same keys."""
        if self.genai:
            search = {**self.genai, **_section(self.read_json("genai_config.json"), "search")}
        else:
            search = {**self.config, **self.read_json("generation_config.json")}
        return {key: value for key, value in search.items() if value is not None}

    @cached_property
    def context_length(self) -> int | None:
        """The most tokens that the model can attend to, if the folder says."""
        lengths = (self.genai.get("context_length"), *map(self.config.get, _CONTEXT_NAMES))
        length = next((each for each in lengths if each is not None), None)
        if length is not None and (type(length) is not int or length < 1):
            raise ModelError(f"the settings in {str(self.path)!r} give a context length of {length!r}")
        return length

    @cached_property
    def short_context_length(self) -> int | None:
        """For a model with LongRoPE, the length beyond which it encodes positions another way."""
        rope = _section(self.config, "rope_parameters") or _section(self.config, "rope_scaling")
        length = {**self.config, **rope}.get("original_max_position_embeddings")
        return length if "long_factor" in rope and type(length) is int else None

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        given = self.search.get("eos_token_id", [])
        tokens = tuple(given) if isinstance(given, list) else (given,)
        if any(type(token) is not int for token in tokens):
            raise ModelError(f"the settings in {str(self.path)!r} give an eos_token_id of {given!r}")
        return tokens

    def check_copy(self, destination: Path) -> None:
        """Fails now, and not after hours of training, if `write_copy` would refuse."""
        if self.first_decoder or self.encoder:
            raise InputError(f"{str(self.path)!r} holds a model in several files, which cannot be tuned as one")
        if destination.exists() and (not destination.is_dir() or destination.samefile(self.path)):
            raise WriteError(f"cannot write {str(destination)!r}: it is a file, or the model's own folder")
        others = [path for path in destination.glob("**/*.onnx") if path != self._decoder_in(destination)]
        if others:
            raise WriteError(f"cannot write {str(destination)!r}: it holds another model, {others[0].name!r}")

    def write_copy(self, destination: Path, decoder: ModelContainer) -> None:
        """Writes a folder with the settings and the tokenizer of this one, and with `decoder` as its model."""
        self.check_copy(destination)
        model = self._decoder_in(destination)
        model.parent.mkdir(parents=True, exist_ok=True)
        for source in {path for pattern in _SETTINGS for path in self.path.glob(pattern) if path.is_file()}:
            with replacing(destination / source.name) as temporary:
                shutil.copyfile(source, temporary)
        write_model(model, decoder)

    def _decoder_in(self, destination: Path) -> Path:
        return destination / self.decoder.relative_to(self.path)


def open_folder(source: str | os.PathLike[str]) -> ModelFolder:
    """`source` is a folder, one of the model files in it, or the name of either on the hub."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a language model is a folder or a name on the hub, not {type(source).__name__}")
    path = Path(source).expanduser()
    if not path.exists() and isinstance(source, str) and hub.is_hub_name(source):
        path = hub.download(source)
    if not path.exists():
        raise InputError(f"there is no folder {str(source)!r}; a name on the hub looks like 'owner/model'")
    folder, chosen = (path, None) if path.is_dir() else (path.parent, path.name)
    if chosen is None:
        genai = _section(_read_json(folder / "genai_config.json"), "model")
        chosen = _section(genai, "decoder").get("filename")
    files = [each.relative_to(folder).as_posix() for each in (*folder.glob("*"), *folder.glob("onnx/*"))]
    layout = find_layout(files, str(source), chosen)
    settings = _settings_folder(folder, (folder / layout.decoder).parent)
    if settings not in (folder, folder / "onnx"):
        folder = folder.absolute()  # The models' paths must start with that of the settings.
    first_decoder, encoder = (folder / name if name else None for name in (layout.first_decoder, layout.encoder))
    return ModelFolder(settings, folder / layout.decoder, first_decoder, encoder)


def _settings_folder(given: Path, models: Path) -> Path:
    """Repositories on the hub keep their ONNX files in `onnx/`, and the settings there, above it, or in both."""
    above = [given.absolute().parent] if given.absolute().name == "onnx" else []
    for pattern in ("genai_config.json", "tokenizer.json", "*config.json"):
        for folder in (given, models, *above):
            if any(folder.glob(pattern)) and any(folder.glob("*config.json")):
                return folder
    return given


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {str(path)!r}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{str(path)!r} must hold a JSON object")
    return content


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise ModelError(f"the setting {key!r} must be a JSON object, not {section!r:.80}")
    return section
