"""Kernels are compared before they are described, so whatever could change one must tell it from its twin."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from pumice.lower import driver
from pumice.lower.launch import workers
from pumice.lower.launch.deduplicate import deduplicate_kernels

y, x, yo, xo, yi, xi, strip = pu.vars("y x yo xo yi xi strip")


def blurred(name, image, shape_rows):
    """A blur whose rows are computed inside its kernel, and a function that schedules it."""
    rows, out = pu.Func(f"{name}_rows"), pu.Func(name, (64, 64))
    rows[y, x] = image[y, x] + image[y, x + 1]
    out[y, x] = rows[y, x] + rows[y + 2, x]

    def schedule(s):
        s[out].tile((y, x), (yo, xo), (yi, xi), (4, 16)).split(yo, yo, strip, 2).reorder(yo, xo, strip, yi, xi)
        s[out].gpu_blocks(yo, xo).gpu_threads(yi, xi)
        shape_rows(s[rows].compute_at(out, strip), out)

    return out, schedule


def code_of_dispatches(program):
    return [program.kernels[step.kernel].spirv for step in program.steps if hasattr(step, "kernel")]


def unchanged(rows, out):
    return rows


CHANGES = {
    "compute level": lambda rows, out: rows.compute_at(out, xo),
    "store level": lambda rows, out: rows.store_at(out, xo),
    "space": lambda rows, out: rows.store_in("buffer"),
    "order": lambda rows, out: rows.reorder_storage(x, y),
    "padding": lambda rows, out: rows.pad_storage(x, 1),
    "loops": lambda rows, out: rows.vectorize(x, 4),
    "prefetch": lambda rows, out: rows.pipeline(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_twins_that_differ_in_one_directive_keep_their_own_code(change, monkeypatch):
    images = [pu.Input(name, pu.f32, (66, 68)) for name in "abc"]
    outs, schedulers = zip(*map(blurred, ("first", "twin", "other"), images, (unchanged, unchanged, CHANGES[change])))
    pipeline, schedule = pu.Pipeline("three", images, list(outs)), pu.Schedule()
    for scheduler in schedulers:
        scheduler(schedule)
    first, twin, other = code_of_dispatches(pu.build(pipeline, schedule=schedule))
    assert first == twin != other
    monkeypatch.setattr(driver, "PASSES", [each for each in driver.PASSES if each.run is not deduplicate_kernels])
    assert code_of_dispatches(pu.build(pipeline, schedule=schedule)) == [first, twin, other]


def test_twin_folds_swap_their_buffers_only_if_they_ignore_the_step(device):
    def shifted(name, start, adds_step):
        def step(state, t):
            following = pu.Func(f"{name}_next", (32,))
            following[x] = state[(x + 1) % 32] + (t if adds_step else 1)
            return following

        t, initial, out = pu.RVar("t", 5), pu.Func(f"{name}_start", (32,)), pu.Func(name, (32,))
        initial[x] = start[x]
        out[x] = pu.fold(t, initial, lambda state: step(state, t))[x]
        return out

    starts = [pu.Input(name, pu.i32, (32,)) for name in "abcd"]
    outs = list(map(shifted, "pqrs", starts, (False, True, False, True)))
    compiled = pu.compile(pu.Pipeline("folds", starts, outs), schedule=pu.Schedule(), device=device)
    data = np.random.default_rng(0).integers(0, 100, (4, 32), np.int32)
    np.testing.assert_array_equal(compiled(*data), np.roll(data, -5, 1) + np.array([[5], [10], [5], [10]]))
    assert sum(hasattr(step, "steps") for step in compiled.program.steps) == 6


@pytest.mark.filterwarnings("error")  # A warning would say that the workers failed, and that the caller took over.
def test_workers_keep_checks_textures_and_packed_bindings_together(device, monkeypatch):
    """Each of these names an object that all of a program's launches share, and that a worker must not copy."""
    count, tables = pu.Param("count", pu.i32), [pu.Input(f"table{n}", pu.f32, (64,)) for n in range(5)]
    last, schedule = tables[0], pu.Schedule()
    for n in range(6):
        layer = pu.Func(f"layer{n}", (64,))
        total = last[(x + n) % 64] + sum(table[x] for table in tables[: n + 1])
        layer[x] = pu.require(total < 1000, total, f"layer {n} is too large")
        schedule[layer].compute_root().store_in("texture" if n % 2 else "buffer")
        last = layer
    out = pu.Func("out", (count,))
    out[x] = last[x % 64]
    pipeline, target = pu.Pipeline("chain", [count, *tables], out), replace(device.target, max_storage_buffers=4)
    monkeypatch.setattr(workers, "_TRIAL_SECONDS", 0)
    monkeypatch.setattr(workers, "_SECONDS_PER_WORKER", 1e-9)
    programs = []
    for jobs in "13":
        monkeypatch.setenv("PUMICE_JOBS", jobs)
        programs.append(pu.build(pipeline, schedule=schedule, target=target))
    assert vars(programs[0]) == vars(programs[1])
    data, run = np.random.default_rng(0).random((5, 64), np.float32), pu.Executable(programs[1], device)
    np.testing.assert_allclose(run(100, *data), pu.interpret(pipeline, 100, *data), rtol=1e-6)
    with pytest.raises(pu.CheckError, match="layer 5 is too large"):
        np.asarray(run(100, np.full(64, 150, np.float32), *data[1:]))


def test_both_halves_of_a_swapped_fold_share_their_scratch_memory(device):
    start, initial, out = pu.Input("start", pu.i32, (64,)), pu.Func("initial", (64,)), pu.Func("out", (64,))
    doubled, following = pu.Func("doubled"), pu.Func("following", (64,))

    def step(state):
        doubled[x] = 2 * state[x % 64]
        following[x] = doubled[x] + doubled[x + 1]
        return following

    initial[x] = start[x]
    out[x] = pu.fold(pu.RVar("t", 3), initial, step)[x]
    schedule = pu.Schedule()
    schedule[following].split(x, xo, xi, 16).gpu_blocks(xo).gpu_threads(xi)
    schedule[doubled].compute_at(following, xo).store_in("buffer")
    compiled, data = pu.compile(out, schedule=schedule, device=device), np.arange(64, dtype=np.int32)
    assert sum(hasattr(step, "steps") for step in compiled.program.steps) == 2
    assert [buffer.name for buffer in compiled.program.buffers].count("doubled") == 1
    np.testing.assert_array_equal(compiled(data), pu.interpret(out, data))
