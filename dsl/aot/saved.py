"""What can be done with a Program alone, without the pipeline that it was built from."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from pumice.runtime.execution.bundle import verify
from pumice.runtime.execution.profile import Profile
from pumice.runtime.files import replacing
from pumice.runtime.format.examples import Example
from pumice.runtime.format.program import ModuleProgram, Program, read
from pumice.runtime.spirv_tools import disassemble

from .c_text import prefix, word
from .variants import entries_by_variant

if TYPE_CHECKING:
    from ..report.explanation import Explanation

__all__ = ["Example", "explain", "file_stem", "read", "verify", "write_kernels"]


def file_stem(program: Program | ModuleProgram) -> str:
    """The program's name as its files and C functions spell it, in ASCII letters, digits and underscores."""
    return prefix(program.name)


def write_kernels(
    program: Program | ModuleProgram, directory: str | os.PathLike[str], *, as_text: bool = False
) -> list[Path]:
    """Writes each kernel to STEM.NUMBER.KERNEL.spv, or its disassembly to a .spvasm file, and returns the paths."""
    files = {}
    variants = entries_by_variant(program)
    for number, kernel in enumerate(kernel for entries in variants for entry in entries for kernel in entry.kernels):
        name = f"{file_stem(program)}.{number}.{word(kernel.name) or 'kernel'}.{'spvasm' if as_text else 'spv'}"
        files[Path(directory, name)] = disassemble(kernel.spirv).encode() if as_text else kernel.spirv
    for path, data in files.items():
        with replacing(path) as file:
            file.write(data)
    return list(files)


def explain(program: Program, profile: Profile | None = None) -> Explanation:
    """Reports a Program's kernels and memory, and the times in `profile`. A Program has no stages or loops to show."""
    # These import the compiler, which verifying a bundle should not wait for.
    from ..report.explanation import Explanation
    from ..report.facts import Facts

    return Explanation(Facts(program, profile=profile))
