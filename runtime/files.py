"""Writing a file so that it is either whole or as it was."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .errors import PumiceError


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Gives a new file, which takes the place of `path` once it is complete. Missing folders are made."""
    destination = Path(os.path.realpath(path))
    partial = destination.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if destination.exists() and not destination.is_file():
            raise OSError("it is a folder or a device")
        destination.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
        os.replace(partial, destination)
    except OSError as error:
        raise PumiceError(
            f"Could not write {os.fspath(path)}: {error.strerror or error}. Choose a writable place with enough room."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
