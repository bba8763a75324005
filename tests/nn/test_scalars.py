"""Python numbers at and beyond the ends of a tensor's type give eager's result, or an error where eager raises one."""

import itertools
import math

import pytest

torch = pytest.importorskip("torch")

import pumice as pu  # noqa: E402
from nn.support import assert_like_pytorch  # noqa: E402
from pumice.apps import nn  # noqa: E402

F = torch.nn.functional
FIRST = torch.tensor([0])
NUMBERS = {
    torch.int8: [-128, 128, -500],
    torch.uint8: [-3, 300],
    torch.int16: [-32768, 70000],
    torch.int32: [-(2**31), 2**33 + 3],
    torch.int64: [2**40 + 1, -(2**62)],
    torch.float16: [-70000, 2049, 0.1, -math.inf],
    torch.bfloat16: [257, 0.1, 1e39],
    torch.float32: [0.1, -1e39],
}
# These convert the number as they would a tensor.
OPERANDS = [
    "x + s", "x - s", "s - x", "x * s", "x / s", "x // s", "x % s", "x.fmod(s)", "x.div(s, rounding_mode='trunc')",
    "x & s", "x << s", "x >> s", "x < s", "x <= s", "x == s", "x != s", "x.copysign(s)", "torch.isin(x, s)",
    "torch.searchsorted(x, s)", "x + torch.tensor(s)", "x * torch.tensor(s)", "torch.tensor(s) * x",
    "x.maximum(torch.tensor(s))", "x.clamp(max=torch.tensor(s))", "x.clone().fill_(torch.tensor(s))",
    "(x * 0).log().nan_to_num(neginf=s)",
]  # fmt: skip
# These refuse a number that doesn't fit.
PARAMETERS = [
    "x.clamp(min=s)", "x.clamp(max=s)", "x.clamp(-abs(s), abs(s))", "x.clamp_min(s)", "x.clone().clamp_max_(s)",
    "F.threshold(x, s, 1)", "F.threshold(x, 1, s)", "torch.where(x > 1, x, s)", "x.masked_fill(x > 1, s)",
    "x.masked_fill(x > 1, torch.tensor(s))", "x.clone().fill_(s)", "x[:1].clone().fill_(s)",
    "F.pad(x, (1, 0), value=s)", "F.pad(x, (-1, 0), value=s)", "x.index_fill(0, FIRST, s)", "x.scatter(0, FIRST, s)",
    "x.sign() ** s", "x.sign().add(x.sign(), alpha=s)", "x.sign().sub(x.sign(), alpha=s)",
    "x.index_add(0, FIRST, x[1:2], alpha=s)", "torch.addmm(x[None] * 0, x[None, 1:2], x[None].sign(), alpha=s)",
]  # fmt: skip


def elements(dtype):
    if dtype.is_floating_point:
        return torch.tensor([-60000, 0.1, 7, 256, 2048]).to(dtype)
    return torch.tensor([torch.iinfo(dtype).min, 1, 7, 44, torch.iinfo(dtype).max], dtype=dtype)


def function_of(text, number):
    return lambda x: eval(text, globals(), {"x": x, "s": number})


def check_each(dtype, run):
    x, accepted = elements(dtype), {}
    for text, number in itertools.product(OPERANDS + PARAMETERS, NUMBERS[dtype]):
        function = function_of(text, number)
        try:
            accepted[f"{text} with {number}"] = function, function(x)
        except RuntimeError as problem:
            if "overflow" in str(problem):
                with pytest.raises(pu.PumiceError, match="overflow"):
                    run(function, (x,))
    compiled = run(lambda x: {name: function(x) for name, (function, _) in accepted.items()}, (x,), fallback=False)
    for name, found in compiled(x).items():
        # A quotient may be off by a rounding, and a device may flush a subnormal number.
        rtol, atol = (torch.finfo(found.dtype).eps * 2, 1e-37) if name.startswith("x / s") else (0, 0)
        torch.testing.assert_close({name: found}, {name: accepted[name][1]}, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16], ids=str)
def test_every_operator_that_takes_a_number(dtype):
    check_each(dtype, nn.interpret)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_every_type_on_the_device(dtype):
    check_each(dtype, nn.compile)


@pytest.mark.parametrize("limit", [500, -500])
def test_bounds_beyond_int8_are_refused(limit):
    x = torch.tensor([-100, 0, 7, 120], dtype=torch.int8)
    with pytest.raises(pu.ArgumentError, match=r"clamp: -?500 can't be converted to i8 without overflow"):
        nn.compile(lambda x: x.clamp(-limit, limit), (x,))


@pytest.mark.parametrize("number", [300.0, math.nan, math.inf])
def test_a_float_that_no_integer_holds_is_refused(number):
    with pytest.raises(pu.PumiceError):
        nn.interpret(lambda x: F.pad(x, (1, 1), value=number), (elements(torch.int8),))


def test_a_dynamic_size_is_checked_in_each_call():
    def function(x):
        return x.clamp(max=x.shape[0]), x + x.shape[0]

    x = torch.arange(-100, 100).to(torch.int8)
    compiled = nn.compile(function, (x[:9],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), fallback=False)
    torch.testing.assert_close(compiled(x[73:]), function(x[73:]))
    with pytest.raises(pu.ArgumentError, match="overflow"):
        compiled(x[72:])


def test_tensors_of_another_type_are_rounded_first():
    counts, halves = torch.tensor([2049, 70000, 3]), torch.tensor([-2048, -60000, 0.5]).half()
    assert_like_pytorch(lambda a, b: (a + b, a * b, b / a), counts, halves, rtol=0, atol=0)


@pytest.mark.parametrize("far", [2**31 - 1, 2**32 + 1, 2**50])
def test_distances_beyond_32_bits(far):
    def function(x):
        written = x.clone()
        written[1::far] = 0
        triangles = [f(offset) for f in (x.tril, x.triu) for offset in (far, -far)]
        return x.roll(far, 0), x.roll(-far), x[1::far], x[-far:far], x.unfold(0, 2, far), written, *triangles

    assert_like_pytorch(function, torch.randn(7, 3), run=nn.compile)
