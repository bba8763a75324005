import math

import numpy as np
import pumice as pu
import pytest

y, x = pu.vars("y x")
# The known-answer vectors that Random123 publishes for philox4x32 with 10 rounds: counter, key and result.
KNOWN_ANSWERS = [
    ("00000000 00000000 00000000 00000000", "00000000 00000000", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]


def words(column):
    return np.uint32([[int(word, 16) for word in row[column].split()] for row in KNOWN_ANSWERS])


@pytest.mark.parametrize("dtype", [pu.i32, pu.u64], ids=repr)
def test_known_answers(load, dtype):
    counters = words(0).view(dtype.numpy)
    seed, index = pu.Input("seed", pu.u64, (3, 1)), pu.Input("index", dtype, counters.shape)
    out = pu.Func("out", (3,))
    out[x] = pu.random.philox(seed[x, 0], *[index[x, part] for part in range(counters.shape[1])])
    np.testing.assert_array_equal(np.stack(load(out)(words(1).view(np.uint64), counters), 1), words(2))


def test_a_seed_counts_by_its_value_whatever_its_type(load):
    out = pu.Func("out")
    seeds = [-1, 2**64 - 1, *[pu.Param(f"seed_{dtype}", dtype) for dtype in (pu.i8, pu.i32, pu.i64)]]
    out[()] = *[pu.random.bits(seed, -1, -1, -1, -1) for seed in seeds], pu.random.bits(0)
    assert list(map(int, load(out)(-1, -1, -1))) == [0x408F276D] * 5 + [0x6627E8D5]


def test_uniform_and_normal_follow_their_formulas_and_distributions(load):
    seed, out = pu.Param("seed", pu.u32), pu.Func("out", (200, 250))
    out[y, x] = *pu.random.philox(seed, y, x)[:2], pu.random.uniform(seed, y, x), pu.random.normal(seed, y, x)
    first, second, uniform, normal = load(out)(5)
    np.testing.assert_array_equal(uniform, (first >> 8) / 2**24)
    radius = np.sqrt(-2 * np.log((first + 1.0).astype(np.float32).astype(np.float64) / 2**32))
    np.testing.assert_allclose(normal, radius * np.cos(2 * np.pi * (second >> 8) / 2**24), atol=2e-5)
    # The Kolmogorov-Smirnov distance stays below 1.95 / sqrt(n) in all but one trial of a thousand.
    for quantiles in (uniform.ravel(), [(1 + math.erf(value / math.sqrt(2))) / 2 for value in normal.ravel()]):
        assert np.abs(np.sort(quantiles) - np.linspace(0, 1, uniform.size)).max() < 1.95 / math.sqrt(uniform.size)


def test_no_64_bit_type_is_used():
    out = pu.Func("out", ("N",))
    out[x] = pu.random.uniform(pu.Param("seed", pu.i32), x)
    (kernel,) = pu.build(out, target="nvidia-hopper").kernels
    assert "int64" not in kernel.features


def test_the_high_word_of_any_product_of_words(load):
    a, out = pu.Input("a", pu.u32, ("N", 2)), pu.Func("out", ("N",))
    out[x] = tuple(pu.cast(wide, a[x, 0]) * a[x, 1] >> 32 for wide in (pu.u64, pu.i64))
    data = np.random.default_rng(0).integers(0, 2**32, (99, 2), np.uint32)
    for found in load(out)(data):
        np.testing.assert_array_equal(found, data.astype(found.dtype).prod(1) >> 32)


def test_text():
    pipeline, _ = pu.parse("pipeline p(random: u64) -> out[2] { out[x] = random.bits(random, x) }")
    for each in (pipeline, pu.parse(pu.to_text(pipeline))[0]):
        assert pu.interpret(each, 0)[0] == 0x6627E8D5
    with pytest.raises(pu.DefinitionError, match="choose from uniform"):
        pu.parse("pipeline p() -> out[2] { out[x] = random.gamma(1, x) }")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0.5, x), "seed must"), ((1, x / 2), "index must"), ((1, *[x] * 5), "is 4")],
)
def test_mistakes(arguments, message):
    with pytest.raises(pu.DefinitionError, match=message):
        pu.random.uniform(*arguments)
