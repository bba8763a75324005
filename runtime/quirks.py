"""Driver workarounds. Each is on by default for the drivers that need it, and PUMICE_QUIRKS=a,b forces any on."""

from __future__ import annotations

import os
from dataclasses import dataclass

from .errors import DeviceError


@dataclass(frozen=True)
class Quirk:
    effect: str
    vendors: tuple[int, ...] = ()  # VkPhysicalDeviceProperties.vendorID
    drivers: tuple[int, ...] = ()  # VkDriverId
    affects_compiler: bool = False  # if so, it appears in Target.quirks


QUIRKS = {
    "serial_prepack": Quirk("Constants are uploaded one at a time, with a wait after each", vendors=(0x1010,)),
    "short_loops": Quirk("The driver stops a kernel's loops after 65,535 iterations", affects_compiler=True),
    "staged_transfers": Quirk("Data moves through staging buffers even where the host could map device memory"),
}


def active_quirks(vendor_id: int, driver_id: int) -> frozenset[str]:
    forced = {name.strip() for name in os.environ.get("PUMICE_QUIRKS", "").split(",")} - {""}
    if unknown := sorted(forced - QUIRKS.keys()):
        raise DeviceError(f"PUMICE_QUIRKS names {', '.join(unknown)}. The quirks are {', '.join(QUIRKS)}.")
    needed = {name for name, quirk in QUIRKS.items() if vendor_id in quirk.vendors or driver_id in quirk.drivers}
    return frozenset(forced | needed)
