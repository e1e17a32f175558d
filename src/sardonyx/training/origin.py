"""Where a model came from, which decides whether it is exported as a file or as a folder."""

from __future__ import annotations

import os
from pathlib import Path

from sardonyx.errors import InputError, WriteError
from sardonyx.formats.atomic import check_writable
from sardonyx.formats.container import ModelContainer
from sardonyx.formats.load import ModelSource, path_of
from sardonyx.formats.model_files import write_model
from sardonyx.generation.folder import ModelFolder, open_folder


class Origin:
    def __init__(self, source: ModelSource) -> None:
        path = path_of(source)
        self._folder = open_folder(path.absolute()) if path and path.is_dir() else None
        #: What to load.
        self.model = self._folder.decoder if self._folder else source
        self._file = path.absolute() if path and any(path.parent.glob("*config.json")) else None

    @property
    def head_size(self) -> int | None:
        """GenAI's builder leaves the size of an attention head out of the graph, and writes it in the settings."""
        folder = self._folder or (self._file and ModelFolder(self._file.parent, self._file))
        size = folder.genai_decoder.get("head_size") if folder else None
        return size if type(size) is int and size > 0 else None

    def check(self, path: str | os.PathLike[str]) -> None:
        if folder := self._folder_for(path):
            folder.check_copy(Path(path))
        elif _ends_in_separator(path):
            raise WriteError(f"cannot write the folder {str(path)!r}: the model came without one, so name a .onnx file")
        else:
            check_writable(Path(path))

    def write(self, path: str | os.PathLike[str], model: ModelContainer, external: bool | None) -> None:
        if folder := self._folder_for(path):
            if external is not None:
                raise InputError("external_data applies to a .onnx file; in a folder, the model's size decides")
            folder.write_copy(Path(path), model)
        else:
            write_model(Path(path), model, external)

    def _folder_for(self, path: str | os.PathLike[str]) -> ModelFolder | None:
        """The folder whose settings go along, if `path` is to be a folder."""
        if self._folder:
            return None if Path(path).suffix.lower() == ".onnx" else self._folder
        is_folder = _ends_in_separator(path) or Path(path).is_dir()
        return open_folder(self._file) if self._file and is_folder else None


def _ends_in_separator(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).endswith(("/", os.sep))
