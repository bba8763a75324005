"""Writes dsl/lower/math/coefficients.py. Run it after changing a formula's shape or interval."""

from pathlib import Path
from textwrap import fill

import mpmath as mp
import numpy as np

mp.mp.prec = 200
# The largest weighted error allowed: a fraction of an ULP.
TOLERANCE = {"f32": 2.0**-25, "f64": 2.0**-55}


def odd(function, end):
    """function(x) = x + x**3 * P(x**2)"""
    return 0, end**2, lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z**1.5 / function(mp.sqrt(z))


def smooth_erfc(q):
    x = 3 * (1 + q) / (1 - q)
    return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x)


def problems(dtype):
    """For each polynomial: its interval, what it stands for, and how much its error counts in the result."""
    last = {"f32": 10.4, "f64": 27.4}[dtype]
    yield "expm1", -0.35, 0.35, lambda r: (mp.expm1(r) - r) / r**2, lambda r: r * r / abs(mp.expm1(r))
    yield "sinh", *odd(mp.sinh, 1)
    yield "tanh", *odd(mp.tanh, 0.625)
    yield "erf", 0, 0.875**2, lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z), lambda z: 0.5
    yield "erfc", -2.5 / 3.5, (last - 3) / (last + 3), smooth_erfc, lambda q: 0.5
    if dtype == "f32":
        yield "log2_erfc", 0.875, 4, lambda x: mp.log(mp.erfc(x), 2), lambda x: (mp.erfc(x) + 1e-7) / 2
    yield "log1p", -0.293, 0.4143, lambda f: (mp.log1p(f) - f) / f**2, lambda f: f * f / abs(mp.log1p(f))
    yield "log_ratio", 0, 0.02944, lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: 256 * z
    yield "sin", *odd(mp.sin, 0.815)
    yield "cos", 0, 0.815**2, lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: 2 * z
    yield "arcsin", *odd(mp.asin, 0.5)
    yield "arctan", *odd(mp.atan, 1)


def fit(dtype, lo, hi, function, weight):
    """The shortest polynomial within the tolerance, by weighted least squares at Chebyshev's points."""
    points = [lo + (hi - lo) * (1 + mp.cospi(mp.mpf(2 * i + 1) / 160)) / 2 for i in range(80)]
    weights = [weight(x) for x in points]
    wanted = mp.matrix([function(x) * w for x, w in zip(points, weights)])
    # Orthogonalising one power at a time gives the fit of every length on the way.
    basis, coefficients, error = [], mp.zeros(40, 1), wanted
    while mp.norm(error, mp.inf) > TOLERANCE[dtype]:
        column, recipe = mp.matrix([w * x ** len(basis) for x, w in zip(points, weights)]), mp.zeros(40, 1)
        recipe[len(basis)] = 1
        for other, other_recipe in basis:
            share = mp.fdot(column, other)
            column, recipe = column - share * other, recipe - share * other_recipe
        basis.append((column / mp.norm(column), recipe / mp.norm(column)))
        share = mp.fdot(error, basis[-1][0])
        error, coefficients = error - share * basis[-1][0], coefficients + share * basis[-1][1]
    return [str(np.float32(c) if dtype == "f32" else float(c)) for c in coefficients[: len(basis)]]


def constant(name, value, bits):
    with mp.workprec(bits + 64):
        digits = f"{int(value() * 2**bits):x}"
    rows = "".join(f'    "{digits[start : start + 100]}"\n' for start in range(0, len(digits), 100))
    return f"{name} = Fraction(int(\n{rows}, 16), 2**{bits})\n"


def main():
    text = '"""Constants, and polynomials from the lowest power up. Written by tests/math/fit_polynomials.py."""\n\n'
    text += "from fractions import Fraction\n\n# fmt: off\n"
    text += constant("PI", lambda: mp.pi, 1196)
    text += constant("LN2", lambda: mp.ln2, 160) + constant("LN10", lambda: mp.ln10, 160)
    text += "\nPOLYNOMIALS: dict[tuple[str, str], tuple[float, ...]] = {\n"
    for dtype in TOLERANCE:
        for name, *problem in problems(dtype):
            entry = f'("{name}", "{dtype}"): ({", ".join(fit(dtype, *problem))}),'
            text += fill(entry, 120, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False) + "\n"
    Path(__file__).parents[2].joinpath("dsl/lower/math/coefficients.py").write_text(text + "}\n# fmt: on\n")


if __name__ == "__main__":
    main()
