"""Replacing files so that a kill or a full disk leaves the previous ones whole.

New content is written in a hidden staging folder beside its destination, which also catches the temporary files of
libraries such as safetensors. The writer holds a lock in that folder. The system releases the lock when a process
dies, which is how a later writer knows that the folder is abandoned and can go.
"""

from __future__ import annotations

import os
import platform
import re
import secrets
import shutil
import stat
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from sardonyx.errors import WriteError

if sys.platform != "win32":
    import fcntl

_STAGING_NAME = re.compile(r"\.(?P<name>.*)\.(?P<host>[0-9a-f]{8})-[0-9a-f]{8}\.partial", re.DOTALL)
#: How much of a file's name goes into that of its staging folder: at four bytes a character, it still fits.
_NAME_LENGTH = 50


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write. If the block succeeds, that file reaches the disk and then becomes `path`.

    It keeps the permissions of the file that it replaces; a new file gets those of the umask. A symbolic link is
    itself replaced. Its target is never written, since that may be a cache's blob or another run's result.
    """
    with replacing_together([path]) as (temporary,):
        yield temporary


@contextmanager
def replacing_together(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """`replacing` for files in one folder. None is renamed until all are on the disk; then they are, in order.

    New files get the permissions of the last, so that the data of a private model is private too.
    """
    for path in paths:
        check_writable(path)
    try:
        with _staging(paths[-1]) as (folder, usual_mode):
            temporaries = [folder / f"new-{index}" for index in range(len(paths))]
            yield temporaries
            new_mode = _mode(paths[-1], usual_mode)
            for temporary, path in zip(temporaries, paths, strict=True):
                with temporary.open("rb+") as file:
                    os.fsync(file.fileno())
                with suppress(PermissionError):  # Some file systems have no permissions to set.
                    temporary.chmod(_mode(path, new_mode))
            for temporary, path in zip(temporaries, paths, strict=True):
                os.replace(temporary, path)
    except OSError as error:
        raise WriteError(f"cannot write {str(paths[-1])!r}: {error.strerror or error}") from error


def write_file(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def check_writable(path: Path) -> None:
    """Fail now, and not after hours of training, if `path` is no place for a file."""
    folder = os.path.realpath(path.parent)
    if os.path.isdir(path):
        reason = "it is a folder"
    elif (os.path.exists(path) and not os.path.isfile(path)) or folder == "/dev":  # /dev/stdout can lead to a file.
        reason = "it is a device or a pipe, which a file must not replace"
    elif not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        reason = f"{folder!r} is not a writable folder"
    else:
        return
    raise WriteError(f"cannot write {str(path)!r}: {reason}")


def _mode(path: Path, default: int) -> int:
    """The permissions for a file that replaces `path`. A cache's blobs are read-only, but our own copy is not."""
    if not os.path.exists(path):
        return default
    return stat.S_IMODE(path.stat().st_mode) | (stat.S_IWUSR if path.is_symlink() else 0)


@contextmanager
def _staging(path: Path) -> Iterator[tuple[Path, int]]:
    """A locked, private folder beside `path`, and the permissions that a new file gets there."""
    name, host = path.name[:_NAME_LENGTH], f"{zlib.crc32(os.fsencode(platform.node())):08x}"
    _remove_abandoned(path.parent, name, host)
    while True:  # Until the folder is locked, another writer may take it for abandoned.
        folder = path.with_name(f".{name}.{host}-{secrets.token_hex(4)}.partial")
        try:
            folder.mkdir(0o700)
            try:
                lock = (folder / "lock").open("ab")
            except FileNotFoundError:
                continue
            with lock:
                _lock(lock, wait=True)
                if os.path.exists(lock.name):
                    yield folder, stat.S_IMODE(os.fstat(lock.fileno()).st_mode)
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path, name: str, host: str) -> None:
    """Remove what killed writers left of the file `name`, and of any file that this host was writing.

    Other hosts' other files are left alone: some network file systems keep each host's locks to itself.
    """
    with suppress(OSError):
        for found in filter(None, map(_STAGING_NAME.fullmatch, os.listdir(parent))):
            folder = parent / found[0]
            if (found["name"] == name or found["host"] == host) and not folder.is_symlink():
                with suppress(OSError), (folder / "lock").open("ab") as lock:
                    if _lock(lock, wait=False):
                        shutil.rmtree(folder)


def _lock(file: IO[bytes], *, wait: bool) -> bool:
    """False if another writer has the lock, or if the system has no locks."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False
