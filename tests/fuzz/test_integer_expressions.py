"""Deep integer expressions, many to a pipeline, against the interpreter.

A driver's optimiser goes wrong on particular combinations of masks, casts and comparisons. Whole random pipelines are
too costly to meet those often, so this draws nothing else. The long run takes the settings of test_random_pipelines.py.
"""

import random

import numpy as np
import pumice as pu
import pytest
from fuzz.long_run import case_count, run_seed

LENGTH, PER_PIPELINE = 512, 20
DTYPES = {"p": pu.i64, "q": pu.i64, "u": pu.u8, "s": pu.i8, "v": pu.i32, "w": pu.u32}
INPUTS = [pu.Input(name, dtype, (LENGTH,)) for name, dtype in DTYPES.items()]
x, block, thread = pu.vars("x block thread")

# Each {v} is another value, and each {c} a condition.
VALUES = [f"({{v}} {op} {{v}})" for op in ("+", "+", "-", "*", "//", "//", "%", "&", "|", "^")]
VALUES += [f"({{v}} {tail})" for tail in ("% 2", "& 1", "% 8", "// 8", "// 3", "% 3", ">> 1", ">> 7", "<< 2")]
VALUES += ["({v} - 1)", "({v} + 1)", "(~{v})", "({v} * 3)"]
VALUES += [f"({{v}} {op} pu.cast(T, {{c}}))" for op in "++-*^"]
VALUES += ["pu.select({c}, {v}, {v})", "pu.minimum({v}, {v})", "pu.maximum({v}, {v})", "abs({v})", "(-{v})"]
VALUES += [f"pu.cast(T, pu.cast(pu.{dtype}, {{v}}){tail})" for dtype in ("i32", "u8") for tail in ("", " & 1")]
CONDITIONS = ["({v} < 0)", "({v} != 0)", "({v} == 0)", "({v} < {v})", "({v} <= {v})", "({c} & {c})", "({c} ^ {c})"]


def drawn(rng, kind, depth):
    if kind == "v" and depth <= 0:
        return f"pu.cast(T, {rng.choice('ppqqusvw')}[x])"
    first, *rest = rng.choice(VALUES if kind == "v" else CONDITIONS[: 5 if depth <= 0 else None]).split("{")
    return first + "".join(drawn(rng, part[0], depth - rng.randint(1, 2)) + part[2:] for part in rest)


def numbers(dtype, rng):
    """Small ones, so that quotients and comparisons vary, those where a type wraps, and others of every magnitude."""
    anywhere = rng.integers(dtype.min, dtype.max, LENGTH, dtype.numpy, endpoint=True)
    small = rng.integers(-9 if dtype.is_signed else 0, 10, LENGTH, dtype.numpy)
    edges = ((1 << rng.choice([7, 8, 15, 16, 31, 32, 63], LENGTH)) - rng.integers(0, 2, LENGTH)).astype(dtype.numpy)
    others = anywhere >> rng.integers(0, dtype.bits, LENGTH, dtype.numpy)
    return np.choose(rng.choice(3, LENGTH, p=(0.5, 0.2, 0.3)), (small, edges, others))


def check(seed, device):
    rng, s = random.Random(seed), pu.Schedule()
    dtype = rng.choice([pu.i64, pu.i64, pu.u64, pu.i32, pu.u32, pu.i16, pu.u16, pu.i8, pu.u8])
    texts = {pu.Func(f"f{n}", (LENGTH,)): drawn(rng, "v", rng.randint(3, 6)) for n in range(PER_PIPELINE)}
    for func, text in texts.items():
        func[x] = eval(text, {"pu": pu, "T": dtype, "x": x, **{each.name: each for each in INPUTS}})
        s[func].gpu_tile(x, block, thread, 64)
    pipeline, data = pu.Pipeline("expressions", INPUTS, list(texts)), np.random.default_rng(rng.randrange(2**32))
    arguments = [numbers(each.dtype, data) for each in INPUTS]
    results = pu.compile(pipeline, schedule=s, device=device)(*arguments)
    for text, actual, expected in zip(texts.values(), results, pu.interpret(pipeline, *arguments), strict=True):
        np.testing.assert_array_equal(actual, expected, f"seed {seed}, with T = {dtype}: {text}")


def test_seeded_expressions(device):
    check("quick", device)


@pytest.mark.slow
def test_many_expressions(device, record_property):
    seed, count = run_seed(), case_count(4000)
    for number in range(count // PER_PIPELINE):
        check(f"{seed}/{number}", device)
    record_property("fuzz", f"{device.name}, seed {seed}: {count} integer expressions")
