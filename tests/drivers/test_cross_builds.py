"""The C runtime on other systems: compiled and linked for Windows, and run on lavapipe for Arm under QEMU."""

import re

import pumice as pu
from aot.support import STRICT, VERSION_1, run, vulkan_include
from drivers import mesa


def build_runner(compiler, folder, *options):
    """Builds the program that replays the frozen bundle, with its weights in a file."""
    program, examples = pu.aot.read(VERSION_1)
    sources = [p for p in pu.aot.write_c(program, folder, examples=examples, embed_weights=False) if p.suffix == ".c"]
    for headers in ("vulkan", "vk_video"):  # Their own folder may hold headers of this machine's C library too.
        (folder / headers).symlink_to(vulkan_include() / headers)
    run(compiler, "-std=c99", *STRICT, "-isystem", folder, *sources, *options, "-o", folder / "verify.exe")
    return folder / "verify.exe"


def test_windows_gets_every_path_as_utf16(tmp_path):
    runner = build_runner("x86_64-w64-mingw32-gcc", tmp_path)
    imported = set(re.findall(r"\w+", run("x86_64-w64-mingw32-objdump", "-p", runner).stdout))
    assert imported >= {"_wfopen", "_wmkdir", "_wremove", "_wgetenv", "MoveFileExW", "LoadLibraryW"}
    assert not imported & {"fopen", "_open", "_mkdir", "remove", "rename", "MoveFileExA", "LoadLibraryA"}


def test_a_bundle_verifies_on_arm(tmp_path):
    runner, root = build_runner("aarch64-linux-gnu-gcc", tmp_path, "-ldl"), mesa.install("arm64")
    libraries = mesa.library_folder(root, "arm64")
    done = run(
        *(root / "host/usr/bin/qemu-aarch64", "-cpu", "cortex-a72", "-L", root, "-E", f"LD_LIBRARY_PATH={libraries}"),
        *(runner, tmp_path),
        PUMICE_VULKAN_LOADER=str(libraries / "libvulkan.so.1"),
        PUMICE_DEVICE="lavapipe",
        VK_DRIVER_FILES=str(root / "usr/share/vulkan/icd.d/lvp_icd.json"),
        VK_LOADER_LAYERS_DISABLE="~implicit~",
    )
    assert "example 0, ramp: ok" in done.stdout and "everything on llvmpipe" in done.stdout
