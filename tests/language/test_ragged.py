"""RVars whose start and extent depend on data."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest

y, x, yo, yi, ko, ki, u = pu.vars("y x yo yi ko ki u")
rng = np.random.default_rng(0)
offsets, values = pu.Input("offsets", pu.i32, ("R",)), pu.Input("values", pu.i32, ("N",))
ROWS = offsets.shape[0] - 1
# Nothing could finish if time followed this.
HUGE = 1 << 30


def row(at=y, most=HUGE):
    return pu.RVar("k", offsets[at + 1] - offsets[at], start=offsets[at], max=most)


def rows_of(count=37, longest=70):
    lengths = rng.integers(0, longest, count) * (rng.random(count) < 0.7)
    starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    data = rng.integers(-50, 50, starts[-1], np.int32)
    return starts, data, np.split(data, starts[1:-1])


def over_rows(reduction, most=HUGE):
    out, k = pu.Func("out", (ROWS,)), row(most=most)
    out[y] = reduction(k)
    return out, k


def test_sums_extremes_and_positions(load):
    starts, data, rows = rows_of()
    cases = [
        (lambda k: pu.sum(values[k], k), [each.sum() for each in rows]),
        (lambda k: pu.sum(1, k) + 0 * values[0], [len(each) for each in rows]),
        (lambda k: pu.max_over(values[k], k), [each.max(initial=-(2**31)) for each in rows]),
        (lambda k: pu.argmin(values[k], k), [at + (r.argmin() if len(r) else 0) for at, r in zip(starts, rows)]),
    ]
    for reduction, expected in cases:
        assert load(over_rows(reduction)[0])(starts, data).tolist() == expected


def test_the_extent_is_clamped_and_reads_stay_inside(load):
    starts, data = np.int32([0, 9, 3, 2**31 - 1, -(2**31), -5, 2]), np.arange(1, 11, dtype=np.int32)
    extents = np.clip(np.diff(starts), 0, 4)  # The differences wrap, as they do in the pipeline.
    expected = [data[np.clip(at + np.arange(n, dtype=np.int32), 0, 9)].sum() for at, n in zip(starts, extents)]
    assert load(over_rows(lambda k: pu.sum(values[k], k), most=4)[0])(starts, data).tolist() == expected


def test_an_extent_of_vars_alone_and_one_inside_another(load):
    out, j = pu.Func("out", (9,)), pu.RVar("j", y, max=100)
    k = pu.RVar("k", y - j, start=j, max="N")
    out[y] = pu.sum(pu.sum(values[k], k) * j, j)
    data = rng.integers(0, 9, 12, np.int32)
    assert load(out)(data).tolist() == [sum(data[j:n].sum() * j for j in range(n)) for n in range(9)]


def test_updates_in_order_and_scatters(load):
    starts, data, rows = rows_of()
    hashed, k = pu.Func("hashed", (ROWS,)), row()
    hashed[y] = 1
    hashed[y] = (hashed[y] * 31 + values[k]) % 1009
    owner, r = pu.Func("owner", (values.shape[0] - 5,)), pu.RVar("r", ROWS)
    owner[x] = -1
    owner[row(r)] += r + 1  # The last five are outside, and so are skipped.
    found = load([hashed, owner])(starts, data)
    assert found[0].tolist() == [
        int(np.frompyfunc(lambda h, v: (h * 31 + v) % 1009, 2, 1).reduce(r, initial=1)) for r in rows
    ]
    assert found[1].tolist() == np.repeat(np.arange(len(rows)), np.diff(starts))[:-5].tolist()


SCHEDULES = {
    "none": lambda stage, k: stage,
    "unrolled": lambda stage, k: stage.unroll(k, 4),
    "lanes": lambda stage, k: stage.split(k, ko, ki, 8).split(y, yo, yi, 4).gpu_blocks(yo).gpu_threads(yi, ki),
    "long inner loop": lambda stage, k: stage.split(k, ko, ki, 1 << 20),
    "inner loop outside": lambda stage, k: stage.split(k, ko, ki, 3).reorder(ki, ko),
}


@pytest.mark.parametrize("directives", SCHEDULES.values(), ids=SCHEDULES)
def test_time_follows_the_extent_under_any_schedule(check, directives):
    (starts, data, rows), (out, k), s = rows_of(), over_rows(lambda k: pu.sum(values[k], k)), pu.Schedule()
    directives(s[out].update(0), k)
    check(out, s, [each.sum() for each in rows], starts, data)


def test_float_sums_of_long_rows_stay_accurate(device):
    floats, out, k = pu.Input("floats", pu.f32, ("N",)), pu.Func("out", (ROWS,)), row()
    out[y] = pu.sum(floats[k], k)
    starts = np.int32([0, 3, 3, 2_000_003])
    found = pu.compile(out, schedule=pu.Schedule(), device=device)(starts, np.full(starts[-1], 0.1, np.float32))
    np.testing.assert_allclose(found, 0.1 * np.diff(starts), rtol=2e-5)


def staged_inside(bind):
    doubled, out, k, s = pu.Func("doubled"), pu.Func("out", (ROWS, 8)), row(most=1000), pu.Schedule()
    doubled[x] = 2 * x
    out[y, x] = pu.sum(values[k] * doubled[7 - x], k)
    bind(s[out].update(0))
    s[doubled].compute_at(out, k).store_in("shared").gpu_threads(x)
    return out, s


def test_a_barrier_needs_an_extent_that_all_threads_share(check):
    starts, data, rows = rows_of()
    out, s = staged_inside(lambda stage: stage.gpu_blocks(y).gpu_threads(x))
    check(out, s, np.outer([each.sum() for each in rows], 2 * np.arange(8)[::-1]), starts, data)
    out, s = staged_inside(lambda stage: stage.split(y, yo, yi, 2).gpu_blocks(yo).gpu_threads(yi, x))
    with pytest.raises(pu.ScheduleError, match=r"differs between the threads.*barrier"):
        pu.build(out, schedule=s)


def test_a_loop_that_could_not_end_early_is_refused():
    (out, k), s = over_rows(lambda k: pu.sum(values[k], k)), pu.Schedule()
    s[out].update(0).split(y, yo, yi, 2).reorder(k, yi).unroll(yi)
    with pytest.raises(pu.ScheduleError, match=r"depends on yi, which is inside it"):
        pu.build(out, schedule=s)


def test_what_is_refused_when_it_is_defined():
    with pytest.raises(pu.DefinitionError, match="give max="):
        pu.RVar("k", offsets[y])
    with pytest.raises(pu.DefinitionError, match="the max of k"):
        pu.RVar("k", 3, max=offsets[0])
    with pytest.raises(pu.DefinitionError, match="uses the Var y"):
        pu.Func("f")[x] = pu.sum(1, row())
    with pytest.raises(pu.DefinitionError, match="use until="):
        pu.fold(row(0), values, lambda state: state)


def test_a_radius_from_a_float_and_a_shape_with_a_shift(load):
    sigma, out = pu.Param("sigma", pu.f32), pu.Func("out", (values.shape[0] >> 1,))
    k = pu.RVar("k", pu.cast(pu.i32, 3 * sigma), max=50)
    out[x] = pu.sum(pu.repeat_edge(values)[2 * x + k], k)
    assert load(out)(np.arange(7, dtype=np.int32), 1.1).tolist() == [3, 9, 15]


def test_a_sparse_product_on_a_gpus_schedule(device):
    columns, vector = pu.Input("columns", pu.i32, ("N",)), pu.Input("vector", pu.i32, ("M",))
    out, _ = over_rows(lambda k: pu.sum(values[k] * pu.repeat_edge(vector)[columns[k]], k))
    (starts, data, _), dense = rows_of(3000, 300), rng.integers(0, 9, 500, np.int32)
    at = rng.integers(0, 500, len(data), np.int32)
    target = replace(device.target, is_cpu=False, family="nvidia")
    estimates = {"R": len(starts), "N": len(data), "M": 500}
    found = pu.Executable(pu.build(out, target=target, estimates=estimates), device)(starts, data, at, dense)
    assert found.tolist() == [each.sum() for each in np.split(data * dense[at], starts[1:-1])]
    assert "gpu_threads(thread, sharer).unroll(burst).balance(k" in str(
        pu.autoschedule(out, target=target, estimates=estimates)
    )


def skewed_rows():
    lengths = rng.integers(0, 9, 150)
    lengths[[3, 31, 32, 63, 64, 149]] = 700, 13, 90, 260, 17, 333
    starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    data = rng.integers(-50, 50, starts[-1], np.int32)
    return starts, data, np.split(data, starts[1:-1])


@pytest.mark.parametrize(("together", "threads"), [(16, 4), (70, 1), (3, 3)])
def test_a_workgroup_takes_the_long_rows(check, together, threads):
    starts, data, rows = skewed_rows()
    least = [at + (each[:300].argmin() if len(each) else 0) for at, each in zip(starts, rows)]
    sums = [each[:300].sum() for each in rows]
    for reduction, expected in ((pu.sum, sums), (pu.argmin, least)):
        (out, k), s = over_rows(lambda k, reduction=reduction: reduction(values[k], k), most=300), pu.Schedule()
        stage = s[out].update(0).split(y, yo, yi, together).gpu_blocks(yo).gpu_threads(yi)
        if threads > 1:
            stage.split(k, k, ki, threads).gpu_threads(yi, ki)
        stage.unroll(k, 2).balance(k, 1)
        assert check(out, s, expected, starts, data).kernels[0].shared_bytes


def on_a_gpu(out, device, starts, data):
    target = replace(device.target, is_cpu=False, family="nvidia")
    schedule = pu.autoschedule(out, target=target, estimates={"R": 1 << 20, "N": 1 << 23})
    assert "balance" in str(schedule)
    return pu.compile(out, schedule=schedule, device=device, checked=True)(starts, data)


def test_rows_that_several_results_share_are_balanced(device):
    (starts, data, rows), out, k = skewed_rows(), pu.Func("out", (ROWS, 20)), row()
    table = rng.integers(0, 9, (8, 20), np.int32)
    out[y, x] = 1 + pu.sum(pu.constant(table)[values[k] % 8, x], k)
    assert on_a_gpu(out, device, starts, data).tolist() == [(1 + table[each % 8].sum(0)).tolist() for each in rows]


def test_a_sum_over_all_rows_is_spread_and_balanced(device):
    (starts, data, rows), out, r = skewed_rows(), pu.Func("out", (2,)), pu.RVar("r", ROWS)
    k = row(r)
    out[x] = pu.sum(values[k] * (r + x), r, k)
    expected = [sum(each.sum() * (n + shift) for n, each in enumerate(rows)) for shift in range(2)]
    assert on_a_gpu(out, device, starts, data).tolist() == expected


@pytest.mark.parametrize("kind", ["integer sum", "float sum", "assignment", "search"])
def test_ragged_scatters_run_in_parallel(device, kind):
    (starts, data, _), bins, r = skewed_rows(), pu.Func("bins", (1000,)), pu.RVar("r", ROWS)
    k, owners = row(r), np.repeat(np.arange(150), np.diff(starts))
    at, places = (values[k] + 50) % 1000, data + 50
    expected = np.zeros(1000)
    if kind.endswith("sum"):
        bins[x] = 0.0 if kind == "float sum" else 0
        bins[at] += r
        np.add.at(expected, places, owners)
    elif kind == "assignment":
        bins[x] = 0
        bins[at] = k + r
        expected[places] = np.arange(len(data)) + owners
    else:
        best = pu.Func("best", (1000,))
        best[x] = -1, 0
        best[at] = pu.when(r % 7 > best[at][0], (r % 7, k))
        bins[x] = best[x][1]
        order = np.argsort(-(owners % 7), kind="stable")[::-1]
        expected[places[order]] = order
    np.testing.assert_array_equal(on_a_gpu(bins, device, starts, data), expected)


@pytest.mark.parametrize("rows_expected", [8, 1 << 20])
def test_an_operation_that_does_not_commute_needs_no_schedule(device, rows_expected):
    starts, data, rows = skewed_rows()
    out, _ = over_rows(lambda k: pu.reduce(values[k], k, op=lambda a, b: pu.select(b != 0, b, a), identity=0))
    target = replace(device.target, is_cpu=False, family="nvidia")
    program = pu.build(out, target=target, estimates={"R": rows_expected, "N": 1 << 23})
    assert pu.Executable(program, device)(starts, data).tolist() == [[0, *r[r != 0]][-1] for r in rows]


def test_all_rows_add_to_the_same_places(device):
    (starts, data, rows), out, r = skewed_rows(), pu.Func("out", ("N",)), pu.RVar("r", ROWS)
    k = pu.RVar("k", offsets[r + 1] - offsets[r], max="N")
    out[x] = 0
    out[k] += values[k] + r
    expected = sum((np.arange(len(data)) < len(each)) * (data + n) for n, each in enumerate(rows))
    np.testing.assert_array_equal(on_a_gpu(out, device, starts, data), expected)


def test_what_cannot_be_balanced_is_refused():
    def refused(out, message, directives):
        s = pu.Schedule()
        directives(s[out].update(0).split(y, yo, yi, 8).gpu_blocks(yo).gpu_threads(yi))
        with pytest.raises(pu.ScheduleError, match=message):
            pu.build(out, schedule=s)

    out, k = over_rows(lambda k: pu.sum(values[k], k))
    refused(out, "yi is no loop of an RVar whose extent depends on data", lambda stage: stage.balance(yi, 4))
    refused(out, "k must stay a serial loop", lambda stage: stage.balance(k, 4).split(k, ko, ki, 4))
    refused(out, "ko is outside it", lambda stage: stage.split(k, ko, ki, 64).balance(ki, 4))
    hashed = pu.Func("hashed", (ROWS,))
    hashed[y] = 1
    hashed[y] = hashed[y] * 31 + values[k]
    refused(hashed, "shares a row's steps between threads", lambda stage: stage.balance(k, 4))


def test_text():
    pipeline, _ = pu.parse("""
        pipeline sums(offsets: i32[R], values: i32[N]) -> out[R - 1] {
            k = RVar(offsets[y + 1] - offsets[y], start=offsets[y], max=N)
            out[y] = sum(values[k], k)
        }""")
    starts, data, rows = rows_of()
    assert pu.to_text(again := pu.parse(pu.to_text(pipeline))[0]) == pu.to_text(pipeline)
    assert pu.interpret(again, starts, data).tolist() == [each.sum() for each in rows]


def test_a_gradient_and_its_text(load):
    weights, squares, loss = pu.Input("weights", pu.f32, (5,)), pu.Func("squares", (ROWS,)), pu.Func("loss")
    k, r = row(most=5), pu.RVar("r", ROWS)
    squares[y] = pu.sum(weights[k] ** 2, k)
    loss[()] = pu.sum(squares[r] * (r + 1), r)
    pipeline, _ = pu.parse(pu.to_text(pu.grad(loss, weights)))
    assert load(pipeline)(np.int32([0, 2, 2, 4]), np.float32([1, 2, 3, 4, 5])).tolist() == [2, 4, 18, 24, 0]


def test_partial_results_past_the_extent_are_the_identity(device):
    (out, k), s, (starts, data, rows) = over_rows(lambda k: pu.min_over(values[k], k), 70), pu.Schedule(), rows_of()
    partial = s[out].update(0).split(k, ko, ki, 16).rfactor(ko, u)
    s[partial].compute_root()
    expected = [each.min(initial=2**31 - 1) for each in rows]
    np.testing.assert_array_equal(pu.compile(out, schedule=s)(offsets=starts, values=data), expected)


def test_a_split_loop_that_is_trimmed_to_one_iteration(device):
    k, out = pu.RVar("k", pu.cast(pu.i32, 2) % 9 - 1, start=pu.clamp(values[y], 0, 2), max=6), pu.Func("out", (3,))
    out[y] = pu.sum(k + 1, k)
    s = pu.Schedule()
    s[out].update(0).split(k, ko, ki, 4)
    assert pu.compile(out, schedule=s, device=device)(np.array([2, 0, 1], np.int32)).tolist() == [3, 1, 2]


def test_a_search_whose_start_depends_on_an_earlier_rvar(device):
    table, row = pu.Input("table", pu.i32, (3, 8)), pu.RVar("row", 3)
    column, best = pu.RVar("column", 2, start=2 * row, max=2), pu.Func("best")
    best[()] = pu.argmax(table[row, column], row, column)
    values = np.zeros((3, 8), np.int32)
    values[0, 7], values[2, 5] = 9, 4
    assert [int(each) for each in pu.compile(best)(values)] == [2, 5]


def test_partial_results_past_the_extent_are_still_initialised(device):
    lengths, total = pu.Input("lengths", pu.i32, (6,)), pu.Func("total", (6,))
    r, schedule = pu.RVar("r", lengths[y], max=8), pu.Schedule()
    total[y] = 1
    total[y] += r + 1
    schedule[total].update(0).rfactor(r, u)
    run = pu.compile(total, schedule=schedule, device=device)
    assert run(np.full(6, 8, np.int32)).tolist() == [37] * 6  # This leaves stale partial results behind.
    assert run(np.int32([0, 1, 2, 5, 8, -1])).tolist() == [1, 2, 4, 16, 37, 1]


def test_an_unrolled_tail_writes_no_register_that_it_lacks(check):
    starts, data, rows = rows_of()
    total, out, k, s = pu.Func("total"), pu.Func("out", (ROWS,)), row(), pu.Schedule()
    total[y] = 0
    total[y] += values[k]
    out[y] = total[y]
    s[out].gpu_tile(y, yo, yi, 2)
    s[total].compute_at(out, yi).unroll(y, 4).update(0).unroll(k, 4).unroll(y, 4)
    check(out, s, [each.sum() for each in rows], starts, data)


def test_a_tested_position_may_be_in_an_empty_array(load):
    out, k = pu.Func("out", (ROWS,)), row()
    out[y] = pu.sum(pu.select((k >= 0) & (k < values.shape[0]), values[k], 10), k)
    summed, starts = load(out), np.int32([0, 1, 4])
    assert summed(starts, np.int32([])).tolist() == [10, 30]
    assert summed(starts, np.int32([1, 2])).tolist() == [1, 22]
