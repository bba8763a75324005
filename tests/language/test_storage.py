"""Storage that is smaller than it looks: reused shared memory, circular buffers, and the registers of other lanes."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from pumice.runtime.execution.executable import Executable

y, x, yo, xo, yi, xi = pu.vars("y x yo xo yi xi")
DATA = np.random.default_rng(0).integers(0, 99, (37, 1024)).astype(np.int32)
table = pu.Input("table", pu.i32, ("H", 1024))


@pytest.mark.parametrize("rows_each", [1, 4])
def test_twelve_shared_stages_take_the_memory_of_two(device, rows_each):
    s, last, expected, out = pu.Schedule(), table, DATA, pu.Func("out", table.shape)
    for n in range(12):
        stage = pu.Func(f"stage{n}", table.shape)
        stage[y, x] = last[y, x] * 3 + last[y, (x + 7 * n + 1) % 1024]
        last, expected = stage, expected * 3 + np.roll(expected, -7 * n - 1, 1)
        s[stage].compute_at(out, yi).store_in("shared").gpu_threads(x)
    out[y, x] = last[y, 1023 - x]
    s[out].split(y, yo, yi, rows_each).split(x, xo, xi, 64).gpu_blocks(yo).gpu_threads(xi)
    program = pu.build(out, schedule=s, target="portable")
    assert program.kernels[0].shared_bytes == 2 * 4096
    np.testing.assert_array_equal(Executable(program, device)(DATA), expected[:, ::-1])


def test_shared_memory_that_outlives_an_iteration_is_kept(device):
    first, second, third, out = (pu.Func(name, table.shape) for name in ("first", "second", "third", "out"))
    first[y, x] = table[0, x] + 1
    second[y, x] = first[0, 1023 - x] + table[y, x]
    third[y, x] = second[y, 1023 - x] * 2
    out[y, x] = third[y, 1023 - x]
    s = pu.Schedule()
    s[out].split(y, yo, yi, 4).split(x, xo, xi, 64).gpu_blocks(yo).gpu_threads(xi)
    for func, loop in ((first, yo), (second, yi), (third, yi)):
        s[func].compute_at(out, loop).store_in("shared").gpu_threads(x)
    program = pu.build(out, schedule=s, target="portable")
    np.testing.assert_array_equal(Executable(program, device)(DATA), (DATA[0, ::-1] + 1 + DATA) * 2)


def line_buffer(space, count):
    rows, out, s = pu.Func("rows"), pu.Func("out", table.shape), pu.Schedule()
    rows[y, x] = pu.print(pu.repeat_edge(table)[y, x] * 3, when=x == 0)
    out[y, x] = rows[y - 1, x] - 2 * rows[y, x] + 5 * rows[y + 1, x]
    s[out].split(x, xo, xi, 32).reorder(xo, xi, y).gpu_blocks(xo).gpu_threads(xi)
    s[rows].store_at(out, xo if space == "shared" else xi).compute_at(out, y).store_in(space).fold_storage(y, count)
    if space == "shared":
        s[rows].gpu_threads(x)
    return out, s


@pytest.mark.parametrize(("space", "count"), [("shared", 3), ("shared", 4), ("register", 3)])
def test_a_line_buffer_computes_each_row_once(device, capsys, space, count):
    out, s = line_buffer(space, count)
    padded, compiled = np.pad(DATA * 3, ((1, 1), (0, 0)), "edge"), pu.compile(out, schedule=s)
    np.testing.assert_array_equal(compiled(DATA), padded[:-2] - 2 * padded[1:-1] + 5 * padded[2:])
    assert len(capsys.readouterr().out.split()) == len(padded)
    assert compiled.program.kernels[0].shared_bytes == (count * 32 * 4 if space == "shared" else 0)


def test_a_fold_of_storage_must_hold_an_iteration():
    out, s = line_buffer("shared", 2)
    with pytest.raises(pu.ScheduleError, match="needs 3 positions of rows along y"):
        pu.build(out, schedule=s)
    s = pu.Schedule()
    s[next(each for each in pu.Pipeline("p", None, out).sources if each.name == "rows")].fold_storage(y, 3)
    with pytest.raises(pu.ScheduleError, match="store_at"):
        pu.build(out, schedule=s)


READS = {
    "reversed": lambda f, n: f[y, x // n * n + n - 1 - x % n],
    "neighbours": lambda f, n: f[y, x] + 2 * f[y, x + 1] + 3 * f[y, x + 2],
    "first": lambda f, n: f[y, x // n * n],
    "from data": lambda f, n: f[y, x // n * n + table[y, x] % n],
}


@pytest.mark.parametrize("has_subgroups", [True, False])
@pytest.mark.parametrize(("lanes", "dtype"), [(8, pu.i32), (8, pu.i64), (32, pu.u8), (6, pu.f32)])
@pytest.mark.parametrize("read", READS)
def test_lanes_read_each_others_registers(device, read, lanes, dtype, has_subgroups):
    held, out, s = pu.Func("held"), pu.Func("out", (table.shape[0], 100)), pu.Schedule()
    held[y, x] = pu.cast(dtype, table[y, x] + 1)
    out[y, x] = READS[read](held, lanes)
    s[out].split(x, xo, xi, lanes).gpu_blocks(y, xo).gpu_lanes(xi)
    s[held].compute_at(out, xo).store_in("register").gpu_lanes(x)
    target = device.target if has_subgroups else replace(pu.Target.portable(), quirks=device.target.quirks)
    program = pu.build(out, schedule=s, target=target)
    np.testing.assert_array_equal(Executable(program, device)(DATA), pu.interpret(out, DATA))
    if lanes == target.subgroup_size:
        assert program.kernels[0].shared_bytes == 0


def test_fetching_a_large_tile_ahead_does_not_bloat_the_kernel(device):
    copy, out, s = pu.Func("copy"), pu.Func("out", table.shape), pu.Schedule()
    copy[y, x] = table[y, x] + 1
    out[y, x] = copy[y, 1023 - x]
    s[out].split(y, yo, yi, 2).split(x, xo, xi, 2).gpu_blocks(yo).gpu_threads(xi)
    s[copy].compute_at(out, yi).store_in("shared").gpu_threads(x).pipeline()
    compiled = pu.compile(out, schedule=s)
    np.testing.assert_array_equal(compiled(DATA), DATA[:, ::-1] + 1)
    assert len(compiled.program.kernels[0].spirv) < 16 << 10


def test_nested_rounds_of_thread_loops_do_not_multiply_the_code(device):
    a, block, thread = pu.vars("a block thread")
    grid, i, j = pu.Input("grid", pu.i32, (16, 12, 40)), pu.RVar("i", 12), pu.RVar("j", 40)
    total, out, s = pu.Func("total"), pu.Func("out", (16,)), pu.Schedule()
    total[a] = pu.sum(grid[a, i, j], i, j)
    out[a] = total[a] + 1
    s[out].split(a, block, thread, 16).gpu_blocks(block).gpu_threads(thread)
    s[total].compute_at(out, block).store_in("shared").update(0).reorder(a, i, j).gpu_threads(a, i, j)
    compiled, values = pu.compile(out, schedule=s), np.random.default_rng(0).integers(-99, 99, grid.shape, np.int32)
    np.testing.assert_array_equal(compiled(values), values.sum((1, 2)) + 1)
    assert len(compiled.program.kernels[0].spirv) < 10_000
