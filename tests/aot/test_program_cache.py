"""pu.compile's cache of built programs: it is used whenever it may be, and never otherwise."""

import dataclasses

import numpy as np
import pumice as pu
import pytest
from pumice import cache, compiler
from pumice.digest import Digest
from pumice.runtime import cache as disk
from runtime_support import output_of, start_python

y, x, xo, xi = pu.vars("y x xo xi")
WEIGHTS = np.random.default_rng(0).integers(-99, 99, (300, 200)).astype(np.float32)


def example(weights=WEIGHTS, zero=0.0, name="a", where="here:1", size="N", tile=32, swap=False, dtype=pu.f32):
    """The constant is repacked, since the schedule reorders it."""
    with pu.located(where):
        first, second = (pu.RVar(each, 2) for each in ("qp" if swap else "pq"))
        p, q = (second, first) if swap else (first, second)
        a, table = pu.Input(name, dtype, (size,)), pu.constant(weights, name="table")
        f = pu.Func("f", shape=a.shape)
        f[x] = a[x] * zero + table[x % 300, 7]
        f[x] = f[x] * 2 + pu.cast(pu.f32, 2 * p + q)
    with pu.located("schedule:1"):
        schedule = pu.Schedule()
        schedule[f].gpu_tile(x, xo, xi, tile)
        schedule[table].reorder_storage(*reversed(pu.vars("d0 d1")))
    return pu.Pipeline("example", None, f), schedule


def compiled(device, **changes):
    pipeline, schedule = example(**changes)
    return pu.compile(pipeline, schedule=schedule, device=device)


def assert_right(run, weights=WEIGHTS):
    np.testing.assert_array_equal(run(np.ones(9, np.float32)), weights[:9, 7] * 16 + 11)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    made, lower = [], compiler._build
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_build", lambda *arguments: made.append(1) or lower(*arguments))
    return made


def test_compile_builds_once_and_build_every_time(builds, device, tmp_path):
    first, second = compiled(device), compiled(device)
    assert_right(second)
    assert len(builds) == 1
    for name, each in (("first", first), ("second", second)):
        each.program.save(tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert not np.shares_memory(second.program.constants[0], second.pipeline.sources[-2].data)
    (entry,) = (tmp_path / "programs").iterdir()
    assert entry.stat().st_size < WEIGHTS.nbytes / 20
    assert second.schedule.to_text() == first.schedule.to_text()
    builds.clear()
    pipeline, schedule = example()
    pu.build(pipeline, schedule=schedule, target=device.target)
    assert len(builds) == 1


def test_every_difference_changes_the_digest():
    nudged = WEIGHTS.copy()
    nudged[-1, -1] += 1
    transposed = WEIGHTS.reshape(200, 300).T  # the same bytes in memory
    changes = [{"weights": each} for each in (nudged, transposed, WEIGHTS.view(np.int32))]
    changes += [{"zero": -0.0}, {"name": "b"}, {"where": "here:2"}, {"tile": 64}, {"swap": True}, {"dtype": pu.f16}]
    changes += [{"size": each} for each in (9, "M", pu.Size("N", multiple_of=2), pu.Size("N", max=99))]
    texts = [Digest(*example(**each)).text for each in ({}, *changes)]
    assert len(set(texts)) == len(texts) and Digest(*example()).text == texts[0]


def test_another_process_finds_the_same_digest():
    code = "from aot.test_program_cache import *; pu.Func(); print(Digest(*example(), pu.Target()).text)"
    assert output_of(start_python(code, PYTHONHASHSEED="7")).strip() == Digest(*example(), pu.Target()).text


def test_other_features_options_or_compiler_source_build_again(builds, device, monkeypatch):
    a = pu.Input("a", pu.u8, ("N",))
    f = pu.Func("f", shape=a.shape)
    f[x] = a[x] + 200

    def features(**options):
        run = pu.compile(f, device=device, **options)
        assert run(np.array([1, 100], np.uint8)).tolist() == [201, 44]
        return run.program.kernels[0].features

    assert "int8" in features()
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, features=frozenset()))
    assert not features() and not features() and len(builds) == 2
    features(checked=True)
    monkeypatch.setattr(cache, "_COMPILER_KEY", "edited")
    features()
    assert len(builds) == 4


def test_a_damaged_foreign_or_unwritable_cache_costs_only_time(builds, device, tmp_path, monkeypatch):
    compiled(device)
    (entry,) = (tmp_path / "programs").iterdir()
    assert_right(compiled(device, weights=-WEIGHTS), -WEIGHTS)
    (foreign,) = set(entry.parent.iterdir()) - {entry}
    good = entry.read_bytes()
    for bad in (b"", good[:-1], good[:99] + bytes([good[99] ^ 1]) + good[100:], foreign.read_bytes()):
        entry.write_bytes(bad)
        assert_right(compiled(device))
        assert entry.read_bytes() == good
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(entry / "under a file"))
    assert_right(compiled(device))
    assert len(builds) == 7


def test_the_cache_stays_within_its_size(builds, device, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_MAX_BYTES_PER_KIND", 10_000)
    for tile in range(1, 9):
        compiled(device, tile=tile)
    sizes = [entry.stat().st_size for entry in (tmp_path / "programs").iterdir()]
    assert 0 < len(sizes) < 8 and sum(sizes) <= 10_000
