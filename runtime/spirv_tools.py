"""spirv-val and spirv-dis, run on modules in memory. It needs no Vulkan."""

from __future__ import annotations

import os
import subprocess

from .driver import find_tool, tools_advice
from .errors import FormatError, UnsupportedError


def validation_enabled() -> bool:
    """Whether PUMICE_VALIDATE asks for the validation layers and spirv-val."""
    return os.environ.get("PUMICE_VALIDATE", "") not in ("", "0")


def validate(spirv: bytes, vulkan_version: tuple[int, int] = (1, 1)) -> None:
    """Raises FormatError, with the validator's findings, unless the module is valid in that version of Vulkan."""
    _run("spirv-val", spirv, "--target-env", "vulkan{}.{}".format(*vulkan_version))


def disassemble(spirv: bytes) -> str:
    return _run("spirv-dis", spirv, "--no-color")


def _run(name: str, spirv: bytes, *options: str) -> str:
    tool = find_tool(name)
    if tool is None:
        raise UnsupportedError(f"{name} was not found. {tools_advice()}")
    result = subprocess.run([tool, *options, "-"], input=spirv, capture_output=True, check=False)
    if result.returncode:
        findings = (result.stderr + result.stdout).decode(errors="replace").strip()
        raise FormatError(f"{name} rejects the module: {findings}")
    return result.stdout.decode(errors="replace")
