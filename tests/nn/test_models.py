"""Whole networks against PyTorch on the CPU, by relative L2 error, with no fallback."""

import pytest
from nn.support import nn, relative_error

slow = pytest.mark.slow


def outputs_of(model, inputs):
    result = model(*inputs)
    return result if isinstance(result, tuple) else (result,)


def check(name, tolerance, **options):
    from pumice.apps.models import zoo

    if not name.startswith(("mobilenet", "rnnt")):
        pytest.importorskip("transformers")
    model, inputs = zoo.build(name)
    compiled = nn.compile(model, inputs, fallback=False, **options)
    others = zoo.other_inputs(inputs)
    expected = outputs_of(model, others)
    for found, wanted in zip(outputs_of(compiled, others), expected, strict=True):
        assert found.dtype == wanted.dtype
        assert relative_error(found, wanted) <= tolerance
    # A model whose output hardly followed its input would pass with any back end.
    assert relative_error(outputs_of(model, inputs)[0], expected[0]) > 10 * tolerance


@pytest.mark.parametrize(
    ("name", "tolerance", "options"),
    [
        ("rnnt_predictor", 1e-5, {}),
        ("mobilenet_v3_small", 1e-4, {}),
        pytest.param("mobilenet_v3_small", 1e-4, {"storage": "texture"}, marks=slow),
        pytest.param("mobilenet_v3_small", 1e-2, {"precision": "fp16"}, marks=slow),
        pytest.param("mobilenet_v3_small_fp16", 1e-2, {}, marks=slow),
        pytest.param("mobilenet_v3_small_fp16", 1e-2, {"storage": "texture"}, marks=slow),
        *[pytest.param(name, 1e-4, {}, marks=slow) for name in ("resnet50", "vit_b16", "minilm", "gpt2")],
        *[pytest.param(name, 1e-3, {}, marks=slow) for name in ("mask2former_reduced", "mask2former")],
    ],
    ids=lambda value: "-".join(value.values()) if isinstance(value, dict) else None,
)
def test_model(device, name, tolerance, options):
    check(name, tolerance, device=device, **options)


@slow
def test_mobilenet_on_a_device_without_small_types(swiftshader):
    check("mobilenet_v3_small", 1e-4, device=swiftshader)
