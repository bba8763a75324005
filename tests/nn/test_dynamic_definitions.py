"""A definition gives PyTorch's result whether its sizes are fixed or dynamic.

These call the definitions directly, since a compiled model may fix the sizes of a call that breaks one of its guards.
"""

import itertools
import math
from functools import partial

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import pumice as pu  # noqa: E402
from pumice.apps import nn  # noqa: E402
from pumice.apps.nn.registry import lookup  # noqa: E402
from pumice.apps.nn.sizes import exact_ratio  # noqa: E402

aten = torch.ops.aten


def defined(operator, shapes, arguments):
    """The operator as a pipeline of f32 tensors with these shapes, in which a name is a dynamic size."""
    inputs = [nn.Tensor.input(f"x{n}", pu.f32, shape) for n, shape in enumerate(shapes)]
    results = lookup(operator.name() if "." in operator.name() else f"{operator.name()}.default").function(
        *inputs, **arguments
    )
    results = [results] if isinstance(results, nn.Tensor) else results
    return pu.Pipeline("test", [x.source for x in inputs], [each.func(f"y{n}") for n, each in enumerate(results)])


def check(operator, shapes, sizes, on_device=False, tolerance=0.0, **arguments):
    """Compares both forms with PyTorch for each tuple in `sizes`, which gives the dynamic sizes in order."""
    names = list(dict.fromkeys(n for shape in shapes for n in shape if isinstance(n, str)))
    prepared = pu.compile if on_device else lambda pipeline: partial(pu.interpret, pipeline)
    dynamic, compared = prepared(defined(operator, shapes, arguments)), 0
    for values in sizes:
        fixed = [[dict(zip(names, values)).get(n, n) for n in shape] for shape in shapes]
        inputs = [torch.randn(shape) for shape in fixed]
        try:
            expected = operator(*inputs, **arguments)
        except RuntimeError:  # These sizes are too small for it.
            continue
        compared += 1
        for run in (dynamic, partial(pu.interpret, defined(operator, fixed, arguments))):
            found = run(*[each.numpy() for each in inputs])
            for ours, theirs in zip(found, expected if isinstance(expected, tuple) else [expected], strict=True):
                np.testing.assert_allclose(ours, theirs, 0, tolerance, err_msg=f"{values} {arguments}", strict=True)
    assert compared


# A height and width that add up to 128 are where PyTorch changes to another kernel.
IMAGES = [(1, 1), (2, 3), (3, 3), (3, 54), (3, 55), (3, 100), (3, 101), (7, 26), (41, 5)]


@pytest.mark.parametrize("factors", [(1.25, 1.25), (2.25, 1.0), (0.75, 2.0), (3.0, 1.5)])
@pytest.mark.parametrize("name", ["upsample_nearest2d", "_upsample_nearest_exact2d"])
def test_nearest_by_a_factor(name, factors):
    for shape in ((1, 2, "H", "W"), (1, 2, 3, "W")):
        sizes = IMAGES if shape[2] == "H" else [size[1:] for size in IMAGES]
        check(getattr(aten, name).vec, [shape], sizes, output_size=None, scale_factors=factors)


@pytest.mark.parametrize(("name", "size"), [("upsample_nearest1d", 82), ("_upsample_nearest_exact1d", 83)])
def test_nearest_to_a_size(name, size):
    """At these sizes, some positions fall exactly between two elements, and the last bit of the ratio decides."""
    for count, extents in ((size, range(3, 50)), (60000, (3, 5, 6, 7, 12))):
        arguments = {"output_size": [count], "scale_factors": None}
        check(getattr(aten, name).vec, [(1, 1, "N")], zip(extents), on_device=True, **arguments)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("name", ["upsample_bilinear2d", "upsample_bicubic2d"])
def test_smooth_resizing(name, corners):
    for size, factors in (([3, 7], None), (None, (1.25, 2.25))):
        arguments = {"output_size": size, "scale_factors": factors, "align_corners": corners}
        check(getattr(aten, name).vec, [(1, 2, "H", "W")], [*IMAGES[:3], (7, 9)], tolerance=1e-5, **arguments)


def test_nearest_resizing_of_a_model():
    def function(x):
        return torch.nn.functional.interpolate(x, scale_factor=1.25)

    axes = dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)
    compiled = nn.compile(function, (torch.randn(1, 1, 8, 12),), dynamic_shapes=(axes,), fallback=False)
    rows = torch.arange(3.0)[:, None].repeat(1, 1, 1, 8)
    assert compiled(rows)[0, 0, :, 0].tolist() == [0, 1, 2]


def test_a_decimal_factor_is_taken_for_a_fraction_only_if_no_size_can_tell():
    sizes = np.concatenate([np.arange(5000), np.random.default_rng(0).integers(0, 2**31 // 300, 5000) * 300])
    ratios = {factor: exact_ratio(factor) for factor in [*(n / 100 for n in range(1, 400)), 1 / 3, 2 / 3]}
    assert (ratios[0.3], ratios[1 / 3], ratios[1.1], ratios[0.7]) == ((3, 10), (1, 3), (11, 10), None)
    for factor, ratio in ratios.items():
        if ratio:
            np.testing.assert_array_equal(sizes * ratio[0] // ratio[1], (sizes * factor).astype(np.int64))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resizing_a_model_by_decimal_factors(mode):
    def function(x):
        return torch.nn.functional.interpolate(x, scale_factor=(0.6, 1.1), mode=mode)

    axes = dict.fromkeys((2, 3), torch.export.Dim.AUTO)
    compiled = nn.interpret(function, (torch.randn(1, 1, 8, 12),), dynamic_shapes=(axes,), fallback=False)
    for x in map(torch.randn, [(1, 1, 5, 3), (1, 1, 90, 10), (1, 1, 35, 170)]):
        torch.testing.assert_close(compiled(x), function(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pools(ceil_mode):
    sizes = [(1, 1), (2, 3), (4, 5), (7, 6)]
    for size, stride, pad in itertools.product((2, 3), (2, 3), (0, 1)):
        window = {"kernel_size": [size], "stride": [stride], "padding": [pad], "ceil_mode": ceil_mode}
        check(aten.max_pool2d_with_indices.default, [(2, "H", "W")], sizes, **window)
        check(aten.avg_pool2d.default, [(2, "H", "W")], sizes, tolerance=1e-6, count_include_pad=size > 2, **window)


@pytest.mark.parametrize(
    ("counts", "sizes"),
    [([3, 1], [(1, 1), (2, 3), (6, 5), (7, 2)]), ([1, 30000], [(1, 100001)])],
)
def test_adaptive_pools(counts, sizes):
    """In the larger one, a position times the length is beyond 32 bits."""
    check(aten.adaptive_max_pool2d.default, [(1, "H", "W")], sizes, True, output_size=counts)
    check(aten._adaptive_avg_pool2d.default, [(1, "H", "W")], sizes, True, 1e-6, output_size=counts)


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        (aten.median.default, {}),
        (aten.mean.default, {}),
        (aten.prod.default, {}),
        (aten.var.correction, {"dim": [0], "correction": 1}),
        (aten.any.default, {}),
        (aten.cumsum.default, {"dim": 0}),
        (aten.cummax.default, {"dim": 0}),
        (aten.sort.default, {"dim": 0}),
        (aten.softmax.int, {"dim": 0}),
        (aten.roll.default, {"shifts": [5]}),
        (aten.repeat.default, {"repeats": [2, 2]}),
        (aten.constant_pad_nd.default, {"pad": [1, 0, 1, 2], "value": math.pi}),
        (aten.slice.Tensor, {"dim": 0, "start": 1, "end": -1, "step": 2}),
        (aten.diagonal.default, {"offset": -1}),
    ],
    ids=lambda each: "" if isinstance(each, dict) else str(each),
)
@pytest.mark.filterwarnings("ignore:var")
def test_sizes_down_to_zero(operator, arguments):
    check(operator, [("N", 3)], zip((0, 1, 2, 5)), tolerance=1e-6, **arguments)


@pytest.mark.parametrize(
    ("operator", "shapes"),
    [
        (aten.isin.Tensor_Tensor, [(3,), ("N",)]),
        (aten.searchsorted.Tensor, [("N",), (3,)]),
        (aten.matmul.default, [(2, "N"), ("N", 3)]),
        (aten.scaled_dot_product_attention.default, [(1, 8, 4), (1, "N", 4), (1, "N", 4)]),
    ],
    ids=str,
)
def test_an_empty_operand(operator, shapes):
    check(operator, shapes, zip((0, 1)), tolerance=1e-6)
