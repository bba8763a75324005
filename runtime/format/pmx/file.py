"""Writing and reading whole .pmx files."""

from __future__ import annotations

import io
import json
import os
import zipfile
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ...errors import ArgumentError, FormatError, UnsupportedError
from ...files import replacing
from ..deferred import distinct
from ..examples import Example, checked_example
from ..parts import ProgramData
from . import manifest
from .archive import ArchiveReader, ArchiveWriter
from .fields import JsonField
from .structure import check_variants

FORMAT, VERSION = "pumice-program", 2
MANIFEST, MAX_MANIFEST_BYTES = "manifest.json", 16 << 20


class _LaterVersionError(FormatError):
    """The file is from a later Pumice. Every other FormatError from reading means that the file is damaged."""


class FileContents(NamedTuple):
    kind: Literal["pipeline", "module"]
    name: str
    variants: Sequence[Sequence[ProgramData]]  # for each target, the module's entries or the one pipeline
    examples: tuple[Example, ...]


def write(path: str | os.PathLike[str], contents: FileContents) -> None:
    """Saves in the earliest version that can hold the contents. The same contents always give the same bytes."""
    kind, name, variants, _ = contents
    try:
        check_variants(variants, is_module=kind == "module")
    except FormatError as problem:
        raise UnsupportedError(f"'{name}' can't be saved, because {problem}.") from None
    examples = [checked_example(variants[0], example) for example in contents.examples]
    is_plain = kind == "pipeline" and len(variants) == 1 and not manifest.needs_version_2(variants[0][0])
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        writer = ArchiveWriter(archive)
        root = {
            "format": FORMAT,
            **(_write_version_1(writer, variants[0][0]) if is_plain else _write_version_2(writer, contents)),
            "examples": [_write_example(writer, f"examples/{i}", example) for i, example in enumerate(examples)],
            "files": writer.files,
        }
        text = f"{_json_lines(root)}\n".encode()
        if len(text) > MAX_MANIFEST_BYTES:
            raise UnsupportedError(
                f"'{name}' can't be saved: its manifest is over the limit of {MAX_MANIFEST_BYTES:,} bytes. "
                "Split it into several pipelines."
            )
        writer.add(MANIFEST, text)


def _write_version_1(writer: ArchiveWriter, program: ProgramData) -> manifest.Json:
    kernel_files = [writer.add(f"kernels/{i}.spv", kernel.spirv) for i, kernel in enumerate(program.kernels)]
    return {"version": 1, **manifest.encode(program, kernel_files, writer.add_arrays("constants", program.constants))}


def _write_version_2(writer: ArchiveWriter, contents: FileContents) -> manifest.Json:
    programs = [program for entries in contents.variants for program in entries]
    codes = dict.fromkeys(kernel.spirv for program in programs for kernel in program.kernels)
    kernel_files = {code: writer.add(f"kernels/{i}.spv", code) for i, code in enumerate(codes)}
    constants, states = distinct(each for program in programs for each in program.constants), programs[0].states
    positions = {id(each): position for position, each in enumerate(constants)}

    def entry(program: ProgramData) -> manifest.Json:
        files = [kernel_files[kernel.spirv] for kernel in program.kernels]
        return manifest.encode(program, files, [positions[id(each)] for each in program.constants])

    return {
        "version": 2,
        "kind": contents.kind,
        "name": contents.name,
        "constants": writer.add_arrays("constants", constants),
        "states": list(map(manifest.encode_state, states, writer.add_arrays("states", [s.init for s in states]))),
        "variants": [{"entries": list(map(entry, entries))} for entries in contents.variants],
    }


def _write_example(writer: ArchiveWriter, folder: str, example: Example) -> manifest.Json:
    places = writer.add_arrays(folder, [*example.arguments.values(), *example.expected])
    return {
        "entry": example.entry,
        "arguments": dict(zip(example.arguments, places)),
        "expected": places[len(example.arguments) :],
        "rtol": example.rtol,
        "atol": example.atol,
    }


def _json_lines(root: manifest.Json, indent: str = "") -> str:
    """Formats JSON with a line for each entry of each list, so that people can read and compare manifests."""

    def lines(key: str, value: Any) -> str:
        if not isinstance(value, list | tuple) or not value:
            return json.dumps(value)
        is_nested = key in ("variants", "entries")
        items = [_json_lines(item, f"{indent}  ") if is_nested else json.dumps(item) for item in value]
        return f"[\n{indent}  " + f",\n{indent}  ".join(items) + f"\n{indent} ]"

    fields = ",\n".join(f'{indent} "{key}": {lines(key, value)}' for key, value in root.items())
    return f"{{\n{fields}\n{indent}}}"


def read(path: str | os.PathLike[str], *, examples: bool = True) -> FileContents:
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


def _read(reader: ArchiveReader, with_examples: bool) -> FileContents:
    try:
        root = JsonField(json.loads(reader.unverified(MANIFEST, MAX_MANIFEST_BYTES)), "manifest")
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{MANIFEST} is not JSON ({error})") from None
    root["format"].one_of((FORMAT,))
    if (version := root["version"].integer()) > VERSION:
        raise _LaterVersionError(
            f"has format version {version}, but this Pumice reads only up to version {VERSION}. "
            "Upgrade Pumice, or build the program again with this one."
        )
    if version < 1:
        raise root["version"].wrong(f"from 1 to {VERSION}")
    reader.files = root["files"]
    constants = reader.mapped_arrays(root["constants"].items())
    states = root["states"].each(lambda field: manifest.decode_state(field, reader.array)) if version > 1 else ()

    def entry(field: JsonField) -> ProgramData:
        own = field["constants"].each(lambda position: position.position_in(constants))
        return manifest.decode(field, reader.blob, own, states)

    kind: Literal["pipeline", "module"] = "pipeline"
    variants: Sequence[Sequence[ProgramData]]
    if version == 1:
        variants = [[manifest.decode(root, reader.blob, constants, states)]]
    else:
        kind = root["kind"].one_of(("pipeline", "module"))
        variants = root["variants"].each(lambda variant: variant["entries"].each(entry))
    check_variants(variants, is_module=kind == "module")
    fields: Sequence[JsonField] = root["examples"].items() if with_examples else ()
    examples = tuple(checked_example(variants[0], _read_example(reader, field)) for field in fields)
    return FileContents(kind, root["name"].text(), variants, examples)


def _read_example(reader: ArchiveReader, field: JsonField) -> Example:
    arguments = {name: reader.array(field["arguments"][name]) for name in field["arguments"].mapping()}
    expected, entry = field["expected"].each(reader.array), field.get("entry").optional(JsonField.text)
    return Example(arguments, expected, field["rtol"].number(), field["atol"].number(), entry)
