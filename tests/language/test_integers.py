"""mux, absd, saturating_cast and the bit counts, against Python's exact integers."""

import numpy as np
import pumice as pu
import pytest

INTEGERS = (pu.i8, pu.i16, pu.i32, pu.i64, pu.u8, pu.u16, pu.u32, pu.u64)
QUICK = (pu.i8, pu.u32, pu.i64)
x = pu.Var("x")


def samples(dtype, seed):
    """Both ends of the range, and random values of every length in bits."""
    rng = np.random.default_rng(seed)
    drawn = rng.integers(dtype.min, dtype.max, 200, dtype.numpy, endpoint=True)
    shortened = drawn >> rng.integers(0, dtype.bits, 200).astype(dtype.numpy)
    return rng.permutation(np.concatenate([np.array([dtype.min, dtype.max, 0, 1], dtype.numpy), shortened]))


@pytest.mark.parametrize(
    "dtype", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in INTEGERS], ids=repr
)
def test_every_integer_type(load, dtype):
    a, b, out = pu.Input("a", dtype, ("N",)), pu.Input("b", dtype, ("N",)), pu.Func("out", ("N",))
    out[x] = pu.popcount(a[x]), pu.clz(a[x]), pu.absd(a[x], b[x]), *[pu.saturating_cast(to, a[x]) for to in INTEGERS]
    first, second = samples(dtype, 0), samples(dtype, 1)
    ones, zeros, distances, *converted = load(out)(first, second)
    patterns = [value % 2**dtype.bits for value in first.tolist()]
    assert ones.dtype == zeros.dtype == dtype.numpy and distances.dtype == f"u{dtype.itemsize}"
    assert ones.tolist() == [pattern.bit_count() for pattern in patterns]
    assert zeros.tolist() == [dtype.bits - pattern.bit_length() for pattern in patterns]
    assert distances.tolist() == [abs(p - q) for p, q in zip(first.tolist(), second.tolist())]
    for to, found in zip(INTEGERS, converted):
        assert found.tolist() == [max(to.min, min(value, to.max)) for value in first.tolist()]


def test_floats(load):
    a, out = pu.Input("a", pu.f32, ("N",)), pu.Func("out", ("N",))
    out[x] = pu.saturating_cast(pu.f16, a[x]), pu.saturating_cast(pu.u8, a[x]), pu.absd(a[x], 2)
    halves, bytes_, distances = load(out)(np.float32([1e9, -np.inf, -1.5, 7.75]))
    assert halves.tolist() == [65504, -65504, -1.5, 7.75]
    assert bytes_.tolist() == [255, 0, 0, 7]
    assert distances.tolist() == [1e9, np.inf, 3.5, 5.75]


def test_a_bit_count_is_an_index_of_known_range(load):
    a, out = pu.Input("a", pu.i32, ("N",)), pu.Func("out", ("N",))
    table, squares = pu.constant(np.arange(33) * 10, pu.i32), pu.Func("squares")
    squares[x] = x * x
    out[x] = table[pu.popcount(a[x])] + squares[pu.clz(a[x])] + pu.popcount(x)
    assert load(out)(np.int32([-1, 0, 5, 1])).tolist() == [320, 1025, 862, 973]


def test_mux_takes_the_last_value_for_any_other_index(load):
    a, out = pu.Input("a", pu.u8, (1,)), pu.Func("out", (6,))
    out[x] = pu.mux(x - 1, [(200, 0.5), (a[0], x), (7, 2)])
    bytes_, floats = load(out)(np.uint8([9]))
    assert bytes_.dtype == np.uint8 and bytes_.tolist() == [7, 200, 9, 7, 7, 7]
    assert floats.tolist() == [2, 0.5, 2, 2, 2, 2]


def test_text():
    text = """pipeline p(a: i16[N]) -> out[N] {
        out[x] = mux(x, (popcount(a[x]), clz(a[x]), i16(absd(a[x], 9)), saturating_cast(i8, a[x])))
        after = scan(out, 0, add, reverse=true)
    }"""
    pipeline, _ = pu.parse(text.replace("-> out[N]", "-> out[N], after"))
    again, _ = pu.parse(pu.to_text(pipeline))
    for each in (pipeline, again):
        out, after = pu.interpret(each, np.int16([7, 7, 7, 700]))
        assert (out.tolist(), after.tolist()) == ([3, 13, 2, 127], [145, 142, 129, 127])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: pu.popcount(1.5), "needs an integer"),
        (lambda: pu.mux(0.5, (1, 2)), "an integer and a list"),
        (lambda: pu.mux(x, ()), "an integer and a list"),
        (lambda: pu.absd(x < 1, x < 2), "not two bools"),
        (lambda: pu.saturating_cast(pu.bool_, x), "not to bool"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(pu.DefinitionError, match=message):
        mistake()
