"""What people write out of habit from NumPy, Python and Halide gets a hint that says what to write here."""

import math

import numpy as np
import pumice as pu
import pytest

y, x = pu.vars("y x")
img, f = pu.Input("img", pu.f32, (4, 4)), pu.Func("f", (4,))
f[x] = img[x, 0]
pair = pu.Func("pair", (4,))
pair[x] = 1.0, 2.0

HABITS = {
    "img(x, y)": r"img\[",
    "f(x)": r"f\[",
    "np.sqrt(f[x])": "pu.sqrt",
    "np.maximum(f[x], 0)": "pu.maximum",
    "math.sqrt(f[x])": "pu.",
    "[1, 2, 3][x]": "pu.constant",
    "np.arange(3)[x]": "pu.constant",
    "f.compute_root()": r"s\[f\]\.compute_root",
    "f.vectorize(x, 4)": r"s\[f\]\.vectorize",
    "pair[x] - pair[x]": "each value",
    "pair[x] + 1": "each value",
}


@pytest.mark.parametrize(("text", "hint"), HABITS.items())
def test_a_hint(text, hint):
    with pytest.raises(pu.DefinitionError, match=hint):
        eval(text, globals(), {"np": np, "math": math})


@pytest.mark.parametrize("joined", [lambda: pair[x] + pair[x], lambda: 2 * pair[x]])
def test_joining_tuples_warns_and_says_how_to_write_either_meaning(joined):
    g = pu.Func("g", (4,))
    with pytest.warns(UserWarning, match=r"a\[0\] \+ b\[0\].*\(\*a, \*[ab]\)"):
        g[x] = joined()
    assert [each[0] for each in pu.interpret(g)] == [1, 2, 1, 2]


def test_numpy_scalars_still_combine_with_expressions():
    g = pu.Func("g", (4,))
    g[x] = np.float32(2) * f[x] + np.float32(1)
    assert pu.interpret(g, np.ones((4, 4), np.float32)).tolist() == [3] * 4
