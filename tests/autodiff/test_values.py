"""The derivative of each operation, what is chosen where there is none, and pu.grad's interface."""

import numpy as np
import pumice as pu
import pytest
from autodiff.differences import check_gradients, weighed
from pumice.autodiff.derivatives import DERIVATIVES

a, b = pu.Input("a", pu.f64, ("N",)), pu.Input("b", pu.f64, ("N",))
x, r = pu.Var("x"), pu.RVar("r", "N")
SPECIAL = {"remainder": lambda p, q: p % q, "arccosh": lambda p: pu.arccosh(p + 1)}


def func(value, shape=("N",)):
    f = pu.Func("f", shape)
    f[x if shape else ()] = value
    return f


def slopes(value, values):
    return pu.interpret(pu.grad(func(pu.sum(value, r), ()), a), np.float64(values)).tolist()


@pytest.mark.parametrize("name", DERIVATIVES)
def test_math_functions_twice(name):
    count = DERIVATIVES[name].__code__.co_argcount - 1 if name != "power" else 2
    value = (SPECIAL.get(name) or getattr(pu, name))(*(a[x], b[x], a[x] * b[x])[:count])
    given = {"a": np.array([0.13, 0.52, 0.87]), "b": np.array([0.71, -0.23, 0.38])}
    check_gradients(weighed([func(value)]), [a, b], [a, b], given, order=2)


def test_every_float_function_has_a_rule():
    names = [name for name in pu.__all__ if getattr(getattr(pu, name), "__module__", "") == "pumice.frontend.math"]
    constant = {"floor", "ceil", "trunc", "rint", "round", "sign", "signbit", "isnan", "isinf", "isfinite"}
    assert set(names) - set(DERIVATIVES) - {"conj", "complex"} == constant
    assert slopes(pu.floor(a[r]) + pu.sign(a[r]) + a[r] // 2 + pu.cast(pu.i32, a[r]), [1.5]) == [0]


def test_kinks_and_ties():
    assert slopes(pu.clamp(a[r], 0, 1), [-1, 0, 1, 2]) == [0, 1, 1, 0]
    assert slopes(pu.maximum(a[r], a[r]), [1]) == [1]
    assert slopes(abs(a[r]) + pu.hypot(a[r], 0) + a[r] ** 2 + a[r] ** 0, [0]) == [0]
    assert pu.interpret(pu.grad(func(pu.max_over(a[r], r), ()), a), np.float64([1, 3, 3])).tolist() == [0, 1, 0]


def test_a_product_with_zeros():
    gradient = pu.grad(func(pu.prod(a[r], r), ()), a)
    assert pu.interpret(gradient, np.float64([2, 0, 5])).tolist() == [0, 10, 0]
    assert pu.interpret(pu.grad(func(gradient[0], ()), a), np.float64([0, 0, 5])).tolist() == [0, 5, 0]


def test_an_arm_that_is_not_taken_gives_no_nan():
    assert slopes(pu.select(a[r] > 0, pu.sqrt(a[r]), 0), [-1, 0, 4]) == [0, 0, 0.25]
    roots = func(pu.sqrt(a[x]))
    assert slopes(pu.select(a[r] > 0, roots[r], 0), [-1, 0, 4]) == [0, 0, 0.25]


def test_a_second_derivative_where_the_first_adjoint_is_zero():
    logs = func(pu.log(a[x]))
    first = pu.grad(func(pu.sum(logs[r] ** 2, r), ()), a)
    assert slopes(first[r], [1]) == [2]


def test_cotangents_lists_and_the_signature(device):
    v, gain = pu.Input("v", pu.f64, ("N",)), pu.Param("gain", pu.f64)
    p, q, w = np.random.default_rng(0).random((3, 50))
    linear, square = func(a[x] + gain * b[x]), func(a[x] * a[x])
    np.testing.assert_allclose(pu.compile(pu.grad(linear, a, v))(p, q, w, 3), w)
    by_a, by_gain = pu.interpret(pu.grad([linear, square], [a, gain], [v, b]), p, q, w, 3)
    np.testing.assert_allclose(by_a, w + 2 * p * q)
    np.testing.assert_allclose(by_gain, w @ q)
    assert not pu.interpret(pu.grad(square, b, v), p, q, w).any()


def test_by_a_func_which_is_zero_where_it_is_not_read():
    doubled = pu.Func("doubled")
    doubled[x] = 2 * pu.repeat_edge(a)[x]
    by_doubled, by_a = pu.grad(func(pu.sum(doubled[r + 1] ** 2, r), ()), [doubled, a])
    shown, by_a = pu.interpret([func(by_doubled[x - 1], (6,)), by_a], np.float64([1, 2, 3]))
    assert (shown.tolist(), by_a.tolist()) == ([0, 0, 8, 12, 12, 0], [0, 16, 48])


def test_halves_are_summed_in_f32(device):
    h, k = pu.Input("h", pu.f16, (1,)), pu.RVar("k", 5000)
    gradient = pu.compile(pu.grad(func(pu.sum(h[k // 5000] * 2, k), ()), h))(np.float16([1]))
    assert (gradient.dtype, gradient.tolist()) == (np.float16, [10000])


def test_complex_values_follow_pytorch():
    z, values = pu.Input("z", pu.c64, ("N",)), np.complex64([1 + 2j, -3j])
    gradient = pu.interpret(pu.grad(func(pu.sum(abs(z[r]) ** 2 + (z[r] * z[r]).imag, r), ()), z), values)
    np.testing.assert_allclose(gradient, 2 * values + 2j * values.conj(), rtol=1e-6)


def updated(change):
    f = func(a[x])
    change(f, pu.clamp(pu.cast(pu.i32, b[r]), 0, a.shape[0] - 1))
    return func(f[0], ())


def in_place():
    f = pu.Func("f", updates=a)
    f[x] *= 2
    return func(f[0], ())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pu.grad(func(pu.bitcast(pu.f64, pu.bitcast(pu.i64, a[0]) + 1), ()), a), "pu.bitcast"),
        (lambda: pu.grad(updated(lambda f, at: f.__setitem__(at, f[at] * a[r])), a), "may write a point twice"),
        (lambda: pu.grad(updated(lambda f, at: f.__setitem__(r, f[at] * 2)), a), "indices that come from data"),
        (lambda: pu.grad(updated(lambda f, at: f.__setitem__(r, f[r // 2] * 2)), a), "isn't fixed"),
        (lambda: pu.grad(func(pu.while_loop(lambda v: v < 9, lambda v: v * 2, a[0], 5), ()), a), "pu.while_loop"),
        (lambda: pu.grad(in_place(), a), "in place"),
        (lambda: pu.fold(r, a, lambda state: pu.grad(func(state[0], ()), state)), "inside the step"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(pu.UnsupportedError, match=f"test_values.py:.*can't differentiate.*{message}"):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pu.grad(func(a[x]), a), "needs a cotangent"),
        (lambda: pu.grad(func(a[x]), a, pu.Input("v", pu.f64, (2, 2))), "must have the shape of f"),
        (lambda: pu.grad(func(a[x], (3,)), a, pu.constant([1.0, 2.0])), "must have the shape of f"),
        (lambda: pu.grad(func(a[x]), a, np.ones(3)), "must be an Input"),
        (lambda: pu.grad([func(a[x])], a, b), "list of as many cotangents"),
        (lambda: pu.grad(a[0], a), "differentiates a Func"),
        (lambda: pu.grad(func(a[0], ()), a[0]), "by Inputs, Params and Funcs"),
        (lambda: pu.grad(func(a[0], ()), pu.Param("n", pu.i32)), "needs floats"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(pu.DefinitionError, match=message):
        call()
