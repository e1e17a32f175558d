"""Replacing a file so that a kill or a full disk leaves the previous one whole."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sardonyx.errors import Error


class WriteError(Error, OSError):
    """A file could not be written. Whatever was there before is intact."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write. If the block succeeds, that file reaches the disk and then becomes `path`."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(f"cannot write {str(path)!r}: {error.strerror or error}") from error


def check_writable(path: Path) -> None:
    """Fail now, and not after hours of training, if `path` is no place for a file."""
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        reason = "it is a folder" if path.is_dir() else f"{str(path.parent)!r} is not a writable folder"
        raise WriteError(f"cannot write {str(path)!r}: {reason}")
