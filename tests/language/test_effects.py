"""`pu.print` and `pu.require`."""

import numpy as np
import pumice as pu
import pytest

y, x, yo, xo, yi, xi, ko, ki = pu.vars("y x yo xo yi xi ko ki")
a = pu.Input("a", pu.i32, ("N",))
NUMBERS = np.arange(1, 38, dtype=np.int32)


def pointwise(value):
    out = pu.Func("out", a.shape)
    out[x] = value
    return out


@pytest.fixture(params=["device", "portable", "interpreter", "text", "saved"])
def runner(request, device, tmp_path):
    def make(out):
        if request.param == "interpreter":
            return lambda *arguments: pu.interpret(out, *arguments)
        if request.param == "text":
            pipeline, _ = pu.parse(text := pu.to_text(out))
            assert pu.to_text(pipeline) == text
            return pu.compile(pipeline, checked=True)
        if request.param == "device":
            return pu.compile(out)
        pu.build(out, target="portable" if request.param == "portable" else device.target).save(tmp_path / "out.pmx")
        return pu.load(tmp_path / "out.pmx")

    return make


def lines(capsys):
    return sorted(capsys.readouterr().out.splitlines())


def test_a_check_gives_its_value_or_fails_the_call(runner):
    run = runner(pointwise(2 * pu.require(a[x] > 0, a[x], "a {must} be positive: 100%")))
    np.testing.assert_array_equal(run(NUMBERS), 2 * NUMBERS)
    with pytest.raises(pu.CheckError, match=r"^a \{must\} be positive: 100%$"):
        run(np.where(NUMBERS == 30, 0, NUMBERS))
    np.testing.assert_array_equal(run(NUMBERS), 2 * NUMBERS)


def test_a_checked_index_needs_no_clamp(runner):
    table, index = pu.Input("table", pu.f32, ("M",)), pu.Func("index")
    index[x] = pu.require((a[x] >= 0) & (a[x] < table.shape[0]), a[x], "no such row")
    run = runner(pointwise(table[index[x]] + table[pu.require((a[x] > 0) & (a[x] <= 37), a[x] - 1, "no such row")]))
    rows = np.random.default_rng(0).random(38, np.float32)
    np.testing.assert_array_equal(run(NUMBERS, rows), rows[1:] + rows[:-1])
    for stray in (38, -(2**31), 2**31 - 1):
        with pytest.raises(pu.CheckError, match="no such row"):
            run(np.append(NUMBERS, np.int32(stray)), rows)


def test_a_scatter_checks_where_it_writes(runner):
    counts, r = pu.Func("counts", (40,)), pu.RVar("r", a.shape[0])
    counts[x] = 0
    counts[pu.require((a[r] >= 0) & (a[r] < 40), a[r], "no such bin")] += 1
    run = runner(counts)
    np.testing.assert_array_equal(run(NUMBERS // 2), np.bincount(NUMBERS // 2, minlength=40))
    with pytest.raises(pu.CheckError, match="no such bin"):
        run(NUMBERS + 3)


def test_an_arm_that_is_not_taken_has_no_effects(runner, capsys):
    halves = pu.Func("halves")
    halves[x] = pu.require(a[x] % 2 == 0, a[x] // 2, "odd")
    out = pointwise(pu.select(a[x] % 2 == 0, halves[x], pu.select(a[x] > 33, pu.print(-a[x]), 0)))
    expected = np.where(NUMBERS % 2 == 0, NUMBERS // 2, -NUMBERS * (NUMBERS > 33))
    np.testing.assert_array_equal(runner(out)(NUMBERS), expected)
    assert lines(capsys) == ["-35", "-37"]


def test_loops_have_the_effects_of_the_steps_that_they_take(runner, capsys):
    def halved(n):
        return pu.print(pu.require(n > 1, n, "stepped too far") // 2, "from", a[x], when=a[x] % 8 == 0)

    out = pointwise(pu.select(a[x] < 10, pu.while_loop(lambda n: n > 1, halved, a[x], 100), 7))
    np.testing.assert_array_equal(runner(out)(NUMBERS), np.where(NUMBERS < 10, 1, 7))
    assert lines(capsys) == ["1 from 8", "2 from 8", "4 from 8"]


def test_values_of_every_type_are_printed(runner, capsys):
    wide, third = pu.cast(pu.i64, a[x]) << 33, pu.cast(pu.f32, a[x] == 5) * np.float32(1 / 3)
    narrow = [pu.cast(dtype, -a[x]) for dtype in (pu.i8, pu.u8, pu.u32, pu.f16, pu.bf16)]
    shown = pu.print(a[pu.print(x, when=x == 1)], "{f32} é", -wide, pu.cast(pu.u64, wide), third, *narrow, when=x == 4)
    out = pointwise(pu.print(pu.complex(shown, 0.5), x > 0, float("inf"), when=x == 0).real)
    np.testing.assert_array_equal(runner(out)(NUMBERS), NUMBERS)
    assert lines(capsys) == [
        "1",
        "1 0.5 false inf",
        "5 {f32} é -42949672960 42949672960 0.33333334 -5 251 4294967291 -5 -5",
    ]


def test_a_flood_of_lines_is_cut_short(runner, capsys):
    runner(pointwise(pu.print(a[x])))(np.arange(5000, dtype=np.int32))
    *printed, last = capsys.readouterr().out.splitlines()
    assert len(set(printed)) == 4096 and last.startswith("... and 904 more lines")


@pytest.mark.parametrize("space", ["shared", "register"])
def test_the_padding_of_a_tile_has_no_effects(device, capsys, space):
    k, checked, out = pu.RVar("k", 3), pu.Func("checked"), pu.Func("out", (a.shape[0] - 2,))
    checked[x] = pu.require(a[x] > 0, a[x], "zero")
    out[x] = pu.sum(pu.print(pu.require(checked[x + k] > 0, checked[x + k], "stale"), "at", x, when=k == 2), k)
    s = pu.Schedule()
    s[out].update(0).split(x, xo, xi, 16).split(k, yo, yi, 2).gpu_blocks(xo).gpu_threads(xi)
    s[checked].compute_at(s[out].update(0), xo if space == "shared" else xi).store_in(space)
    np.testing.assert_array_equal(pu.compile(out, schedule=s)(NUMBERS), 3 * NUMBERS[1:-1])
    assert lines(capsys) == sorted(f"{n + 3} at {n}" for n in range(35))


@pytest.mark.parametrize("as_tiles", [False, True])
def test_a_product_checks_its_operands(device, as_tiles):
    left, right, k = pu.Input("left", pu.f32, (70, 50)), pu.Input("right", pu.f32, (50, 90)), pu.RVar("k", 50)
    out = pu.Func("out", (70, 90))
    out[y, x] = pu.sum(pu.require(left[y, k] > 0, left[y, k], "not positive") * right[k, x], k)
    s = pu.Schedule()
    s[out].update(0).tile((y, x, k), (yo, xo, ko), (yi, xi, ki), (32, 32, 16)).gpu_blocks(yo, xo).tensorize(
        yi, xi, ki, False
    )
    run, arrays = (
        pu.compile(out, schedule=s if as_tiles else None),
        [np.ones((70, 50), np.float32), np.ones((50, 90), np.float32)],
    )
    np.testing.assert_array_equal(run(*arrays), np.full((70, 90), 50))
    arrays[0][69, 49] = 0
    with pytest.raises(pu.CheckError, match="not positive"):
        run(*arrays)


def test_gradients_pass_through(device):
    values, k, loss = pu.Input("values", pu.f32, (5,)), pu.RVar("k", 5), pu.Func("loss")
    loss[()] = pu.sum(pu.require(values[k] > 0, values[k], "not positive") ** 2, k)
    data = np.arange(1, 6, dtype=np.float32)
    np.testing.assert_allclose(pu.compile(pu.grad(loss, values))(data), 2 * data)


@pytest.mark.parametrize(
    ("misuse", "hint"),
    [
        (lambda: pu.print("a is", a[x]), "put text after it"),
        (lambda: pu.print(a[x], "\0"), "NUL"),
        (lambda: pu.print(*[a[x]] * 33), "up to 32"),
        (lambda: pu.require(a[x] > 0, "positive", a[x]), "a condition, a value and a text"),
        (lambda: pu.require(a[x], a[x], "nonzero"), "pu.require"),
    ],
)
def test_misuse_is_explained(misuse, hint):
    with pytest.raises(pu.DefinitionError, match=hint):
        misuse()
