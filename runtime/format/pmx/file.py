"""Writing and reading whole .pmx files."""

from __future__ import annotations

import io
import json
import os
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any

from ...errors import ArgumentError, FormatError, UnsupportedError
from ...files import replacing
from ..examples import Example, checked_example
from ..parts import ProgramData
from . import manifest
from .archive import ArchiveReader, ArchiveWriter
from .fields import JsonField
from .structure import check_program

FORMAT, VERSION = "pumice-program", 1
MANIFEST, MAX_MANIFEST_BYTES = "manifest.json", 16 << 20


class _LaterVersionError(FormatError):
    """The file is from a later Pumice. Every other FormatError from reading means that the file is damaged."""


def write(path: str | os.PathLike[str], program: ProgramData, examples: Iterable[Example] = ()) -> None:
    """Saves a program. The same program always gives the same bytes."""
    try:
        check_program(program)
    except FormatError as problem:
        raise UnsupportedError(f"'{program.name}' can't be saved, because {problem}.") from None
    examples = [checked_example(program, example) for example in examples]
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        writer = ArchiveWriter(archive)
        kernel_files = [writer.add(f"kernels/{i}.spv", kernel.spirv) for i, kernel in enumerate(program.kernels)]
        root = {
            "format": FORMAT,
            "version": VERSION,
            **manifest.encode(program, kernel_files, writer.add_arrays("constants", program.constants)),
            "examples": [_write_example(writer, f"examples/{i}", example) for i, example in enumerate(examples)],
            "files": writer.files,
        }
        text = _json_lines(root).encode()
        if len(text) > MAX_MANIFEST_BYTES:
            raise UnsupportedError(
                f"'{program.name}' can't be saved: its manifest is over the limit of {MAX_MANIFEST_BYTES:,} bytes. "
                "Split it into several pipelines."
            )
        writer.add(MANIFEST, text)


def _write_example(writer: ArchiveWriter, folder: str, example: Example) -> dict[str, object]:
    places = writer.add_arrays(folder, [*example.arguments.values(), *example.expected])
    arguments, expected = dict(zip(example.arguments, places)), places[len(example.arguments) :]
    return {"arguments": arguments, "expected": expected, "rtol": example.rtol, "atol": example.atol}


def _json_lines(root: dict[str, Any]) -> str:
    """Formats JSON with a line for each entry of each list, so that people can read and compare manifests."""

    def lines(value: object) -> str:
        if isinstance(value, list | tuple) and value:
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f' "{key}": {lines(value)}' for key, value in root.items()) + "\n}\n"


def read(path: str | os.PathLike[str], *, examples: bool = True) -> tuple[ProgramData, tuple[Example, ...]]:
    """Reads and verifies a file's program and examples."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"A .pmx file is named by its path, not by {path!r:.60}.")
    try:
        raw = io.FileIO(path)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise FormatError(f"{os.fspath(path)} can't be read: {reason}. Check the path.") from error
    try:
        with raw:
            return _read(ArchiveReader(raw), examples)
    except _LaterVersionError as problem:
        raise FormatError(f"{os.fspath(path)} {problem}") from None
    except (FormatError, ArgumentError) as problem:
        raise FormatError(
            f"{os.fspath(path)} is not a valid .pmx file: {str(problem).rstrip('.')}. Copy or build it again."
        ) from None
    except MemoryError:
        raise FormatError(f"{os.fspath(path)} is too large for the memory that is free. Free some.") from None


def _read(reader: ArchiveReader, with_examples: bool) -> tuple[ProgramData, tuple[Example, ...]]:
    try:
        root = JsonField(json.loads(reader.unverified(MANIFEST, MAX_MANIFEST_BYTES)), "manifest")
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{MANIFEST} is not JSON ({error})") from None
    root["format"].one_of((FORMAT,))
    if (version := root["version"].integer()) > VERSION:
        raise _LaterVersionError(
            f"has format version {version}, but this Pumice reads only version {VERSION}. "
            "Upgrade Pumice, or build the program again with this one."
        )
    if version != VERSION:
        raise root["version"].wrong(str(VERSION))
    reader.files = root["files"]
    program = manifest.decode(root, reader.blob, reader.array)
    check_program(program)
    examples: Sequence[JsonField] = root["examples"].items() if with_examples else ()
    return program, tuple(checked_example(program, _read_example(reader, field)) for field in examples)


def _read_example(reader: ArchiveReader, field: JsonField) -> Example:
    arguments = {name: reader.array(field["arguments"][name]) for name in field["arguments"].mapping()}
    return Example(arguments, field["expected"].each(reader.array), field["rtol"].number(), field["atol"].number())
