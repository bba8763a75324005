"""The zip under a .pmx file: members with hashes, and arrays in safetensors members. Reading takes bounded memory."""

from __future__ import annotations

import hashlib
import io
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from ...dtypes import ARRAY_DTYPES
from ...errors import FormatError
from .fields import JsonField

MAX_DIRECTORY_BYTES = 8 << 20
# All members together may unpack to this much, plus a multiple of the file's own size.
FREE_BYTES, MAX_EXPANSION = 64 << 20, 8
# Arrays are spread over members of about this size, since each is in memory twice while it is read or written.
_SHARD_BYTES = 64 << 20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OverflowError, RuntimeError, ValueError, OSError)


class ArchiveWriter:
    """Writes a zip's members. None is compressed or dated, so the bytes depend on the content alone."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.files: dict[str, dict[str, object]] = {}

    def add(self, name: str, data: bytes) -> str:
        info = zipfile.ZipInfo(name)
        info.create_system, info.external_attr = 3, 0o100644 << 16
        self._archive.writestr(info, data)
        self.files[name] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        return name

    def add_arrays(self, folder: str, arrays: Sequence[NDArray[Any]]) -> list[dict[str, str]]:
        """Writes arrays, and returns the member and the tensor name under which each was stored."""
        places = []
        for number, positions in enumerate(_shards(arrays)):
            tensors = {str(i): np.asarray(arrays[i], arrays[i].dtype.newbyteorder("="), "C") for i in positions}
            file = self.add(f"{folder}/{number}.safetensors", safetensors.numpy.save(tensors))
            places += [{"file": file, "tensor": name} for name in tensors]
        return places


def _shards(arrays: Sequence[NDArray[Any]]) -> list[list[int]]:
    shards: list[list[int]] = []
    room = 0
    for position, array in enumerate(arrays):
        if not shards or array.nbytes > room:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(position)
        room -= array.nbytes
    return shards


class _CappedFile(io.BufferedReader):
    """Limits the size of a read, because zipfile reads a whole directory at once, however large it claims to be."""

    cap: int | None = MAX_DIRECTORY_BYTES

    def read(self, size: int | None = -1, /) -> bytes:
        if self.cap and size and size > self.cap:
            raise FormatError(f"its zip directory is over the limit of {self.cap:,} bytes")
        return super().read(size)


@contextmanager
def _reading_zip(what: str) -> Iterator[None]:
    try:
        yield
    except _ZIP_ERRORS as error:
        raise FormatError(f"{what} ({error})") from error


class ArchiveReader:
    def __init__(self, raw: io.RawIOBase) -> None:
        file = _CappedFile(raw)
        with _reading_zip("it is not a whole zip archive"):
            allowed = FREE_BYTES + MAX_EXPANSION * file.seek(0, io.SEEK_END)
            self._archive = zipfile.ZipFile(file)
        file.cap = None
        members = self._archive.infolist()
        self._members = {info.filename: info for info in members}
        if len(self._members) < len(members):
            raise FormatError("two of its members have one name")
        if (total := sum(info.file_size for info in members)) > allowed:
            raise FormatError(f"it would unpack to {total:,} bytes, but the limit for its size is {allowed:,}")
        self.files = JsonField({}, "files")  # set it from the manifest
        self._blobs: dict[str, bytes] = {}
        self._tensors: dict[str, dict[str, dict[str, Any]]] = {}

    def unverified(self, name: str, limit: int | None = None) -> bytes:
        info = self._members.get(name)
        if info is None:
            raise FormatError(f"it has no member {name!r:.80}")
        if limit is not None and info.file_size > limit:
            raise FormatError(f"{name} is over the limit of {limit:,} bytes")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(f"{name!r:.80} is neither stored nor deflated")
        with _reading_zip(f"{name!r:.80} is damaged"), self._archive.open(info) as member:
            return member.read(info.file_size)

    def _verified(self, name: str) -> bytes:
        entry, data = self.files[name], self.unverified(name)
        if len(data) != entry["bytes"].integer() or hashlib.sha256(data).hexdigest() != entry["sha256"].text():
            raise FormatError(f"{name!r:.80} is damaged: it doesn't match its SHA-256 hash")
        return data

    def blob(self, name: str) -> bytes:
        if name not in self._blobs:
            self._blobs[name] = self._verified(name)
        return self._blobs[name]

    def array(self, place: JsonField) -> NDArray[Any]:
        """Reads the array that `place` names. It is then forgotten, so each may be read only once."""
        file, name = place["file"].text(), place["tensor"].text()
        try:
            if file not in self._tensors:
                self._tensors[file] = dict(safetensors.deserialize(self._verified(file)))
            tensor = self._tensors[file].pop(name)
            dtype = ARRAY_DTYPES[tensor["dtype"].lower()]
            return np.frombuffer(tensor["data"], dtype.numpy).reshape(tensor["shape"])
        except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
            raise FormatError(f"{file!r:.80} has no usable tensor {name!r:.80} ({error!s:.200})") from error
