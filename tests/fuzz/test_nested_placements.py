"""Chains of stencils, each computed at any loop of any stage after it, in any storage.

The general fuzzer keeps to places that are usually legal, and seldom nests them deeply. This one tries them all.
"""

import random

import numpy as np
import pumice as pu
import pytest
from fuzz.long_run import case_count, run_seed

y, x, yo, xo, yi, xi, u, v = pu.vars("y x yo xo yi xi u v")


def chain(draw):
    source = pu.Input("source", pu.i32, ("H", "W"))
    funcs = [pu.repeat_edge(source)]
    count = draw.randint(3, 5)
    for number in range(count):
        func = pu.Func(f"f{number}", source.shape if number == count - 1 else None)
        before = [funcs[-1], funcs[-1] if draw.random() < 0.8 else draw.choice(funcs)]
        first, second = (each[y + draw.randint(-1, 1), x + draw.randint(-2, 2)] for each in before)
        func[y, x] = 3 * first + second
        if draw.random() < 0.25:
            func[y, x] += funcs[-1][y, x + pu.RVar("k", 2)]
        funcs.append(func)
    return funcs[1:]


def loops_of(draw, stage, is_root):
    """Gives a stage loops, and returns those that something could be computed at."""
    kind = draw.choice(["threads", "threads", "rows", "lanes", "lanes"] + ["serial"] * (0 if is_root else 5))
    if kind == "serial":
        return [y, x]
    stage.tile((y, x), (y, x), (u, v), (draw.randint(1, 2), draw.randint(1, 2)))
    stage.tile((y, x), (yo, xo), (yi, xi), (draw.randint(2, 3), 4))
    loops = [yo, xo, *draw.choice([[yi, xi, u, v], [yi, xi, u, v], [u, yi, xi, v]])]
    stage.reorder(*loops)
    if is_root:
        stage.gpu_blocks(yo, xo)
    if kind == "lanes":
        stage.gpu_subgroups(yi).gpu_lanes(xi)
    else:
        stage.gpu_threads(*[yi, xi][: 1 + (kind == "threads")])
    return loops[is_root:]


def scheduled(draw, funcs):
    s, out = pu.Schedule(), funcs[-1]
    stage_of = lambda func: s[func].update(0) if len(func.definitions) > 1 else s[func]  # noqa: E731
    around = [(stage_of(out), loop) for loop in loops_of(draw, stage_of(out), True)]
    for func in reversed(funcs[:-1]):
        level = draw.randrange(len(around))
        s[func].compute_at(*around[level])
        if storage := draw.choice([None, None, "register", "register", "shared", "shared", "buffer"]):
            s[func].store_in(storage)
        if level and draw.random() < 0.2:
            s[func].store_at(*around[draw.randrange(level)])
            if draw.random() < 0.6:
                s[func].fold_storage(draw.choice([y, x]), draw.choice([5, 8, 16]))
        elif storage == "shared" and draw.random() < 0.1:
            s[func].pipeline(draw.randint(1, 2))
        own = [y, x] if storage == "register" and draw.random() < 0.6 else loops_of(draw, stage_of(func), False)
        around = around[: level + 1] + [(stage_of(func), loop) for loop in own]
    return s


def is_legal(seed, device):
    """If it is, it must also be right."""
    draw = random.Random(seed)
    funcs = chain(draw)
    schedule = scheduled(draw, funcs)
    data = np.random.default_rng(0).integers(0, 1000, (draw.randint(1, 9), draw.randint(1, 19)), np.int32)
    try:
        compiled = pu.compile(funcs[-1], schedule=schedule, device=device, checked=draw.random() < 0.5)
    except pu.ScheduleError:
        return False
    np.testing.assert_array_equal(compiled(data), pu.interpret(funcs[-1], data), f"seed {seed}\n{schedule}")
    return True


def fuzz(seeds, device):
    assert sum(is_legal(seed, device) for seed in seeds) > len(seeds) / 4


def test_seeded_cases(swiftshader):
    """Lavapipe takes seconds to compile some of these nests, and SwiftShader doesn't."""
    fuzz(range(60), swiftshader)


@pytest.mark.slow
def test_many_cases(device):
    prefix = run_seed()
    fuzz([f"{prefix}/{n}" for n in range(case_count(300))], device)
