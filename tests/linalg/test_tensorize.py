import numpy as np
import pumice as pu
import pytest
from pumice.runtime.profiles import PROFILES

i, j, io, jo, ko, ii, ji, ki = pu.vars("i j io jo ko ii ji ki")
k = pu.RVar("k", 24)


def product(term=lambda a, b: a[i, k] * b[k, j], dtype=pu.f32):
    a, b = pu.Input("a", dtype, (24, 24)), pu.Input("b", dtype, (24, 24))
    c, s = pu.Func("c", (24, 24)), pu.Schedule()
    c[i, j] = pu.sum(term(a, b), k)
    return c, s, s[c].update(0).tile((i, j, k), (io, jo, ko), (ii, ji, ki), (16, 16, 8))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (lambda a, b: a[i, k] + b[k, j], "c.update.0. is not a sum of products"),
        (lambda a, b: (a[i, k] + a[j, k]) * b[k, j], r"the operand a\[i, k\] \+ a\[j, k\] uses both ii and ji"),
        (lambda a, b: a[i, k] * b[k, i], r"both operands, a\[i, k\] and b\[k, i\], use ii"),
    ],
)
def test_a_faulty_operand_is_named(term, message):
    c, s, update = product(term)
    update.tensorize(ii, ji, ki, matrix_units=False)
    with pytest.raises(pu.ScheduleError, match=message):
        pu.build(c, schedule=s)


@pytest.mark.parametrize(
    ("directives", "message"),
    [
        (lambda u: u.tensorize(ii, ji, ki), r"operand a\[i, k\] is f32, and matrix units never narrow"),
        (lambda u: u.tensorize(ii, ki, ji, False), "ki must be a pure loop"),
        (lambda u: u.tensorize(ii, ji, jo, False), "jo must be a reduction's loop"),
        (lambda u: u.gpu_blocks(io).gpu_threads(jo).tensorize(ii, ji, ki, False), "jo is bound to threads"),
        (lambda u: u.gpu_blocks(io, jo).gpu_matrix(ii, ji), "no stage of this kernel is tensorized"),
        (lambda u: u.gpu_matrix(io, jo).tensorize(ii, ji, ki, False), "gpu_matrix takes all of a workgroup's threads"),
    ],
)
def test_a_faulty_loop_is_named(directives, message):
    c, s, update = product()
    directives(update)
    with pytest.raises(pu.ScheduleError, match=message):
        pu.build(c, schedule=s)


def test_a_tile_of_unknown_size_is_refused():
    a, c, s = pu.Input("a", pu.f32, ("N", 24)), pu.Func("c", ("N", "N")), pu.Schedule()
    c[i, j] = pu.sum(a[i, k] * a[j, k], k)
    s[c].update(0).tensorize(i, j, k, False)
    with pytest.raises(pu.ScheduleError, match="i has the extent N, which is not a constant"):
        pu.build(c, schedule=s)


@pytest.mark.parametrize("dtype", [pu.f32, pu.f16], ids=str)
def test_a_tile_in_registers_feeds_a_row_reduction(device, normal, close, dtype):
    a, b, r = pu.Input("a", dtype, ("N", 8)), pu.Input("b", dtype, (8, 16)), pu.RVar("r", 16)
    d, c, top, out = pu.RVar("d", 8), pu.Func("c"), pu.Func("top"), pu.Func("out", ("N", 16))
    c[i, j] = pu.sum(pu.cast(pu.f32, a[i, d]) * pu.cast(pu.f32, b[d, j]), d)
    top[i] = pu.max_over(c[i, r], r)
    out[i, j] = c[i, j] - top[i]
    s = pu.Schedule()
    s[out].split(i, io, ii, 16).gpu_blocks(io).gpu_matrix(ii, j)
    tile = s[c].compute_at(out, io).store_in("register").update(0).split(i, i, ii, 16).split(j, j, ji, 16)
    tile.tensorize(ii, ji, d, dtype is pu.f16, (1, 2))
    s[top].compute_at(out, io).store_in("register").update(0).gpu_matrix(i, r)
    left, right = normal(dtype, 21, 8), normal(dtype, 8, 16)
    exact = left.astype(np.float64) @ right
    close(pu.compile(out, schedule=s, device=device, checked=True)(left, right), exact - exact.max(1, keepdims=True))


def test_a_register_tile_read_across_threads_is_refused():
    a, c, out, s = pu.Input("a", pu.f32, (16, 24)), pu.Func("c"), pu.Func("out", (16, 16)), pu.Schedule()
    c[i, j] = pu.sum(a[i, k] * a[j, k], k)
    out[i, j] = c[j, i]
    s[out].split(i, io, ii, 16).gpu_blocks(io).gpu_matrix(ii, j)
    s[c].compute_at(out, io).store_in("register").update(0).tensorize(i, j, k, False)
    with pytest.raises(pu.ScheduleError, match="out uses a point of c that is in another thread's registers"):
        pu.build(out, schedule=s)


def test_a_tile_that_the_device_pads_still_stays_in_registers():
    a, c, out, s = pu.Input("a", pu.f16, (12, 24)), pu.Func("c"), pu.Func("out", (12, 12)), pu.Schedule()
    c[i, j] = pu.sum(pu.cast(pu.f32, a[i, k]) * pu.cast(pu.f32, a[j, k]), k)
    out[i, j] = c[i, j] * 2
    s[out].split(i, io, ii, 12).gpu_blocks(io).gpu_matrix(ii, j)
    s[c].compute_at(out, io).store_in("register").update(0).tensorize(i, j, k, subgroups=(2, 2))
    (kernel,) = pu.build(out, schedule=s, target=PROFILES["nvidia-hopper"]).kernels
    assert kernel.workgroup_size == (128, 1, 1)


def test_each_part_of_a_workgroup_stages_its_own_tile(device, normal, close):
    a, c, out, s = pu.Input("a", pu.f32, (2, 4, 24)), pu.Func("c"), pu.Func("out", (2, 4, 4)), pu.Schedule()
    n = pu.Var("n")
    c[n, i, j] = pu.sum(a[n, i, k] * a[n, j, k], k)
    out[n, i, j] = c[n, i, j] + c[n, j, i]
    s[out].gpu_threads(n, i)
    s[c].compute_at(out, n).update(0).split(k, ko, ki, 4).tensorize(i, j, ki, False).pipeline(2)
    x = normal(pu.f32, 2, 4, 24)
    close(pu.compile(out, schedule=s, device=device, checked=True)(x), 2 * x @ x.mT)


def test_a_split_depth_is_summed_before_an_epilogue_that_reads_registers(device, normal, close):
    a, c, total, out = pu.Input("a", pu.f16, (8, 24)), pu.Func("c"), pu.Func("total"), pu.Func("out", (8, 8))
    c[i, j] = pu.sum(pu.cast(pu.f32, a[i, k]) * pu.cast(pu.f32, a[j, k]), k)
    total[()] = pu.sum(a[0, k], k)
    out[i, j] = c[i, j] + total[()]
    s = pu.Schedule()
    s[out].epilogue_of(c)
    s[c].update(0).split(i, io, ii, 8).gpu_blocks(io).tensorize(ii, j, k, subgroups=(1, 1, 2))
    s[total].compute_at(out, io).store_in("register").update(0).gpu_threads(k)
    x = normal(pu.f16, 8, 24)
    exact = x.astype(np.float64)
    close(pu.compile(out, schedule=s, device=device, checked=True)(x), exact @ exact.T + exact[0].sum())


def test_a_sum_in_a_type_that_no_matrix_unit_has_runs_as_scalar_code(device, normal):
    a, c, s = pu.Input("a", pu.i8, (8, 24)), pu.Func("c", (8, 8), dtype=pu.i8), pu.Schedule()
    c[i, j] = 0
    c[i, j] += a[i, k] * a[j, k]
    s[c].update(0).split(k, ko, ki, 4).tensorize(i, j, ki)
    compiled, x = pu.compile(c, schedule=s, device=device), normal(pu.i8, 8, 24)
    assert "cooperative_matrix" not in compiled.program.kernels[0].features
    np.testing.assert_array_equal(compiled(x), x @ x.T)


def test_a_tile_may_not_update_registers_that_each_thread_has_a_copy_of():
    a, c, out, s = pu.Input("a", pu.f32, (8, 24)), pu.Func("c"), pu.Func("out", (8, 8)), pu.Schedule()
    c[i, j] = a[i, j]
    c[i, j] *= 2
    c[i, j] += a[i, k] * a[j, k]
    out[i, j] = c[j, i]
    s[out].gpu_tile((i, j), (io, jo), (ii, ji), (8, 8))
    s[c].compute_at(out, jo).store_in("register").update(1).tensorize(i, j, k, False)
    with pytest.raises(pu.ScheduleError, match=r"only a part of c.update.1. on its own copy"):
        pu.build(out, schedule=s)
