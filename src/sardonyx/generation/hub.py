"""Downloading a model from the Hugging Face Hub: its settings and one variant of its weights."""

from __future__ import annotations

import glob
import re
from contextlib import suppress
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
    """The local path of the decoder that `name` stands for. Without a connection, an earlier download serves."""
    with text_extra("a model from the hub"):
        import huggingface_hub as hub
    match = _NAME.fullmatch(name)
    assert match is not None
    repository, inside = match["repository"], PurePosixPath(match["inside"] or "")
    try:
        files = [*map(PurePosixPath, hub.list_repo_files(repository))]
        models = _models(files, inside, name)
        return Path(hub.snapshot_download(repository, allow_patterns=_patterns(files, models)), models[0])
    except InputError:
        raise
    except Exception as error:  # The errors of the hub's HTTP client share no base class.
        with suppress(InputError, OSError):
            snapshot = Path(hub.snapshot_download(repository, allow_patterns=[], local_files_only=True))
            files = [PurePosixPath(path.relative_to(snapshot).as_posix()) for path in snapshot.rglob("*")]
            return snapshot / _models(files, inside, name)[0]
        raise InputError(f"{name!r} is no folder, and the hub did not give it: {error}") from error


def _models(files: list[PurePosixPath], inside: PurePosixPath, name: str) -> list[PurePosixPath]:
    """The decoder, and the ONNX files that belong with it. `inside` is a folder of the repository, or a model in it."""
    folder, chosen = (inside.parent, inside.name) if inside.suffix == ".onnx" else (inside, None)
    within = [str(path.relative_to(folder)) for path in files if path.is_relative_to(folder)]
    return [folder / model for model in find_layout(within, name, chosen) if model]


def _patterns(files: list[PurePosixPath], models: list[PurePosixPath]) -> list[str]:
    settings = [path for path in files if path.parent in models[0].parents and any(map(path.match, _SETTINGS))]
    # External data is named after its model, as `model.onnx.data` or `model.onnx_data`.
    return [*(f"{glob.escape(str(path))}*" for path in models), *(glob.escape(str(path)) for path in settings)]
