"""The cache on disk. Entries are checksummed and written atomically, and any failure only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from .errors import PumiceError
from .files import replacing

_MAX_BYTES_PER_KIND = 1 << 30
_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if folder := os.environ.get("PUMICE_CACHE_DIR"):
        return Path(folder)
    import platformdirs

    return platformdirs.user_cache_path("pumice", appauthor=False)


def key(*parts: bytes | str) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def read(kind: str, key: str) -> bytes | None:
    try:
        content = (directory() / kind / key).read_bytes()
    except OSError:
        return None
    data = content[_DIGEST_BYTES:]
    return data if content[:_DIGEST_BYTES] == _checksum(key, data) else None


def write(kind: str, key: str, data: bytes) -> None:
    folder = directory() / kind
    with contextlib.suppress(OSError, PumiceError):
        with replacing(folder / key) as file:
            file.write(_checksum(key, data) + data)
        # Listing the folder is slow, so of the small writes only one in 256 does it.
        if key.startswith("00") or len(data) > _MAX_BYTES_PER_KIND >> 10:
            _trim(folder)


def _checksum(key: str, data: bytes) -> bytes:
    """Hashes the key as well as the data, so that an entry that was renamed is refused."""
    return hashlib.sha256(key.encode() + data).digest()


def _trim(folder: Path) -> None:
    kept = 0
    for status, path in sorted(((path.stat(), path) for path in folder.iterdir()), key=lambda e: -e[0].st_mtime):
        kept += status.st_size
        if kept > _MAX_BYTES_PER_KIND:
            path.unlink()
