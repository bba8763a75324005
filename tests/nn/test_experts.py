"""Grouped products, which are how mixtures of experts reach their weights."""

import pumice as pu
import pytest

torch = pytest.importorskip("torch")

from nn.support import assert_like_pytorch  # noqa: E402
from pumice.apps import nn  # noqa: E402


def group_by_group(x, weights, ends):
    result = torch.zeros(len(x), weights.shape[2], dtype=torch.float64)
    for matrix, start, end in zip(weights, [0, *ends], ends):
        result[start:end] = x[start:end].double() @ matrix.double()
    return result


def test_groups_may_be_empty_or_leave_rows_over():
    dtype = torch.bfloat16  # PyTorch traces the operator in no other type.
    weights = (torch.randn(5, 200, 256) / 16).to(dtype).mT
    example = torch.randn(40, 256, dtype=dtype), weights, torch.arange(8, 41, 8, dtype=torch.int32)
    rows = [{0: torch.export.Dim.DYNAMIC}, None, None]
    compiled = nn.compile(
        lambda x, w, ends: torch._grouped_mm(x, w, ends), example, dynamic_shapes=rows, fallback=False
    )
    for count, ends in [(300, [0, 130, 130, 131, 300]), (9, [2, 2, 5, 7, 7]), (3, [0, 0, 0, 0, 0])]:
        x = torch.randn(count, 256, dtype=dtype)
        found = compiled(x, weights, torch.tensor(ends, dtype=torch.int32))
        torch.testing.assert_close(found.double(), group_by_group(x, weights, ends), atol=1e-4, rtol=2**-8)
    with pytest.raises(pu.PumiceError, match="must not decrease"):
        compiled(x, weights, torch.tensor([2, 1, 3, 3, 3], dtype=torch.int32))


def test_groups_of_one_size_need_no_offsets():
    x, weights = torch.randn(3, 4, 8).bfloat16(), torch.randn(3, 8, 16).bfloat16()
    assert_like_pytorch(lambda x, w: torch._grouped_mm(x, w), x, weights)


def test_mixtral_stays_on_vulkan():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    assert_like_pytorch(transformers.MixtralModel(config).eval(), torch.randint(50, (2, 9)), run=nn.compile)
