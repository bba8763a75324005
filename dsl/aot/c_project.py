"""Writing a Program and the C runtime into a folder that any C compiler can build."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import pumice.runtime
from pumice.runtime.errors import ArgumentError, FormatError, UnsupportedError
from pumice.runtime.files import replacing
from pumice.runtime.format.examples import Example, checked_example
from pumice.runtime.format.pmx.structure import check_program
from pumice.runtime.format.program import Program

from .c_blobs import Blobs
from .c_interface import definitions, header
from .c_runner import runner
from .c_tables import TABLES_VERSION, Tables
from .c_text import MARK, prefix

# Compilers are slow on long arrays.
MAX_EMBEDDED_BYTES = 256 << 10


def runtime_directory() -> Path:
    """The installed folder of the C runtime's sources and pumice.cmake."""
    return Path(pumice.runtime.__file__).parent / "c"


def write_c(
    program: Program,
    directory: str | os.PathLike[str],
    *,
    name: str | None = None,
    embed_weights: bool | None = None,
    examples: Iterable[Example] = (),
) -> list[Path]:
    """Writes NAME.h, NAME.c and the runtime, and returns every path, those two first.

    NAME is `name` or the program's own, made fit for C. Constants over 256 KiB go to NAME.weights, unless
    `embed_weights` decides. With examples, verify/NAME_verify.c is a program that replays them from NAME.examples.
    """
    if not isinstance(program, Program):
        raise ArgumentError(f"write_c takes a Program, not {program!r:.60}. Make one with pu.build.")
    try:
        check_program(program)
    except FormatError as problem:
        raise UnsupportedError(f"'{program.name}' can't be written as C, because {problem}.") from None
    name = prefix(program.name if name is None else name)
    if embed_weights is None:
        embed_weights = sum(constant.nbytes for constant in program.constants) <= MAX_EMBEDDED_BYTES
    weights_file = None if embed_weights else f"{name}.weights"
    tables = Tables(program, name, weights_file)
    generated = {
        f"{name}.h": header(program, name, weights_file),
        f"{name}.c": _preamble(name) + tables.source + definitions(program, name),
    }
    data = {weights_file: tables.weights} if weights_file else {}
    patterns = ["pumice*"]
    if checked := [checked_example([program], example) for example in examples]:
        blobs = data[f"{name}.examples"] = Blobs()
        generated[f"verify/{name}_verify.c"] = runner(program, name, checked, blobs)
        patterns.append("verify/pumice*")

    folder, runtime = Path(directory), runtime_directory()
    for file in generated:
        _require_replaceable(folder / file)
    files: dict[str, Iterable[bytes | memoryview]] = {file: [text.encode()] for file, text in generated.items()}
    files |= {file: blobs.pieces() for file, blobs in data.items()}
    for source in sorted(path for pattern in patterns for path in runtime.glob(pattern)):
        files[source.relative_to(runtime).as_posix()] = [source.read_bytes()]
    for file, pieces in files.items():
        with replacing(folder / file) as output:
            output.writelines(pieces)
    return [folder / file for file in files]


def _preamble(name: str) -> str:
    return f"""{MARK}
#include "{name}.h"
#include "pumice_tables.h"

#if PUMICE_TABLES_VERSION != {TABLES_VERSION}
#error "This file and the runtime come from different versions of Pumice. Build every pipeline with one."
#endif

"""


def _require_replaceable(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(MARK))
    except OSError:
        return
    if start and start != MARK.encode():
        raise ArgumentError(f"{path} exists, and Pumice didn't write it. Move it, or choose another folder or name.")
