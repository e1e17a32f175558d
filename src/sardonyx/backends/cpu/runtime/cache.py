"""Machine code on disk. Whatever goes wrong here costs only the time to compile again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

MOST_BYTES = 256 << 20
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        path = _folder() / f"{key}{_SUFFIX}"
        entry = path.read_bytes()
        checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == _checksum(key, code):
            with contextlib.suppress(OSError):
                path.touch()
            return code
    return None


def write(key: str, code: bytes) -> None:
    """Other processes see the whole entry or none of it."""
    with contextlib.suppress(OSError):
        folder = _folder()
        descriptor, temporary = tempfile.mkstemp(dir=folder, suffix=f".partial{_SUFFIX}")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(temporary, folder / f"{key}{_SUFFIX}")
        finally:
            Path(temporary).unlink(missing_ok=True)
        if key.endswith("00"):  # Listing the folder for one entry in 256 is often enough.
            trim(MOST_BYTES)


def trim(most_bytes: int) -> None:
    """Remove the entries that have gone unused the longest."""
    entries = sorted(((path.stat(), path) for path in _folder().glob(f"*{_SUFFIX}")), key=lambda x: -x[0].st_mtime)
    for status, path in entries:
        most_bytes -= status.st_size
        if most_bytes < 0:
            path.unlink(missing_ok=True)


def _folder() -> Path:
    folder = Path(os.environ.get("SARDONYX_CACHE_DIR") or platformdirs.user_cache_dir("sardonyx")) / "kernels"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    # What is in here gets executed, so nobody else may be able to put it there.
    if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        raise PermissionError(f"{folder} is not private")
    return folder


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
