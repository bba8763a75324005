"""Each format is repacked and dequantised on the device, and compared with the gguf package."""

import gguf
import numpy as np
import pumice as pu
import pytest
from pumice.apps.llm.formats import FORMATS, dequantized, repacking

ROWS, COLUMNS = 5, 768


def through_the_planes(stored, packed, data, device):
    """The weights, and the bytes that their planes take."""
    blocks, funcs = repacking(stored, packed)
    arrays = pu.compile(list(funcs.values()), device=device)(data.reshape(-1, blocks.shape[1]))
    arrays = {name: array.reshape(ROWS, -1) for name, array in zip(funcs, arrays)}
    planes = {name: pu.Input(name, funcs[name].dtype, array.shape) for name, array in arrays.items()}
    (row, k), weights = pu.vars("row k"), pu.Func("weights", (ROWS, COLUMNS))
    weights[row, k] = dequantized(FORMATS[packed], planes, row, k)
    return pu.compile(weights, device=device)(**arrays), sum(array.nbytes for array in arrays.values())


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_dequantizes_as_the_gguf_package_does(name, device):
    kind = gguf.GGMLQuantizationType[name]
    block, nbytes = gguf.GGML_QUANT_SIZES[kind]
    candidates = np.random.default_rng(0).integers(0, 256, (2 * ROWS * COLUMNS // block, nbytes), np.uint8)
    with np.errstate(invalid="ignore"):
        data = candidates[np.isfinite(gguf.dequantize(candidates, kind)).all(1)][: ROWS * COLUMNS // block]
    weights, packed_bytes = through_the_planes(name, name, data, device)
    np.testing.assert_array_equal(weights, gguf.dequantize(data, kind).reshape(ROWS, COLUMNS))
    assert packed_bytes <= 1.04 * data.nbytes


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_quantizing_gives_what_the_gguf_package_does(name, device):
    kind = gguf.GGMLQuantizationType[name]
    values = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)
    values[0, :32] = 0
    expected = gguf.dequantize(gguf.quantize(values, kind), kind)
    np.testing.assert_array_equal(through_the_planes("F32", name, values, device)[0], expected)
