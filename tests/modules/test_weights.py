"""A weight is stored, uploaded and held once, and a large one is never copied whole on the host."""

import gc
import pickle
import tracemalloc
import zipfile

import numpy as np
import pumice as pu
import pytest
from modules.support import decoded, decoder, i, j, random_tokens, weights, x
from numpy.testing import assert_allclose, assert_array_equal
from pumice import compiler

D0, D1 = pu.vars("d0 d1")


def lookup(table, name="lookup"):
    """Gives the row that a Param names."""
    row, out = pu.Param("row", pu.i32), pu.Func("out", (table.shape[1],))
    out[j] = table[row, j]
    return pu.Pipeline(name, [row], out)


def transposing(table):
    schedule = pu.Schedule()
    schedule[table].reorder_storage(D1, D0)
    return schedule


def large(rows=1024, seed=0):
    return np.random.default_rng(seed).random((rows, 1024), np.float32)


def test_entries_that_prefer_different_layouts_share_one(staged, traffic, tmp_path):
    module = decoder()
    alone = [pu.build(entry).constants[0] for entry in module.values()]
    assert not np.array_equal(*alone)
    program = pu.build(module, target=["nvidia-hopper", "portable"])
    assert len({id(each) for variant in program.variants for each in variant.constants}) == 1
    assert_array_equal(program.constants[0], alone[1])
    program.save(tmp_path / "decoder.pmx")
    sizes = [m.file_size for m in zipfile.ZipFile(tmp_path / "decoder.pmx").infolist() if "constants" in m.filename]
    assert sum(sizes) < weights().nbytes + 200
    running, tokens = pu.load(tmp_path / "decoder.pmx", device=staged), random_tokens(6)
    other = running.instance()
    assert traffic.copied == weights().nbytes
    other["prefill"](tokens[:5])
    assert_allclose(other["decode"](tokens[5]), decoded(tokens, weights()), rtol=1e-3, atol=1e-3)


def test_a_modules_automatic_schedules_agree_on_its_textures(device):
    module, token = decoder(), random_tokens(1)
    running = pu.compile(module, schedule=pu.autoschedule(module, storage="texture"), device=device)
    first, second = ([*entry._loaded.constant_images.values()] for entry in running.values())
    assert first == second and len(first) == 1
    assert_allclose(running["decode"](token[0]), decoded(token, weights()), rtol=1e-3, atol=1e-3)


def test_a_written_layout_holds_for_every_entry(device):
    table = pu.constant(weights(), name="table")
    module = pu.Module("m", [lookup(table, name) for name in "abc"])
    running = pu.compile(module, schedule={"a": pu.Schedule(), "c": transposing(table)}, device=device)
    assert_array_equal(running.program.constants, [weights().T.ravel()])
    assert_array_equal([entry(3) for entry in running.values()], [weights()[3]] * 3)
    padded = pu.Schedule()
    padded[table].pad_storage(D1, 4)
    with pytest.raises(pu.ScheduleError, match="gives table a different layout"):
        pu.build(module, schedule={"a": padded, "c": transposing(table)})


@pytest.mark.parametrize("rows", [4, 1024])
def test_programs_built_apart_share_equal_constants_and_no_others(staged, rows):
    data, changed = large(rows), large(rows)
    changed[rows // 2 + 1, 1000] += 1
    first, second, third = (pu.compile(lookup(pu.constant(each)), device=staged) for each in (data, data, changed))
    places = [each._loaded.constant_buffers for each in (first, second, third)]
    assert places[0] == places[1] != places[2]
    del first, places
    gc.collect()
    staged.array(np.zeros_like(data))
    assert_array_equal(second(rows // 2 + 1), data[rows // 2 + 1])
    assert_array_equal(third(rows // 2 + 1), changed[rows // 2 + 1])
    del second, third
    gc.collect()
    assert not staged._weights._held


def test_large_constants_are_not_in_the_caches_key_but_their_range_is(device, monkeypatch):
    builds, build = [], compiler._build
    monkeypatch.setattr(compiler, "_build", lambda *arguments: builds.append(1) or build(*arguments))
    for seed in (1, 2):
        assert_array_equal(pu.compile(lookup(pu.constant(large(seed=seed))), device=device)(5), large(seed=seed)[5])
    assert len(builds) == 1

    def gather(largest):
        indices, a = pu.constant(np.arange(100_000, dtype=np.int32) % (largest + 1)), pu.Input("a", pu.i32, ("N",))
        out = pu.Func("out", (100_000,))
        out[x] = a[indices[x]]
        return pu.compile(out, device=device)(np.arange(10, dtype=np.int32))

    assert gather(4).max() == 4 and gather(4).max() == 4 and gather(9).max() == 9 and len(builds) == 3
    with pytest.raises(pu.ArgumentError):
        gather(10)


def peak_bytes(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_mapped_weights_are_repacked_saved_and_loaded_in_pieces(staged, tmp_path):
    data, path = large(12 << 10), tmp_path / "large.pmx"
    data.tofile(tmp_path / "raw")
    table = pu.constant(np.memmap(tmp_path / "raw", np.float32, "r", shape=data.shape), copy=False)
    pipeline, schedule = lookup(table), transposing(table)
    pu.build(lookup(pu.constant(weights())))  # This imports the compiler, which is not to be counted.
    for action in (
        lambda: pu.compile(pipeline, schedule=schedule, device=staged)(777),
        lambda: pu.build(pipeline, schedule=schedule).save(path) or data[777],
        lambda: pu.load(path, device=staged)(777),
    ):
        gc.collect()
        row, peak = peak_bytes(action)
        assert_array_equal(row, data[777])
        assert peak < data.nbytes / 2
    (constant,) = pu.aot.read(path).program.constants
    assert constant.ctypes.data % 8 == 0
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    (tmp_path / "damaged.pmx").write_bytes(damaged)
    with pytest.raises(pu.FormatError, match="SHA-256"):
        pu.load(tmp_path / "damaged.pmx")


def test_a_deferred_constant_is_made_only_to_be_loaded_or_saved(device, tmp_path):
    made = []

    def make():
        made.append(device.array(weights()).numpy())  # It may use the device.
        return made[-1]

    table = pu.deferred_constant(make, pu.f32, (64, 64), name="table")
    program = pu.build(decoder(table=table))
    assert not made
    program.save(tmp_path / "a.pmx")
    assert len(made) == 1
    token = random_tokens(1)
    for running in (pu.load(tmp_path / "a.pmx", device=device), pu.LoadedModule(program, device)):
        assert_allclose(running["decode"](token[0]), decoded(token, weights()), rtol=1e-3, atol=1e-3)
    assert len(made) == 2
    assert_array_equal(pickle.loads(pickle.dumps(program)).constants, program.constants)
    assert pickle.loads(pickle.dumps(table)).shape == (64, 64)
    wrong = pu.deferred_constant(weights, pu.f32, (64, 32), name="wrong")
    with pytest.raises(pu.DefinitionError, match=r"wrong is declared as f32 of shape \(64, 32\), but .* \(64, 64\)"):
        pu.compile(lookup(wrong), device=device)


def test_loading_takes_the_first_variant_that_fits(device, swiftshader, tmp_path):
    a, out = pu.Input("a", pu.u8, ("M", "N")), pu.Func("out", ("M", "N"))
    out[i, j] = a[i, j] + 200
    pu.build(out, target=[device.target, "portable"]).save(tmp_path / "both.pmx")
    for on, target in ((device, device.target), (swiftshader, pu.Target.portable())):
        loaded = pu.load(tmp_path / "both.pmx", device=on)
        assert loaded.program.target.name == target.name
        assert loaded(np.array([[1, 100]], np.uint8)).tolist() == [[201, 44]]
    with pytest.raises(pu.UnsupportedError, match=r"(?s)Its variant for .* needs:.*int8.*Its variant for .* needs:"):
        pu.Executable(pu.build(out, target=[device.target, "nvidia-hopper"]), swiftshader)
