"""`sort` and `compact` against NumPy."""

import numpy as np
import pumice as pu
import pytest
from pumice.apps.algorithms import compact, sort

i = pu.Var("i")
slow = pytest.mark.slow


def random_keys(dtype, shape):
    """Keys from the type's whole range, with many ties."""
    rng = np.random.default_rng(0)
    if dtype is pu.bool_:
        return rng.random(shape) < 0.5
    pool = rng.integers(0, 256, 300 * dtype.itemsize, np.uint8).view(dtype.numpy)
    special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0] if dtype.is_float else [dtype.min, dtype.max, 0]
    pool[: 8 * len(special)] = special * 8
    return rng.choice(pool, shape)


def assert_sorts(run, keys, descending=False):
    with np.errstate(invalid="ignore"):
        plain = keys.astype(np.float32) if keys.dtype == pu.bf16.numpy else keys
        ranks = np.unique(plain, return_inverse=True)[1].reshape(keys.shape)
    order = np.argsort(-ranks if descending else ranks, kind="stable")
    positions = np.broadcast_to(np.arange(keys.shape[-1], dtype=np.int32), keys.shape).copy()
    found, moved = run(keys, positions)
    np.testing.assert_array_equal(moved, order)
    assert found.tobytes() == np.take_along_axis(keys, order, -1).tobytes()


def sorter(dtype, shape, **options):
    return list(sort(pu.Input("keys", dtype, shape), pu.Input("values", pu.i32, shape), **options))


TYPES = [pu.bool_, pu.i8, pu.u8, pu.i16, pu.u16, pu.i32, pu.u32, pu.i64, pu.u64, pu.f16, pu.bf16, pu.f32, pu.f64]


@pytest.mark.parametrize("dtype", TYPES)
def test_short_rows_of_every_type(device, dtype):
    descending = TYPES.index(dtype) % 3 == 0
    run = pu.compile(sorter(dtype, (3, 200), descending=descending), device=device)
    assert_sorts(run, random_keys(dtype, (3, 200)), descending)


def test_a_vector_of_any_length(device):
    run = pu.compile(sorter(pu.i8, ("N",)), device=device)
    for length in (0, 1, 256, 4097, 140_000):
        assert_sorts(run, random_keys(pu.i8, length))


@slow
@pytest.mark.parametrize("dtype", TYPES)
def test_rows_of_any_length(device, dtype):
    descending = TYPES.index(dtype) % 3 == 1
    run = pu.compile(sorter(dtype, ("R", "N"), descending=descending), device=device, checked=dtype.bits == 8)
    for shape in [(2, 0), (0, 5), (1, 1), (3, 256), (2, 4097), (1, 140_000)]:
        assert_sorts(run, random_keys(dtype, shape), descending)


@slow
def test_four_million_keys_alone(device):
    keys = np.random.default_rng(0).integers(-(2**31), 2**31, (1 << 22) + 1, np.int32)
    run = pu.compile(sort(pu.Input("keys", pu.i32, ("N",))), device=device)
    np.testing.assert_array_equal(run(keys), np.sort(keys))


def test_the_interpreter_and_text_agree_on_a_sort_of_funcs():
    a = pu.Input("a", pu.i32, (600,))
    keys, values = pu.Func("keys", a.shape), pu.Func("values", a.shape)
    keys[i], values[i] = pu.cast(pu.u16, a[i]), (a[i], i)
    data = np.random.default_rng(0).integers(0, 1 << 20, 600, np.int32)
    order = np.argsort(data.astype(np.uint16), kind="stable")
    pipeline = pu.Pipeline("by_low_half", [a], sort(keys, values)[1])
    np.testing.assert_array_equal(pu.interpret(pu.parse(pu.to_text(pipeline)).pipeline, data), (data[order], order))


def test_compact_at_any_length(device):
    values, keep = pu.Input("values", pu.f32, ("N",)), pu.Input("keep", pu.u8, ("N",))
    run, rng = pu.compile(compact(values, keep), device=device, checked=True), np.random.default_rng(0)
    for length, share in [(0, 0), (1, 1), (33, 0), (1024, 1), (1025, 0.5), (100_000, 0.01), (100_001, 0.9)]:
        data, flags = random_keys(pu.f32, length), (rng.random(length) < share).astype(np.uint8) * 2
        kept, count = run(data, flags)
        assert count == np.count_nonzero(flags) and kept[:count].tobytes() == data[flags > 0].tobytes()
        assert not kept[count:].any()


def test_compact_takes_tuples_from_funcs(device):
    pairs, odd = pu.Func("pairs", (300,)), pu.Func("odd", (300,))
    pairs[i], odd[i] = (i, i % 4 == 1, pu.complex(0.0, i)), i % 2 == 1
    numbers, flags, imaginary, count = pu.compile(compact(pairs, odd), device=device)()
    assert numbers[:count].tolist() == [*range(1, 300, 2)] and flags[:count].tolist() == [True, False] * 75
    np.testing.assert_array_equal(imaginary, 1j * numbers)


def test_misuse_is_named():
    a, b, m = pu.Input("a", pu.f32, ("N",)), pu.Input("b", pu.f32, ("M",)), pu.Input("m", pu.f32, (2, 2))
    for call, problem in [
        (lambda: sort(np.zeros(3)), "takes Inputs or Funcs"),
        (lambda: sort(a, b), "one shape"),
        (lambda: sort(pu.Input("s", pu.f32, ())), "an axis to sort along"),
        (lambda: sort(pu.Input("z", pu.c64, (4,))), "one real key"),
        (lambda: compact(m, m), "takes vectors"),
    ]:
        with pytest.raises(pu.DefinitionError, match=problem):
            call()
