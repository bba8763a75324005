"""A slice of PyTorch's own samples on the device. `make conformance` runs them all."""

import pytest

torch = pytest.importorskip("torch")

from conformance import table  # noqa: E402
from conformance.checking import check  # noqa: E402
from conformance.judging import disagreement  # noqa: E402
from conformance.samples import samples  # noqa: E402
from pumice.apps.nn.importer.pytorch.decompose import rules_for  # noqa: E402
from pumice.apps.nn.registry import lookup  # noqa: E402

SLICE = {
    "f32": """div.floor_rounding pow erf logsumexp var_mean cumsum cummax sort topk nanmedian searchsorted scatter_add
        index_put index_reduce.mean masked_scatter cdist einsum take_along_dim nn.functional.conv_transpose2d
        nn.functional.max_pool2d nn.functional.interpolate.bicubic nn.functional.group_norm grid_sampler_2d""",
    "f16": "add remainder sum addmm softmax lerp scatter_reduce.sum nn.functional.layer_norm nn.functional.gelu",
    "int64": "div.trunc_rounding fmod pow prod argmax matmul mode gather bitwise_right_shift clamp",
    "uint8": "sub cat amax cumprod kthvalue scatter_reduce.amin nn.functional.pad.reflect sigmoid",
    "bool": "mul where any sum sort index_add tril maximum",
}
WITHOUT_A_KERNEL = {
    "_local_scalar_dense": "it gives a Python number",
    "resize_": "exported graphs hold resize",
}  # fmt: skip


@pytest.mark.parametrize(("dtype", "name"), [(dtype, name) for dtype, names in SLICE.items() for name in names.split()])
def test_samples(dtype, name, device):
    outcome = check(name, dtype, limit=4)
    assert outcome.status == "passed", outcome


@pytest.mark.parametrize("name", ["histogram", "linalg.eigvalsh", "tensor_split"])
def test_refusals_leave_the_results_right(name, device):
    outcome = check(name, "f32", limit=3)
    assert outcome.status == "refused", outcome


def test_the_judge_notices_a_wrong_result():
    sample = samples("sin", "f32")[0]
    result, argument = sample.expected
    assert disagreement(sample, [result, argument]) is None
    assert "differs" in disagreement(sample, [result * 1.001, argument])
    assert "float64" in disagreement(sample, [result.double(), argument])


def test_core_aten_is_covered():
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    missing = set()
    for packet, _, overload in (name.partition(".") for name in names):
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        kind = f"aten::{packet}.{overload or 'default'}"
        is_covered = lookup(kind) or lookup(kind, is_complex=True) or rules_for(operator)
        if torch.Tag.core in operator.tags and not is_covered and "backward" not in packet:
            missing.add(packet)
    assert missing <= WITHOUT_A_KERNEL.keys()


def test_the_table_in_the_docs_is_current():
    assert table.PAGE.read_text() == table.current_page(), "run `python -m tests.conformance.table`"
