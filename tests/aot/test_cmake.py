"""pumice.cmake, in the projects that users write."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from aot.support import FRAME_EXAMPLE, HERE, RUNTIME, run, vulkan_include
from aot.test_c_frames import SMEARED
from aot.test_generated_c import write_two_pipelines

EXAMPLES = HERE.parents[1] / "examples" / "c"
GENERATOR = """
from pathlib import Path
import pumice as pu
from settings import FACTOR

@pu.generator
def answer():
    out, x = pu.Func("out", shape=(1,)), pu.Var("x")
    out[x] = x + FACTOR * int(Path(__file__).with_name("a number.txt").read_text())
    return out
"""
MAIN = """
#include <cstdio>
#include "answer.h"
#include "one.h"
int main() {
    int32_t value;
    const int64_t shape[] = {1};
    pumice_array out = pumice_host_array(&value, PUMICE_I32, 1, shape);
    answer_handle *handle;
    if (answer_create(nullptr, nullptr, &handle) || answer_run(handle, &out)) return 1;
    answer_destroy(handle);
    std::printf("%d", value);
}
"""


def cmake(source, build, *options):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run("cmake", "-S", source, "-B", build, *options, PATH=path, PUMICE_VULKAN_INCLUDE=str(vulkan_include()))
    run("cmake", "--build", build)


def write_project(folder, languages, *lines):
    start = "cmake_minimum_required(VERSION 3.18)", f"project(app {languages})"
    (folder / "CMakeLists.txt").write_text("\n".join([*start, *lines]))


@pytest.mark.slow
def test_the_example_and_written_pipelines(c_environment, tmp_path):
    cmake(EXAMPLES, tmp_path / "an example")
    printed = np.loadtxt(run(tmp_path / "an example" / "blur_example").stdout.splitlines())
    np.testing.assert_array_equal(printed, np.pad(np.full((3, 3), 2), ((1, 1), (2, 2))))

    write_two_pipelines(tmp_path / "out")
    pipelines = "pumice_add_pipeline(two first)", "pumice_add_pipeline(two second)"
    write_project(tmp_path, "C CXX", "include(out/pumice.cmake)", "add_executable(two out/main.cpp)", *pipelines)
    cmake(tmp_path, tmp_path / "build")
    run(tmp_path / "build" / "two")


@pytest.mark.slow
def test_the_example_of_frames(c_environment, tmp_path):
    cmake(FRAME_EXAMPLE, tmp_path)
    np.testing.assert_array_equal(np.loadtxt(run(tmp_path / "frame_example").stdout.splitlines()), SMEARED)


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["Unix Makefiles", "Ninja"])
def test_a_cpp_project_follows_what_its_generator_imports_and_reads(c_environment, tmp_path, tool):
    source, build = tmp_path / "my app", tmp_path / "its build"
    source.mkdir()
    files = {"answer.py": GENERATOR, "settings.py": "FACTOR = 2", "a number.txt": "3", "main.cpp": MAIN}
    files["two.pum"] = "pipeline zero() -> out[1] { out[x] = x }\npipeline one() -> out[1] { out[x] = x + 1 }"
    for name, text in files.items():
        (source / name).write_text(text)
    pipelines = "pumice_add_pipeline(app answer SOURCE answer.py:answer)", "pumice_add_pipeline(app one SOURCE two.pum)"
    write_project(source, "CXX", f'include("{RUNTIME}/pumice.cmake")', "add_executable(app main.cpp)", *pipelines)
    cmake(source, build, "-G", tool, "-DCMAKE_C_COMPILER=there-is-none")
    assert run(build / "app").stdout == "6"
    assert "Generating" not in run("cmake", "--build", build).stdout
    for name, text, answer in [("settings.py", "FACTOR = 20", "60"), ("a number.txt", "4", "80")]:
        (source / name).write_text(text)
        run("cmake", "--build", build)
        assert run(build / "app").stdout == answer


@pytest.mark.slow
@pytest.mark.parametrize(("system", "compiler"), [("Windows", "x86_64-w64-mingw32"), ("Linux", "aarch64-linux-gnu")])
def test_a_cross_build_takes_only_vulkans_headers_from_this_machine(tmp_path, monkeypatch, system, compiler):
    headers = tmp_path / "include"
    for folder in ("vulkan", "vk_video"):
        shutil.copytree(vulkan_include() / folder, headers / folder)
    (headers / "stdio.h").write_text("#error This is the build machine's.")
    monkeypatch.setenv("PUMICE_VULKAN_INCLUDE", str(headers))
    settings = [f"SYSTEM_NAME={system}", f"C_COMPILER={compiler}-gcc", f"FIND_ROOT_PATH=/usr/{compiler}"]
    settings += ["FIND_ROOT_PATH_MODE_INCLUDE=ONLY", "FIND_ROOT_PATH_MODE_PROGRAM=NEVER"]
    cmake(EXAMPLES, tmp_path / "build", *(f"-DCMAKE_{setting}" for setting in settings))
    assert list((tmp_path / "build").glob("blur_example*"))
