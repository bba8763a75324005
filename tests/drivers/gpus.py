"""The GPUs whose compilers can run here, and how to start Python on each.

Mesa's drivers reach hardware through the kernel. A "drm-shim" is a preloaded library that answers in the kernel's place
as some GPU would. The whole driver then works, including its compiler, but nothing that is submitted executes.
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pumice
from pumice.runtime import driver

from . import mesa


@dataclass(frozen=True)
class Gpu:
    description: str
    driver: str  # This names the driver's manifest.
    shim: str
    settings: dict[str, str]  # These environment variables tell the shim which GPU to imitate.
    named_target: str | None = None
    architecture: str = "amd64"  # Debian builds some drivers only for arm64, so those run under emulation.

    @property
    def is_emulated(self):
        return self.architecture == "arm64"


def _amd(description, chip, named_target=None):
    return Gpu(description, "radeon", "amdgpu", {"AMDGPU_GPU_ID": chip}, named_target)


def _intel(description, platform, named_target):
    return Gpu(description, "intel", "intel", {"INTEL_STUB_GPU_PLATFORM": platform}, named_target)


def _adreno(number, named_target=None):
    return Gpu(f"Adreno {number}", "freedreno", "freedreno", {"FD_GPU_ID": str(number)}, named_target)


# Mesa hides the drivers that haven't passed Vulkan's conformance tests, unless it is asked for them in these words.
_MALI = {"PAN_GPU_ID": "a867", "PAN_I_WANT_A_BROKEN_VULKAN_DRIVER": "1"}
_POWERVR = {"PVR_I_WANT_A_BROKEN_VULKAN_DRIVER": "1"}

GPUS = {
    "polaris10": _amd("AMD GCN 4", "polaris10", "amd-gcn"),
    "renoir": _amd("AMD GCN 5, integrated", "renoir"),
    "navi21": _amd("AMD RDNA2", "navi21", "amd-rdna2"),
    "navi31": _amd("AMD RDNA3", "navi31", "amd-rdna3"),
    "gfx1201": _amd("AMD RDNA4", "gfx1201", "amd-rdna4"),
    "tgl": _intel("Intel Iris Xe", "tgl", "intel-xe-lp"),
    "dg2": _intel("Intel Arc A770", "dg2", "intel-arc"),
    "lnl": _intel("Intel Lunar Lake", "lnl", "intel-lunar-lake"),
    "a630": _adreno(630),
    "a740": _adreno(740, "adreno-740"),
    "m1": Gpu("Apple M1", "asahi", "asahi", {}, "apple-m1"),
    "g610": Gpu("Mali-G610", "panfrost", "panfrost", _MALI, "mali-g610", "arm64"),
    "pvr": Gpu("PowerVR BXS-4-64", "powervr_mesa", "powervr", _POWERVR, "powervr", "arm64"),
}


def python_on(gpu, scratch):
    """Returns the command that starts Python with only this GPU's driver, and the environment to give it.

    `scratch` is an empty folder that lasts as long as the process.
    """
    root = mesa.install(gpu.architecture)
    libraries = mesa.library_folder(root, gpu.architecture)
    shim = libraries / f"lib{gpu.shim}_noop_drm_shim.so"
    environment = {name: value for name, value in os.environ.items() if name != "PUMICE_DEVICE"} | gpu.settings
    environment |= {
        "VK_DRIVER_FILES": str(root / f"usr/share/vulkan/icd.d/{gpu.driver}_icd.json"),
        "VK_LOADER_LAYERS_DISABLE": "~implicit~",
        # With both caches off, a kernel really is compiled.
        "MESA_SHADER_CACHE_DISABLE": "true",
        "PUMICE_CACHE_DIR": os.devnull,
    }
    if not gpu.is_emulated:
        # These drivers need a newer C library than the system may have, so they bring their own dynamic linker.
        linker = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, "--preload", shim]
        return [*linker, "--argv0", sys.executable, sys.executable, "-P"], environment
    _link_pumice(Path(scratch))
    environment |= {
        "PYTHONHOME": str(root / "usr"),
        "PYTHONPATH": os.pathsep.join([str(scratch), str(root / "site-packages")]),
        "XDG_DATA_HOME": str(scratch),  # This hides `pumice driver install`'s libraries, which are for the host.
        "PATH": os.pathsep.join([str(driver.location() / "bin"), os.environ["PATH"]]),  # The host's spirv-val will do.
        "VK_ADD_LAYER_PATH": str(root / "usr/share/vulkan/explicit_layer.d"),
    }
    emulator = [root / "host/usr/bin/qemu-aarch64", "-cpu", "cortex-a72", "-L", root]
    emulator += ["-E", f"LD_LIBRARY_PATH={libraries}", "-E", f"LD_PRELOAD={shim}"]
    return [*emulator, root / f"usr/bin/python{mesa.PYTHON_VERSION}", "-P"], environment


def _link_pumice(folder):
    """Lays the source out as an installed package, since another interpreter doesn't see the editable install."""
    package, compiler = folder / "pumice", Path(pumice.__file__).parent
    package.mkdir()
    for path in [*compiler.iterdir(), compiler.parent / "runtime"]:
        (package / path.name).symlink_to(path)
