"""Generates pumice_device_tables.h, so that the C runtime knows the same features, quirks and budgets as Python.

The header is kept in the repository beside the other C sources. `make api` rewrites it, and a test checks it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from pumice.runtime.execution import budget
from pumice.runtime.quirks import QUIRKS, TRAITS
from pumice.runtime.target import FEATURES
from pumice.runtime.vulkan.features import (
    EXTENSIONS,
    FLOAT_CONTROLS,
    NEVER,
    OPTIONAL_FLAGS,
    REQUIRED_FLAGS,
    TIED_WIDTHS,
)

from .c_project import runtime_directory
from .c_text import braces, string


def header_path() -> Path:
    return runtime_directory() / "pumice_device_tables.h"


def header_text() -> str:
    extensions = [
        [
            string(each.name),
            _version(each.usable_since),
            _version(each.core_since),
            each.feature_type,
            each.is_only_queried,
        ]
        for each in EXTENSIONS
    ]
    patterns = [
        [_bits("QUIRK", [name]), hex(each.vendor_id), each.driver_id, hex(each.fixed_in), _bits("TRAIT", [each.trait])]
        for name, quirk in QUIRKS.items()
        for each in quirk.drivers
    ]
    controls = [
        [_bits("FEATURE", [name]), f"offsetof(VkPhysicalDeviceFloatControlsProperties, {field})"]
        for name, field in FLOAT_CONTROLS.items()
    ]
    tied = [_bits("FEATURE", [f"round_even{bits}" for bits in TIED_WIDTHS[key]]) for key in sorted(TIED_WIDTHS)]
    sections = [
        _enum(f"{_bits('FEATURE', [name])} = 1 << {i}" for i, name in enumerate(FEATURES)),
        _enum(f"{_bits('QUIRK', [name])} = 1 << {i}" for i, name in enumerate(QUIRKS)),
        _enum(f"{_bits('TRAIT', [name])} = 1 << {i}" for i, name in enumerate(TRAITS)),
        _enum(f"PUMICE_EXTENSION_{each.name.removeprefix('VK_').upper()}" for each in EXTENSIONS),
        _rows("FEATURE_NAMES", map(string, FEATURES)),
        _rows("EXTENSION_ROWS", map(braces, extensions)),
        _rows("FLAG_ROWS", _flags()),
        _rows("FLOAT_CONTROL_ROWS", map(braces, controls)),
        _rows("TIED_ROUNDING_ROWS", tied),
        _rows("QUIRK_ROWS", (braces([string(name), _bits("FEATURE", quirk.hides)]) for name, quirk in QUIRKS.items())),
        _rows("DRIVER_PATTERN_ROWS", map(braces, patterns)),
        "".join(f"#define PUMICE_{name} {value}\n" for name, value in _budget_constants().items()),
    ]
    return (
        "/* Generated from the Python runtime's tables by dsl/aot/c_device_tables.py. Edits will be lost. */\n"
        "#ifndef PUMICE_DEVICE_TABLES_H\n#define PUMICE_DEVICE_TABLES_H\n/* clang-format off */\n\n"
        + "\n".join(sections)
        + "\n/* clang-format on */\n#endif\n"
    )


def _budget_constants() -> dict[str, float]:
    return {
        "MAX_DISPATCHES": budget.MAX_DISPATCHES,
        "INVOCATIONS_PER_WORK": budget.INVOCATIONS_PER_WORK,
        "MAX_INVOCATIONS_PER_UNIT": budget.MAX_INVOCATIONS_PER_UNIT,
        "FIRST_INVOCATIONS": budget.FIRST_INVOCATIONS,
        "MIN_INVOCATIONS": budget.MIN_INVOCATIONS,
        "TARGET_SECONDS": budget.TARGET_SECONDS,
        "MAX_GROWTH": budget.MAX_GROWTH,
        "MAX_MEASUREMENTS": budget.MAX_MEASUREMENTS,
    }


def _flags() -> Iterator[str]:
    """Yields a row for each Vulkan feature: who needs it, whether it is always wanted, and where it is found."""
    for flag in dict.fromkeys([*(flag for flags in REQUIRED_FLAGS.values() for flag in flags), *OPTIONAL_FLAGS]):
        extension = next((each for each in EXTENSIONS if flag in each.flags), None)
        if extension is None:
            place = f"BASIC({flag})"
        elif extension.core_since == NEVER:
            place = f"EXTENDED({extension.feature_type}, {extension.flags.index(flag)}) /* {flag} */"
        else:
            place = (
                f"PROMOTED({extension.feature_type}, {extension.flags.index(flag)}, {extension.core_since[1]}, {flag})"
            )
        users = [name for name, flags in REQUIRED_FLAGS.items() if flag in flags]
        yield braces([_bits("FEATURE", users), flag in OPTIONAL_FLAGS, place])


def _version(version: tuple[int, int]) -> str:
    return "UINT32_MAX" if version == NEVER else "VK_API_VERSION_{}_{}".format(*version)


def _bits(kind: str, names: Iterable[str]) -> str:
    return " | ".join(f"PUMICE_{kind}_{name.upper()}" for name in names if name) or "0"


def _enum(members: Iterable[str]) -> str:
    return "enum {\n    " + ",\n    ".join(members) + "\n};\n"


def _rows(name: str, rows: Iterable[str]) -> str:
    return f"#define PUMICE_{name} \\\n    " + ", \\\n    ".join(rows) + "\n"


if __name__ == "__main__":
    header_path().write_text(header_text())
