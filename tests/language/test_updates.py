"""Reductions, updates and recurrences."""

import numpy as np
import pumice as pu
import pytest
from numpy.testing import assert_allclose, assert_array_equal

i, j, y, x = pu.vars("i j y x")


def test_inline_reductions_and_their_identities(load, integers):
    a, k = pu.Input("a", pu.u8, ("H", "W")), pu.RVar("k", "W")
    reductions = (pu.sum, pu.prod, pu.max_over, pu.min_over, pu.argmax, pu.argmin)
    outputs = [pu.Func(reduce.__name__, ("H",)) for reduce in reductions]
    for out, reduce in zip(outputs, reductions):
        out[y] = reduce(a[y, k], k)
    function, data = load(outputs), integers(5, 301, dtype=np.uint8) * 26 + 1
    wide = data.sum(1, np.uint32), data.prod(1, np.uint32)
    positions = data.argmax(1).astype(np.int32), data.argmin(1).astype(np.int32)
    for result, expected in zip(function(data), (*wide, data.max(1), data.min(1), *positions)):
        assert_array_equal(result, expected, strict=True)
    assert [result.tolist() for result in function(data[:1, :0])] == [[0], [1], [0], [255], [0], [0]]


def test_argmax_over_two_rvars_and_with_nan(load):
    a, r, s = pu.Input("a", pu.f32, (3, 4)), pu.RVar("r", 2, start=1), pu.RVar("s", 4)
    out = pu.Func("out")
    out[()] = pu.argmax(a[r, s], s, r)
    search, data = load(out), np.float32([[9, 9, 9, 9], [1, 2, 5, 5], [5, 0, 0, 0]])
    assert list(map(int, search(data))) == [2, 1]
    data[2, 1:] = np.nan
    assert list(map(int, search(data))) == [1, 2]


def test_reductions_nested_and_inside_expressions(load, integers):
    a, r, s = pu.Input("a", pu.i32, ("H", "W")), pu.RVar("r", "H"), pu.RVar("s", "W")
    out = pu.Func("out", a.shape)
    out[y, x] = a[y, x] - pu.max_over(pu.sum(a[r, s], s) * a[r, x], r) + pu.sum(a[y, s], s)
    data = integers(7, 11)
    rows = data.sum(1, keepdims=True)
    assert_array_equal(load(out)(data), data - (rows * data).max(0) + rows)


def test_a_matrix_product_as_an_update(load, integers):
    a, b, k = pu.Input("a", pu.f32, ("M", "K")), pu.Input("b", pu.f32, ("K", "N")), pu.RVar("k", "K")
    product = pu.Func("product", ("M", "N"))
    product[i, j] = 1.0
    product[i, j] += a[i, k] * b[k, j]
    multiply = load(product)
    for m, depth, n in [(37, 19, 23), (2, 0, 3), (0, 3, 2)]:
        left, right = integers(m, depth, dtype=np.float32), integers(depth, n, dtype=np.float32)
        assert_array_equal(multiply(left, right), left @ right + 1)


def test_histogram_equalisation(load, integers):
    img, r, s = pu.Input("img", pu.u8, ("H", "W")), pu.RVar("r", "H"), pu.RVar("s", "W")
    counts, out = pu.Func("counts", (256,)), pu.Func("out", img.shape)
    counts[x] = 0
    counts[img[r, s]] += 1
    out[y, x] = pu.scan(counts)[img[y, x]]
    data = integers(31, 45, dtype=np.uint8) * 28
    assert_array_equal(load(out)(data), np.bincount(data.ravel(), minlength=256).cumsum()[data])


def test_the_last_write_of_a_scatter_wins(load):
    where, r, out = pu.Input("where", pu.i32, ("N",)), pu.RVar("r", "N"), pu.Func("out", (4,))
    out[x] = -1
    out[pu.clamp(where[r], 0, 3)] = pu.when((where[r] >= 0) & (where[r] < 4), r)
    assert load(out)(np.int32([2, 0, 2, -7, 10**9, 0])).tolist() == [5, -1, 2, -1]


def test_when_guards_reads_and_writes(load):
    a, r, out = pu.Input("a", pu.i32, (3,)), pu.RVar("r", 9, start=-2), pu.Func("out", (5,))
    out[x] = 10
    out[x] += pu.when(x < 3, a[x])
    out[r] *= pu.when((r >= 2) & (r < 5), a[r - 2])
    assert load(out)(np.int32([1, 2, 3])).tolist() == [11, 12, 13, 20, 30]


def test_rvars_ascend_nested_in_creation_order(load):
    outer, inner, digits = pu.RVar("outer", 2), pu.RVar("inner", 3, start=1), pu.Func("digits")
    digits[()] = 0
    digits[()] = digits[()] * 10 + inner + 3 * outer
    assert load(digits)() == 123456


def test_a_tuple_is_evaluated_before_it_is_stored(load):
    r, pair = pu.RVar("r", 10), pu.Func("pair", (3,))
    pair[x] = 0, x
    pair[x] = pu.when(r >= 0, (pair[x][1], pair[x][0] + pair[x][1]))
    pair[x] = pair[x][::-1]
    assert_array_equal(load(pair)(), [[0, 89, 178], [0, 55, 110]])


def test_recurrences_along_each_axis_of_a_func_without_a_shape(load, integers):
    a = pu.Input("a", pu.i32, ("H", "W"))
    r, s = pu.RVar("r", a.shape[0] - 1, start=1), pu.RVar("s", a.shape[1] - 1, start=1)
    table, out = pu.Func("table"), pu.Func("out", ("H",))
    table[y, x] = a[y, x]
    table[r, x] += table[r - 1, x]
    table[y, s] += table[y, s - 1]
    out[y] = table[y, a.shape[1] - 1]
    data = integers(13, 7)
    assert_array_equal(load(out)(data), data.sum(1).cumsum())


def test_updates_of_single_points_and_rows(load):
    f, out = pu.Func("f"), pu.Func("out", (2, 3))
    f[y, x] = y * 10 + x
    f[0, x] = f[7, x]
    f[y, 1] = f[y, -2]
    f[1, 2] = 99
    f[50, 50] = 0
    out[y, x] = f[y, x]
    assert load(out)().tolist() == [[70, 68, 72], [10, 8, 99]]


def test_in_place_updates_write_the_callers_array(load, integers):
    cache, row, at = pu.Input("cache", pu.i32, ("T", 5)), pu.Input("row", pu.i32, (5,)), pu.Param("at", pu.i32)
    stored, total, t = pu.Func("stored", updates=cache), pu.Func("total", (5,)), pu.RVar("t", at + 1)
    stored[at, x] = row[x]
    total[x] = pu.sum(stored[t, x], t)
    append, data, rows = load([total, stored]), np.full((4, 5), -1, np.int32), integers(3, 5)
    for position in range(3):
        result, same = append(data, rows[position], position)
        assert same is data
        assert_array_equal(result, rows[: position + 1].sum(0))
    with pytest.raises(pu.ArgumentError, match=r"stored|cache"):
        append(data, rows[0], 4)
    assert_array_equal(data, [*rows, [-1] * 5])


def test_an_input_keeps_its_first_values_for_those_who_read_it(load):
    a = pu.Input("a", pu.i32, (3,))
    updated, out = pu.Func("updated", updates=a), pu.Func("out", (3,))
    updated[x] += 10 * a[2 - x]
    out[x] = updated[x] - a[x]
    data = np.int32([1, 2, 3])
    assert load(out)(data).tolist() == [30, 20, 10]
    assert data.tolist() == [31, 22, 13]


def test_scan(load, integers):
    prefix = load(pu.scan(pu.Input("a", pu.i32, ("H", "W")), 1))
    for shape in [(2, 0), (3, 1), (5, 33), (2, 9001)]:
        data = integers(*shape)
        assert_array_equal(prefix(data), data.cumsum(1))


def test_scan_of_tuples_in_order(load, integers):
    a, marked = pu.Input("a", pu.i32, ("H", 3)), pu.Func("marked", ("H", 3))
    marked[y, x] = a[y, x] == 0, y
    data = integers(200, 3)
    _, latest = load(pu.scan(marked, y, lambda p, q: pu.select(q[0], q, p)))(data)
    assert_array_equal(latest, np.maximum.accumulate(np.where(data == 0, np.arange(200)[:, None], 0)))


def test_online_softmax_as_a_fold(load):
    scores, values = pu.Input("scores", pu.f32, ("M", pu.Size("T", 4))), pu.Input("values", pu.f32, ("T", 3))
    block, k = pu.RVar("block", scores.shape[1] // 4), pu.RVar("k", 4)
    peak, mass, mixed, out = pu.Func("peak"), pu.Func("mass"), pu.Func("mixed"), pu.Func("out", ("M", 3))
    peak[i], mass[i], mixed[i, j] = -np.inf, 0.0, 0.0

    def step(peak, mass, mixed):
        higher, weight = pu.Func("higher"), pu.Func("weight")
        higher[i] = pu.maximum(peak[i], pu.max_over(scores[i, block * 4 + k], k))
        weight[i, x] = pu.exp(scores[i, block * 4 + x] - higher[i])
        fade = pu.exp(peak[i] - higher[i])
        blend = pu.sum(weight[i, k] * values[block * 4 + k, j], k)
        return higher, mass[i] * fade + pu.sum(weight[i, k], k), mixed[i, j] * fade + blend

    _, total, weighted = pu.fold(block, init=(peak, mass, mixed), step=step)
    out[i, j] = weighted[i, j] / total[i]
    rng = np.random.default_rng(0)
    s, v = rng.normal(0, 3, (7, 20)).astype(np.float32), rng.normal(size=(20, 3)).astype(np.float32)
    assert_allclose(load(out)(s, v), np.exp(s) / np.exp(s).sum(1, keepdims=True) @ v, atol=1e-5)


def test_the_states_of_a_fold_change_together(load, integers):
    a, steps = pu.Input("a", pu.i32, (2, "N")), pu.RVar("steps", "count")
    left, right = pu.Func("left", ("N",)), pu.Func("right", ("N",))
    left[x], right[x] = a[0, x], a[1, x]
    function = load(pu.fold(steps, (left, right), lambda t, p, q: (q, pu.repeat_image(p)[x + 1] + q[x] + t)))
    data = integers(2, 70)
    p, q = data
    for count in range(4):
        assert_array_equal(function(data, count=count), (p, q))
        p, q = q, np.roll(p, -1) + q + count


def test_a_step_sees_what_the_last_one_stored_beside_a_read_only_input(check):
    """NVIDIA's compiler lifts the load of f[1] out of this loop if it is told that `a` is read-only."""
    a, r, f, s = pu.Input("a", pu.u8, ("N", 2)), pu.RVar("r", 4, start=1), pu.Func("f", (5,)), pu.Schedule()
    f[x] = pu.cast(pu.u8, 1)
    f[r] = f[1] + a[r, pu.minimum(a[0, 0], 1)]
    s[f].update().split(r, *pu.vars("ro ri"), 3)
    check(f, s, [1, 4, 9, 11, 13], np.uint8([[0, 0], [3, 0], [5, 0], [7, 0], [9, 0]]))


def test_signed_extremes_of_constants_that_only_the_driver_sees(check):
    f = pu.Func("f", (2,))
    f[x] = -5, -5
    f[x] = pu.maximum(f[x][0], 3), pu.minimum(f[x][1], 3)
    check(f, pu.Schedule(), [[3, 3], [-5, -5]])


def labelled_sums():
    a, k = pu.Input("a", pu.i32, (6, 8)), pu.RVar("k", 8)
    label, out = pu.Func("label"), pu.Func("out", (6, 5))
    label[y] = a[y, 0] + 1
    out[y, x] = y * 5 + x
    out[y, label[y] % 5] += a[y, k]
    return label, out, k


@pytest.mark.parametrize("form", ["in the steps", "in a pure loop inside them", "fetched ahead", "atomic"])
def test_an_update_whose_index_is_computed_inside_its_reduction(check, integers, form):
    label, out, k = labelled_sums()
    schedule = pu.Schedule()
    update = schedule[out].update(0).split(y, i, j, 3).gpu_blocks(i)
    if form == "in a pure loop inside them":
        schedule[label].compute_at(update.reorder(k, j), j)
    elif form == "fetched ahead":
        schedule[label].compute_at(update.gpu_threads(j), k).store_in("shared").gpu_threads(y).pipeline(2)
    else:
        schedule[label].compute_at(update.atomic().gpu_threads(j, k) if form == "atomic" else update.gpu_threads(j), k)
    data, expected = integers(6, 8), np.arange(30, dtype=np.int32).reshape(6, 5)
    expected[np.arange(6), (data[:, 0] + 1) % 5] += data.sum(1, np.int32)
    check(out, schedule, expected, data)


def test_threads_cannot_merge_at_an_index_that_is_computed_inside_their_reduction():
    label, out, k = labelled_sums()
    schedule = pu.Schedule()
    schedule[label].compute_at(schedule[out].update(0).gpu_blocks(y).gpu_threads(k), k)
    with pytest.raises(pu.ScheduleError, match="label says where"):
        pu.build(out, schedule=schedule)


@pytest.mark.parametrize("length", [2, 6])
def test_a_point_that_is_written_only_at_some_sizes_is_needed_only_at_those(device, length):
    values, row, column = pu.Input("values", pu.i32, ("N", "N")), *pu.vars("row column")
    size, marked, out = values.shape[0], pu.Func("marked"), pu.Func("out", values.shape)
    later = pu.RVar("later", size - 1, 1)
    marked[row, column] = values[row, column]
    marked[later, column] += marked[later - 1, column]
    marked[3, column] = pu.when(size > 3, -1)
    marked[row, later] += marked[row, later - 1]
    out[row, column] = marked[row, column]
    data = np.arange(length * length, dtype=np.int32).reshape(length, length)
    expected = data.cumsum(0)
    expected[3:4] = -1
    np.testing.assert_array_equal(pu.compile(out)(data), expected.cumsum(1))
