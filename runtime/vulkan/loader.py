"""Finding the Vulkan loader, which is the shared library through which every driver is reached."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

from .. import driver
from ..errors import DeviceError

Library = TypeVar("Library")

# macOS searches neither Homebrew's folders nor MacPorts' by itself.
_MACOS_FOLDERS = ("", "/opt/homebrew/lib/", "/usr/local/lib/", "/opt/local/lib/")


def usual_paths(system: str) -> list[str]:
    """Where a system keeps its loader, in the order in which to try. The C runtime tries the same."""
    match system:
        case "win32":
            return ["vulkan-1.dll"]
        case "android":
            return ["libvulkan.so"]
        case "darwin":
            sdk = os.environ.get("VULKAN_SDK")
            folders = (f"{sdk}/lib/", *_MACOS_FOLDERS) if sdk else _MACOS_FOLDERS
            # MoltenVK is a driver, but it can stand in for the loader.
            return [folder + name for name in ("libvulkan.1.dylib", "libMoltenVK.dylib") for folder in folders]
        case _:
            return ["libvulkan.so.1", "libvulkan.so"]


def open_loader(open_library: Callable[[str], Library]) -> Library:
    """Opens the one that PUMICE_VULKAN_LOADER names, or else that of `pumice driver install`, or else the system's."""
    installed, chosen = driver.expose(), os.environ.get("PUMICE_VULKAN_LOADER")
    if chosen:
        try:
            return open_library(chosen)
        except OSError as error:
            raise DeviceError(
                f"The Vulkan loader could not be opened: {error}. Set PUMICE_VULKAN_LOADER to its path, or unset that."
            ) from error
    usual, failures = usual_paths(driver.system()), []
    for path in [str(installed), *usual] if installed else usual:
        try:
            return open_library(path)
        except OSError as error:
            failures.append(f"\n  {error}")
    raise DeviceError(
        f"No Vulkan loader could be opened. {driver.driver_advice()} "
        f"If the loader is in an unusual place, set PUMICE_VULKAN_LOADER to its path.{''.join(failures)}"
    )
