"""Random recurrences and ragged loops, whose steps threads share, against the interpreter. All arithmetic is exact."""

import random
from dataclasses import replace

import numpy as np
import pumice as pu
import pytest
from fuzz.long_run import case_count

y, x, block, line, rounds, sharer, run = pu.vars("y x block line rounds sharer run")
CASES = [0, 6, *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(7, case_count(60))]]


def linear(draw, states, terms, depth=3):
    """An expression that is linear in `states`."""
    if depth == 0:
        return draw.choice(states)
    a, b, term = linear(draw, states, terms, depth - 1), linear(draw, states, terms, 0), draw.choice(terms)
    test = draw.choice(terms) % 5 == 1
    forms = a + term, term - a, a * term, -a, a - b, pu.select(test, term, a), pu.select(test, a, b), a + 3 * b
    return draw.choice(forms)


def automatic(outputs, device, **estimates):
    return pu.autoschedule(outputs, target=replace(device.target, is_cpu=False, family="nvidia"), estimates=estimates)


def agree(out, schedule, device, *arguments):
    found = pu.compile(out, schedule=schedule, device=device, checked=True)(*arguments)
    np.testing.assert_array_equal(found, pu.interpret(out, *arguments), str(schedule))


@pytest.mark.parametrize("seed", CASES)
def test_a_recurrence(device, seed):
    draw = random.Random(seed)
    dtype, width = draw.choice([pu.i32, pu.i32, pu.u8, pu.i64]), draw.choice([1, 1, 2])
    order, stride, is_clamped = draw.randint(0, 4 // width), draw.choice([1, 1, -1, 2]), draw.random() < 0.3
    is_down, length, lines = draw.random() < 0.5, draw.randint(6, 200), draw.randint(1, 9)
    shape = (2 * length, lines) if is_down else (lines, 2 * length)
    a, f, out = pu.Input("a", dtype, shape), pu.Func("f", shape), pu.Func("out", shape)
    start = 0 if is_clamped and order == 1 else order
    r = pu.RVar("r", length - start, start=start)

    def at(step):
        position = stride * step if stride > 0 else length - 1 - step
        return (position, y) if is_down else (y, position)

    def parts(value):
        return list(value) if width > 1 else [value]

    point = (x, y) if is_down else (y, x)
    f[point] = tuple(a[point] + n for n in range(width))
    written = at(r if order else 0)
    earlier = [at(pu.maximum(r - n, 0) if start < order else r - n) for n in range(1, order + 1)] or [written]
    states = [part for index in earlier for part in parts(f[index])]
    terms = [a[at(r)], pu.cast(dtype, r), *(parts(f[written]) if order else [])]
    values = tuple(linear(draw, states, terms) + states[-1] * a[at(r)] for _ in range(width))
    f[written] = pu.when(a[at(r)] != 2, values) if draw.random() < 0.3 else values
    out[point] = sum(parts(f[point])[1:], parts(f[point])[0])

    s = pu.Schedule()
    update = (
        s[f].update(0).split(r, rounds, run, draw.randint(1, 5)).split(rounds, rounds, sharer, draw.choice([3, 8, 16]))
    )
    if draw.random() < 0.7:
        update.unroll(run)
    threads = draw.sample([line, sharer], 2)
    if draw.random() < 0.3:
        s[out].split(y, block, line, 2).reorder(block, line, x).gpu_blocks(block).split(x, x, sharer, 16)
        s[out].reorder(line, sharer, x).gpu_threads(line, sharer)
        s[f].compute_at(out, block).store_in("shared")
        update.gpu_threads(*[y if each is line else each for each in threads])
    else:
        update.split(y, block, line, draw.choice([1, 2, 5])).gpu_blocks(block).gpu_threads(*threads)
    data = np.random.default_rng(seed).integers(0, 7, shape).astype(dtype.numpy)
    agree(out, automatic(out, device) if draw.random() < 0.3 else s, device, data)


@pytest.mark.parametrize("seed", CASES)
def test_ragged_rows(device, seed):
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    count, columns, most = draw.randint(1, 90), draw.choice([1, 3]), draw.choice([50, 130, 1000])
    counts, values = pu.Input("counts", pu.i32, ("R",)), pu.Input("values", pu.i32, (400,))
    kind = draw.choice(["sum", "argmax", "nested", "total", "scatter", "assignment", "fill"])
    row = y if kind in ("sum", "argmax", "nested", "fill") else pu.RVar("y", "R")
    k = pu.RVar("k", counts[row], start=row % 7, max=most)
    term = values[k] * (x + 1) + row
    out = pu.Func("out", {"total": (columns,), "fill": (columns, "R", 60)}.get(kind, (columns, "R")))
    match kind:
        case "sum" | "argmax":
            out[x, y] = (pu.sum if kind == "sum" else pu.argmax)(term, k)
        case "nested":
            j = pu.RVar("j", values[k] % 4, max=3)
            out[x, y] = pu.sum(term * (j + 1), k, j)
        case "total":
            out[x] = pu.sum(term, row, k)
        case "fill":
            out[x, y, run] = 0
            out[x, y, k] += term
        case _:
            out[x, y] = 0
            place = x, values[k] % counts.shape[0]
            out[place] = term + out[place] if kind == "scatter" else term

    s = pu.Schedule()
    update = s[out].update(0)
    if kind in ("total", "scatter", "fill"):
        update.atomic()
    elif kind == "assignment":
        update.deterministic()
    update.split(row, block, line, draw.choice([2, 5, 16, 40])).split(k, k, sharer, draw.choice([1, 2, 3, 4]))
    update.reorder(block, x, line, sharer, k).gpu_blocks(block).gpu_threads(*draw.sample([x, line, sharer], 3))
    update.unroll(k, draw.randint(1, 4)).balance(k, draw.randint(1, 4))
    lengths = (4 * rng.pareto(0.8, count) - 2).clip(max=2000).astype(np.int32)
    is_automatic = draw.random() < 0.4
    schedule = automatic(out, device, R=draw.choice([count, 1 << 20])) if is_automatic else s
    agree(out, schedule, device, lengths, rng.integers(0, 50, 400, np.int32))
