import numpy as np
import pumice as pu
import pytest

DTYPES = {dtype.numpy: dtype for dtype in (pu.f16, pu.bf16, pu.f32, pu.i8, pu.u8, pu.i32, pu.bool_)}


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda dtype, *shape: (random.normal(size=shape) * (1 if dtype.is_float else 30)).astype(dtype.numpy)


@pytest.fixture
def run(device):
    """Runs make(*inputs) on arrays, by its own schedule. `shapes` gives some inputs sizes that are named."""

    def run(make, *arrays, shapes=(), on=device, kernels=None, **options):
        shapes = [*shapes, *[array.shape for array in arrays[len(shapes) :]]]
        inputs = [pu.Input(f"in{n}", DTYPES[array.dtype], shapes[n]) for n, array in enumerate(arrays)]
        kernel = make(*inputs)
        pipeline = pu.Pipeline("test", inputs, kernel.out)
        compiled = pu.compile(pipeline, schedule=kernel.schedule(on.target, **options), device=on, checked=True)
        assert kernels in (None, len(compiled.program.kernels))
        return compiled(*arrays)

    return run


@pytest.fixture
def close():
    def close(result, expected):
        tolerance = {2: 1e-3 if result.dtype == np.float16 else 8e-3, 4: 1e-5}[result.itemsize]
        limit = tolerance * np.abs(expected).max(initial=0) * (result.dtype.kind != "i")
        assert result.shape == expected.shape
        np.testing.assert_allclose(result.astype(np.float64), expected, rtol=0, atol=limit)

    return close
