"""Masks as indices, long sorts and large scatters run wholly on Vulkan."""

import pumice as pu
import pytest
from nn.support import nn, torch


def compiled(function, x, device, **options):
    return nn.compile(function, (x,), fallback=False, device=device, **options)


def doubled_where_positive(x):
    y = x.clone()
    y[x > 0] = 2 * x[x > 0].cumsum(0)
    return y


def peaks_cleared(x):
    y, mask = x.clone(), x[:, :, 0] > 0
    y[mask, x.argmax(2)[mask]] = 0
    return y


def columns_replaced(x):
    y, mask = x.clone(), x[0, :, 0] > 0
    y[:, mask] = x[:1, mask].flip(1)
    return y


def weights(x):
    """PyTorch 2.11 traces a weighted count with a wrong type."""
    return x.flatten() if torch.__version__ >= "2.13" else None


MASKED = {
    "nonzero": lambda x: x.relu().nonzero(),
    "two masks in a row": lambda x: (y := x[x > 0] - 3)[y < 0].sum(),
    "inner axes": lambda x: x[:, x[0] > 0] * 2,
    "broadcast": lambda x: x.masked_select(x[0, 0] > 0),
    "where": lambda x: torch.where(x > 0),
    "static": lambda x: torch.nonzero_static(x > 0, size=40, fill_value=-7),
    "beside another index": lambda x: x[(mask := x[:, :, 0] > 0), x.argmax(2)[mask]],
    "unique": lambda x: (x.long().unique(return_inverse=True, return_counts=True), x.unique()),
    "runs": lambda x: (x > 0).long().unique_consecutive(return_inverse=True, return_counts=True),
    "bincount": lambda x: ((bins := x.flatten().relu().long()).bincount(), bins.bincount(weights(x), 5)),
    "repeats": lambda x: (
        x.repeat_interleave(x[0, :, 0].relu().long(), 1),
        torch.repeat_interleave(x[0, 0].int().abs()),
    ),
    "histogram": lambda x: (x.histc(6, -3, 3), x.histc(17)),
    "assigned": doubled_where_positive,
    "assigned beside another index": peaks_cleared,
    "assigned rows": columns_replaced,
}
QUICK = "inner axes", "unique"


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in MASKED])
def test_shapes_that_a_mask_decides(device, name):
    x = torch.randint(-9, 9, (3, 5, 7), generator=torch.Generator().manual_seed(0)).float()
    model = compiled(MASKED[name], x, device)
    one = -torch.ones_like(x)
    one[0, 0, 0] = 1
    for each in (x, -x.abs(), x.abs() + 1, one):
        torch.testing.assert_close(model(each), MASKED[name](each), rtol=0, atol=0)


@pytest.mark.slow
def test_a_mask_of_dynamic_size(device):
    def function(x):
        return x[x > 0], (x * 99).long().unique(return_inverse=True, return_counts=True)

    model = compiled(function, torch.randn(9, 3), device, dynamic_shapes=({0: torch.export.Dim.AUTO},))
    for rows in (2, 50_000):
        x = torch.randn(rows, 3)
        torch.testing.assert_close(model(x), function(x), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("function", [torch.bincount, torch.repeat_interleave])
def test_a_negative_bin_or_count_is_an_error(device, function):
    model = compiled(lambda x: function(x), torch.tensor([1, 2, 3]), device)
    for bad in [1, -1, 3], [-1, -2, -3]:
        with pytest.raises(pu.ArgumentError, match=r"out of range|negative"):
            model(torch.tensor(bad))


@pytest.mark.slow
def test_the_wrong_number_of_values_for_a_mask_is_an_error(device):
    model = compiled(lambda x: x.index_put((x > 0,), torch.tensor([7.0, 8.0])), torch.tensor([1.0, 0, 1]), device)
    assert model(torch.tensor([0.0, 1, 1])).tolist() == [0, 7, 8]
    with pytest.raises(IndexError, match="another number of elements"):
        model(torch.ones(3))


def test_one_program_cannot_have_such_a_shape():
    with pytest.raises(pu.UnsupportedError, match=r"depends on the data.*nn\.compile"):
        nn.build(lambda x: x.nonzero(), (torch.ones(3),))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_long_sort(device, dynamic):
    def ordered(x):
        return tuple(x.sort(dim=0, descending=True, stable=True))

    x = torch.randn(20_000, 2).round(decimals=2)
    x[::97] = torch.nan
    model = compiled(ordered, x, device, dynamic_shapes=({0: torch.export.Dim.AUTO},) if dynamic else None)
    assert any("ballots" in kernel.name for kernel in model.program.kernels)
    for each in (x, x[:3]) if dynamic else (x,):
        torch.testing.assert_close(model(each), ordered(each), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_large_scatters_are_parallel(device):
    def scatters(x):
        at, zeros = (x[:, 0].abs() * 999).long() % 5000, x.new_zeros(5000, 2)
        rows = at[:, None].expand(-1, 2)
        return zeros.index_add(0, at, x), zeros.index_copy(0, at, x[at]), zeros.scatter_reduce(0, rows, x, "amax")

    x = torch.randn(200_000, 2)
    model = compiled(scatters, x, device)
    assert str(model.parts[0].schedule).count("deterministic()") == 3
    torch.testing.assert_close(model(x), scatters(x), rtol=1e-5, atol=1e-4)


@pytest.mark.slow
def test_what_would_overflow_a_buffer_runs_on_the_cpu(device):
    def model(mask, x):
        return mask.nonzero() + 1, torch.fft.rfft(x).abs()[:2] * 2

    elements = device.target.max_buffer_bytes // 4 + 1
    if elements > 1 << 26:
        pytest.skip("the device's buffers are too large to fill")
    mask, x = torch.zeros(elements, dtype=torch.bool), torch.randn(elements // 40_000, 20_011)
    mask[::1_000_000] = True
    with pytest.warns(nn.FallbackWarning, match="may need a buffer of over"):
        compiled = nn.compile(model, (mask, x))
    torch.testing.assert_close(compiled(mask, x), model(mask, x))
