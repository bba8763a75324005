"""Special functions against PyTorch in f64, over far wider ranges than its own samples have."""

import math

import pytest
from nn.support import assert_like_pytorch, torch
from pumice import ArgumentError
from pumice.apps import nn

S = torch.special
ENDS = torch.tensor([0.0, math.nan, 1.0, 2.0, 4.0, 8.0])
WIDE = torch.cat([torch.logspace(-20, 6, 500), torch.linspace(0, 20, 500), ENDS])
BOTH_SIGNS = torch.cat([WIDE, -WIDE])


def assert_accurate(function, *arguments, rtol=3e-6, atol=1e-36, run=nn.interpret):
    found = run(lambda *each: function(*each), arguments, fallback=False)(*arguments)
    exact = function(*[each.double() for each in arguments])
    torch.testing.assert_close(found, exact.float(), rtol=rtol, atol=atol, equal_nan=True)


def test_modified_bessel_functions():
    first = S.i0, S.i0e, S.i1, S.i1e, S.modified_bessel_i0, S.modified_bessel_i1
    second = S.modified_bessel_k0, S.modified_bessel_k1, S.scaled_modified_bessel_k0, S.scaled_modified_bessel_k1
    x = BOTH_SIGNS[~((BOTH_SIGNS.abs() > 88) & (BOTH_SIGNS.abs() < 93))]  # There exp(x) overflows, in PyTorch too.
    assert_accurate(lambda x: torch.stack([each(x) for each in (*first, *second)]), x)


def test_oscillating_bessel_functions():
    functions = S.bessel_j0, S.bessel_j1, S.bessel_y0, S.bessel_y1, S.spherical_bessel_j0
    assert_accurate(lambda x: torch.stack([each(x) for each in functions]), BOTH_SIGNS, atol=1e-6)


def test_error_functions():
    x = torch.cat([BOTH_SIGNS, torch.tensor([math.inf, -math.inf])])
    assert_accurate(lambda x: torch.stack([S.erfcx(x), S.log_ndtr(x)]), x, rtol=3e-5)  # Squaring x rounds.
    p = torch.cat([torch.logspace(-37, 0, 500), 1 - torch.logspace(-7, 0, 500), torch.tensor([0.5, 0.5001, -1, 2])])
    assert_accurate(lambda p: torch.stack([S.ndtri(p), S.erfinv(p), S.erfinv(-p)]), p)


def test_zeta_and_polygamma():
    s = torch.tensor([0.5, 1, 1.001, 1.5, 2, 3, 4, 7.7, 12, 30])[:, None]
    q = torch.cat([torch.logspace(-1, 4, 60), torch.tensor([0, -1, -0.3, -2.75, -100.125])])
    assert_accurate(S.zeta, s, q, rtol=1e-5)
    assert_accurate(lambda x: torch.stack([S.polygamma(n, x) for n in (1, 2, 5)]), q[q != -1], rtol=1e-5)


def test_incomplete_gamma_functions():
    a = torch.cat([torch.logspace(-2, 6, 60), torch.tensor([0, -1, 99.9, 100, math.inf])])[:, None]
    around = a + a.sqrt().clamp(max=1e3) * torch.linspace(-5, 5, 41)
    x = torch.cat([around, torch.cat([torch.logspace(-5, 7, 30), ENDS.nan_to_num(math.inf)]).expand(len(a), -1)], 1)
    assert_accurate(lambda a, x: torch.stack([S.gammainc(a, x), S.gammaincc(a, x)]), a, x, rtol=1e-5, atol=1e-6)


def test_polynomials(device):
    names = [name for name in S.__all__ if "polynomial" in name]
    x, n = torch.linspace(-1.1, 1.1, 23), torch.tensor([-1.0, 0, 1, 2, 2.9, 5])[:, None]
    assert len(names) == 12
    assert_accurate(lambda x, n: torch.stack([getattr(S, name)(x, n) for name in names]), x, n, atol=1e-5)
    compiled = assert_like_pytorch(lambda x, n: S.legendre_polynomial_p(x / 2, n * 20), x, n, run=nn.compile)
    with pytest.raises(ArgumentError, match="degree of a polynomial is over 4,096"):
        compiled(x, n * 1000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_the_parts_and_neighbours_of_floats(dtype):
    limits = torch.finfo(dtype)
    sizes = torch.tensor([0, limits.tiny / 8, limits.tiny, 0.3, 1, 1000, limits.max, math.inf, math.nan], dtype=dtype)
    x = torch.cat([sizes, -sizes])
    assert_like_pytorch(lambda x: (torch.nextafter(x, x[:, None]), *torch.frexp(x)), x, rtol=0, atol=0)


def test_divisors():
    a, b = torch.randint(-(10**4), 10**4, (2, 200)) * torch.randint(0, 1000, (200,))
    fibonacci = torch.tensor([7540113804746346429, 4660046610375530309])  # They take the most steps.
    assert_like_pytorch(lambda a, b, f: (a.gcd(b), a.lcm(b), a.byte().gcd(b.byte()), f.gcd(f.flip(0))), a, b, fibonacci)
