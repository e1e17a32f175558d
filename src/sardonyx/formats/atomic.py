"""Replacing a file so that a kill or a full disk leaves the previous one whole."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sardonyx.errors import WriteError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write. If the block succeeds, that file reaches the disk and then becomes `path`."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(f"cannot write {str(path)!r}: {error.strerror or error}") from error


def write_file(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def check_writable(path: Path) -> None:
    """Fail now, and not after hours of training, if `path` is no place for a file."""
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    if os.path.isdir(target):
        reason = "it is a folder"
    elif os.path.exists(target) and not os.path.isfile(target):
        reason = "it is a device or a pipe, which a file must not replace"
    elif not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        reason = f"{folder!r} is not a writable folder"
    else:
        return
    raise WriteError(f"cannot write {str(path)!r}: {reason}")
