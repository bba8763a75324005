"""A software Vulkan driver and the SPIR-V tools, installed for one user on a machine that lacks them."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from .errors import DeviceError

PACKAGES = (
    "mesa-lavapipe>=26",
    "libvulkan-loader",
    "libvulkan-headers",
    "spirv-tools",
    # Later builds need GCC 14's libstdc++, and by the time we load them NumPy has loaded the system's.
    "vulkan-validation-layers==1.4.313",
)
_DRIVER_ADVICE = {
    "linux": "Install your GPU's Vulkan driver. Without a GPU, `pumice driver install` fetches a software driver.",
    "win32": "Install the latest driver from your GPU's maker, which includes Vulkan.",
    "darwin": "Install MoltenVK and the loader, with `brew install molten-vk vulkan-loader` or from the Vulkan SDK.",
    "android": "On Android, Vulkan comes with the system, and the device must support Vulkan 1.1.",
}
_STAMP = "installed.txt"
_DRIVERS = Path("etc", "vulkan", "icd.d")


def system() -> str:
    """Returns sys.platform, but "android" on Android, which Python called "linux" before 3.13."""
    return "android" if hasattr(sys, "getandroidapilevel") else sys.platform


def driver_advice() -> str:
    """Says how to get a Vulkan driver on this system."""
    return _DRIVER_ADVICE.get(system(), "Install your GPU's Vulkan driver and the Vulkan loader.")


def tools_advice() -> str:
    """Says how to get the validation layers and the SPIR-V tools on this system."""
    if system() == "linux":
        return "`pumice driver install` fetches the validation layers and the SPIR-V tools."
    return "The Vulkan SDK from vulkan.lunarg.com has the validation layers and the SPIR-V tools."


def location() -> Path:
    """The folder that `install` fills. It is user data, not a cache: PUMICE_CACHE_DIR doesn't move it."""
    import platformdirs

    return platformdirs.user_data_path("pumice", appauthor=False) / "driver"


def installed() -> Path | None:
    """The folder of a finished installation, if there is one. It holds bin/, include/, lib/ and share/."""
    prefix = location()
    return prefix if (prefix / _STAMP).is_file() else None


def install(*, progress: bool = False) -> Path:
    """Installs lavapipe, the loader, the headers, spirv-tools and the validation layers, unless they are there."""
    if system() != "linux":
        raise DeviceError(f"The software driver is only packaged for Linux. {driver_advice()}")
    import filelock

    prefix, wanted = location(), "\n".join(PACKAGES)
    stamp = prefix / _STAMP
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(prefix.with_suffix(".lock")):
            if not stamp.is_file() or stamp.read_text() != wanted:
                shutil.rmtree(prefix, ignore_errors=True)  # An interrupted attempt may have left files.
                _fetch(prefix, progress)
                stamp.write_text(wanted)
            _register_driver(prefix)
    except Exception as error:  # The errors of rattler share no base class.
        raise DeviceError(
            f"Could not install the software driver in {prefix}: {error}\n"
            "Check the network connection and that the folder is writable (XDG_DATA_HOME moves it), then try again."
        ) from error
    return prefix


def _register_driver(prefix: Path) -> None:
    """Links the driver into etc/, where the installed loader looks. That is how C programs find it."""
    link = prefix / _DRIVERS
    if not os.path.lexists(link):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(Path("..", "..", "share", "vulkan", "icd.d"))


def _fetch(prefix: Path, progress: bool) -> None:
    import asyncio
    import tempfile

    import rattler

    async def solve_and_link(downloads: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"],
            PACKAGES,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=progress)

    with tempfile.TemporaryDirectory(dir=prefix.parent) as downloads:
        asyncio.run(solve_and_link(Path(downloads)))


def find_tool(name: str) -> Path | None:
    """Finds a program such as spirv-val. The installed copy is preferred, because the system's may be too old."""
    prefix = installed()
    found = (prefix and shutil.which(name, path=prefix / "bin")) or shutil.which(name)
    return Path(found) if found else None


def expose() -> Path | None:
    """Lets any Vulkan loader in this process find the installation. Returns the installation's own loader, if any."""
    prefix = installed()
    if prefix is None:
        return None
    # Under the name that the installed loader also searches, so that the driver is listed once.
    extend_search_path("VK_ADD_DRIVER_FILES", prefix / _DRIVERS)
    extend_search_path("VK_ADD_LAYER_PATH", prefix / "share" / "vulkan" / "explicit_layer.d")
    return prefix / "lib" / "libvulkan.so.1"


def expose_validation_layer() -> None:
    """Loads the installed layer, whose manifest names it without a folder."""
    prefix = installed()
    if prefix is not None:
        import ctypes

        try:
            ctypes.CDLL(str(prefix / "lib" / "libVkLayer_khronos_validation.so"))
        except OSError as error:
            raise DeviceError(
                f"The validation layer can't be loaded: {error}. Set LD_PRELOAD={prefix}/lib/libstdc++.so.6, "
                "or run without it with PUMICE_VALIDATE=0."
            ) from error


def extend_search_path(variable: str, path: Path) -> None:
    """Adds a path at the front, because a driver that loads after an older one would get the older one's libraries."""
    entries = [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry]
    if str(path) not in entries:
        os.environ[variable] = os.pathsep.join([str(path), *entries])
