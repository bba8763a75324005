"""A slice of ONNX's own node tests, and the table of operators in the manual."""

import pytest
from onnx_models import node_tests, table

pytestmark = pytest.mark.usefixtures("device")
SLICE = """
    attention_4d_gqa_causal_expanded averagepool_2d_ceil_last_window_starts_on_pad bitshift_right_uint8
    cast_FLOAT_to_FLOAT16 convtranspose_pads cumsum_2d_axis_1 gathernd_example_int32_batch_dim1 gemm_all_attributes
    gru_with_initial_bias layer_normalization_3d_axis1_epsilon
    logsoftmax_small_log_probability_float32_axis_0_expanded loop11 maxpool_with_argmax_2d_precomputed_strides
    qlinearconv reduce_log_sum_exp_keepdims_random reflect_pad resize_downsample_sizes_cubic_antialias scan9_sum
    scatternd_add sequence_insert_at_front slice_neg_steps stft top_k
    unpack_3bit attention_4d_causal_fp16 dft_inverse
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", SLICE)
def test_a_slice(name):
    assert node_tests.judged(f"test_{name}") == ("passed", "")


@pytest.mark.slow
@pytest.mark.parametrize("part", range(8))
def test_none_is_wrong_and_most_pass(part):
    outcomes = {name: node_tests.judged(name) for name in list(node_tests.cases())[part::8]}
    assert {name: why for name, (outcome, why) in outcomes.items() if outcome == "wrong"} == {}
    assert [outcome for outcome, _ in outcomes.values()].count("passed") > 0.8 * len(outcomes)


def test_the_table_lists_the_operators_that_there_are():
    listed = {row.split("|")[1].strip(" `") for row in table.PAGE.read_text().splitlines() if row.startswith("| `")}
    assert table.supported_operators().keys() <= listed
