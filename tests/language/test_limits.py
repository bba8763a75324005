"""Past each limit in docs/language.md comes a refusal that states it, and never a wrong result."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pumice as pu
import pytest
from pumice.frontend import pipeline
from pumice.runtime.execution.executable import Executable

y, x, xo, xi, u = pu.vars("y x xo xi u")
a = pu.Input("a", pu.i32, ("N",))


def output(value, shape=a.shape):
    out = pu.Func("out", shape)
    out[x] = value
    return out


def chain(length, step, shape=None):
    stages = [a]
    for number in range(length):
        stages.append(pu.Func(f"f{number}", shape))
        stages[-1][x] = step(stages[-2])
    return stages[1:]


def test_stages(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_STAGES", 50)
    with pytest.raises(pu.DefinitionError, match="51 definitions, over the limit"):
        pu.build(output(chain(50, lambda f: f[x] + 1)[-1][x]))


def test_rank():
    with pytest.raises(pu.DefinitionError, match="rank 33, and the limit is 32"):
        pu.Func("f", (1,) * 33)


@pytest.mark.parametrize(("factor", "unit"), [(1 << 24, "statements"), (60_000, "operations")])
def test_unrolling(factor, unit):
    out, s = output(pu.sin(a[x])), pu.Schedule()
    s[out].unroll(x, factor)
    with pytest.raises(pu.ScheduleError, match=rf"unroll to \d+ {unit}, and the limit is"):
        pu.build(out, schedule=s)


def test_an_index_that_multiplies_out_without_end():
    index = x + a.shape[0]
    for _ in range(30):
        index = index * index + 1
    with pytest.raises(pu.DefinitionError, match="over 4096 factors"):
        pu.build(output(a[index % a.shape[0]]))


@pytest.mark.parametrize("depth", [100, 2000])
def test_nested_index_arithmetic(depth):
    index = x
    for _ in range(depth):
        index = pu.minimum(index + 1, a.shape[0] - 1)
    if depth == 100:
        assert pu.build(output(a[index])).kernels
    else:
        with pytest.raises(pu.DefinitionError, match="too deeply"):
            pu.build(output(a[index]))


def test_stages_inside_stages():
    stages, s = chain(400, lambda f: f[x] + 1, a.shape), pu.Schedule()
    for producer, consumer in pairwise(stages):
        s[producer].compute_at(consumer, x)
    with pytest.raises(pu.DefinitionError, match="too deeply"):
        pu.build(stages[-1], schedule=s)


def test_a_maximum_of_thousands():
    assert pu.interpret(output(pu.maximum(*[a[x] + n for n in range(2000)])), np.int32([1])) == 2000


def test_arrays_of_more_than_2_to_the_31_elements(device):
    square, s = pu.Func("square", ("M", "M")), pu.Schedule()
    square[y, x] = x + y
    s[square].compute_root()
    wide = pu.Input("wide", pu.u8, ("M", "M"))
    calls = [
        (square, {"M": 70_000}),
        (output(square[x, x], ("M",)), {"M": 70_000}),
        (output(wide[x, x], ("M",)), {"wide": np.broadcast_to(np.uint8(0), (70_000, 70_000))}),
    ]
    for out, arguments in calls:
        compiled = pu.compile(out, schedule=s if "M" in arguments else None, device=device)
        with pytest.raises(pu.ArgumentError, match=r"limit is 2,?130,?706,?432"):
            compiled(**arguments)


def test_a_fused_loop_that_would_overflow(device):
    j, k, s = pu.RVar("j", "M"), pu.RVar("k", "M"), pu.Schedule()
    out = output(pu.sum(1, j, k), (1,))
    s[out].update().fuse(j, k, u)
    count = pu.compile(out, schedule=s, device=device)
    assert count(M=7) == 49
    with pytest.raises(pu.ArgumentError, match=r"loop u of out.* 4294967296 times"):
        count(M=65_536)


def test_a_driver_that_cuts_loops_short_gets_no_long_ones(device):
    j, k, s = pu.RVar("j", "M"), pu.RVar("k", "N"), pu.Schedule()
    out = output(pu.sum(a[k], j, k), (1,))
    s[out].update().gpu_blocks(x)
    target = replace(device.target, quirks=frozenset({"short_loops"}))
    total = Executable(pu.build(out, schedule=s, target=target), device)
    assert total(np.ones(30_000, np.int32), M=1) == 30_000
    assert total(np.ones(200, np.int32), M=300) == 60_000
    for length, repeats in ((100_000, 1), (300, 300)):
        with pytest.raises(pu.ArgumentError, match=r"limit is 65535.*pumice driver install"):
            total(np.ones(length, np.int32), M=repeats)


def doubling(first, step, count):
    return f"let t0 = {first}\n" + "".join(f"let t{n + 1} = {step.replace('@', f't{n}')}\n" for n in range(count))


@pytest.mark.parametrize(
    ("statements", "directives", "reason"),
    [
        ("k = RVar(3)\n" + doubling("a[x]", "sum(@, k) + max_over(@, k)", 40) + "out[x] = t40", "", "2,000 inline"),
        ("out[x] = x", "".join(f"out.split(x, x, v{n}, 1)\n" for n in range(300)), "256 splits"),
        ("out[x] = x", "".join(f"out.specialize(N == {n})\n" for n in range(500)), "64 variants"),
        ("c = constant([[1, 2]])\nout[x] = c[0, 0]", "c.pad_storage(d0, 9999999).pad_storage(d1, 9999999)", "bytes"),
    ],
    ids=["reductions", "splits", "specializations", "padding"],
)
def test_a_short_text_that_asks_for_too_much(statements, directives, reason):
    text = f"pipeline p(a: i32[N]) -> out[N] {{\n{statements}\n}}\nschedule p {{\n{directives}\n}}"
    with pytest.raises(pu.PumiceError, match=reason):
        parsed = pu.parse(text)
        pu.build(parsed.pipeline, schedule=parsed.schedule)


def test_selects_that_share_their_arms_are_bounded_without_trying_every_path(device):
    index, expected = x, np.arange(50)
    for n in range(30):
        index = pu.select(index < n + 5, index + 1, index // 2)
        expected = np.where(expected < n + 5, expected + 1, expected // 2)
    gather = pu.compile(output(a[index % a.shape[0]]), schedule=pu.Schedule(), device=device)
    np.testing.assert_array_equal(gather(np.arange(50, dtype=np.int32)), expected % 50)
