"""Makes the import system and `importlib.metadata` take this package for `onnxruntime`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from sardonyx.compat.onnxruntime.environment import VERSION

_NAME = "onnxruntime"
_PARENT = "sardonyx.compat"
#: ONNX Runtime's subpackages of pure Python. If it is installed they stay available, and run their models on Sardonyx.
_TOOLS = ("backend", "datasets", "quantization", "tools", "transformers")


def install() -> None:
    """From here on, `import onnxruntime` gives this package. Modules that have imported it already keep theirs."""
    if not any(isinstance(finder, _DropInFinder) for finder in sys.meta_path):
        for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
            del sys.modules[name]
        sys.meta_path.insert(0, _DropInFinder())


class _DropInFinder(DistributionFinder):
    def __init__(self) -> None:
        original = PathFinder.find_spec(_NAME)
        #: The folder of ONNX Runtime itself, if it is installed.
        self._original = [str(Path(original.origin).parent)] if original and original.origin else []

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, last = name.rpartition(".")
        if package == f"{_PARENT}.{_NAME}" and self._original and last in _TOOLS:
            # `from onnxruntime import quantization` looks for the subpackage under this package's own name.
            return PathFinder.find_spec(name, path) or ModuleSpec(name, _AliasLoader(f"{_NAME}.{last}"))
        top, *inner = name.split(".")
        if top != _NAME:
            return None
        if self._original and inner and inner[0] in _TOOLS:
            return PathFinder.find_spec(name, self._original if len(inner) == 1 else path)
        if (own := importlib.util.find_spec(f"{_PARENT}.{name}")) is None:
            return None
        alias = ModuleSpec(name, _AliasLoader(own.name), origin=own.origin)
        alias.submodule_search_locations = own.submodule_search_locations
        return alias

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterator[Distribution]:
        name = context.name if context else None
        if name.lower() == _NAME if name else not self._original:
            yield _DropInDistribution()


class _AliasLoader(Loader):
    """Gives the module that is loaded under the name `target`, so that no class exists twice."""

    def __init__(self, target: str) -> None:
        self._target = target

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._target)


class _DropInDistribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\nSummary: Sardonyx's drop-in\n"
        return {"METADATA": metadata, "top_level.txt": f"{_NAME}\n"}.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(Path(__file__).parents[1], path)
