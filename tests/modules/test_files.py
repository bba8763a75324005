"""Version 2 of .pmx, and files of version 1 that the first release wrote."""

import hashlib
import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pumice as pu
import pytest
import safetensors.numpy
from aot.test_pmx import ODD_VALUES, places
from modules.support import counter, j, x
from modules.test_text import awkward
from numpy.testing import assert_array_equal
from pumice.aot import Example
from pumice.runtime.format.arguments import CallSignature
from runtime_support import output_of, start_python

RELEASED = Path(__file__).with_name("released")
VALUES = np.arange(4, dtype=np.float32)


def members_of(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def manifest_of(path):
    return json.loads(members_of(path)["manifest.json"])


def rewritten(path, members, root):
    with zipfile.ZipFile(path, "w") as file:
        for name, data in (members | {"manifest.json": json.dumps(root)}).items():
            file.writestr(name, data)
    return path


@pytest.mark.parametrize(("name", "digest"), [("cached", "15f9c4a048f7"), ("model", "2b52e76d4ebd")])
def test_files_of_the_first_release_run_and_can_be_saved_again(device, tmp_path, name, digest):
    path = RELEASED / f"{name}.pmx"
    assert hashlib.sha256(path.read_bytes()).hexdigest().startswith(digest), "this file is frozen"
    assert pu.aot.verify(path, device=device).ok
    program, examples = pu.aot.read(path)
    program.save(tmp_path / "again.pmx", examples=examples)
    before, after = manifest_of(path), manifest_of(tmp_path / "again.pmx")
    assert {key for key in before if before[key] != after[key]} <= {"files", "target", "examples"}
    assert pu.aot.verify(tmp_path / "again.pmx", device=device).ok


def test_only_what_version_1_cannot_say_is_written_as_version_2(tmp_path):
    def copy(source, **layout):
        out = pu.Func("out", (4,), **layout)
        out[x] = source[x]
        return out

    a = pu.Input("a", pu.f32, (4,))
    for version, program in [
        (1, pu.build(copy(a), target=["portable", "portable"])),
        (2, pu.build(copy(a), target=["lavapipe", "portable"])),
        (2, pu.build(copy(a, strides=(2,)))),
        (2, pu.build(copy(pu.State("s", pu.f32, (4,))))),
        (2, pu.build(pu.Module("m", [pu.Pipeline("p", [a], copy(a))]))),
    ]:
        program.save(tmp_path / "a.pmx")
        assert manifest_of(tmp_path / "a.pmx")["version"] == version
        again = pu.aot.read(tmp_path / "a.pmx").program
        again.save(tmp_path / "b.pmx")
        assert type(again) is type(program)
        assert (tmp_path / "a.pmx").read_bytes() == (tmp_path / "b.pmx").read_bytes()


def test_a_modules_examples_run_in_order(device, tmp_path):
    program, path = pu.build(counter()), tmp_path / "counter.pmx"
    add, read = Example({"a": VALUES}, 7 + VALUES, entry="add"), Example({}, 14 + 2 * VALUES, entry="read")
    for examples, ok in [([add, read], True), ([read, add], False)]:
        program.save(path, examples=examples)
        assert pu.aot.verify(path, device=device).ok == ok
    for entry in (None, "sub"):
        with pytest.raises(pu.ArgumentError, match="Name one of add, read"):
            program.save(path, examples=[Example({}, VALUES, entry=entry)])


def test_loading_a_module_imports_no_compiler(tmp_path):
    pu.build(counter()).save(path := tmp_path / "counter.pmx")
    code = f"import sys, pumice; pumice.load({str(path)!r})['read'](); print(*sys.modules)"
    modules = output_of(start_python(code, PUMICE_VALIDATE="0")).split()
    assert all(name.startswith("pumice.runtime") for name in modules if name.startswith("pumice."))


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """A module with two variants, shared constants, states, strides and an example."""
    path = tmp_path_factory.mktemp("modules") / "everything.pmx"
    example = Example({}, np.full(4, np.nan, np.float32), entry="first")
    pu.build(awkward(), target=["lavapipe", "portable"]).save(path, examples=[example])
    return members_of(path)


def test_damage_is_named(everything, tmp_path):
    def changed(*keys, to):
        root = node = json.loads(everything["manifest.json"])
        for key in keys[:-1]:
            node = node[key]
        node[keys[-1]] = to(node[keys[-1]]) if callable(to) else to
        return root

    second = ("variants", 0, "entries", 1)
    for root, message in [
        (changed("variants", to=[]), "from 1 to 64 variants"),
        (changed("variants", to=lambda old: old * 33), "from 1 to 64 variants"),
        (changed("kind", to="pipeline"), "from 1 to 1 entries"),
        (changed(*second, "name", to="first"), "two entries have one name"),
        (changed("variants", 1, "entries", to=lambda old: old[::-1]), "its variants differ"),
        (changed(*second, "constants", 0, to=9), "a position in a list of 2"),
        (changed("constants", to=lambda old: old * 2), "bytes of its own"),
        (changed("states", 0, "shape", to=[5]), "unlike its initial value"),
        (changed("states", 1, "shape", to=[5]), "and its state differ in size"),
        (changed("states", 1, "shape", to=[1 << 20, 1 << 20]), "an impossible shape"),
        (changed("states", to=lambda old: old[:1]), "refers to state 1"),
        (changed(*second, "inputs", 0, "strides", to=[0]), "a stride for each axis"),
        (changed(*second, "inputs", 0, "offset", to=None), "both strides and an offset"),
        (changed("examples", 0, "entry", to="third"), "Name one of first, second"),
    ]:
        with pytest.raises(pu.FormatError, match=message):
            pu.aot.read(rewritten(tmp_path / "bad.pmx", everything, root))


@pytest.mark.parametrize("rounds", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_fuzzed_files_raise_only_pumice_errors(everything, tmp_path, rounds):
    chance, accepted = random.Random(rounds), 0
    for _ in range(rounds):
        root, members = json.loads(everything["manifest.json"]), dict(everything)
        if chance.random() < 0.15:  # a damaged member whose hash is right
            name = chance.choice([name for name in root["files"] if "kernels" not in name])
            data = members[name] = bytearray(members[name])
            data[chance.randrange(len(data))] = chance.choice(b'0189"-\0\xff')
            root["files"][name]["sha256"] = hashlib.sha256(data).hexdigest()
        else:
            # Most of a manifest is as in version 1, so the new keys are chosen more often.
            wanted = chance.choice([["states", "constants", "examples"], ["variants"], list(root)])
            found = [place for key in wanted for place in [(root, key), *places(root[key])]]
            new = [place for place in found if place[1] in ("strides", "offset", "stride_of", "offset_of", "source")]
            parent, key = chance.choice(new if new and chance.random() < 0.3 else found)
            parent[key] = chance.choice([*ODD_VALUES, "state", "module", "pipeline", [0, 1], [1, 0]])
        try:
            loaded = pu.aot.read(rewritten(tmp_path / "fuzzed.pmx", members, root)).program
            accepted += 1
            for entry in (entry for variant in loaded.variants for entry in variant.entries.values()):
                if [each.name for each in entry.inputs] == ["a", "gap"]:
                    CallSignature(entry).evaluate([np.zeros((4, 3), np.float32), 1, 1, 1, 1, 1])
        except pu.PumiceError:
            pass
    assert 0 < accepted < rounds / 2


LOAD_LARGE = """
import resource, pumice as pu
# This limits private memory, but not mapped files.
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
constants = pu.aot.read({path!r}).program.constants
print(*sorted(int(each[-1]) for each in constants))
"""


@pytest.mark.slow
def test_a_file_past_4_gib_is_written_and_read_in_little_memory(tmp_path):
    count, size, path = 42, 25 << 20, tmp_path / "large.pmx"
    entries = []
    for n in range(count):
        table = pu.deferred_constant(lambda n=n: np.broadcast_to(np.int32(n), size), pu.i32, (size,))
        out = pu.Func("out", (4,))
        out[j] = table[size - 1 - j]
        entries.append(pu.Pipeline(f"read_{n}", [], out))
    program = pu.build(pu.Module("large", entries))
    try:
        program.save(path)
        assert path.stat().st_size > 1 << 32
        found = output_of(start_python(LOAD_LARGE.format(path=str(path)), OPENBLAS_NUM_THREADS="1"))
        assert found.split() == list(map(str, range(count)))
        last = pu.aot.read(path).program[f"read_{count - 1}"]
        assert_array_equal(pu.Executable(last)(), [count - 1] * 4)
    finally:
        path.unlink(missing_ok=True)


def test_the_safetensors_library_reads_the_members(everything):
    found = safetensors.numpy.load(everything["constants/0.safetensors"])
    assert sorted(each.tolist() for each in found.values()) == [[0, 1, 2, 3], [1, 2, 3, 4]]
