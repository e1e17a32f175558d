"""Saves artifacts in the cache on disk, and maps them back into memory.

An entry's head is two pickles: the signature, and the artifact without its large constants. Its body holds those
constants, each aligned to a cache line. The model's own weights are not stored, and are found again by their digests.
"""

from __future__ import annotations

import io
import math
import mmap
import pickle
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from sardonyx.formats.alignment import ALIGNMENT
from sardonyx.ir.algebra import Expression
from sardonyx.ir.constants import Constant
from sardonyx.ir.dtypes import Array, DType
from sardonyx.runtime.artifact import Artifact
from sardonyx.runtime.cache import DiskCache
from sardonyx.runtime.guards import Signature
from sardonyx.runtime.weight_store import WeightStore

#: How many specializations are kept under one key.
_SLOTS = 8
#: Smaller constants are pickled with the rest.
_LARGE_BYTES = _BLOCK_BYTES = 1 << 14


class _Stored(NamedTuple):
    """A reference to a constant, which is pickled in its place."""

    key: str
    dtype: DType
    shape: tuple[int, ...]
    #: Its offset in the body, and its checksum. The offset is None for one of the model's own weights.
    offset: int | None = None
    checksum: int = 0


class ArtifactCache:
    def __init__(self, disk: DiskCache, store: WeightStore) -> None:
        self._disk, self._store = disk, store

    def save(self, key: str, artifact: Artifact, weights: Mapping[str, Constant]) -> None:
        """`weights` are the graph's own constants, by their keys."""
        pickler = _Pickler(head := io.BytesIO(), weights)
        _Pickler(head, {}).dump(artifact.signature)
        pickler.dump(artifact)

        def write_body(file: BinaryIO) -> None:
            start = _align_up(file.tell())
            for offset, array in pickler.body:
                file.write(bytes(start + offset - file.tell()))
                file.write(_bytes_of(array).data)

        self._disk.write(self._disk.least_recent(_slots(key)), head.getvalue(), write_body, pickler.body_size)

    def find(self, key: str, serves: Callable[[Signature], bool], weights: Mapping[str, Constant]) -> Artifact | None:
        for slot in _slots(key):
            with self._disk.open(slot) as entry, suppress(OSError, _Damaged):
                if entry and serves(pickle.load(head := io.BytesIO(entry[0]))):
                    return self._load(_Unpickler(head, entry[1], weights, self._store), weights)
        return None

    def _load(self, unpickler: _Unpickler, weights: Mapping[str, Constant]) -> Artifact:
        """Checks the mapped constants one at a time, and frees the weights that each replaces before it reads on."""
        artifact: Artifact = unpickler.load()
        replaced = defaultdict(list)
        for unpacking in artifact.unpackings:
            replaced[unpacking.packed].append(unpacking)
        for stored, constant in unpickler.mapped.items():
            if _checksum(array := constant.evaluate()) != stored.checksum:
                raise _Damaged
            self._store.keep(constant)
            for each in replaced[stored.key]:
                if each.weight in weights:
                    weights[each.weight].release(partial(each.decode, array))
        return artifact


class _Damaged(Exception):
    pass


class _Pickler(pickle.Pickler):
    def __init__(self, file: BinaryIO, weights: Mapping[str, Constant]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.body: list[tuple[int, Array]] = []
        self.body_size = 0
        self._weights = weights
        self._stored: dict[str, _Stored] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Expression):  # Rebuild it, because its cached hash differs between processes.
            return Expression, (value.terms,)
        if not isinstance(value, Constant):
            return NotImplemented
        if value.key in self._weights:
            return _resolve, (_Stored(value.key, value.dtype, value.shape),)
        if value.dtype.hasobject or value.size * value.dtype.itemsize < _LARGE_BYTES:
            return Constant.of, (value.evaluate(), value.key)
        if value.key not in self._stored:
            array, offset = value.evaluate(), _align_up(self.body_size)
            self._stored[value.key] = _Stored(value.key, value.dtype, value.shape, offset, _checksum(array))
            self.body.append((offset, array))
            self.body_size = offset + array.nbytes
        return _resolve, (self._stored[value.key],)


def _resolve(stored: _Stored) -> Constant:
    raise pickle.UnpicklingError("only _Unpickler can find a stored constant")


class _Unpickler(pickle.Unpickler):
    def __init__(self, head: BinaryIO, file: BinaryIO, weights: Mapping[str, Constant], store: WeightStore) -> None:
        super().__init__(head)
        self._file, self._start, self._weights, self._store = file, _align_up(file.tell()), weights, store
        #: The constants that lie in the file. They have not been read yet.
        self.mapped: dict[_Stored, Constant] = {}

    def find_class(self, module: str, name: str) -> Any:
        return self._constant if (module, name) == (__name__, _resolve.__name__) else super().find_class(module, name)

    def _constant(self, stored: _Stored) -> Constant:
        if stored.offset is None:
            return self._weights[stored.key]
        if known := self._store.find(stored.key):
            return known
        start = self._start + stored.offset
        if start + math.prod(stored.shape) * stored.dtype.itemsize > len(self._mapping):
            raise _Damaged
        array = np.ndarray(stored.shape, stored.dtype, self._mapping, start)
        return self.mapped.setdefault(stored, Constant.of(array, stored.key))

    @cached_property
    def _mapping(self) -> mmap.mmap:
        mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):  # Only Linux has it, and only some of its file systems.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return mapping


def _slots(key: str) -> list[str]:
    return [f"{key}-{slot}" for slot in range(_SLOTS)]


def _align_up(position: int) -> int:
    return position + -position % ALIGNMENT


def _bytes_of(array: Array) -> Array:
    return array.ravel().view(np.uint8)


def _checksum(array: Array) -> int:
    """A CRC of the sums of 64-bit words in each block. That finds damage ten times faster than hashing every byte."""
    data = _bytes_of(array)
    whole = len(data) & -_BLOCK_BYTES
    sums = data[:whole].view(np.uint64).reshape(-1, _BLOCK_BYTES // 8).sum(axis=1).tobytes() if whole else b""
    return zlib.crc32(data[whole:].data, zlib.crc32(sums))
