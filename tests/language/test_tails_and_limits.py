"""Partial tiles, barriers in them, and grids and loops beyond what a driver takes."""

import numpy as np
import pumice as pu
import pytest
from pumice.runtime.execution.executable import Executable

y, x, yo, xo, yi, xi, u, v, ko, ki = pu.vars("y x yo xo yi xi u v ko ki")


@pytest.mark.parametrize("length", [130, 1])
@pytest.mark.parametrize("tail", ["guard", "shift"])
def test_a_tile_larger_than_the_output_writes_nothing_outside_it(each_device, length, tail):
    a, f, s = pu.Input("a", pu.i32, ("N",)), pu.Func("f", ("N",)), pu.Schedule()
    f[x] = 2 * a[x]
    s[f].split(x, xo, xi, 256, tail).split(xi, u, v, 128).reorder(v, u).gpu_blocks(xo).gpu_threads(v)
    memory = each_device.array(np.full(300, -1, np.int32))
    pu.compile(f, schedule=s, device=each_device)(np.arange(length, dtype=np.int32), out=memory[:length])
    assert memory.numpy().tolist() == [*range(0, 2 * length, 2), *[-1] * (300 - length)]


def test_an_update_is_not_repeated_by_an_overhanging_split(check):
    f, s = pu.Func("f", (32,)), pu.Schedule()
    f[x] = x
    f[x] += 1
    s[f].update().split(x, xo, xi, 4).split(xi, u, v, 6).gpu_blocks(xo).gpu_threads(v)
    check(f, s, np.arange(32) + 1)


def test_neighbours_are_visible_in_shared_memory(check):
    f, g, s = pu.Func("f"), pu.Func("g", (32, 32)), pu.Schedule()
    f[y, x] = x + 1000 * y
    g[y, x] = f[y, x] + f[y - 1, x - 1]
    s[g].gpu_tile((y, x), (yo, xo), (yi, xi), (8, 16))
    s[f].compute_at(g, xo).gpu_threads(y, x).store_in("shared")
    check(g, s, np.fromfunction(lambda y, x: 2 * x + 2000 * y - 1001, (32, 32)))


def test_a_barrier_in_a_partial_tile(check):
    a, k, sums, s = pu.Input("a", pu.f32, ("H", "W")), pu.RVar("k", "W"), pu.Func("sums", ("H",)), pu.Schedule()
    sums[y] = pu.sum(a[y, k], k)
    s[sums].update().gpu_tile(y, yo, yi, 16).split(k, ko, ki, 16)
    s[s.stage(a, vars=(y, x))].compute_at(sums, ko).store_in("shared").gpu_threads(x)
    check(sums, s, [50] * 37, np.ones((37, 50), np.float32))


@pytest.mark.parametrize("axis", range(3))
def test_more_workgroups_than_one_dispatch_may_have(check, axis):
    index, shape = (u, y, x), [70_000 if each == axis else 1 for each in range(3)]
    f, s = pu.Func("f", shape), pu.Schedule()
    f[index] = index[axis]
    s[f].gpu_blocks(*index)
    check(f, s, np.arange(70_000).reshape(shape))


def test_one_invocation_runs_a_long_loop(check):
    a, k, total, s = pu.Input("a", pu.i32, ("N",)), pu.RVar("k", "N"), pu.Func("total", (1,)), pu.Schedule()
    total[x] = pu.sum(a[k], k)
    s[total].update().gpu_blocks(x)
    check(total, s, [100_000], np.ones(100_000, np.int32))


def test_more_inputs_than_a_portable_kernel_may_bind(each_device, integers):
    inputs, out = [pu.Input(f"a{n}", pu.i32, ("N",)) for n in range(9)], pu.Func("out", ("N",))
    out[x] = sum(a[x] * n for n, a in enumerate(inputs))
    program, data = pu.build(out, target=pu.Target.portable()), integers(9, 21)
    assert all(kernel.bindings.count("buffer") <= 4 for kernel in program.kernels)
    np.testing.assert_array_equal(Executable(program, each_device)(*data), np.arange(9) @ data)


@pytest.mark.parametrize("role", ["gpu_threads", "gpu_lanes", "gpu_subgroups", "unroll"])
@pytest.mark.parametrize("place", ["root", "shared", "epilogue"])
def test_an_empty_reduction_leaves_its_initial_value_under_any_role(check, integers, role, place):
    a, k, n, block, thread = pu.Input("a", pu.i32, ("N",)), pu.RVar("k", 0), *pu.vars("n block thread")
    total, out = pu.Func("total"), pu.Func("out", a.shape)
    total[n] = a[n] + 7
    total[n] += a[n] * k
    out[n] = total[n] * 2
    schedule = pu.Schedule()
    update = schedule[total].update(0)
    if place == "shared":
        schedule[out].gpu_tile(n, block, thread, 2)
        schedule[total].compute_at(out, block).gpu_threads(n)
    else:
        update.gpu_blocks(n)
        schedule[total].compute_root()
    if place == "epilogue":
        schedule[out].epilogue_of(total)
    getattr(update, role)(k)
    data = integers(5)
    check(out, schedule, (data + 7) * 2, data)


def test_an_empty_reduction_does_not_hide_that_threads_must_take_turns(check, integers):
    a, k, n, block, turn, thread = pu.Input("a", pu.i32, ("N",)), pu.RVar("k", 0), *pu.vars("n block turn thread")
    total, out = pu.Func("total"), pu.Func("out", a.shape)
    total[n] = a[n] + 7
    total[n] += a[n] * k
    out[n] = total[n] * 2
    schedule = pu.Schedule()
    schedule[out].split(n, block, thread, 8).split(thread, turn, thread, 2).gpu_blocks(block).gpu_threads(thread)
    schedule[total].compute_at(out, block).gpu_threads(n)
    schedule[total].update(0).gpu_threads(n, k)
    data = integers(21)
    check(out, schedule, (data + 7) * 2, data)
