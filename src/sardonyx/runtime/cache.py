"""The cache on disk, for kernels and artifacts. Whatever goes wrong here costs only the time to compile again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import ml_dtypes
import numpy as np
import onnx
import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class DiskCache:
    """A folder of immutable entries. Each has a checksummed head, and may have a body that its reader must check."""

    name: str
    #: Beyond this many bytes, the entries that have gone unused the longest are removed.
    capacity: int

    @contextmanager
    def open(self, key: str) -> Iterator[tuple[bytes, BinaryIO] | None]:
        """The entry's head, and its file positioned just after the head. None if the entry is missing or damaged."""
        with contextlib.ExitStack() as stack:
            entry = None
            with suppress(OSError):
                file = stack.enter_context((self._folder() / key).open("rb"))
                checksum, length = file.read(_CHECKSUM_BYTES), int.from_bytes(file.read(_LENGTH_BYTES))
                head = file.read(min(length, os.fstat(file.fileno()).st_size))
                if checksum == _checksum(key, head):
                    entry = head, file
                    os.utime(file.name)
            yield entry

    def read(self, key: str) -> bytes | None:
        with self.open(key) as entry:
            return entry[0] if entry else None

    def write(self, key: str, head: bytes, body: Callable[[BinaryIO], None] | None = None, body_size: int = 0) -> None:
        """Other processes see the whole entry or none of it."""
        with suppress(OSError):
            folder, size = self._folder(), len(head) + body_size
            if size > self.capacity or (body_size and size > shutil.disk_usage(folder).free // 4):
                return
            descriptor, temporary = tempfile.mkstemp(dir=folder, suffix=".partial")
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(_checksum(key, head) + len(head).to_bytes(_LENGTH_BYTES) + head)
                    if body:
                        body(file)
                os.replace(temporary, folder / key)
            finally:
                Path(temporary).unlink(missing_ok=True)
            # Listing the folder is slow, so it happens about once for each fiftieth of the capacity that is written.
            if int.from_bytes(_checksum(key, head)) % max(self.capacity // 50, 1) < size:
                self._trim(folder)

    def least_recent(self, keys: Sequence[str]) -> str:
        """The first of `keys` that is free, or else the one that has gone unused the longest."""

        def last_use(key: str) -> int:
            with suppress(OSError):
                return (self._folder() / key).stat().st_mtime_ns
            return 0

        return min(keys, key=last_use)

    def _trim(self, folder: Path) -> None:
        entries = []
        for entry in os.scandir(folder):
            with suppress(FileNotFoundError):  # Another process has just removed it.
                entries.append((entry.stat(), Path(entry)))
        remaining = self.capacity
        for status, path in sorted(entries, key=lambda each: -each[0].st_mtime_ns):
            remaining -= status.st_size
            if remaining < 0:
                path.unlink(missing_ok=True)

    def _folder(self) -> Path:
        folder = Path(os.environ.get("SARDONYX_CACHE_DIR") or platformdirs.user_cache_dir("sardonyx")) / self.name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        # Entries are executed, so no other user may be able to write here. Only the owner can read an entry.
        if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
            raise PermissionError(f"{folder} is not private")
        return folder


KERNELS = DiskCache("kernels", 256 << 20)
ARTIFACTS = DiskCache("artifacts", 4 << 30)


def _checksum(key: str, head: bytes) -> bytes:
    return hashlib.sha256(key.encode() + head).digest()


def _software_digest() -> str:
    hasher = hashlib.sha256(f"{sys.version} {np.__version__} {onnx.__version__} {ml_dtypes.__version__}".encode())
    for folder, inner, names in os.walk(Path(__file__).parents[1]):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(each for each in names if each.endswith((".py", ".json"))):
            hasher.update(Path(folder, name).read_bytes())
    return hasher.hexdigest()


#: Part of every key. It is computed on import, so that it describes the running code even if the files are upgraded.
SOFTWARE = _software_digest()
