"""Driver workarounds. Each is on by default for the drivers that need it, and PUMICE_QUIRKS=a,b forces any on."""

from __future__ import annotations

import os
from dataclasses import dataclass

from .errors import DeviceError


@dataclass(frozen=True)
class Quirk:
    effect: str
    vendor_id: int | None = None  # whose drivers need it
    fixed_in: int | None = None  # the first driverVersion that doesn't
    affects_compiler: bool = False  # if so, it appears in Target.quirks


IMAGINATION, LAVAPIPE = 0x1010, 0x10005

QUIRKS = {
    "serial_prepack": Quirk("Constants are uploaded one at a time, with a wait after each", IMAGINATION),
    # Mesa 22.3 has the fault and 26.1 doesn't. The versions between are assumed to.
    "short_loops": Quirk(
        "The driver ends a kernel's loops after 65,535 turns in all",
        LAVAPIPE,
        26 << 22 | 1 << 12,
        affects_compiler=True,
    ),
    "hidden_fragments": Quirk("Matrix fragments reach registers only through shared memory", affects_compiler=True),
    "staged_transfers": Quirk("Data moves through staging buffers even where the host could map device memory"),
}


def active_quirks(vendor_id: int, driver_version: int) -> frozenset[str]:
    forced = {name.strip() for name in os.environ.get("PUMICE_QUIRKS", "").split(",")} - {""}
    if unknown := sorted(forced - QUIRKS.keys()):
        raise DeviceError(f"PUMICE_QUIRKS names {', '.join(unknown)}. The quirks are {', '.join(QUIRKS)}.")
    needed = {
        name
        for name, quirk in QUIRKS.items()
        if quirk.vendor_id == vendor_id and (quirk.fixed_in is None or driver_version < quirk.fixed_in)
    }
    return frozenset(forced | needed)
