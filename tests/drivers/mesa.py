"""Unpacks Mesa's drivers from Debian's packages into a folder. It needs no root, and leaves the system's apt alone."""

import functools
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock
from pumice.runtime import driver

RELEASE, PYTHON_VERSION = "trixie", "3.13"
_BACKPORTS = f"{RELEASE}-backports"  # The release's own Mesa lacks some of the GPUs.
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_DRIVERS = ("mesa-vulkan-drivers", "mesa-drm-shim")
_PACKAGES = {
    "amd64": (*_DRIVERS, "libdrm-dev"),
    "arm64": (*_DRIVERS, "vulkan-validationlayers", f"python{PYTHON_VERSION}"),
}
# These are what Pumice's runtime imports.
_WHEELS = ("numpy", "ml_dtypes", "vulkan", "safetensors", "platformdirs", "lazy-loader")
_STAMP = "mesa-version.txt"


def library_folder(root, architecture):
    return root / "usr/lib" / {"amd64": "x86_64-linux-gnu", "arm64": "aarch64-linux-gnu"}[architecture]


def version(architecture):
    return (install(architecture) / _STAMP).read_text()


@functools.cache
def install(architecture):
    """Returns the root of a file system with the drivers for this architecture. It is fetched only the first time."""
    root = driver.location().with_name("mesa") / f"{RELEASE}-{architecture}"
    root.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root.with_suffix(".lock")):
        if not (root / _STAMP).exists():
            print(f"Fetching Mesa's drivers for {architecture} into {root}", file=sys.stderr)
            shutil.rmtree(root, ignore_errors=True)  # An interrupted attempt may have left files.
            with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
                (root / _STAMP).write_text(_fetch(architecture, root, Path(scratch)))
    return root


def _fetch(architecture, root, scratch):
    """Fills `root`, and returns Mesa's version."""
    apt = PrivateApt(architecture, scratch / "apt")
    packages = apt.download_with_dependencies(*_PACKAGES[architecture])
    for package in packages:
        _run("dpkg-deb", "--extract", package, root)
    (root / "lib").symlink_to("usr/lib")
    if architecture == "amd64":
        _build_intel_shim(apt.download_source("mesa"), root, scratch)
    else:
        emulator = PrivateApt("amd64", scratch / "host").download("qemu-user")  # It is linked statically.
        _run("dpkg-deb", "--extract", emulator, root / "host")
        _install_arm_wheels(root / "site-packages")
    (drivers,) = (package for package in packages if package.name.startswith(f"{_DRIVERS[0]}_"))
    return _run("dpkg-deb", "--field", drivers, "Version").strip()


class PrivateApt:
    """An apt with its own sources and lists, which believes that nothing is installed."""

    def __init__(self, architecture, folder):
        self._folder, mirror = folder, _mirror()
        for name in ("lists/partial", "archives/partial", "empty"):
            (folder / name).mkdir(parents=True)
        sources = [("deb", RELEASE), ("deb", _BACKPORTS), ("deb-src", _BACKPORTS)]
        lines = [f"{kind} [signed-by={_KEYRING}] {mirror} {suite} main\n" for kind, suite in sources]
        (folder / "sources.list").write_text("".join(lines))
        (folder / "status").touch()
        self._options = {
            "Dir::Etc::SourceList": folder / "sources.list",
            "Dir::Etc::SourceParts": folder / "empty",
            "Dir::State::Lists": folder / "lists",
            "Dir::State::status": folder / "status",
            "Dir::Cache": folder,
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Install-Recommends": "false",
            "APT::Sandbox::User": "root",  # Otherwise root downloads as another user, who can't write here.
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
            "Debug::NoLocking": "true",
        }
        self._get("update", "--error-on=any")

    def download_with_dependencies(self, *names):
        self._get("install", "--yes", "--download-only", "--target-release", _BACKPORTS, *names)
        return sorted(self._folder.glob("archives/*.deb"))

    def download(self, name):
        self._get("download", name)
        return next(self._folder.glob(f"{name}_*.deb"))

    def download_source(self, name):
        self._get("source", "--download-only", "--tar-only", name)
        return next(self._folder.glob(f"{name}_*.orig.tar.xz"))

    def _get(self, *arguments):
        options = [f"--option={name}={value}" for name, value in self._options.items()]
        _run("apt-get", "-qq", *options, *arguments, cwd=self._folder)


def _mirror():
    """Returns the address from which this system gets Debian's packages."""
    if platform.machine() != "x86_64" or not shutil.which("apt-get") or not _KEYRING.exists():
        raise SystemExit(f"Mesa's drivers are fetched on x86-64 with apt-get and {_KEYRING}, as on Debian.")
    if chosen := os.environ.get("DEBIAN_MIRROR"):
        return chosen
    system = platform.freedesktop_os_release()
    listed = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)")
    for release, address in map(str.split, listed.splitlines()):
        if system["ID"] == "debian" and release in (system.get("VERSION_CODENAME"), "stable"):
            return address
    raise SystemExit("This system's apt has no source for Debian. Set DEBIAN_MIRROR to the address of a mirror.")


def _install_arm_wheels(folder):
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in _WHEELS]
    platforms = ["--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64"]
    options = [f"--target={folder}", "--only-binary=:all:", f"--python-version={PYTHON_VERSION}", "--no-compile"]
    _run(sys.executable, "-m", "pip", "install", *options, *platforms, *pins)


_SHIM_SOURCES = """
    intel/tools/intel_noop_drm_shim.c intel/dev/intel_device_info.c intel/dev/i915/intel_device_info.c
    drm-shim/device.c drm-shim/drm_shim.c c11/impl/threads_posix.c util/anon_file.c util/futex.c util/hash_table.c
    util/log.c util/os_file.c util/os_misc.c util/ralloc.c util/set.c util/simple_mtx.c util/u_call_once.c
    util/u_debug.c util/u_process.c util/vma.c
"""
# Mesa's own build system would find these by probing a Linux system.
_SHIM_MACROS = """
    _GNU_SOURCE NDEBUG BLAKE3_NO_SSE2 MAJOR_IN_SYSMACROS USE_GCC_ATOMIC_BUILTINS HAVE___BUILTIN_FFS HAVE___BUILTIN_FFSLL
    HAVE_ENDIAN_H HAVE_FUNC_ATTRIBUTE_VISIBILITY HAVE_LIBDRM HAVE_LINUX_FUTEX_H HAVE_MEMFD_CREATE HAVE_PTHREAD
    HAVE_PROGRAM_INVOCATION_NAME HAVE_SECURE_GETENV HAVE_STRUCT_TIMESPEC HAVE_SYSCONF
"""


def _build_intel_shim(archive, root, scratch):
    """Debian packages a shim for every GPU here but Intel's, so that one is compiled from Mesa's source."""
    folders = ["include", *(f"src/{name}" for name in ("c11", "compiler", "drm-shim", "intel", "util"))]
    patterns = [f"*/{folder}" for folder in folders]
    _run(
        "tar",
        "-xf",
        archive,
        "--strip-components=1",
        "--wildcards",
        "--no-wildcards-match-slash",
        *patterns,
        cwd=scratch,
    )
    source, devices = scratch / "src", scratch / "src/intel/dev"
    _run(sys.executable, "gen_wa_helpers.py", "mesa_defs.json", "intel_wa.h", "intel_wa.c", cwd=devices)
    _run(sys.executable, "intel_device_info_gen_h.py", "intel_device_info_gen.h", cwd=devices)
    # The shim can also read a GPU's description from JSON. That is never asked for, and would need more of Mesa.
    (source / "no_json.c").write_text("_Bool intel_device_info_from_json(const char *path, void *info) { return 0; }")
    libraries, headers = library_folder(root, "amd64"), root / "usr/include"
    _run(
        *("cc", "-w", "-shared", "-fPIC", "-fvisibility=hidden"),
        # Dropping the functions that the shim never calls also drops their references to the rest of Mesa.
        *("-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"),
        *(f"-D{macro}" for macro in _SHIM_MACROS.split()),
        *(f"-I{folder}" for folder in ("../include", ".", "intel", "intel/dev", "util", headers / "libdrm")),
        f"-idirafter{headers}",
        *_SHIM_SOURCES.split(),
        *("intel/dev/intel_wa.c", "no_json.c", libraries / "libdrm.so.2", "-ldl", "-lpthread"),
        f"-o{libraries}/libintel_noop_drm_shim.so",
        cwd=source,
    )


def _run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"Setting up Mesa failed at: {' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout
