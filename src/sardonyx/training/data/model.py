"""What the readers of data need to know of a model: its inputs, its metadata, and the settings beside it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from sardonyx.formats.parsing import parse_file
from sardonyx.formats.reading import required_inputs
from sardonyx.generation.folder import ModelFolder, open_folder
from sardonyx.ir.graph import Model
from sardonyx.ir.types import TensorType
from sardonyx.shapes.outline import OutlineReader


@dataclass(frozen=True)
class ModelOutline:
    file: Path
    folder: ModelFolder
    #: Without its weights.
    model: Model
    metadata: dict[str, str]

    @property
    def inputs(self) -> dict[str, TensorType]:
        declared = required_inputs(self.model.graph)
        return {name: each for name, each in declared.items() if isinstance(each, TensorType)}


ModelPlace: TypeAlias = str | os.PathLike[str] | ModelOutline


def outline_of(place: ModelPlace) -> ModelOutline:
    """`place` is a model's file, or a folder with one."""
    if isinstance(place, ModelOutline):
        return place
    path = Path(place)
    if path.is_dir():
        folder = open_folder(path)
    else:
        # Repositories on the hub keep their ONNX files in a subfolder, and the settings above it.
        parent = path.absolute().parent
        folder = ModelFolder(
            parent.parent if parent.name == "onnx" and not any(parent.glob("*.json")) else parent, path
        )
    proto = parse_file(folder.decoder, "skip").proto
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    return ModelOutline(folder.decoder, folder, OutlineReader.of(proto, folder.decoder).model(proto), metadata)
