"""The .pmx format: what it keeps, and what it refuses."""

import dataclasses
import hashlib
import io
import json
import os
import random
import tracemalloc
import zipfile

import numpy as np
import pumice as pu
import pytest
from aot import everything
from aot.support import VERSION_1, assert_same_bits, frozen
from pumice.runtime.dtypes import DTYPES
from pumice.runtime.format import parts
from pumice.runtime.format.arguments import CallSignature
from pumice.runtime.format.pmx import archive
from runtime_support import output_of, start_python


def members():
    with zipfile.ZipFile(VERSION_1) as source:
        return {name: source.read(name) for name in source.namelist()}


def manifest():
    return json.loads(members()["manifest.json"])


def rewritten(path, root=None, compression=zipfile.ZIP_STORED, **changes):
    contents = members() | changes | ({} if root is None else {"manifest.json": json.dumps(root)})
    with zipfile.ZipFile(path, "w", compression) as file:
        for name, data in contents.items():
            if data is not None:
                file.writestr(name, data)
    return path


def description(saved):
    """All but the constants, which don't compare with ==."""
    return {name: value for name, value in vars(saved).items() if name != "constants"}


@pytest.mark.parametrize("name", ["device", "swiftshader"])
def test_a_version_1_file_still_runs(request, name):
    digest = hashlib.sha256(VERSION_1.read_bytes()).hexdigest()
    assert digest.startswith("ccdfcbdf52affa37"), "this file is frozen"
    *inputs, m = everything.arguments(n=99, seed=5)
    expected = everything.expected(*inputs, m)
    assert_same_bits(pu.load(VERSION_1, device=request.getfixturevalue(name))(*inputs, M=m), expected)


def test_loading_imports_neither_the_compiler_nor_torch():
    code = f"import sys, pumice; pumice.load({str(VERSION_1)!r}); print(*sys.modules)"
    modules = output_of(start_python(code, PUMICE_VALIDATE="0")).split()
    assert "pumice.runtime.execution.executable" in modules and "torch" not in modules
    assert all(name.startswith("pumice.runtime") for name in modules if name.startswith("pumice."))


def test_bfloat16_is_imported_only_when_it_is_used():
    code = """
import sys, numpy as np, pumice as pu
from runtime_support import plus_one
data = np.ones(3, np.float32)
assert (pu.compile(plus_one())(data) == pu.interpret(plus_one(), data)).all()
print("ml_dtypes" in sys.modules, pu.bf16.numpy)
"""
    assert output_of(start_python(code)).split() == ["False", "bfloat16"]


def test_the_format_covers_every_field_of_a_program():
    """A new field needs a place in the manifest, in docs/formats.md and in the C tables."""
    classes = [each for each in vars(parts).values() if dataclasses.is_dataclass(each) and each is not pu.Target]
    assert {each.__name__: len(dataclasses.fields(each)) for each in classes} == {
        "HostValue": 2, "SizeSpec": 6, "Array": 7, "Scalar": 3, "ArgumentCheck": 3, "BufferSpec": 5, "Image": 4,
        "Kernel": 9, "Uniform": 2, "Dispatch": 6, "Copy": 5, "BarrierStep": 0, "Repeat": 2, "ProgramData": 18,
        "StateSpec": 4,
    }  # fmt: skip


def test_a_round_trip_keeps_everything_and_repeats_byte_for_byte(tmp_path, monkeypatch, device):
    monkeypatch.setattr(archive, "_SHARD_BYTES", 256)
    noise = np.random.default_rng(0).integers(0, 256, (6, 16), np.uint8)
    extras = [noise.view(dtype.numpy) for dtype in DTYPES.values()]
    extras += [noise.T, noise[::2, ::-1], noise[:0], np.array(2.5), np.arange(5, dtype=">i4")]
    kernel = dataclasses.replace(frozen().kernels[0], subgroup_size=8, shared_bytes=64, features=frozenset("abcdef"))
    changes = {"constants": (*frozen().constants, *extras), "kernels": (*frozen().kernels, kernel)}
    original = dataclasses.replace(frozen(), name='"\\\n\ud800é', target=device.target, **changes)
    original.save(tmp_path / "first.pmx")
    loaded = pu.aot.read(tmp_path / "first.pmx").program
    assert description(loaded) == description(original)
    assert_same_bits(loaded.constants, tuple(each.astype(each.dtype.newbyteorder("=")) for each in original.constants))
    monkeypatch.setattr("time.time", lambda: 2e9)
    loaded.save(tmp_path / "second.pmx")
    assert (tmp_path / "first.pmx").read_bytes() == (tmp_path / "second.pmx").read_bytes()


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "kept.pmx"
    path.write_bytes(b"old")

    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    with pytest.raises(pu.PumiceError, match="Could not write"):
        frozen().save(tmp_path)
    monkeypatch.setattr(archive.ArchiveWriter, "add_arrays", full_disk)
    with pytest.raises(pu.PumiceError, match=r"kept\.pmx: No space left"):
        frozen().save(path)
    assert os.listdir(tmp_path) == ["kept.pmx"] and path.read_bytes() == b"old"


def test_later_additions_and_other_zip_tools_are_accepted(tmp_path):
    root = manifest() | {"comment": "new"}
    root["target"] |= {"cache_bytes": 1, "features": ["time_travel"]}
    path = rewritten(tmp_path / "a.pmx", root, zipfile.ZIP_DEFLATED, **{"../../notes.txt": b"never extracted"})
    assert description(pu.aot.read(path).program) == description(frozen())


def test_damage_is_named(tmp_path):
    path, code, data = tmp_path / "bad.pmx", "kernels/0.spv", "constants/0.safetensors"
    squares = [["mul", i, i] for i in range(len(frozen().values) - 1, 99)]
    nested = {"kind": "barrier"}
    for _ in range(33):
        nested = {"kind": "repeat", "count": 0, "steps": [nested]}
    for root, changes, message in [
        ({"format": "pumice-program", "version": 3}, {}, "has format version 3, but .* Upgrade Pumice"),
        (None, {code: members()[code][:-1] + b"x"}, "kernels/0.spv' is damaged"),
        (None, {data: members()[data][:-1] + b"x"}, "SHA-256"),
        (None, {code: None}, "no member 'kernels/0.spv'"),
        (None, {"manifest.json": None}, "no member 'manifest.json'"),
        (None, {"manifest.json": b"[" * 100_000}, "not JSON"),
        (manifest() | {"arenas": [999]}, {}, "an arena refers to value 999"),
        (manifest() | {"arenas": [True]}, {}, r"manifest\.arenas\[0\] is True, but must be an integer"),
        (manifest() | {"values": manifest()["values"] + squares}, {}, "more than 4096 bits"),
        (manifest() | {"steps": [nested]}, {}, "fewer than 32 other repeats"),
        (manifest() | {"constants": manifest()["constants"][::-1]}, {}, "and its constant differ in size"),
    ]:
        with pytest.raises(pu.FormatError, match=rf"bad\.pmx .*{message}"):
            pu.load(rewritten(path, root, **changes))
    for other in (tmp_path / "missing.pmx", tmp_path, __file__):
        with pytest.raises(pu.FormatError, match=r"can't be read|not a whole zip"):
            pu.load(other)


def test_bombs_are_refused_in_bounded_memory(tmp_path):
    zeros, deflated = bytes(70 << 20), zipfile.ZIP_DEFLATED
    honest = rewritten(tmp_path / "honest.pmx", None, deflated, **{"kernels/0.spv": zeros})
    lying, directory = tmp_path / "lying.pmx", tmp_path / "directory.pmx"
    lying.write_bytes(honest.read_bytes().replace(len(zeros).to_bytes(4, "little"), (100).to_bytes(4, "little")))
    directory.write_bytes(zeros[: 9 << 20] + b"PK\5\6" + bytes(8) + (9 << 20).to_bytes(4, "little") + bytes(6))
    padded = rewritten(tmp_path / "padded.pmx", None, deflated, **{"manifest.json": zeros[: 17 << 20]})
    for path, message in [(honest, "would unpack"), (lying, "damaged"), (directory, "limit"), (padded, "limit")]:
        tracemalloc.start()
        try:
            with pytest.raises(pu.FormatError, match=message):
                pu.aot.read(path)
            assert tracemalloc.get_traced_memory()[1] < 2 << 20
        finally:
            tracemalloc.stop()


ODD_VALUES = [None, True, -1, 0, 1, 2, 5, 33, 2**31, 2**64, -(10**400), 0.5, float("nan"), "", "size", "i64", "\ud800"]
ODD_VALUES += [[], [[]], [0, 0], {}, "param", "scalar", "constant", "trap", "storage_image", "kernels/0.spv", "counter"]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def fuzz(path, rounds):
    """Anything but a PumiceError fails the test. What is accepted must be usable."""
    chance, original, accepted = random.Random(rounds), VERSION_1.read_bytes(), 0
    for _ in range(rounds):
        root, changes = manifest(), {}
        if chance.random() < 0.15:  # a damaged member whose hash is right
            data = changes[name] = bytearray(members()[name := chance.choice(list(root["files"]))])
            data[chance.randrange(min(len(data), 200))] = chance.choice(b'0189"-\0\xff')
            root["files"][name]["sha256"] = hashlib.sha256(data).hexdigest()
        else:
            for parent, key in chance.sample(list(places(root)), chance.choice([1, 1, 2])):
                parent[key] = chance.choice(ODD_VALUES)
            parent, key = chance.choice(list(places(root)))
            if chance.random() < 0.2:
                del parent[key]
        try:
            loaded = pu.aot.read(rewritten(path, root, **changes), examples=chance.random() < 0.5).program
            accepted += 1
            pu.aot.c_tables.tables(loaded, "fuzzed", None, io.BytesIO())
            if [argument.name for argument in loaded.inputs] == [argument.name for argument in frozen().inputs]:
                CallSignature(loaded).evaluate([*everything.arguments()[:2], 1, 1, 1, 1, 2, 2])
        except pu.PumiceError:
            pass

        data = bytearray(original)
        start = chance.randrange(len(data) - 700 * chance.choice([1, 28]), len(data))  # often in the zip's directory
        data[start : start + chance.choice([1, 1, 4, 10**6])] = chance.randbytes(chance.choice([0, 1, 1, 4]))
        path.write_bytes(data)
        try:
            loaded = pu.aot.read(path).program
        except pu.FormatError:
            continue
        assert description(loaded) == description(frozen())
        assert_same_bits(loaded.constants, frozen().constants)
    assert 0 < accepted < rounds / 2


@pytest.mark.parametrize("rounds", [300, pytest.param(20_000, marks=pytest.mark.slow)])
def test_fuzzed_files_raise_only_pumice_errors(tmp_path, rounds):
    fuzz(tmp_path / "fuzzed.pmx", rounds)
