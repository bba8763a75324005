"""What write_c writes: names stay text, blobs never are, and it all builds as users will build it."""

import ctypes as c
import dataclasses
import os

import numpy as np
import pumice as pu
import pytest
from aot import everything
from aot.support import CXX, HERE, RUNTIME, STRICT, VERSION_1, Spy, assert_same_bits, cc, frozen, run, vulkan_include
from pumice.runtime.format.program import StateSpec

HOSTILE = ["*/ #error /*", 'a"b\\', "??/", "../../up", "int", "größe😀", "%s%n", "new\nline\r\0", "NULL", "a-b", "a_b"]


def renamed(name):
    def named(items, start):
        return tuple(dataclasses.replace(each, name=HOSTILE[(start + i) % 11]) for i, each in enumerate(items))

    parts = {"inputs": 0, "outputs": 8, "sizes": 6, "buffers": 0, "images": 0, "kernels": 0}
    changes = {part: named(getattr(frozen(), part), start) for part, start in parts.items()}
    target = pu.Target(name="".join(HOSTILE))
    return dataclasses.replace(frozen(), name=name, target=target, traps=("", "".join(HOSTILE[:7])), **changes)


def test_names_stay_text(c_device, tmp_path):
    loaded, arguments = c_device.load(renamed("".join(HOSTILE))), everything.arguments()
    assert_same_bits(loaded(*everything.arguments()), everything.expected(*arguments))
    arguments[0][0] = -1
    with pytest.raises(Exception, match="#error") as caught:
        loaded(*arguments)
    assert str(caught.value) == "".join(HOSTILE[:7])

    folder = tmp_path / "a" / "b"
    names = [*HOSTILE[:-1], "3d", "math", "stdint", "main", "pumice", "pumice_device", "x" * 300, "/"]
    headers = [pu.aot.write_c(renamed(name), folder)[0] for name in names]
    assert all(path.parent == folder and path.read_bytes().isascii() for path in tmp_path.rglob("*.*"))
    assert not (folder / "main.c").exists()
    (folder / "all.c").write_text("".join(f'#include "{header.stem}.c"\n' for header in set(headers)))
    cc("-fsyntax-only", "-I", folder, folder / "all.c")


def test_a_file_that_pumice_did_not_write_is_kept(tmp_path):
    (tmp_path / "everything.c").write_text("mine")
    with pytest.raises(pu.ArgumentError, match=r"everything\.c exists"):
        pu.aot.write_c(frozen(), tmp_path)
    assert os.listdir(tmp_path) == ["everything.c"] and (tmp_path / "everything.c").read_text() == "mine"


def test_writing_again_gives_the_same_bytes(tmp_path):
    first = {path: path.read_bytes() for path in pu.aot.write_c(frozen(), tmp_path)}
    assert {path: path.read_bytes() for path in pu.aot.write_c(pu.aot.read(VERSION_1).program, tmp_path)} == first


def crlf(source):
    return source.replace(b"\n", b"\r\n")


def test_blobs_are_never_text(open_c, device, tmp_path):
    x, words = pu.Var("x"), np.frombuffer(bytes(range(256)), np.uint32)
    mixed, table = pu.cast(pu.u32, x), pu.constant(words)
    for word in words.tolist():
        mixed = (mixed * 3) ^ word
    outputs = [pu.Func(name, shape=(64,)) for name in "fgh"]
    outputs[0][x], outputs[1][x], outputs[2][x] = x + 0x0D0A0D00, mixed, table[63 - x]
    program = pu.build(outputs)
    assert set(b"".join(kernel.spirv for kernel in program.kernels)) == set(range(256))
    expected = pu.interpret(outputs)
    assert expected[0][0] == 218762496
    program.save(tmp_path / "bytes.pmx")
    assert_same_bits(pu.load(tmp_path / "bytes.pmx", device=device)(), expected)
    for edit in (None, crlf):
        spy = Spy()
        assert_same_bits(open_c(vulkan=c.addressof(spy.vulkan)).load(program, edit=edit)(), expected)
        assert spy.shaders == [kernel.spirv for kernel in program.kernels]


def test_it_is_all_clean_as_cpp_even_with_crlf(tmp_path):
    program, examples = pu.aot.read(VERSION_1)
    paths = [path for path in pu.aot.write_c(program, tmp_path, examples=examples) if path.suffix in (".c", ".h")]
    for path in paths:
        path.write_bytes(crlf(path.read_bytes()))
    sources = [path for path in paths if path.suffix == ".c"]
    run(CXX, "-x", "c++", "-std=c++11", *STRICT, "-fsyntax-only", "-isystem", vulkan_include(), *sources)


TWO_PIPELINES = """
#include "first.h"
#include "second.h"
int main() {
    int32_t data[] = {1, 2, 3};
    const int64_t shape[] = {3};
    pumice_array array = pumice_host_array(data, PUMICE_I32, 1, shape);
    first_handle *first;
    second_handle *second;
    if (first_create(nullptr, nullptr, &first) || second_create(nullptr, nullptr, &second)) return 1;
    if (first_run(first, &array, &array) || second_run(second, &array, &array)) return 2;
    if (first_run(nullptr, &array, &array) != PUMICE_ERROR_ARGUMENT) return 3;
    first_destroy(first);
    second_destroy(second);
    return data[0] == 20 && data[1] == 30 && data[2] == 40 ? 0 : 4;
}
"""


def write_two_pipelines(folder):
    x, a = pu.Var("x"), pu.Input("a", pu.i32, ("N",))
    for name, value in [("first", a[x] + 1), ("second", a[x] * 10)]:
        func = pu.Func(name, shape=a.shape)
        func[x] = value
        pu.aot.write_c(pu.build(func), folder)
    (folder / "main.cpp").write_text(TWO_PIPELINES)


def test_several_pipelines_link_into_one_cpp_program(toolchain, c_environment, tmp_path):
    write_two_pipelines(tmp_path)
    cc("-c", "first.c", "second.c", cwd=tmp_path)
    run(CXX, *STRICT, "main.cpp", "first.o", "second.o", *toolchain.objects, "-ldl", cwd=tmp_path)
    run(tmp_path / "a.out")
    # A user's shell has none of the variables that point this process at its loader and drivers.
    unset = ("PUMICE_VULKAN_LOADER", "VK_ADD_DRIVER_FILES", "VK_INSTANCE_LAYERS", "LD_LIBRARY_PATH", "PUMICE_DEVICE")
    run("env", *[f"--unset={name}" for name in unset], tmp_path / "a.out")


@pytest.mark.slow
def test_the_optimiser_finds_nothing_to_warn_of(tmp_path):
    cc("-O3", "-c", "-Wshadow", "-Wconversion", *RUNTIME.rglob("*.c"), cwd=tmp_path)


def test_c_that_the_first_release_generated_runs_on_this_runtime(c_device):
    def as_released(source):
        return (HERE / "released" / ("everything.h" if b"#ifndef" in source else "everything.c")).read_bytes()

    loaded = c_device.load(frozen(), edit=as_released)
    assert b"run_views" not in loaded.header.read_bytes()
    assert_same_bits(loaded(*everything.arguments()), everything.expected(*everything.arguments()))


def test_entries_and_states_of_any_name_get_functions_of_their_own(tmp_path):
    state = StateSpec("".join(HOSTILE), pu.i32, (2,), np.int32([1, 2]))
    names = [*HOSTILE, "state", "create", "", "/"]
    entries = {name: dataclasses.replace(frozen(), name=name, states=(state,)) for name in names}
    header, source, *_ = pu.aot.write_c(pu.ModuleProgram("odd", entries), tmp_path)
    assert header.read_bytes().isascii() and header.read_text().count("_run(") == len(names)
    assert source.read_text().count("0x07230203") == len(frozen().kernels)  # Equal kernels are stored once.
    cc("-fsyntax-only", source)
