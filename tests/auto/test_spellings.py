"""Definitions that mean the same get the same kernels, since the autoscheduler decides from their accesses."""

from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from auto.catalogue import b, func, i, j, wide
from pumice.autoschedule.analysis.graph import FuncGraph
from pumice.autoschedule.analysis.loop_nests import build_nests
from pumice.autoschedule.choices import Choices
from pumice.lower.analysis.bounds_inference import infer_bounds
from pumice.runtime.profiles import PROFILES

GPU = PROFILES["nvidia-hopper"]
N = 1024
a, other = (pu.Input(name, pu.f32, (N, N)) for name in ("a", "other"))
vector, k = pu.Input("vector", pu.f16, (N,)), pu.RVar("k", N)
codes, scales = pu.Input("codes", pu.u32, (N, N // 8)), pu.Input("scales", pu.f16, (N, N // 32))


def forms(out):
    """What shows in a built program of the decisions about each kernel, apart from its arithmetic."""
    kernels = pu.build(out, target=GPU).kernels
    return [(each.workgroup_size, each.shared_bytes, each.subgroup_size, each.features) for each in kernels]


def widths(out):
    """The factors of all splits, which are the vectors, threads and tiles."""
    return sorted(each.args[3] for each in pu.autoschedule(out, target=GPU).directives if each.name == "split")


def summed(term, *rvars):
    return func("out", i, pu.sum(term, *(rvars or [k])), (N,))


def updated(term):
    out = func("out", i, 0.0, (N,))
    out[i] += term
    return out


def nibble(word, position):
    return pu.cast(pu.f32, word >> pu.cast(pu.u32, 4 * position) & 15)


def quantised():
    weights = func("weights", (i, j), nibble(codes[i, j // 8], j % 8) * wide(scales[i, j // 32]))
    flat, planes = pu.Input("flat", pu.u32, (N * N // 8,)), pu.Input("planes", pu.u32, (N, N // 32, 4))
    rest = wide(scales[i, k // 32]) * wide(vector[k])
    return [
        summed(weights[i, k] * wide(vector[k])),
        summed(rest * nibble(codes[i, k // 8], k % 8)),
        updated(nibble(codes[i, k >> 3], k & 7) * wide(scales[i, k >> 5]) * wide(vector[k])),
        summed(nibble(flat[(i * N + k) // 8], k % 8) * rest),
        summed(nibble(planes[i, k // 32, k % 32 // 8], k % 8) * rest),
    ]


def row_sums():
    flat, turned = pu.Input("flat", pu.f32, (N * N,)), func("turned", (i, j), a[j, i])
    return [summed(a[i, k]), updated(a[i, k]), summed(flat[N * i + k]), summed(turned[k, i]), summed(a[i, N - 1 - k])]


def crossed():
    return [summed(a[i, k] * other[k, i]), summed(other[k, i] * a[i, k])]


def products():
    turned = func("turned", (i, j), other[j, i])
    terms = a[i, k] * other[k, j], other[k, j] * a[i, k], a[i, k] * turned[j, k]
    return [func("out", (i, j), pu.sum(term, k), (N, N)) for term in terms]


@pytest.mark.parametrize("spellings", [quantised, row_sums, crossed, products])
def test_spellings_get_one_kernel(spellings):
    first, *others = [(forms(out), widths(out)) for out in spellings()]
    assert others == [first] * len(others)


def test_the_summary_of_a_quantised_product():
    algorithm = infer_bounds(pu.Pipeline("product", [codes, scales, vector], quantised()[0]))
    graph = FuncGraph(algorithm, GPU, {}, Choices())
    (nest,) = build_nests(graph, {graph.funcs[-1]}, {})
    row, depth = nest.axes
    found = {r.func.name: (r.stride(depth), r.reuse([row]), r.bytes) for r in nest.accesses.loop_reads}
    assert found == {
        "codes": (({1: 1}, 8), 1, N * N // 2),
        "scales": (({1: 1}, 32), 1, N * N // 16),
        "vector": (({0: 1}, 1), N, 2 * N),
    }
    assert nest.accesses.largest_read.func.name == "codes"
    # Threads share each row, and each takes whole words of codes at a time.
    schedule = str(pu.autoschedule(algorithm.pipeline, target=GPU))
    assert "split(k, k, element, 16).split(k, round, thread" in schedule and "hoist_factors(element)" in schedule


def attention(spelling, heads=2, length=96, depth=32, dtype=pu.f16):
    """It has no maximum to subtract, which the small inputs of these tests don't need."""
    q, keys, values = (pu.Input(name, dtype, (heads, length, depth)) for name in ("q", "keys", "values"))
    t, d, r, e = pu.RVar("t", length // 32), pu.RVar("d", depth), pu.RVar("r", 32), pu.Var("e")
    queries = func("queries", (b, i, e), q[b, i, e]) if spelling == "blocks" else q

    def block(source):
        if spelling == "blocks":
            copy = func("block", (b, j, e), source[b, 32 * t + j, e])
            return lambda key, column: copy[b, key, column]
        if spelling == "clamped":
            return lambda key, column: source[b, pu.clamp(32 * t + key - 1, 0, length - 1), column]
        return lambda key, column: source[b, 32 * t + key, column]

    def product(left, right):
        return wide(right) * wide(left) if spelling == "swapped" else wide(left) * wide(right)

    def step(total, acc):
        scores = func("scores", (b, i, j), pu.sum(product(queries[b, i, d], block(keys)(j, d)), d))
        weights = func("weights", (b, i, j), pu.exp(scores[b, i, j] / depth))
        new_total, new_acc = func("new_total", (b, i), total[b, i]), func("new_acc", (b, i, e), acc[b, i, e])
        new_total[b, i] += weights[b, i, r]
        new_acc[b, i, e] += product(pu.cast(dtype, weights[b, i, r]), block(values)(r, e))
        return new_total, new_acc

    total, acc = pu.fold(t, (func("total", (b, i), 0.0), func("acc", (b, i, e), 0.0)), step)
    return pu.Pipeline("attention", [q, keys, values], func("out", (b, i, e), acc[b, i, e] / total[b, i], q.shape))


def test_attention_keeps_its_matrix_units_when_it_reads_its_operands_in_place():
    blocks, direct, swapped, clamped = (
        forms(attention(spelling, 16, 1024, 64)) for spelling in ("blocks", "direct", "swapped", "clamped")
    )
    assert blocks == direct == swapped and len(blocks) == len(clamped) == 1
    assert "cooperative_matrix" in blocks[0][-1] & clamped[0][-1]


@pytest.mark.parametrize("spelling", ["swapped", pytest.param("clamped", marks=pytest.mark.slow)])
def test_attention_in_place_is_right(device, spelling):
    pipeline, target = attention(spelling), replace(device.target, is_cpu=False, family="nvidia")
    schedule = pu.autoschedule(pipeline, target=target)
    arrays = np.random.default_rng(0).normal(size=(3, 2, 96, 32)).astype(np.float16)
    q, keys, values = arrays.astype(np.float64)
    if spelling == "clamped":
        keys, values = (each[:, np.maximum(np.arange(96) - 1, 0)] for each in (keys, values))
    weights = np.exp(q @ keys.mT / 32)
    found = pu.compile(pipeline, schedule=schedule, device=device, checked=True)(*arrays)
    np.testing.assert_allclose(found, weights @ values / weights.sum(-1, keepdims=True), atol=5e-4)
    assert "tensorize" in str(schedule)
