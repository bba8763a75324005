"""At every size, a call gives PyTorch's result or an error that names the argument and the axis."""

import re

import pumice as pu
import pytest
from nn.support import nn, torch

F = torch.nn.functional
Dim = torch.export.Dim
CONV = torch.nn.Conv1d(1, 2, 3).requires_grad_(False)


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def outcome(call, x):
    """The result, or None if the call was refused in the user's own terms."""
    try:
        return torch.as_tensor(call(x))
    except pu.ArgumentError as error:
        assert re.search(r"[Aa]xis \d of 'x'", str(error)), error
        assert not re.search(r"\bs\d+\b", str(error)), error
        return None


def eager(model, x):
    try:
        return model(x)
    except (RuntimeError, IndexError):
        return None


SIZE_DEPENDENT = {
    "squeeze": lambda x: x.squeeze(0).softmax(0),
    "rank after a squeeze": lambda x: x * x.squeeze().dim(),
    "pad if odd": lambda x: F.pad(x, (0, 1)) if x.shape[1] % 2 else x * 2,
    "if one": lambda x: x + 1 if x.shape[0] == 1 else x * 2,
    "if several": lambda x: x + 1 if x.shape[1] > 1 else x * 2,
    "if empty": lambda x: x.sum(0) + (1 if x.shape[0] else 2),
    "if a derived size is one": lambda x: x + 1 if x.shape[1] - 1 == 1 else x * 2,
    "max": lambda x: x.sum(0) + max(x.shape[0], 1),
    "distance": lambda x: x * abs(x.shape[0] - 2),
    "trimmed": lambda x: x[:, 1:-1] * 2,
    "last two": lambda x: x[:, -2:] * 2,
    "second row": lambda x: x[1] * 2,
    "largest": lambda x: x.amax(1),
    "place of the smallest": lambda x: x.min(1).indices,
    "convolved": lambda x: (v := CONV(x[:, None])).flatten().softmax(0).reshape(v.shape),
    "copied unless one row": lambda x: (y := x * 2).t().contiguous().relu_().t() + y,
}
SHAPES = [(1, 6), (3, 1), (1, 1), (0, 6), (3, 0), (2, 2), (2, 3), (5, 8)]
BOTH_AXES = ({0: Dim.AUTO, 1: Dim.AUTO},)


@pytest.mark.parametrize("name", SIZE_DEPENDENT)
def test_a_module_gives_pytorchs_result_at_every_size(name):
    model = SIZE_DEPENDENT[name]
    compiled = nn.interpret(model, (torch.randn(4, 6),), dynamic_shapes=BOTH_AXES, fallback=False)
    for x in map(torch.randn, SHAPES):
        torch.testing.assert_close(outcome(compiled, x), eager(model, x), equal_nan=True)


@pytest.mark.parametrize("name", SIZE_DEPENDENT)
def test_a_program_is_right_or_refuses(device, name):
    model = Wrapped(SIZE_DEPENDENT[name])
    program = pu.Executable(nn.build(model, (torch.randn(4, 6),), dynamic_shapes=BOTH_AXES), device)
    for x in map(torch.randn, SHAPES):
        found = outcome(lambda x: program(x.numpy()), x)
        if found is not None or x.shape == (5, 8):
            torch.testing.assert_close(found, eager(model, x), equal_nan=True)


@pytest.mark.parametrize("name", ["squeeze", "pad if odd", "trimmed", "second row", "convolved"])
def test_a_saved_model_is_right_or_refuses(tmp_path, name):
    model = Wrapped(SIZE_DEPENDENT[name])
    torch.export.save(torch.export.export(model, (torch.randn(4, 6),), dynamic_shapes=BOTH_AXES), tmp_path / "m.pt2")
    compiled = nn.interpret(tmp_path / "m.pt2", fallback=False)
    for x in map(torch.randn, SHAPES):
        found = outcome(compiled, x)
        if found is not None or x.shape == (5, 8):
            torch.testing.assert_close(found, eager(model, x), equal_nan=True)


def test_small_sizes_need_no_second_trace_where_the_model_ignores_them(device, monkeypatch):
    layers = [torch.nn.Conv2d(2, 3, 3, 2, 1), torch.nn.ReLU(inplace=True), torch.nn.Conv2d(3, 3, 3, 2, 1)]
    model, shapes = torch.nn.Sequential(*layers, torch.nn.Flatten()), ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)
    example = (torch.randn(2, 2, 16, 20),)
    compiled = nn.interpret(model, example, dynamic_shapes=shapes)
    program = pu.Executable(nn.build(model, example, dynamic_shapes=shapes), device)
    monkeypatch.setattr(torch.export, "export", None)
    for x in map(torch.randn, [(1, 2, 16, 20), (3, 2, 4, 3), (1, 2, 1, 1), (0, 2, 5, 5)]):
        torch.testing.assert_close(compiled(x), model(x))
        torch.testing.assert_close(torch.from_numpy(program(x.numpy())), model(x))


def test_variants_are_reused_and_share_the_buffers():
    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            if x.shape[0] % 2 == 0:
                self.total += x.sum()
            return x + self.total

    model = Total()
    compiled = nn.interpret(model, (torch.ones(4),), dynamic_shapes=({0: Dim.AUTO},))
    for length in 2, 3, 6, 5, 7, 1, 2:
        torch.testing.assert_close(compiled(torch.ones(length)), model(torch.ones(length)))
    assert len(compiled._variants) == 1


def test_an_axis_that_tracing_fixed_or_tied_is_still_dynamic():
    examples = torch.ones(1, 3), torch.ones(4, 3)
    compiled = nn.interpret(lambda a, b: a + b, examples, dynamic_shapes=BOTH_AXES * 2)
    for shapes in ((5, 3), (5, 3)), ((1, 1), (4, 3)):
        a, b = map(torch.randn, shapes)
        torch.testing.assert_close(compiled(a, b), a + b)
    with pytest.raises(pu.ArgumentError, match=r"Axis 1 of 'b' is 2, but must be a\.shape\[1\], which is 3"):
        compiled(torch.ones(1, 3), torch.ones(4, 2))


def test_a_pipeline_warns_of_the_guards_that_it_cannot_test():
    with pytest.warns(UserWarning, match=r"only if x\.shape\[0\] != 1"):
        nn.pipeline(SIZE_DEPENDENT["squeeze"], (torch.ones(4, 6),), dynamic_shapes=BOTH_AXES)


def test_unbatched_unfold():
    shapes = ({0: Dim.AUTO, 1: Dim.AUTO, 2: Dim.AUTO},)
    compiled = nn.interpret(lambda x: F.unfold(x, 2), (torch.randn(3, 6, 7),), dynamic_shapes=shapes, fallback=False)
    for x in map(torch.randn, [(3, 6, 7), (2, 9, 4), (1, 2, 2)]):
        torch.testing.assert_close(compiled(x), F.unfold(x, 2))


def size_arithmetic(x):
    n = x.shape[0]
    steps, total = torch.arange(0, n * 10**9, 10**9), x.long() + (n + 2**31 - 3) + n * 10**12
    return steps, total, x / n**2, x.long() < n**3, torch.full_like(x, n * n - 7 * n, dtype=torch.int64)


@pytest.mark.parametrize("front_end", ["nn.compile", "torch.compile"])
def test_size_arithmetic_is_exact_to_64_bits(device, front_end):
    if front_end == "nn.compile":
        options = {"dynamic_shapes": ({0: Dim.AUTO},), "fallback": False, "device": device}
        compiled = nn.compile(size_arithmetic, (torch.ones(6),), **options)
    else:
        options = {"fallback": False, "device": device}
        compiled = torch.compile(size_arithmetic, backend="pumice", dynamic=True, options=options)
    for x in torch.rand(6) * 99, torch.rand(50_000) * 99:
        torch.testing.assert_close(compiled(x), size_arithmetic(x), rtol=1e-6, atol=0)


def test_a_position_beyond_32_bits_gets_a_variant(device):
    def model(x):
        return x[: x.shape[0] ** 2].roll(x.shape[0] ** 2 + 1)

    compiled = nn.compile(model, (torch.ones(6),), dynamic_shapes=({0: Dim.AUTO},), fallback=False, device=device)
    for x in torch.rand(7), torch.rand(50_000):
        torch.testing.assert_close(compiled(x), model(x))


def test_a_program_refuses_size_arithmetic_that_would_wrap(device):
    program = nn.build(Wrapped(lambda x: x / x.shape[0] ** 4), (torch.ones(6),), dynamic_shapes=({0: Dim.AUTO},))
    run = pu.Executable(program, device)
    assert run(torch.ones(2**15).numpy())[0] == 2.0**-60
    with pytest.raises(pu.ArgumentError):
        run(torch.ones(2**16).numpy())


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_function_takes_dynamic_shapes_by_name(by_keyword):
    def scaled(rows, scale):
        return rows * scale

    examples = {"rows": torch.ones(4, 2), "scale": torch.ones(2)}
    shapes = {"scale": None, "rows": {0: Dim("n")}}
    compiled = nn.interpret(scaled, examples if by_keyword else tuple(examples.values()), dynamic_shapes=shapes)
    rows, scale = torch.randn(7, 2), torch.randn(2)
    torch.testing.assert_close(compiled(rows=rows, scale=scale) if by_keyword else compiled(rows, scale), rows * scale)
    with pytest.raises(pu.ArgumentError, match="names 'row', but the example's arguments are rows, scale"):
        nn.interpret(scaled, tuple(examples.values()), dynamic_shapes={"row": None})


def test_no_index_fits_an_axis_that_is_empty_in_this_call():
    def scattered(x, indices):
        return x.index_put((indices,), torch.tensor(2.0))

    first = torch.tensor([0])
    compiled = nn.compile(scattered, (torch.zeros(3, 4), first), dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}, None])
    assert compiled(torch.zeros(3, 0), first).shape == (3, 0)
    with pytest.raises(pu.ArgumentError, match="out of bounds"):
        compiled(torch.zeros(0, 4), first)


@pytest.mark.parametrize(("rank", "mode"), [(1, "nearest"), (2, "nearest-exact"), (3, "nearest")])
def test_nearest_neighbours_in_a_model_that_writes_to_its_argument(rank, mode):
    model = Wrapped(lambda x: F.interpolate(x.mul_(2), scale_factor=1.7, mode=mode))
    compiled = nn.compile(model, (torch.randn(*[2] * (rank + 1), 6),), dynamic_shapes=({rank + 1: Dim.AUTO},))
    for length in range(3, 60):
        x = torch.randn(*[2] * (rank + 1), length)
        assert torch.equal(compiled(x.clone()), model(x))


def test_masked_scatter_from_a_selection_that_turns_out_empty():
    def doubled_where(x, mask):
        return x.masked_scatter(mask[..., None], x[mask] * 2)

    x, some = torch.randn(2, 5, 4), torch.arange(10).view(2, 5) % 3 == 0
    compiled = nn.compile(doubled_where, (x, some), fallback=False)
    for mask in (some, torch.zeros_like(some), torch.ones_like(some)):
        torch.testing.assert_close(compiled(x, mask), doubled_where(x, mask))
