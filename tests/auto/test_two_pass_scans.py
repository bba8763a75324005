"""Scans whose blocks each reader computes for itself, in shared memory."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from pumice.apps.bench.data_dependent import recursive_blur
from pumice.apps.linalg import RunningSum
from pumice.runtime.profiles import PROFILES

GPU = pu.Target.named("nvidia-hopper")


def as_gpu(device):
    return replace(device.target, calibration=GPU.model)


def temporary_bytes(program):
    """For a program whose sizes are all fixed."""
    return sum(program.values[each.nbytes].operands[0] for each in program.buffers if each.kind == "temporary")


def affine_scan(declared, axis, reverse, dtype=pu.u32):
    """Composes the maps s -> scale * s + shift, which don't commute, and applies each result to 1."""
    scales, shifts = (pu.Input(name, dtype, declared) for name in ("scales", "shifts"))
    index, maps, out = (
        tuple(pu.Var(f"i{n}") for n in range(len(declared))),
        pu.Func("maps", declared),
        pu.Func("out", declared),
    )
    maps[index] = scales[index], shifts[index]
    scale, shift = pu.scan(maps, axis, lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1]), reverse)[index]
    out[index] = scale + shift
    return pu.Pipeline("affine", [scales, shifts], out)


def stepped(scales, shifts, axis, reverse):
    result = np.empty_like(scales)
    lines = [np.moveaxis(each, axis, 0)[:: -1 if reverse else 1, None] for each in (scales, shifts, result)]
    state = np.uint32(1)
    for scale, shift, kept in zip(*lines):
        kept[...] = state = state * scale + shift
    return result


def check(device, declared, shapes, axis, reverse):
    pipeline, rng = affine_scan(declared, axis, reverse), np.random.default_rng(0)
    estimates = {name: size for name, size in zip(declared, shapes[0]) if isinstance(name, str)}
    assert "maps_blocks0_clone" in pu.autoschedule(pipeline, target=as_gpu(device), estimates=estimates).to_text(
        pipeline
    )
    run = pu.Executable(pu.build(pipeline, target=as_gpu(device), estimates=estimates, checked=True), device)
    for shape in shapes:
        scales, shifts = rng.integers(0, 2**32, (2, *shape), np.uint32)
        np.testing.assert_array_equal(run(scales | 1, shifts), stepped(scales | 1, shifts, axis, reverse))


@pytest.mark.parametrize(
    ("declared", "shapes", "axis", "reverse"),
    [
        (("N",), [(9001,), (0,), (1,), (31,), (32,), (33,), (1024,), (4097,)], 0, True),
        ((2, 130, 21), [(2, 130, 21)], 1, False),
    ],
)
def test_an_operation_that_does_not_commute(device, declared, shapes, axis, reverse):
    check(device, declared, shapes, axis, reverse)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_axes_and_directions(device, seed):
    rng = np.random.default_rng(seed)
    shape = [int(rng.choice([1, 2, 3, 8, 17, 40])) for _ in range(rng.integers(1, 4))]
    axis = int(rng.integers(len(shape)))
    shape[axis] = int(rng.choice([65, 96, 1000, 1024, 4100]))
    declared = tuple(f"N{n}" if rng.random() < 0.4 else size for n, size in enumerate(shape))
    other = [int(rng.integers(1, 70)) if isinstance(name, str) else name for name in declared]
    check(device, declared, [shape, other], axis, bool(rng.integers(2)))


@pytest.mark.slow
@pytest.mark.parametrize("target", sorted(PROFILES))
def test_the_blocks_fit_every_targets_shared_memory(target):
    for declared, axis in [(("N",), 0), ((3, "H", "W"), 1), ((70, 200), 1), ((5, 3, 100, 3), 2)]:
        for dtype, reverse in [(pu.u32, False), (pu.u32, True), (pu.u64, True)]:
            assert pu.build(affine_scan(declared, axis, reverse, dtype), target=target).kernels


@pytest.mark.parametrize("length", [48, 256, 1024])
def test_blocks_that_a_user_wrote(device, length):
    a, (block, i, x) = pu.Input("a", pu.i32, (40 * length,)), pu.vars("block i x")
    local, carried, out = pu.Func("local", (40, length)), pu.Func("carried", (40,)), pu.Func("out", a.shape)
    r, later = pu.RVar("r", length - 1, 1), pu.RVar("later", 39, 1)
    local[block, i] = a[block * length + i]
    local[block, r] += local[block, r - 1]
    carried[block] = local[block, length - 1]
    carried[later] += carried[later - 1]
    before = pu.select(x >= length, carried[pu.maximum(x // length - 1, 0)], 0)
    out[x] = before + local[x // length, x % length]
    assert ("local_clone" in pu.autoschedule(out, target=as_gpu(device)).to_text(out)) == (length != 48)
    data = np.random.default_rng(0).integers(-99, 99, a.shape, np.int32)
    np.testing.assert_array_equal(pu.Executable(pu.build(out, target=as_gpu(device)), device)(data), data.cumsum())


def test_a_transposed_reader_leaves_the_blocks_stored():
    y, x = pu.vars("y x")
    sums, out = pu.scan(pu.Input("a", pu.f32, (512, 4096))), pu.Func("out", (4096, 512))
    out[x, y] = sums[y, x]
    assert "clone" in pu.autoschedule(sums, target=GPU).to_text(sums)
    assert "clone" not in pu.autoschedule(out, target=GPU).to_text(out)


@pytest.mark.parametrize("spelling", [pu.scan, lambda source: RunningSum(source).out])
def test_a_long_running_sum_stores_little_but_its_result(spelling):
    source = pu.Input("source", pu.f32, (1 << 25,))
    assert temporary_bytes(pu.build(spelling(source), target=GPU)) < (4 << 25) // 24


def test_a_scan_of_a_scan_stores_only_the_values_that_are_read():
    pipeline = recursive_blur.case(2, 2, by_scan=True).pipeline
    schedule = pu.autoschedule(pipeline, target=GPU)
    roots = {each.subject.name for each in schedule.directives if each.name == "compute_root"}
    assert "blur" in roots and not any("blocks0" in name or "scan" in name for name in roots)
