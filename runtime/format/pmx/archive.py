"""The zip under a .pmx file: members with hashes, and arrays in safetensors members. Reading takes bounded memory."""

from __future__ import annotations

import hashlib
import io
import itertools
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from ...cores import available_cores
from ...errors import FormatError
from ...host_copy import bytes_of, pieces_of
from ..deferred import ConstantArray, made_in_order
from .fields import JsonField
from .tensors import TensorMember, header_for

MAX_DIRECTORY_BYTES = 8 << 20
# All members together may unpack to this much, plus a multiple of the file's own size.
FREE_BYTES, MAX_EXPANSION = 64 << 20, 8
# Arrays are spread over members of about this size, so that several threads can verify them.
_SHARD_BYTES = 64 << 20
_PIECE_BYTES = 8 << 20
# A smaller member is read instead, so that a small program doesn't depend on its file once it is loaded.
_LEAST_MAPPED_BYTES = 4 << 20
_ALIGNMENT, _PADDING_FIELD = 64, 0xD935  # Android's zipalign pads a member's header with the same extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of the name and the extra fields
_ZIP64_FIELD_BYTES = 20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OverflowError, RuntimeError, ValueError, OSError)


class ArchiveWriter:
    """Writes a zip's members. None is compressed or dated, so the bytes depend on the content alone."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.files: dict[str, dict[str, object]] = {}

    def add(self, name: str, data: bytes) -> str:
        return self._add_pieces(name, len(data), [data])

    def add_arrays(self, folder: str, arrays: Sequence[ConstantArray]) -> list[dict[str, str]]:
        """Writes arrays a piece at a time, and returns the member and the tensor name under which each was stored."""
        places = []
        for number, positions in enumerate(_shards(arrays)):
            # With the widest elements first, every array is aligned.
            tensors = {str(i): arrays[i] for i in sorted(positions, key=lambda i: -arrays[i].dtype.itemsize)}
            header, made = header_for(tensors), made_in_order(list(tensors.values()))
            data = (bytes_of(piece).data for array in made for piece in pieces_of(array, _PIECE_BYTES))
            size = len(header) + sum(array.nbytes for array in tensors.values())
            file = self._add_pieces(f"{folder}/{number}.safetensors", size, itertools.chain([header], data))
            places += [{"file": file, "tensor": str(i)} for i in positions]
        return places

    def _add_pieces(self, name: str, size: int, pieces: Iterable[bytes | memoryview]) -> str:
        info, digest = zipfile.ZipInfo(name), hashlib.sha256()
        info.create_system, info.external_attr = 3, 0o100644 << 16
        is_large = size >= _LEAST_MAPPED_BYTES
        if is_large:
            start = self._archive.start_dir + _LOCAL_HEADER.size + len(name) + _ZIP64_FIELD_BYTES + 6
            padding = -start % _ALIGNMENT
            info.extra = struct.pack("<HHH", _PADDING_FIELD, 2 + padding, _ALIGNMENT) + bytes(padding)
        with self._archive.open(info, "w", force_zip64=is_large) as member:
            for piece in pieces:
                digest.update(piece)
                member.write(piece)
        self.files[name] = {"bytes": size, "sha256": digest.hexdigest()}
        return name


def _shards(arrays: Sequence[ConstantArray]) -> list[list[int]]:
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
        self._file = file = _CappedFile(raw)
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
        self._tensors: dict[str, TensorMember] = {}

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

    def blob(self, name: str) -> bytes:
        if name not in self._blobs:
            self._blobs[name] = self.unverified(name)
            self._verify(name, self._blobs[name])
        return self._blobs[name]

    def array(self, place: JsonField) -> NDArray[Any]:
        """Reads the array that `place` names. Each may be read only once."""
        file = place["file"].text()
        if file not in self._tensors:
            self._tensors[file] = TensorMember(file, memoryview(self.blob(file)))
        return self._tensors[file].take(place["tensor"].text())

    def mapped_arrays(self, places: Sequence[JsonField]) -> list[NDArray[Any]]:
        """As `array` for each place, but large members are mapped from the file, and take no memory of their own."""
        names = dict.fromkeys(place["file"].text() for place in places)
        mapped = {name: data for name in names if (data := self._mapped(name)) is not None}
        if mapped:
            pool = ThreadPoolExecutor(available_cores())
            try:
                list(pool.map(self._verify, mapped, mapped.values()))
            finally:
                pool.shutdown(cancel_futures=True)
        self._tensors |= {name: TensorMember(name, data) for name, data in mapped.items()}
        return list(map(self.array, places))

    def _verify(self, name: str, data: bytes | memoryview) -> None:
        entry = self.files[name]
        if len(data) != entry["bytes"].integer() or hashlib.sha256(data).hexdigest() != entry["sha256"].text():
            raise FormatError(f"{name!r:.80} is damaged: it doesn't match its SHA-256 hash")

    def _mapped(self, name: str) -> memoryview | None:
        info = self._members.get(name)
        if info is None or info.compress_type != zipfile.ZIP_STORED or info.file_size < _LEAST_MAPPED_BYTES:
            return None
        if self._whole_file is None:
            return None
        with _reading_zip(f"{name!r:.80} is damaged"):
            _, *lengths = _LOCAL_HEADER.unpack_from(self._whole_file, info.header_offset)
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        return self._whole_file[start : start + info.file_size]

    @cached_property
    def _whole_file(self) -> memoryview | None:
        try:
            return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, OverflowError):  # Some file systems can't map.
            return None
