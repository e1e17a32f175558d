"""What a session tells about its model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx

from sardonyx.shapes.interface import Size, ValueInfo

_NO_VERSION = 2**63 - 1


class NodeArg:
    """An input or an output. `infer` is called only for what the declaration leaves open, since it takes time."""

    def __init__(self, declared: ValueInfo, infer: Callable[[str], ValueInfo] | None = None) -> None:
        self.name = declared.name
        self._declared, self._infer = declared, infer

    @property
    def type(self) -> str:
        return self._declared.type or self._completed().type or ""

    @property
    def shape(self) -> list[Size]:
        """Empty also if the rank is not known."""
        shape = self._declared.shape
        is_static = shape is not None and all(isinstance(size, int) for size in shape)
        return list((shape if is_static else self._completed().shape) or ())

    def _completed(self) -> ValueInfo:
        return self._declared.completed_by(self._infer(self.name)) if self._infer else self._declared

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @staticmethod
    def read(model: onnx.ModelProto) -> ModelMetadata:
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
            model.model_version if model.HasField("model_version") else _NO_VERSION,
            {entry.key: entry.value for entry in model.metadata_props},
        )
