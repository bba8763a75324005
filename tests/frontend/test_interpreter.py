"""How the interpreter finds regions and orders steps. tests/language runs it on each feature of the language too."""

import ast
import itertools
from pathlib import Path

import numpy as np
import pumice as pu
import pytest
from pumice.interpreter import grid

y, x = pu.vars("y x")
rng = np.random.default_rng(0)


@pytest.fixture(params=[7, 100, grid.CHUNK])
def chunked(request, monkeypatch):
    monkeypatch.setattr(grid, "CHUNK", request.param)


def test_it_imports_nothing_that_simplifies_or_lowers():
    for path in Path(grid.__file__).parent.glob("*.py"):
        imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        assert all(
            node.module.startswith(("frontend.", "ir.node", "ir.expressions", "ir.effects"))
            for node in imports
            if node.level == 2
        ), path


def test_views_of_every_kind(chunked):
    data = rng.integers(0, 99, (23, 23), np.int32)
    a = pu.Input("a", pu.i32, data.shape)
    rows, columns = np.ogrid[:23, :23]
    forms = [
        lambda y, x: y,
        lambda y, x: 22 - x,
        lambda y, x: x // 2,
        lambda y, x: (y + x) % 23,
        lambda y, x: 0 * y + 3,
    ]
    for first, second in itertools.product(forms, repeat=2):
        out = pu.Func("out", data.shape)
        out[y, x] = a[first(y, x), second(y, x)]
        assert (pu.interpret(out, data) == data[first(rows, columns), second(rows, columns)]).all()


UPDATES = {
    "scatter, last wins": lambda f, a, r, s: ((a[r, s], 0), r * 100 + s),
    "histogram": lambda f, a, r, s: ((a[r, s], s), f[a[r, s], s] + r),
    "chain": lambda f, a, r, s: ((r, 1), 3 + f[r, 1] - a[r, s] + s),
    "reversed subtraction": lambda f, a, r, s: ((r, 1), a[r, s] - f[r, 1]),
    "product": lambda f, a, r, s: ((2, s), f[2, s] * (a[r, s] | 1)),
    "not associative": lambda f, a, r, s: ((0, 0), f[0, 0] * 3 + a[r, s]),
    "wavefront": lambda f, a, r, s: ((r + 1, s + 1), f[r, s + 1] + f[r + 1, s] + a[r, s]),
    "transpose": lambda f, a, r, s: ((r, s), f[s, r] + a[r, s]),
    "index read from itself": lambda f, a, r, s: ((f[r, s] % 12, s), a[r, s]),
}


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_updates_match_plain_loops(chunked, update, guarded):
    data = rng.integers(0, 12, (9, 11), np.int32)
    a, f = pu.Input("a", pu.i32, data.shape), pu.Func("f", (12, 12))
    r, s = pu.RVar("r", 9), pu.RVar("s", 11)
    f[y, x] = y * 12 + x
    index, value = update(f, a, r, s)
    f[index] = pu.when(a[r, s] > 3, value) if guarded else value
    expected = np.arange(144, dtype=np.int32).reshape(12, 12)
    for step in np.ndindex(data.shape):
        if not guarded or data[step] > 3:
            with np.errstate(over="ignore"):
                index, value = update(expected, data, *map(np.int32, step))
            expected[index] = value
    np.testing.assert_array_equal(pu.interpret(f, data), expected)


def test_argmax_takes_the_first_tie_or_nan_across_chunks(chunked):
    data = rng.integers(0, 4, (5, 150)).astype(np.float32)
    data[1, [120, 140]], data[2] = np.nan, -np.inf
    a, k, out = pu.Input("a", pu.f32, data.shape), pu.RVar("k", 150), pu.Func("out", (5,))
    out[y] = pu.argmax(a[y, k], k), pu.argmin(a[y, k], k)
    np.testing.assert_array_equal(pu.interpret(out, data), (data.argmax(1), data.argmin(1)))


def test_argmax_at_more_points_than_numpy_buffers():
    data = rng.integers(0, 9, (100, 100, 3)).astype(np.int32)
    a, k, out = pu.Input("a", pu.i32, data.shape), pu.RVar("k", 3), pu.Func("out", (100, 100))
    out[y, x] = pu.argmax(a[y, x, k], k)
    np.testing.assert_array_equal(pu.interpret(out, data), data.argmax(2))


def test_a_long_f32_sum_does_not_stall():
    total, k = pu.Func("total"), pu.RVar("k", 2**24 + 1000)
    total[()] = pu.sum(pu.cast(pu.f32, k >= 0), k)
    assert pu.interpret(total) == 2**24 + 1000


def test_thousands_of_stages_and_nested_operations():
    stage = a = pu.Input("a", pu.i32, (3,))
    for _ in range(2000):
        stage, previous = pu.Func("stage", (3,)), stage
        stage[x] = previous[x] + 1
    out = pu.Func("out", (3,))
    out[x] = sum([a[x]] * 2000, stage[x])
    assert pu.interpret(out, np.arange(3, dtype=np.int32)).tolist() == [2000, 4001, 6002]


def test_funcs_that_are_read_sparsely_are_not_stored():
    where = pu.Input("where", pu.i32, ("N",))
    plane, total, out, k = pu.Func("plane"), pu.Func("total"), pu.Func("out", ("N",)), pu.RVar("k", 3)
    plane[y, x] = y - x
    total[x] = pu.sum(plane[x, k], k)
    out[x] = plane[where[x] * 1000, x * 10**8] + total[where[x]]
    data = np.array([-500, 7, 900], np.int32)
    np.testing.assert_array_equal(pu.interpret(out, data), data * 1000 - np.arange(3) * 10**8 + 3 * data - 3)


def test_points_that_nothing_needs_may_be_out_of_bounds():
    a, k = pu.Input("a", pu.i32, (3,)), pu.RVar("k", 2)
    pairs, out = pu.Func("pairs"), pu.Func("out", (5,))
    pairs[x] = pu.sum(a[x + k], k)
    out[x] = pu.select(x < 2, pairs[x], -1)
    assert pu.interpret(out, np.array([1, 2, 4], np.int32)).tolist() == [3, 6, -1, -1, -1]


@pytest.mark.parametrize(
    "use",
    [
        lambda f, k: f[x + 1] * 0,
        lambda f, k: f[x - 1],
        lambda f, k: pu.select(f[x + 1] > 0, 1, 1),
        lambda f, k: pu.sum(f[x + k], k),
        lambda f, k: pu.argmax(f[x + k], k),
        lambda f, k: pu.repeat_edge(f)[f[x + 1]],
    ],
)
@pytest.mark.parametrize("is_input", [True, False])
def test_a_read_outside_a_shape_is_an_error(use, is_input):
    source = a = pu.Input("a", pu.i32, ("N",))
    if not is_input:
        source = pu.Func("shaped", a.shape)
        source[x] = pu.repeat_edge(a)[x]
    out = pu.Func("out", a.shape)
    out[x] = use(source, pu.RVar("k", 2))
    with pytest.raises(
        pu.ArgumentError, match=rf"'{source.name}' \(declared at test_interpreter.py:\d+\) is too small"
    ):
        pu.interpret(out, np.ones(4, np.int32))


def test_a_failed_call_leaves_an_updated_array_alone():
    cache, at = pu.Input("cache", pu.i32, (4,)), pu.Param("at", pu.i32)
    updated = pu.Func("updated", updates=cache)
    updated[0] = 5
    updated[at] = 6
    data = np.zeros(4, np.int32)
    with pytest.raises(pu.ArgumentError, match="writes outside 'updated'"):
        pu.interpret(updated, data, 4)
    assert not data.any()


def test_a_fold_whose_state_reads_its_neighbours():
    start, out = pu.Func("start"), pu.Func("out", (6,))
    start[x] = pu.select(x == 0, 1, 0)
    out[x] = pu.fold(pu.RVar("row", 5), start, lambda pascal: pascal[x - 1] + pascal[x])[x]
    assert pu.interpret(out).tolist() == [1, 5, 10, 10, 5, 1]


def test_a_guarded_update_of_an_empty_func():
    a, r, doubled, out = pu.Input("a", pu.i32, (2,)), pu.RVar("r", 2), pu.Func("doubled"), pu.Func("out", (0,))
    doubled[x] = 2 * a[x]
    out[x] = 0
    out[r] += pu.when(a[r] < 0, doubled[r])
    assert pu.interpret(out, np.int32([1, 2])).shape == (0,)
