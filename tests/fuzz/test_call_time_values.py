"""Expressions of Params, sizes and constants, which the compiler divides between the host and the kernel."""

import random

import numpy as np
import pumice as pu
import pytest
from fuzz.long_run import case_count, run_seed

INTEGERS = ("i32", "i32", "u32", "i8", "u8", "i16", "u16", "i64", "u64")
NUMBERS = (*INTEGERS, "f32", "f32", "f16", "bf16")
TYPES = (*NUMBERS, "bool_")
PARAMS = {f"p_{name}": pu.Param(f"p_{name}", getattr(pu, name)) for name in TYPES}


def number(draw, dtype, depth):
    """Source text. Floats stay whole and small, so they are exact."""
    if depth == 0 or draw.random() < 0.15:
        leaf = draw.choice([*map(str, range(6)), "N", "N", "x", "p_i32", f"p_{dtype}", f"p_{draw.choice(INTEGERS)}"])
        return f"pu.cast(pu.{dtype}, {leaf})"
    a, b, kind = number(draw, dtype, depth - 1), number(draw, dtype, depth - 1), draw.random()
    if kind < 0.4:
        return f"pu.select({condition(draw, depth - 1)}, {a}, {b})"
    if kind < 0.5:
        return f"pu.cast(pu.{dtype}, {condition(draw, depth - 1)})"
    if kind < 0.65:
        return f"pu.cast(pu.{dtype}, pu.cast(pu.i32, {number(draw, draw.choice(NUMBERS), depth - 1)}) % 9)"
    forms = ["({} + {})", "({} - {})", "pu.minimum({}, {})", "pu.maximum({}, -{})", "(abs({}) + {})"]
    if dtype in INTEGERS:
        forms += [f"({{}} {sign} {{}})" for sign in ("*", "//", "%", "^", "&", "|", ">>")]
    return draw.choice(forms).format(a, b)


def condition(draw, depth):
    if depth == 0:
        return draw.choice(["p_bool_", "(p_i32 > 0)", "(N % 2 == 0)", "(N > p_u8)", "(p_f32 < 1.0)", "(x < N - 1)"])
    if draw.random() < 0.4:
        form = draw.choice(["({} & {})", "({} | ~{})", "({} ^ {})", "({} == {})", "pu.select(p_bool_, {}, {})"])
        return form.format(condition(draw, depth - 1), condition(draw, depth - 1))
    dtype, sign = draw.choice(NUMBERS), draw.choice(["<", "<=", "==", "!="])
    return f"({number(draw, dtype, depth - 1)} {sign} {number(draw, dtype, depth - 1)})"


def use(draw):
    """A value, an index, or a condition on a read."""
    dtype, depth = draw.choice(TYPES), draw.randint(1, 3)
    if dtype == "bool_":
        return draw.choice(["{}", "pu.select({}, table[x], 7)"]).format(condition(draw, depth))
    forms = ["{}", "{}", "table[pu.clamp(pu.cast(pu.i32, {}), 0, N - 1)]", "table[(x + pu.cast(pu.i32, {}) % 5) % N]"]
    return draw.choice(forms).format(number(draw, dtype, depth))


def check(seed, device):
    draw, size = random.Random(seed), pu.Size("N")
    names = PARAMS | {"pu": pu, "N": size, "x": pu.Var("x"), "table": pu.Input("table", pu.i32, [size])}
    texts = [use(draw) for _ in range(3)]
    outputs = [pu.Func(f"f{n}", [size]) for n in range(len(texts))]
    for output, text in zip(outputs, texts):
        output[names["x"]] = eval(text, names)
    pipeline = pu.Pipeline("case", [names["table"], *PARAMS.values()], outputs)
    compiled = pu.compile(pipeline, device=device, checked=draw.random() < 0.5)
    for _ in range(4):
        arguments = {name: draw.randint(0 if name.startswith("p_u") else -3, 5) for name in PARAMS}
        arguments |= {"p_bool_": draw.random() < 0.5, "table": np.arange(draw.randint(1, 9), dtype=np.int32) * 11}
        try:
            results = compiled(**arguments)
        except pu.ArgumentError as refusal:
            assert "divides an index by" in str(refusal), f"seed {seed}: {texts} with {arguments}"
            continue
        for text, actual, wanted in zip(texts, results, pu.interpret(pipeline, **arguments)):
            np.testing.assert_array_equal(actual, wanted, f"seed {seed}: {text} with {arguments}", strict=True)


@pytest.mark.parametrize("dtype", sorted(set(NUMBERS)))
def test_a_param_chooses_between_constants(dtype, device):
    x, p, f, dtype = pu.Var("x"), pu.Param("p", pu.i32), pu.Func("f", [3]), getattr(pu, dtype)
    f[x] = pu.select(p > 0, pu.cast(dtype, 3), pu.cast(dtype, 5)) * pu.cast(dtype, x)
    compiled = pu.compile(f, device=device)
    assert compiled(p=1).tolist() == [0, 3, 6]
    assert compiled(p=0).tolist() == [0, 5, 10]


def test_an_index_is_not_divided_by_an_unsigned_zero(device):
    x, p, table, f = pu.Var("x"), pu.Param("p", pu.u16), pu.Input("table", pu.i32, [4]), pu.Func("f", [4])
    f[x] = table[x // p]
    compiled, data = pu.compile(f, device=device), np.arange(4, dtype=np.int32)
    assert compiled(table=data, p=2).tolist() == [0, 0, 1, 1]
    with pytest.raises(pu.ArgumentError, match="divides an index by p, which is 0"):
        compiled(table=data, p=0)


@pytest.mark.parametrize("driver", ["device", "swiftshader"])
def test_seeded_cases(request, driver):
    for n in range(30):
        check(f"{driver}/{n}", request.getfixturevalue(driver))


@pytest.mark.slow
def test_many_cases(device):
    prefix = run_seed()
    for n in range(case_count(1000)):
        check(f"{prefix}/{n}", device)
