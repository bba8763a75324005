"""Properties of index arithmetic, the prover and interval analysis, against Python's exact integers."""

import numpy as np
import pumice as pu
import pytest
from codegen.kernel_harness import buffer, run, thread
from ir.random_indices import Indices, as_written, exact_value, is_safe, node_value, simplified, wrapped
from pumice.ir import build, prover
from pumice.ir import index as ix
from pumice.ir import statements as st
from pumice.ir.bounds import Bounds, Interval
from pumice.ir.node import Op, fits_index, index_type, make, walk
from pumice.ir.verify import MalformedKernel, verify_index_ranges
from pumice.lower.kernel.context import KernelContext
from pumice.lower.kernel.widen_indices import widen_indices

SEEDS = [
    pytest.param(range(800), id="quick"),
    pytest.param(range(800, 50_000), marks=pytest.mark.slow, id="long"),
]


@pytest.mark.parametrize("seeds", SEEDS)
def test_simplifying_keeps_the_exact_value_and_ranges_hold_it(seeds):
    for seed in seeds:
        draw = Indices(seed)
        tree = draw.tree()
        for node in (as_written(tree), simplified(tree)):
            for point in draw.points():
                assert node_value(node, point) == exact_value(tree, point), (seed, tree, point)
                assert node.lo <= exact_value(tree, point) <= node.hi, (seed, tree, point)


@pytest.mark.parametrize("seeds", SEEDS)
def test_what_was_right_in_32_bits_stays_right(seeds):
    safe = 0
    for seed in seeds:
        draw = Indices(seed, with_selects=False)
        tree = draw.tree()
        if is_safe(as_written(tree)):
            safe += 1
            node = simplified(tree)
            for point in draw.points():
                assert node_value(node, point, wrapped) == exact_value(tree, point), (seed, tree, point)
    assert safe > len(seeds) // 5


@pytest.mark.parametrize("seeds", SEEDS)
def test_an_index_that_is_said_not_to_overflow_does_not(seeds):
    for seed in seeds:
        draw = Indices(seed)
        tree = draw.tree()
        if is_safe(node := simplified(tree)):
            for point in draw.points():
                assert node_value(node, point, wrapped) == exact_value(tree, point), (seed, tree, point)


@pytest.mark.parametrize("seeds", SEEDS)
def test_substituting_one_index_into_another(seeds):
    """Inlining does this, and it is how views compose."""
    for seed in seeds:
        draw = Indices(seed)
        outer, inner, var = draw.tree(3), draw.tree(3), draw.variables[0]
        inner = "+", ("%", inner, var.hi - var.lo + 1), var.lo
        node = build.substitute(simplified(outer), {var: simplified(inner)})
        for point in draw.points(6):
            assert node_value(node, point) == exact_value(outer, point | {var: exact_value(inner, point)}), seed


@pytest.mark.parametrize("seeds", SEEDS)
def test_the_prover_never_claims_too_much(seeds):
    tighter = 0
    for seed in seeds:
        draw = Indices(seed)
        shared, fact = draw.tree(2), draw.tree(2)
        related = draw.random.choice([("min", shared, draw.tree(1)), ("*", ("//", shared, 8), 8), ("-", shared, fact)])
        tree = "-", related, draw.random.choice([shared, shared, draw.tree(2)])
        node = simplified(tree)
        bound, bound_given_fact = prover.upper_bound(node), prover.upper_bound(node, [simplified(fact)])
        tighter += bound_given_fact < node.hi
        for point in draw.points():
            assert exact_value(tree, point) <= bound, (seed, tree, point)
            assert exact_value(fact, point) < 0 or exact_value(tree, point) <= bound_given_fact, (seed, tree, point)
    assert tighter > len(seeds) // 10


@pytest.mark.parametrize("seeds", SEEDS)
def test_intervals_in_terms_of_other_variables_hold_every_value(seeds):
    for seed in seeds:
        draw = Indices(seed)
        tree, var = draw.tree(3), draw.variables[-1]
        span = Bounds({var: Interval(ix.const(var.lo), ix.const(var.hi))})(simplified(tree))
        assert var not in span.lo.free | span.hi.free
        for point in draw.points(6):
            assert node_value(span.lo, point) <= exact_value(tree, point) <= node_value(span.hi, point), (seed, tree)


@pytest.mark.parametrize("driver", ["device", "swiftshader"])
@pytest.mark.parametrize(
    "seeds", [pytest.param(range(8), id="quick"), pytest.param(range(8, 300), marks=pytest.mark.slow, id="long")]
)
def test_kernels_compute_the_exact_value_even_if_a_part_of_it_overflows(request, driver, seeds):
    device, count = request.getfixturevalue(driver), 16
    for seed in seeds:
        draw = Indices(seed)
        trees = [tree for tree in (draw.tree(3) for _ in range(12)) if _is_within_64_bits(simplified(tree))]
        points, lane = draw.points(count), thread(count)
        given, results = buffer(pu.i32, 4 * count), buffer(pu.i32, max(len(trees), 1) * count)
        body = [
            st.Let(var, build.cast(index_type, build.load(given, ix.add(lane, n * count))))
            for n, var in enumerate(draw.variables)
        ]
        body += [
            st.Store(results, ix.add(lane, n * count), (build.cast(pu.i32, simplified(tree)),))
            for n, tree in enumerate(trees)
        ]
        kernel = widen_indices(st.KernelIR("test", (count, 1, 1), tuple(body)), KernelContext(device.target))
        verify_index_ranges(kernel)
        values = np.zeros((4, count), np.int32)
        values[: len(draw.variables)] = [[point[var] for point in points] for var in draw.variables]
        arrays = {given: values.ravel(), results: np.zeros(int(results.size), np.int32)}
        found = run(device, device.target, kernel.body, arrays, count)[results]
        assert found[: len(trees) * count].tolist() == [wrapped(exact_value(t, p)) for t in trees for p in points], seed


@pytest.mark.parametrize("seeds", SEEDS)
def test_dividing_an_index_that_became_a_value(seeds):
    for seed in seeds:
        draw = Indices(seed, with_selects=False)
        if not is_safe(index := simplified(tree := draw.tree())):
            continue
        factor, divisor = (1, 8, 3)[seed % 3], 2 << seed % 4
        value = build.binary(Op.MUL, build.cast(pu.i32, index), build.const(pu.i32, factor))
        operands = {Op.FLOOR_DIV: divisor, Op.SHR: divisor.bit_length() - 1, Op.MOD: divisor, Op.AND: divisor - 1}
        for op, operand in operands.items():
            if (result := build.binary(op, value, build.const(pu.i32, operand))).op in (Op.CAST, Op.CONST):
                for point in draw.points():
                    expected = divmod(wrapped(exact_value(tree, point) * factor), divisor)[op in (Op.MOD, Op.AND)]
                    assert node_value(build.cast(index_type, result), point, wrapped) == expected, (seed, op, point)


def _is_within_64_bits(root):
    return fits_index(root) and all(max(-node.lo, node.hi) < 2**62 for node in walk((root,)))


def test_the_verifier_refuses_an_index_that_can_overflow():
    var, out = ix.variable("x", 150528, 1), buffer(pu.i32, 8)
    remainder = make(Op.MOD, index_type, (ix.mul(var, 50176), ix.const(7)))
    loop = st.For(var, ix.const(150528), (st.Store(out, remainder, (build.const(pu.i32, 1),)),))
    with pytest.raises(MalformedKernel, match="can overflow"):
        verify_index_ranges(st.KernelIR("test", (1, 1, 1), (loop,)))


@pytest.mark.parametrize(
    "dividend", [lambda p, q: -p, lambda p, q: -p - q, lambda p, q: p * q, lambda p, q: -2 * p + q * q]
)
def test_dividing_terms_that_are_negative_by_a_size(dividend):
    x, a = pu.Var("x"), pu.Input("a", pu.i32, ("N",))
    p, q, (size,) = pu.Param("p", pu.i32), pu.Param("q", pu.i32), a.shape
    out, table = pu.Func("out", a.shape), pu.Func("table")
    table[x] = x
    value = dividend(pu.clamp(p, -100, 0), pu.clamp(q, -100, 0))
    out[x] = a[value % pu.maximum(size, 1)] + 1000 * table[value // pu.maximum(size, 1)]
    run, numbers = pu.compile(pu.Pipeline("case", [a, p, q], [out])), np.arange(7, dtype=np.int32)
    for given in ((0, 0), (-3, -1), (-40, -9)):
        quotient, remainder = divmod(dividend(*given), len(numbers))
        np.testing.assert_array_equal(run(numbers, *given)[0], [remainder + 1000 * quotient] * len(numbers))


def test_sums_of_signed_products_divided_by_a_variable():
    for seed in range(1500):
        draw = Indices(seed)
        choose, variables = draw.random.choice, draw.variables
        term = "*", choose([choose(variables), ("*", choose(variables), choose(variables))]), choose([-2, -1, 1])
        dividend = "-", term, choose([0, choose(variables)])
        tree = choose(["//", "%"]), dividend, ("max", choose(variables), 1)
        for point in draw.points():
            assert node_value(simplified(tree), point) == exact_value(tree, point), (seed, tree, point)
