"""The files that a build reads, as a Makefile rule from which CMake, Make or Ninja can tell when to build again."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pumice.toolkit import replacing

_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev")


class Dependencies:
    """Notes every file that Python opens for reading, from now until `write`."""

    def __init__(self) -> None:
        self._opened: set[str] = set()
        self._is_watching = True
        sys.addaudithook(self._note)

    def _note(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and self._is_watching:
            path, _, flags = details
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                self._opened.add(os.path.abspath(os.fsdecode(path)))

    def write(self, depfile: Path, targets: Iterable[Path], source: Path, outputs: Iterable[Path]) -> None:
        """The `source` is always listed, since a library may have read it without Python's help."""
        self._is_watching = False  # Python can't remove an audit hook.
        # A module that was compiled before is imported without opening its source.
        modules = {vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")}
        paths = {Path(os.path.abspath(file)) for file in self._opened | modules if isinstance(file, str)}
        paths -= {Path(os.path.abspath(output)) for output in outputs}  # They were read to see who wrote them.
        inputs = "".join(f" \\\n  {_escaped(path)}" for path in sorted(filter(_is_input, {*paths, source.absolute()})))
        with replacing(depfile) as file:
            file.write(os.fsencode(f"{' '.join(map(_escaped, targets))}:{inputs}\n"))


def _is_input(path: Path) -> bool:
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
    is_system = any(map(path.is_relative_to, _SYSTEM_FOLDERS))
    return path.is_file() and not (is_standard or is_system or "__pycache__" in path.parts)


def _escaped(path: Path) -> str:
    return re.sub(r"([ #])", r"\\\1", path.absolute().as_posix()).replace("$", "$$")
