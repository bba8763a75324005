"""Bit fields, factored sums, integer dot products and pairs of f16 values give the plain definition's results."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from pumice.runtime.execution.executable import Executable

y, x, yo, yi, ko, ki, lane = pu.vars("y x yo yi ko ki lane")
RNG = np.random.default_rng(0)
words, WORDS = pu.Input("words", pu.u32, (21, 16)), RNG.integers(0, 2**32, (21, 16), np.uint32)


def field(word, start, width):
    return word >> start & (1 << width) - 1


@pytest.mark.parametrize("width", [1, 4, 8, 12, 13])
def test_every_bit_field_converts_exactly(device, width):
    def fields(w, signed):
        joined = [field(w, s, 4) | field(~w, 30 - s, 2) << 4 for s in range(0, 29, 4)]
        return [field(w, s, width) for s in range(33 - width)] + joined + [signed(field(w, 5, width)) - 100]

    out = pu.Func("out", words.shape)
    out[y, x] = tuple(pu.cast(pu.f32, each) - 3 for each in fields(words[y, x], lambda v: pu.cast(pu.i32, v)))
    expected = [each.astype(np.float32) - 3 for each in fields(WORDS, lambda v: v.astype(np.int32))]
    np.testing.assert_array_equal(pu.compile(out)(WORDS), expected)


@pytest.mark.parametrize("has_dots", [True, False])
@pytest.mark.parametrize(("bits", "zero", "rows"), [(4, 8, 4), (8, 128, 8), (2, 0, 3)])
def test_a_factored_sum_of_codes_and_bytes(device, bits, zero, rows, has_dots):
    count = 32 // bits
    vector, k, out = pu.Input("vector", pu.i8, (16 * count,)), pu.RVar("k", 16 * count), pu.Func("out", (21,))
    level = pu.cast(pu.f32, field(words[y, k // count], pu.cast(pu.u32, k % count * bits), bits)) - zero
    scale = pu.cast(pu.f32, y + k // count)
    out[y] = pu.sum((scale * level + (scale - 2)) * pu.cast(pu.f32, vector[k]), k)
    s = pu.Schedule()
    update = s[out].update(0).split(y, yo, yi, rows).split(k, ko, ki, count).reorder(yo, ko, yi, ki)
    update.gpu_blocks(yo).gpu_threads(ko).unroll(yi).hoist_factors(ki)
    target = replace(device.target, features=device.target.features - (set() if has_dots else {"integer_dot"}))
    program, given = pu.build(out, schedule=s, target=target), RNG.integers(-128, 128, 16 * count).astype(np.int8)
    levels = field(WORDS[:, :, None], np.arange(0, 32, bits), bits).reshape(21, -1) - zero
    scales = np.arange(21)[:, None] + np.arange(16 * count) // count
    np.testing.assert_array_equal(Executable(program, device)(WORDS, given), (scales * levels + scales - 2) @ given)
    assert ("integer_dot" in program.kernels[0].features) == ("integer_dot" in target.features)


@pytest.mark.parametrize("magnitude", [2e-5, 1, 15000])
@pytest.mark.parametrize(("bits", "zero", "offset"), [(4, 8, False), (4, 0, True), (8, 128, False), (2, 1, True)])
def test_f16_weights_are_summed_in_pairs(device, bits, zero, offset, magnitude):
    count = 32 // bits
    vector, k, out = pu.Input("vector", pu.f16, (16 * count,)), pu.RVar("k", 16 * count), pu.Func("out", (21,))
    scale = pu.cast(pu.f16, y + k // 32 + 1) / 64
    weight = (pu.cast(pu.f16, field(words[y, k // count], pu.cast(pu.u32, k % count * bits), bits)) - zero) * scale
    out[y] = pu.sum(pu.cast(pu.f32, weight - scale * 3 if offset else weight) * pu.cast(pu.f32, vector[k]), k)
    s = pu.Schedule()
    update = s[out].update(0).split(y, yo, yi, 2).split(k, ko, ki, 32).reorder(yo, ko, yi, ki)
    update.gpu_blocks(yo).gpu_threads(ko).unroll(yi).hoist_factors(ki)
    given = (RNG.uniform(-4, 4, 16 * count) * magnitude).astype(np.float16)
    levels = field(WORDS[:, :, None], np.arange(0, 32, bits), bits).reshape(21, -1) - zero - 3 * offset
    expected = (np.arange(21)[:, None] + np.arange(16 * count) // 32 + 1) / 64 * levels @ given.astype(np.float64)
    compiled = pu.compile(out, schedule=s)
    error = np.linalg.norm(compiled(WORDS, given) - expected) / np.linalg.norm(expected)
    assert error < 2**-9
    assert (error > 2**-16) == ("float16" in device.target.features), "sums in f32 are far more exact"
    given[5] = np.nan
    assert np.isnan(compiled(WORDS, given)).all()


def test_a_square_of_a_difference_is_not_multiplied_out(device):
    values, k, out, s = pu.Input("values", pu.f32, (9,)), pu.RVar("k", 8), pu.Func("out"), pu.Schedule()
    out[()] = pu.sum((values[k] - values[8]) * (values[k] - values[8]), k)
    s[out].update(0).hoist_factors(k)
    assert pu.compile(out, schedule=s)(np.float32([*range(8), 0]) + 1e6) == 140


def test_a_deterministic_sum_may_also_be_factored(device):
    values, k, out, s = pu.Input("values", pu.f32, (5, 16)), pu.RVar("k", 16), pu.Func("out", (5,)), pu.Schedule()
    out[y] = pu.sum(values[y, k], k)
    s[out].update(0).split(k, ko, ki, 4).deterministic().gpu_blocks(y).gpu_threads(ko).hoist_factors(ki)
    given = RNG.integers(1, 9, (5, 16)).astype(np.float32)
    np.testing.assert_array_equal(pu.compile(out, schedule=s)(given), given.sum(1))


def test_only_the_innermost_loop_of_a_sum_is_factored():
    k, total, largest = pu.RVar("k", 16), pu.Func("total", (21,)), pu.Func("largest", (21,))
    total[y], largest[y] = pu.sum(words[y, k], k), pu.max_over(words[y, k], k)
    for out, hint in ((total, "innermost"), (largest, "only a sum")):
        s = pu.Schedule()
        s[out].update(0).split(k, ko, ki, 4).hoist_factors(ko)
        with pytest.raises(pu.ScheduleError, match=hint):
            pu.build(out, schedule=s)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_halves_are_computed_in_pairs(device, bits):
    count = 32 // bits
    other, out, s = pu.Input("other", pu.f16, (21, 16 * count)), pu.Func("out", (21, 16 * count)), pu.Schedule()
    starts = [n // 2 * bits + n % 2 * 16 for n in range(count)]
    code = field(words[y, x // count], pu.cast(pu.u32, x % count // 2 * bits + x % 2 * 16), bits)
    out[y, x] = (pu.cast(pu.f16, code) - 3) * 0.25 + other[y, x]
    s[out].split(x, x, lane, count).gpu_blocks(y).gpu_threads(x).vectorize(lane)
    given = RNG.integers(-99, 99, (21, 16 * count)).astype(np.float16)
    expected = (field(WORDS[:, :, None], np.array(starts), bits).reshape(21, -1) - 3) * 0.25 + given
    np.testing.assert_array_equal(pu.compile(out, schedule=s)(WORDS, given), expected)


def test_a_clone_is_computed_in_its_consumers_kernel(device):
    k, total, s = pu.RVar("k", 16), pu.Func("total"), pu.Schedule()
    total[y] = pu.sum(words[y, k], k)
    outputs = [pu.Func(name, words.shape) for name in ("added", "mixed")]
    outputs[0][y, x], outputs[1][y, x] = words[y, x] + total[y], words[y, x] ^ total[y]
    for out in outputs:
        s[out].gpu_blocks(y).gpu_threads(x).load_early()
        s[s.clone(total, in_=out)].compute_at(out, y).update(0).gpu_threads(k)
    compiled, sums = pu.compile(outputs, schedule=s), WORDS.sum(1, np.uint32, keepdims=True)
    np.testing.assert_array_equal(compiled(WORDS), [WORDS + sums, WORDS ^ sums])
    assert len(compiled.program.steps) == 2
