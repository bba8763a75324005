"""The device's limits, the cost of a call, one fused elementwise kernel, and the compiler's own speed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pumice as pu

from ...imaging import stencil_chain
from .. import timers
from ..registry import BANDWIDTH, Case, benchmark, sampled_rows

y, x, xo, xi, group, lane = pu.vars("y x xo xi group lane")


def _streaming(func: pu.Func, target: pu.Target, *outer: pu.Var) -> pu.Schedule:
    """Each invocation moves 16 bytes."""
    schedule = pu.Schedule()
    schedule[func].split(x, group, lane, 4).vectorize(lane).split(group, xo, xi, min(256, target.max_invocations))
    schedule[func].gpu_blocks(*outer, xo).gpu_threads(xi)
    return schedule


@benchmark("copy", measures=BANDWIDTH)
def copy(target: pu.Target) -> Case:
    """Copies an array: the bandwidth that other benchmarks are compared with."""
    nbytes = min(1 << 26 if target.is_cpu else 1 << 30, target.max_buffer_bytes)
    data = np.arange(nbytes // 4, dtype=np.int32)
    data *= 0x5BD1E995  # varied bits, which no memory controller can compress
    source = pu.Input("source", pu.i32, data.shape)
    out = pu.Func("out", shape=data.shape)
    out[x] = source[x]

    def check(result: Any) -> None:
        if not np.array_equal(result, data):
            raise AssertionError(f"{np.count_nonzero(result != data)} elements differ")

    pipeline, size = pu.Pipeline("copy", [source], out), f"{nbytes >> 20} MiB"
    return Case(
        size, pipeline, _streaming(out, target), [data], check, bytes=2 * nbytes, peer=lambda torch, a: a.clone()
    )


@benchmark("multiply_add", measures="f32")
def multiply_add(target: pu.Target) -> Case:
    """Multiplies and adds in registers: the f32 rate that other benchmarks are compared with."""
    count, steps = (1 << 13, 16) if target.is_cpu else (1 << 20, 64)
    chains, depth = 8, 32
    random = np.random.default_rng(0)
    seeds, factors = random.random(count, np.float32), 1 - random.random(steps, np.float32) / 100
    seed, factor = pu.Input("seed", pu.f32, seeds.shape), pu.Input("factor", pu.f32, factors.shape)
    step = pu.RVar("step", steps)
    state, out = pu.Func("state"), pu.Func("out", shape=seeds.shape)
    state[x] = tuple(seed[x] + 100 * chain for chain in range(chains))
    values = state[x]
    for _ in range(depth):
        values = tuple(pu.fma(value, factor[step], 0.25) for value in values)
    state[x] = values
    out[x] = sum(state[x])
    schedule = pu.Schedule()
    schedule[out].gpu_tile(x, xo, xi, min(256, target.max_invocations))
    schedule[state].compute_at(out, xi)

    def check(result: Any) -> None:
        rows = sampled_rows(count)
        expected = seeds[rows, None].astype(np.float64) + 100 * np.arange(chains)
        for each in factors.repeat(depth):
            expected = expected * each + 0.25
        np.testing.assert_allclose(result[rows], expected.sum(axis=1), rtol=1e-4)

    pipeline, flops = pu.Pipeline("multiply_add", [seed, factor], out), 2 * count * chains * depth * steps
    return Case(f"{count} x {chains * depth * steps}", pipeline, schedule, [seeds, factors], check, flops=flops)


@benchmark("trivial")
def trivial(target: pu.Target) -> Case:
    """Adds 1 to a few numbers: the cost of a call, from each core."""
    data = np.random.default_rng(0).random(64, np.float32)
    source = pu.Input("source", pu.f32, data.shape)
    out = pu.Func("out", shape=data.shape)
    out[x] = source[x] + 1
    schedule = pu.Schedule()
    schedule[out].gpu_tile(x, xo, xi, 64)

    def check(result: Any) -> None:
        np.testing.assert_array_equal(result, data + 1)

    def by_core(device: pu.Device, cuda: Any) -> Iterator[tuple[str, float]]:
        """The core that serves the GPU's interrupts can be much slower than the others."""
        compiled, resident = pu.compile(pipeline, schedule=schedule, device=device), device.array(data)
        if seconds := timers.on_each_core(lambda: compiled(resident), device.wait):
            yield "best core µs", 1e6 * min(seconds)
            yield "worst core µs", 1e6 * max(seconds)
            yield "cores", len(seconds)

    pipeline = pu.Pipeline("trivial", [source], out)
    return Case("64 f32", pipeline, schedule, [data], check, peer=lambda torch, a: a + 1, extras=by_core)


@benchmark("gelu")
def gelu(target: pu.Target) -> Case:
    """gelu(x + b) + x with erf, in one kernel."""
    rows, columns = (512 if target.is_cpu else 8192), 4096
    random = np.random.default_rng(0)
    data, biases = random.standard_normal((rows, columns), np.float32), random.standard_normal(columns, np.float32)
    source, bias = pu.Input("source", pu.f32, data.shape), pu.Input("bias", pu.f32, biases.shape)
    out = pu.Func("out", shape=data.shape)
    shifted = source[y, x] + bias[x]
    out[y, x] = 0.5 * shifted * (1 + pu.erf(shifted * math.sqrt(0.5))) + source[y, x]

    def check(result: Any) -> None:
        sample = sampled_rows(rows)
        v = data[sample].astype(np.float64) + biases
        expected = 0.5 * v * (1 + np.vectorize(math.erf)(v / math.sqrt(2))) + data[sample]
        np.testing.assert_allclose(result[sample], expected, rtol=1e-5, atol=2e-6)

    return Case(
        f"{rows}x{columns} f32",
        pu.Pipeline("gelu", [source, bias], out),
        _streaming(out, target, y),
        [data, biases],
        check,
        bytes=2 * data.nbytes + biases.nbytes,
        peer=lambda torch, a, b: torch.nn.functional.gelu(a + b) + a,
    )


def _chain(stages: int, target: pu.Target) -> Case:
    pipeline = stencil_chain.algorithm(stages)
    return Case(f"{stages} stages of 5x5", pipeline, stencil_chain.schedule(pipeline, target))


@benchmark("build_chain_32")
def build_chain_32(target: pu.Target) -> Case:
    """Builds a chain of 32 stencils, a kernel each, without running it."""
    return _chain(32, target)


@benchmark("build_chain_320")
def build_chain_320(target: pu.Target) -> Case:
    """Builds a chain of 320: build time should grow in step with the stages."""
    return _chain(320, target)
