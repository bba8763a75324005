"""Factorisations and solvers against LAPACK, through PyTorch."""

import pumice as pu
import pytest
from nn.support import assert_like_pytorch, relative_error, torch
from pumice.apps import nn

L = torch.linalg
BOTH = False, True


def positive_definite(*shape):
    a = torch.randn(*shape, 2 * shape[-1])
    return a @ a.mT / shape[-1]


def test_elimination():
    def model(a, b):
        packed, pivots = L.lu_factor(a)
        solutions = [L.lu_solve(packed, pivots, b, left=left, adjoint=adjoint) for left in BOTH for adjoint in BOTH]
        return packed, pivots, solutions, L.inv(a), L.det(a), L.slogdet(a), L.solve(a, b[0]), L.lu(a[..., :3])

    assert_like_pytorch(model, torch.randn(2, 3, 5, 5).double(), torch.randn(5, 5).double())


def test_cholesky_and_triangles():
    def model(a, b):
        factors = [L.cholesky(a, upper=upper) for upper in BOTH]
        solutions = [torch.cholesky_solve(b, factor, upper) for factor, upper in zip(factors, BOTH)]
        right = L.solve_triangular(a, b.mT, upper=True, left=False, unitriangular=True)
        return factors, solutions, right, torch.cholesky_inverse(factors[0])

    assert_like_pytorch(model, positive_definite(3, 6).double(), torch.randn(2, 1, 6, 2).double())


@pytest.mark.parametrize("scale", [1, 1e-25])
def test_qr(scale):
    def model(a):
        return [(q, r / scale) for q, r in (L.qr(a), L.qr(a.mT), L.qr(a, "complete"), L.qr(a.triu()))]

    assert_like_pytorch(model, torch.randn(2, 6, 4) * scale, rtol=1e-5, atol=1e-5)


def test_a_dynamic_batch_of_small_matrices_and_its_errors(device):
    def model(a, b):
        return L.solve(a, b), L.cholesky(a), L.inv_ex(a - a * (b > 3)[..., None]).info

    batch = torch.export.Dim("batch")
    examples = positive_definite(5, 3), torch.rand(5, 3)
    compiled = nn.compile(model, examples, dynamic_shapes=({0: batch}, {0: batch}), fallback=False)
    a, b = positive_definite(1000, 3) + torch.eye(3), torch.rand(1000, 3)
    b[7, 2] = 4
    torch.testing.assert_close(compiled(a, b), model(a, b))
    with pytest.raises(pu.ArgumentError, match="not positive-definite"):
        compiled(-a, b)
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        compiled(a * (b < 3)[..., None], b)


@pytest.mark.slow
def test_large_matrices_are_as_accurate_as_lapacks(device):
    def model(a, spd):
        return L.inv(a), L.slogdet(a)[1], L.cholesky(spd), *L.qr(a)

    arguments = torch.randn(2, 150, 150), positive_definite(2, 150)
    found, exact = nn.compile(model, arguments, fallback=False)(*arguments), model(*[a.double() for a in arguments])
    for ours, theirs, wanted in zip(found, model(*arguments), exact):
        assert relative_error(ours, wanted) < 5 * relative_error(theirs, wanted) + 1e-6


def test_a_matrix_beyond_the_limit_is_refused():
    with pytest.raises(pu.UnsupportedError, match="at most 512 rows and columns"):
        nn.interpret(lambda a: L.inv(a), (torch.eye(513),), fallback=False)
