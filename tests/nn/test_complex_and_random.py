"""Complex tensors and Fourier transforms against PyTorch, and random operators against their distributions."""

import pumice as pu
import pytest
from nn.support import assert_like_pytorch, nn, torch

F = torch.nn.functional


def noise(*shape):
    return torch.randn(shape, dtype=torch.complex64)


def test_arithmetic_and_conversions():
    def model(z, w, r):
        return (
            z + w, r - z, 1j - z, z.sub(w, alpha=2j), z * w, r * 2j, z / w, z / r, 2 / z, -z, z**2, z.conj() * w,
            z.abs(), z.angle(), z.exp(), z.log(), z.sgn(), z.real, z.conj().imag, z == w, z != z, z.isfinite(),
            torch.where(r > 0, z, 0), torch.polar(r.abs(), r), torch.complex(r, r * 2), torch.view_as_real(z),
            torch.view_as_complex(r.reshape(2, 2)), r.to(z.dtype), z.bool(), torch.ones_like(z) + z.new_zeros(4),
            z @ w.mH, torch.einsum("ij,kj->ik", z, w), z[0] @ w[1],
        )  # fmt: skip

    assert_like_pytorch(model, noise(3, 4), noise(3, 4), torch.randn(4))


def test_linear_operators_work_by_parts():
    def model(z, r, index):
        written = z.clone()
        written[1, :2] = 2j
        written[:, 3].imag.mul_(2)
        return (
            z.t()[1:, ::2], z.reshape(2, 6).flip(0), torch.cat([z, r[None]]), z.sum(0), z.mean(), z.cumsum(1), z[index],
            F.pad(z, (1, 1), value=3), z.masked_fill(r > 0, 1 + 2j), z.chunk(2, 1), z.roll(1, 1), written,
            z.conj().as_strided((2, 2), (1, 2)),
        )  # fmt: skip

    assert_like_pytorch(model, noise(3, 4), torch.randn(4), torch.tensor([2, 0]))


def test_an_operator_that_is_not_linear_is_never_taken_from_its_real_definition():
    def model(z):
        return z.prod(), z.var(), torch.vdot(z, z), z.asinh()

    z = noise(5)
    with pytest.warns(nn.FallbackWarning, match="no definition for complex tensors"):
        torch.testing.assert_close(nn.interpret(model, (z,))(z), model(z))


def test_fourier_transforms():
    def model(z, r):
        fft = torch.fft
        return (
            fft.fft(z, 19, norm="ortho"), fft.ifft2(z), fft.rfft(r, dim=0), fft.irfft(z, 7),
            fft.irfft2(z, norm="forward"), fft.rfft2(r), fft.hfft(z), fft.ihfft(r), fft.fftshift(fft.fftn(r)),
        )  # fmt: skip

    assert_like_pytorch(model, noise(3, 4), torch.randn(5, 6), rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_a_spectrogram_of_any_length_on_the_device(device):
    window = torch.hann_window(20)

    def model(sound):
        return torch.stft(sound, 20, 8, window=window, return_complex=True)

    shapes = ({1: torch.export.Dim.AUTO},)
    compiled = assert_like_pytorch(model, torch.randn(2, 100), run=nn.compile, device=device, dynamic_shapes=shapes)
    longer = torch.randn(2, 333)
    torch.testing.assert_close(compiled(longer), model(longer))


@pytest.mark.slow
def test_torch_compile(device):
    def model(x, z):
        return torch.fft.irfft(torch.fft.rfft(x) * z.conj()), (z * 2).conj(), torch.rand_like(x)

    x, z = torch.randn(3, 12), noise(7).conj()
    compiled = torch.compile(model, backend="pumice", options={"fallback": False, "device": device})
    *found, drawn = compiled(x, z)
    torch.testing.assert_close(found, list(model(x, z)[:2]))
    assert drawn.min() >= 0 and drawn.max() < 1 and not torch.equal(drawn, compiled(x, z)[2])


def distance_from(samples, cdf):
    """The Kolmogorov-Smirnov distance times √n, which stays below 1.95 in all but one trial of a thousand."""
    quantiles = cdf(samples.flatten().double().sort().values)
    return float((quantiles - torch.linspace(0, 1, len(quantiles))).abs().max()) * len(quantiles) ** 0.5


@pytest.mark.slow
def test_continuous_distributions():
    def model(x):
        return (
            torch.rand(50, 100), torch.randn_like(x), torch.normal(x + 1, 3), torch.empty_like(x).uniform_(-2, 5),
            torch.empty_like(x).exponential_(2), torch.empty_like(x).cauchy_(1, 2),
            torch.empty_like(x).log_normal_(0, 1), torch.rand_like(x, dtype=torch.float64),
            torch.randn_like(x, dtype=torch.float64), torch.rand_like(x, dtype=torch.bfloat16),
        )  # fmt: skip

    torch.manual_seed(0)
    x, laws = torch.zeros(5000), torch.distributions
    *results, narrow = nn.interpret(model, (x,), fallback=False)(x)
    expected = [laws.Uniform(0, 1), laws.Normal(0, 1), laws.Normal(1, 3), laws.Uniform(-2, 5), laws.Exponential(2)]
    for samples, law in zip(results, [*expected, laws.Cauchy(1, 2), laws.LogNormal(0, 1), *expected[:2]], strict=True):
        assert distance_from(samples, law.cdf) < 1.95, law
    assert narrow.max() < 1 and abs(torch.corrcoef(torch.stack(results[1:3]))[0, 1]) < 0.05


def test_discrete_distributions():
    def model(weights):
        rows = weights.expand(4000, 4)
        return (
            torch.multinomial(rows, 1), torch.multinomial(weights, 4000, True), torch.multinomial(rows, 3),
            torch.randint(-1, 3, (4000,)) + 1, torch.bernoulli(rows / 10), torch.empty(4000).geometric_(0.25),
            torch.randperm(50),
        )  # fmt: skip

    def assert_frequencies(samples, expected):
        found = torch.bincount(samples.flatten(), minlength=4) / 4000
        torch.testing.assert_close(found, expected, rtol=0, atol=0.03)
        assert not found[expected == 0].any()

    torch.manual_seed(0)
    weights = torch.tensor([1.0, 0, 6, 3])
    compiled = nn.interpret(model, (weights,), fallback=False)
    one, replaced, distinct, integers, coins, trials, order = compiled(weights)
    for samples in (one, replaced, distinct[:, 0]):
        assert_frequencies(samples, weights / 10)
    assert (distinct.sort(1).values == torch.tensor([0, 2, 3])).all()
    assert_frequencies(integers, torch.full((4,), 0.25))
    torch.testing.assert_close(coins.mean(0), weights / 10, rtol=0, atol=0.03)
    assert trials.min() == 1 and abs(trials.mean() - 4) < 0.2
    assert order.tolist() != sorted(order.tolist()) == list(range(50))
    with pytest.raises(pu.ArgumentError, match="negative"):
        compiled(torch.tensor([1.0, -1, 1, 1]))


@pytest.mark.slow
def test_each_call_takes_its_seed_from_pytorchs_generator(device):
    def model(logits):
        return torch.multinomial(logits.softmax(-1), 1), torch.rand_like(logits)

    logits = torch.zeros(20, 99)
    compiled, interpreted = nn.compile(model, (logits,), device=device, fallback=False), nn.interpret(model, (logits,))
    torch.manual_seed(1)
    first, second = compiled(logits), compiled(logits)
    torch.manual_seed(1)
    torch.testing.assert_close(interpreted(logits), first, rtol=0, atol=0)
    assert not torch.equal(first[0], second[0]) and len(compiled.programs) == 1
    with pytest.raises(pu.UnsupportedError, match="it is random"):
        nn.build(model, (logits,))


def test_elementary_functions_of_complex_numbers():
    def model(z):
        return (
            z.sqrt(),
            z.sin(),
            z.cos(),
            z.tan(),
            z.sinh(),
            z.cosh(),
            z.tanh(),
            (z + 50).tanh(),
            z**0.3,
            (z + 9).log10(),
        )

    z = torch.cat([torch.randn(500, dtype=torch.complex64) * 3, torch.tensor([0, -4, complex(-4, -0.0), 2j])])
    found = nn.interpret(model, (z,), fallback=False)(z)
    torch.testing.assert_close(found, model(z), rtol=1e-5, atol=1e-6)


def test_the_inverse_of_a_short_time_transform():
    window = torch.hann_window(10) + 0.1

    def model(z):
        plain = torch.istft(z, 12, 3, 10, window)
        return plain, torch.istft(z, 12, 5, 10, window, normalized=True, length=20)

    compiled = nn.interpret(model, (noise(7, 9),), fallback=False)
    torch.testing.assert_close(compiled(z := noise(7, 9)), model(z))
    with pytest.raises(IndexError, match="leave a sample uncovered"):
        nn.interpret(lambda z: torch.istft(z, 12, 3, window=torch.hann_window(12), center=False), (z,))(z)


@pytest.mark.slow
def test_torch_compile_adds_up_the_windows_of_istft(device):
    def model(z):
        return torch.istft(z, 12, 3, window=torch.ones(12))

    compiled = torch.compile(model, backend="pumice", options={"fallback": False})
    torch.testing.assert_close(compiled(z := noise(2, 7, 9)), model(z))
