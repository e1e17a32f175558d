"""Reading files that another process may be writing."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from sardonyx.errors import ModelError
from sardonyx.ir.graph import SourceFile


@contextmanager
def open_source(
    path: str | os.PathLike[str], earlier: SourceFile | None = None
) -> Iterator[tuple[BufferedReader, SourceFile]]:
    """The open file and its record. Raises if the file changes during the block, or has since it was read `earlier`."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        source = earlier or SourceFile(Path(os.path.realpath(path)), status)
        _check(source, status)
        yield file, source
        _check(source, os.fstat(file.fileno()))


def check_unchanged(files: Iterable[SourceFile]) -> None:
    """Refuse files that were changed or replaced since they were read: they may not belong to one model."""
    for source in files:
        try:
            status = source.path.stat()
        except OSError:
            status = None
        _check(source, status)


def is_regular(source: SourceFile) -> bool:
    """False for a pipe, whose status says nothing about its content."""
    return stat.S_ISREG(source.status.st_mode)


def _check(source: SourceFile, status: os.stat_result | None) -> None:
    if is_regular(source) and (status is None or _version(status) != _version(source.status)):
        raise ModelError(f"{str(source.path)!r} changed while the model was being read: load it again")


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
