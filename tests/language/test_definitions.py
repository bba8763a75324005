"""Pure definitions: indices, sizes, types, boundaries and outputs."""

from functools import partial

import numpy as np
import pumice as pu
import pytest
from numpy.testing import assert_array_equal

c, y, x = pu.vars("c y x")
DTYPES = (pu.bool_, pu.i8, pu.i16, pu.i32, pu.i64, pu.u8, pu.u16, pu.u32, pu.u64, pu.f16, pu.bf16, pu.f32)


def test_a_stencil_at_sizes_given_by_each_call(load, integers):
    img, gain = pu.Input("img", pu.f32, ("H", "W")), pu.Param("gain", pu.f32)
    edge, rows, out = pu.repeat_edge(img), pu.Func("rows"), pu.Func("out", img.shape)
    rows[y, x] = edge[y, x - 1] + 2 * edge[y, x] + edge[y, x + 1]
    out[y, x] = gain * (rows[y - 1, x] + rows[y, x] + rows[y + 1, x])
    blur = load(out)
    for shape in [(1, 1), (37, 53), (2, 300)]:
        data = integers(*shape, dtype=np.float32)
        padded = np.pad(data, 1, "edge")
        across = padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]
        assert_array_equal(blur(data, gain=0.5), (across[:-2] + across[1:-1] + across[2:]) / 2, strict=True)
    assert blur(np.zeros((0, 5), np.float32), 1.0).shape == (0, 5)


def test_all_five_boundaries(load, integers):
    a = pu.Input("a", pu.i32, ("H", "W"))
    extended = {
        "edge": pu.repeat_edge(a),
        "wrap": pu.repeat_image(a),
        "symmetric": pu.mirror_image(a),
        "reflect": pu.mirror_interior(a),
        "constant": pu.constant_exterior(a, -1),
    }
    outputs = [pu.Func(mode, (a.shape[0] + 14, a.shape[1] + 14)) for mode in extended]
    for out, source in zip(outputs, extended.values()):
        out[y, x] = source[y - 7, x - 7]
    pad = load(outputs)
    for data in (integers(1, 2), integers(3, 19)):
        for mode, result in zip(extended, pad(data)):
            assert_array_equal(result, np.pad(data + 1, 7, mode) - 1, err_msg=mode)


def test_every_type_passes_through_memory_and_params(load, integers):
    inputs = [pu.Input(f"a_{dtype}", dtype, ("N",)) for dtype in DTYPES]
    params = [pu.Param(f"p_{dtype}", dtype) for dtype in DTYPES]
    outputs = [pu.Func(f"out_{dtype}", ("N",)) for dtype in DTYPES]
    for out, a, param in zip(outputs, inputs, params):
        out[x] = pu.select(x % 3 == 0, param, a[a.shape[0] - 1 - x])
    data = [integers(13, dtype=dtype.numpy) for dtype in DTYPES]
    scalars = [-2.5 if dtype.is_float else dtype.min or dtype.max for dtype in DTYPES]
    for result, array, scalar in zip(load(outputs)(*data, *scalars), data, scalars):
        expected = array[::-1].copy()
        expected[::3] = scalar
        assert_array_equal(result, expected, strict=True)


def test_the_untaken_arm_of_a_select_may_be_out_of_bounds(load):
    a, b, out = pu.Input("a", pu.i32, (3,)), pu.Input("b", pu.i32, (2,)), pu.Func("out", (5,))
    out[x] = pu.select(x < 3, a[x], b[x - 3])
    assert load(out)(np.int32([1, 2, 3]), np.int32([4, 5])).tolist() == [1, 2, 3, 4, 5]


def test_concatenating_sized_and_empty_inputs(load, integers):
    a, b = pu.Input("a", pu.u8, ("A",)), pu.Input("b", pu.u8, ("B",))
    doubled, out = pu.Func("doubled"), pu.Func("out", (a.shape[0] + b.shape[0],))
    doubled[x] = b[x] * 2
    out[x] = pu.select(x < a.shape[0], a[x], doubled[x - a.shape[0]])
    join = load(out)
    for lengths in [(5, 70), (0, 3), (3, 0), (0, 0)]:
        first, second = (integers(length, dtype=np.uint8) for length in lengths)
        assert_array_equal(join(first, second), np.concatenate([first, second * 2]))


def test_gathers_take_their_range_from_a_type_or_a_clamp(load):
    small, wide = pu.Input("small", pu.u8, ("N",)), pu.Input("wide", pu.i32, ("N",))
    squares, out = pu.Func("squares"), pu.Func("out", ("N",))
    squares[x] = x * x
    out[x] = squares[small[x]] + pu.constant([10, 20, 30])[pu.clamp(wide[x], 0, 2)]
    assert load(out)(np.uint8([0, 255, 3]), np.int32([-(2**31), 1, 2**31 - 1])).tolist() == [10, 65045, 39]


def test_arithmetic_on_data_wraps_before_it_is_clamped_to_an_index(load):
    a, b, p = pu.Input("a", pu.i32, ("N",)), pu.Input("b", pu.i32, ("N",)), pu.Param("p", pu.i32)
    forms = [
        lambda lib, a, b, p, x: a // b,
        lambda lib, a, b, p, x: a // p,
        lambda lib, a, b, p, x: lib.minimum(a, 0) // -1,
        lambda lib, a, b, p, x: lib.maximum(a, 0) * 2,
        lambda lib, a, b, p, x: lib.maximum(a, -5) + x,
    ]
    outputs = [pu.Func(f"f{n}", ("N",)) for n in range(len(forms))]
    for out, form in zip(outputs, forms):
        out[x] = b[pu.clamp(form(pu, a[x], b[x], p, x), 0, 4)]
    left, right = np.array([-(2**31), -6, 2**31 - 1, 1, -2], np.int32), np.array([-1, -2, 7, 1, 3], np.int32)
    for result, form in zip(load(pu.Pipeline("test", [a, b, p], outputs))(left, right, -1), forms):
        with np.errstate(over="ignore"):
            assert_array_equal(result, right[form(np, left, right, -1, np.arange(5, dtype=np.int32)).clip(0, 4)])


def test_a_cast_may_take_an_index_out_of_its_operands_range(load):
    a, table = pu.Input("a", pu.f32, (2,)), pu.Input("table", pu.i32, ("N",))
    truth, saturated = pu.Func("truth", shape=(2,)), pu.Func("saturated", shape=(2,))
    truth[x] = table[pu.cast(pu.u8, pu.cast(pu.bool_, pu.clamp(a[x], 0, 0.5))) * 10]
    saturated[x] = table[pu.cast(pu.u8, pu.maximum(a[x], pu.cast(pu.f32, table.shape[0] - 10)))]
    results = load([truth, saturated])(np.array([0, 1], np.float32), np.arange(300, dtype=np.int32))
    np.testing.assert_array_equal(results, [[0, 10], [255, 255]])


def test_an_index_from_nan_gives_some_element(load):
    v, lut, out = pu.Input("v", pu.f32, (4,)), pu.Input("lut", pu.i32, (5,)), pu.Func("out", (4,))
    out[x] = lut[pu.cast(pu.i32, pu.clamp(v[x], 1.0, 5.0)) - 1]
    result = load(out)(np.float32([np.nan, -np.inf, 2.5, np.inf]), np.int32([11, 12, 13, 14, 15])).tolist()
    assert 11 <= result[0] <= 15 and result[1:] == [11, 12, 15]


def test_params_and_sizes_in_shapes_and_indices(load, integers):
    a, start, step = pu.Input("a", pu.i32, ("N",)), pu.Param("start", pu.i32), pu.Param("step", pu.i32)
    out = pu.Func("out", ("count", (step + 1) // 2))
    out[y, x] = a[start + y * step + x] + a.shape[0]
    data, window = integers(50), load(out)
    assert_array_equal(window(data, 4, 5, count=7), data[4:39].reshape(7, 5)[:, :3] + 50)
    assert_array_equal(window(data, 0, 2, count=25), data[::2, None] + 50)


def test_a_pyramid_sized_by_the_call(load, integers):
    level = img = pu.Input("img", pu.i32, ("H", "W"))
    for _ in range(3):
        edge, level = pu.repeat_edge(level), pu.Func("level", [(size + 1) // 2 for size in level.shape])
        level[y, x] = edge[2 * y, 2 * x] + edge[2 * y + 1, 2 * x + 1]
    out = pu.Func("out", img.shape)
    out[y, x] = img[y, x] - level[y // 8, x // 8]
    data = small = integers(21, 35)
    for _ in range(3):
        padded = np.pad(small, [(0, size % 2) for size in small.shape], "edge")
        small = padded[::2, ::2] + padded[1::2, 1::2]
    assert_array_equal(load(out)(data), data - small.repeat(8, 0).repeat(8, 1)[:21, :35])


def test_reshapes_and_high_ranks(load):
    a, axes = pu.Input("a", pu.i32, ("N",)), pu.vars("i j k l m n")
    cube, swapped, flat = pu.Func("cube"), pu.Func("swapped", (2, 3, 1, 2, 5, 2)), pu.Func("flat", (120,))
    i, j, k, m, n, p = axes
    cube[axes] = a[((((i * 2 + j) + k) * 2 + m) * 5 + n) * 3 + p]
    swapped[axes] = cube[i, p, k, m, n, j]
    flat[x] = swapped[x // 60, x // 20 % 3, 0, x // 10 % 2, x // 2 % 5, x % 2]
    expected = np.arange(120).reshape(2, 2, 1, 2, 5, 3).swapaxes(1, 5)
    whole, line = load([swapped, flat])(np.arange(120, dtype=np.int32))
    assert_array_equal(whole, expected)
    assert_array_equal(line, expected.ravel())


def test_tuples(load, integers):
    a, pair, out = pu.Input("a", pu.i32, ("N", 2)), pu.Func("pair"), pu.Func("out", ("N",))
    pair[x] = pu.select(a[x, 0] < a[x, 1], (a[x, 0], a[x, 1] / 2), (a[x, 1], a[x, 0] / 2))
    out[x] = pair[x][1], pair[x][0] > 2
    data = integers(9, 2)
    halves, flags = load(out)(data)
    assert_array_equal(halves, data.max(1).astype(np.float32) / 2, strict=True)
    assert_array_equal(flags, data.min(1) > 2, strict=True)


def test_rank_zero_and_an_output_that_feeds_another(load):
    a, first, second = pu.Input("a", pu.i32, ()), pu.Func("first"), pu.Func("second", (3,))
    first[()] = a[()] + 1
    second[x] = first[()] * x
    line, point = load([second, first])(np.array(4, np.int32))
    assert (line.tolist(), point.shape, int(point)) == ([0, 5, 10], (), 5)


def test_a_pipeline_fixes_the_order_of_arguments(load):
    a, b, unused = pu.Input("a", pu.i32, (1,)), pu.Param("b", pu.i32), pu.Input("unused", pu.f32, ("N",))
    out = pu.Func("out", unused.shape)
    out[x] = a[0] - b
    (result,) = load(pu.Pipeline("difference", [b, unused, a], [out]))(1, np.float32([0, 0]), a=np.int32([5]))
    assert result.tolist() == [4, 4]


def test_strided_inputs_and_supplied_outputs(load, integers):
    a, out = pu.Input("a", pu.i32, ("H", "W")), pu.Func("out", ("H", "W"))
    out[y, x] = a[y, x] + 1
    data, target = integers(8, 10).T[::2, ::-1], np.zeros((5, 8), np.int32)
    assert load(out)(data, out=target) is target
    assert_array_equal(target, data + 1)


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ((np.zeros(4), 1), {"M": 2}, r"'a' \(declared at test_definitions.py:\d+\).*float64.*astype"),
        ((np.zeros((4, 1), "f4"), 1), {"M": 2}, r"'a' \(declared at test_definitions.py:\d+\).*rank 2.*Reshape"),
        ((np.zeros(4, "f4"),), {"M": 2}, r"missing argument 'shift' \(declared at test_definitions.py:\d+\).*Call it"),
        ((np.zeros(4, "f4"), 1), {}, "missing argument 'M'"),
        ((np.zeros(4, "f4"), 1), {"M": 2, "other": 0}, "no argument 'other'"),
        ((np.zeros(4, "f4"), 1.5), {"M": 2}, "'shift'.*integer"),
        ((np.zeros(4, "f4"), 1), {"M": 4}, r"(?s)(?=.*\ba\b)(?=.*test_definitions.py:\d+)(?=.*too small)"),
        ((np.zeros(4, "f4"), -1), {"M": 2}, r"\ba\b"),
        ((np.zeros(4, "f4"), 2**31 - 1), {"M": 2}, r"\ba\b|overflow|32"),
        ((np.zeros(5, "f4"), 0), {"M": 2}, "'N' is 5.*multiple of 2"),
        ((np.zeros(10, "f4"), 0), {"M": 2}, "'N' is 10.*max is 8"),
    ],
)
def test_bad_arguments(load, args, kwargs, words):
    a, shift = pu.Input("a", pu.f32, (pu.Size("N", multiple_of=2, max=8),)), pu.Param("shift", pu.i32)
    out = pu.Func("out", ("M",))
    out[x] = a[x + shift]
    function = load(out)
    with pytest.raises(pu.ArgumentError, match=words):
        function(*args, **kwargs)
    assert function(np.float32([1, 2, 3, 4]), 1, M=3).tolist() == [2, 3, 4]


WILD = np.int32([2**31 - 1, -(2**31), 1, 0, -1, 7, 6])


def test_a_boundary_gives_a_data_dependent_index_its_range(load):
    a, n, wide = pu.Input("a", pu.i32, ("N",)), len(WILD), WILD.astype(np.int64)
    expected = {
        pu.repeat_edge: WILD[wide.clip(0, n - 1)],
        pu.repeat_image: WILD[wide % n],
        pu.mirror_image: np.r_[WILD, WILD[::-1]][wide % (2 * n)],
        pu.mirror_interior: np.r_[WILD, WILD[-2:0:-1]][wide % (2 * n - 2)],
        pu.constant_exterior: np.where((wide >= 0) & (wide < n), WILD[wide.clip(0, n - 1)], 0),
    }
    out = pu.Func("out", a.shape)
    out[x] = tuple(boundary(a)[a[x]] for boundary in expected)
    np.testing.assert_array_equal(load(out)(WILD), list(expected.values()))


def test_a_boundary_gives_a_warped_index_its_range(load, integers):
    a, zoom, data = pu.Input("a", pu.i32, ("N",)), pu.Param("zoom", pu.f32), integers(5)
    boundaries = {"wrap": pu.repeat_image, "symmetric": pu.mirror_image, "constant": pu.constant_exterior}
    out = pu.Func("out", (8,))
    out[x] = tuple(each(a)[at] for each in boundaries.values() for at in (pu.cast(pu.i32, x * zoom) - 4, (x ^ 5) - 2))
    positions = (np.arange(8) * 1.5).astype(int) - 4, (np.arange(8) ^ 5) - 2
    assert_array_equal(load(out)(data, 1.5), [np.pad(data, 9, mode)[at + 9] for mode in boundaries for at in positions])


def test_a_condition_gives_a_data_dependent_index_its_range(load):
    a, r = pu.Input("a", pu.i32, ("N",)), pu.RVar("r", "N")
    found, counts = pu.Func("found", a.shape), pu.Func("counts", (3,))
    found[x] = pu.select((a[x] < 0) | (a[x] >= a.shape[0]), 9, a[a[x]])
    counts[x] = 0
    counts[a[r] + 1] += pu.when((a[r] > -2) & (a[r] <= 1), 1)
    assert [each.tolist() for each in load([found, counts])(WILD)] == [[9, 9, -(2**31), 2**31 - 1, 9, 9, 6], [1, 1, 1]]


def test_data_may_choose_between_indices_of_any_range(load):
    a, out = pu.Input("a", pu.i32, ("N",)), pu.Func("out", ("N",))
    out[x] = pu.repeat_image(a)[pu.select(a[x] > 1, -2 * x - 1, x)]
    assert load(out)(np.int32([1, 2, 3, 4])).tolist() == [1, 2, 4, 2]


def test_an_index_in_a_narrow_type_wraps(load):
    p, out = pu.Param("p", pu.u8), pu.Func("out")
    out[()] = pu.constant(np.arange(256, dtype=np.int32))[p + 250]
    assert load(out)(10) == 4


@pytest.mark.parametrize("dtype", [pu.u8, pu.u32, pu.i64], ids=str)
def test_a_shape_from_a_param_of_any_integer_type(load, dtype):
    p = pu.cast(pu.i64, pu.Param("p", dtype))
    out = pu.Func("out", (pu.select(p > 2, p + 1, 1) + pu.cast(pu.i32, p == 3),))
    out[x] = x
    assert load(out)(3).tolist() == [0, 1, 2, 3, 4]


def test_a_tested_index_into_a_func_that_has_updates_and_no_shape(load):
    a, r = pu.Input("a", pu.i32, ("N",)), pu.RVar("r", 3, start=1)
    powers, out = pu.Func("powers"), pu.Func("out", a.shape)
    powers[x] = 2
    powers[r] = powers[r - 1] * 2
    out[x] = pu.select((a[x] >= 0) & (a[x] < 7), powers[a[x]], -1)
    assert load(out)(WILD).tolist() == [-1, -1, 4, 2, -1, -1, 2]


def test_an_empty_output_keeps_its_shape_when_another_reads_it(load):
    empty, out = pu.Func("empty", (0, 5)), pu.Func("out", (2,))
    empty[y, x] = x
    out[x] = pu.select(x < 0, empty[x, x], 7)
    assert [each.shape for each in load([empty, out])()] == [(0, 5), (2,)]


def test_a_tested_index_into_the_state_of_a_fold(load):
    a, start, out = pu.Input("a", pu.i32, ("N",)), pu.Func("start"), pu.Func("out", ("N",))
    start[x] = x
    doubled = pu.fold(pu.RVar("k", 3), start, lambda state: state[x] * 2)
    out[x] = pu.select((a[x] < 0) | (a[x] >= 7), -1, doubled[a[x]])
    assert load(out)(WILD).tolist() == [-1, -1, 8, 0, -1, -1, 48]


def test_a_float_param_sets_the_width_of_a_window(device):
    signal, sigma, x = pu.Input("signal", pu.f32, ("N",)), pu.Param("sigma", pu.f32), pu.Var("x")
    radius, squares, out = pu.cast(pu.i32, 3 * sigma), pu.Func("squares"), pu.Func("out", ("N",))
    k, s = pu.RVar("k", 2 * radius + 1), pu.Schedule()
    squares[x] = pu.repeat_edge(signal)[x] ** 2
    out[x] = pu.sum(squares[x + k - radius], k) / (2 * radius + 1)
    s[squares].compute_root()
    values, text = np.random.default_rng(0).random(50, np.float32), pu.parse(pu.to_text(out))[0]
    for run in (pu.compile(out), pu.compile(text), pu.compile(out, schedule=s), partial(pu.interpret, out)):
        for given, width in ((0.2, 1), (1.5, 9), (30.0, 181)):
            expected = np.convolve(np.pad(values**2, width // 2, "edge"), np.ones(width) / width, "valid")
            np.testing.assert_allclose(run(values, given), expected, rtol=1e-5)
