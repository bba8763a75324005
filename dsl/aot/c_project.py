"""Writing a pipeline or a module, and the C runtime, into a folder that any C compiler can build."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import pumice.runtime
from pumice.runtime.errors import ArgumentError, FormatError, UnsupportedError
from pumice.runtime.files import replacing
from pumice.runtime.format.examples import Example, checked_example
from pumice.runtime.format.pmx.structure import check_variants
from pumice.runtime.format.program import ModuleProgram, Program, distinct_constants

from .c_blobs import Blobs
from .c_interface import definitions, header
from .c_runner import runner
from .c_tables import TABLES_VERSION, is_uniform, tables
from .c_text import MARK, prefix
from .variants import entries_by_variant

# Compilers are slow on long arrays.
MAX_EMBEDDED_BYTES = 256 << 10


def runtime_directory() -> Path:
    """The installed folder of the C runtime's sources and pumice.cmake."""
    return Path(pumice.runtime.__file__).parent / "c"


def write_c(
    program: Program | ModuleProgram,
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
    if not isinstance(program, Program | ModuleProgram):
        raise ArgumentError(f"write_c takes a Program or a ModuleProgram, not {program!r:.60}. Make one with pu.build.")
    variants = entries_by_variant(program)
    try:
        check_variants(variants, isinstance(program, ModuleProgram))
    except FormatError as problem:
        raise UnsupportedError(f"'{program.name}' can't be written as C, because {problem}.") from None
    name = prefix(program.name if name is None else name)
    if embed_weights is None:
        constants = distinct_constants(entry for entries in variants for entry in entries)
        initial = [state.init for state in program.states if not is_uniform(state)]
        embed_weights = sum(each.nbytes for each in (*constants, *initial)) <= MAX_EMBEDDED_BYTES
    weights_file = None if embed_weights else f"{name}.weights"
    checked = [checked_example(variants[0], example) for example in examples]
    folder, runtime = Path(directory), runtime_directory()
    sources = [f"{name}.h", f"{name}.c", *([f"verify/{name}_verify.c"] if checked else [])]
    for file in sources:
        _require_replaceable(folder / file)

    data: list[str] = []
    # The data files take their places only once nothing is left that could be refused.
    with ExitStack() as pending:

        def data_file(file: str) -> BinaryIO:
            data.append(file)
            return pending.enter_context(replacing(folder / file))

        described = tables(program, name, weights_file, data_file(weights_file) if weights_file else io.BytesIO())
        texts = [header(program, name, weights_file), _preamble(name) + described + definitions(program, name)]
        if checked:
            texts.append(runner(variants[0], name, checked, Blobs(data_file(f"{name}.examples"))))
    patterns = ["pumice*", "verify/pumice*"] if checked else ["pumice*"]
    copied = {path.relative_to(runtime).as_posix(): path for each in patterns for path in sorted(runtime.glob(each))}
    contents = {file: text.encode() for file, text in zip(sources, texts)}
    for file, content in (contents | {file: path.read_bytes() for file, path in copied.items()}).items():
        with replacing(folder / file) as output:
            output.write(content)
    return [folder / file for file in (*sources, *data, *copied)]


def _preamble(name: str) -> str:
    return f"""{MARK}
#include "{name}.h"
#include "pumice_tables.h"

#if PUMICE_MODULE_TABLES_VERSION != {TABLES_VERSION}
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
