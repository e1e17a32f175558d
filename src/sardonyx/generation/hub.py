"""Downloading a model from the Hugging Face Hub: its settings and one variant of its weights."""

from __future__ import annotations

import glob
import re
from pathlib import Path, PurePosixPath

from sardonyx.errors import InputError
from sardonyx.generation.extras import text_extra
from sardonyx.generation.layout import find_layout

_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<inside>\w[\w.-]*(?:/\w[\w.-]*)*))?/?")
_SETTINGS = ("*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*")


def is_hub_name(name: str) -> bool:
    """`owner/model`, perhaps with a path inside. Where a folder `owner` exists, it is a mistyped path instead."""
    return bool(_NAME.fullmatch(name)) and not Path(name.partition("/")[0]).exists()


def download(name: str) -> Path:
    """The local path of what `name` stands for. Without a connection, an earlier download serves."""
    with text_extra("a model from the hub"):
        import huggingface_hub as hub
    match = _NAME.fullmatch(name)
    assert match is not None
    repository, inside = match["repository"], PurePosixPath(match["inside"] or "")
    try:
        files = hub.list_repo_files(repository)
        return Path(hub.snapshot_download(repository, allow_patterns=_patterns(files, inside, name)), inside)
    except InputError:
        raise
    except Exception as error:  # The errors of the hub's HTTP client share no base class.
        for file in ("genai_config.json", "config.json"):
            for folder in (inside, *inside.parents):
                if isinstance(cached := hub.try_to_load_from_cache(repository, str(folder / file)), str):
                    return Path(cached).parents[len(folder.parts)] / inside
        raise InputError(f"{name!r} is no folder, and the hub did not give it: {error}") from error


def _patterns(files: list[str], inside: PurePosixPath, name: str) -> list[str]:
    is_file = inside.suffix == ".onnx"
    folder = inside.parent if is_file else inside
    within = [str(path.relative_to(folder)) for path in map(PurePosixPath, files) if path.is_relative_to(folder)]
    layout = find_layout(within, name, inside.name if is_file else None)
    models = [str(folder / model) for model in layout if model]
    places = {place for model in models for place in PurePosixPath(model).parents}
    settings = [path for path in map(PurePosixPath, files) if path.parent in places and any(map(path.match, _SETTINGS))]
    # External data is named after its model, as `model.onnx.data` or `model.onnx_data`.
    return [*(f"{glob.escape(model)}*" for model in models), *(glob.escape(str(path)) for path in settings)]
