"""The operators of ai.onnx.ml, and some others of linear algebra, signals and sampling."""

import numpy as np
import onnx
import pumice as pu
import pytest
from onnx_models.support import assert_like_onnxruntime, floats, model, random
from pumice.apps.onnx import InferenceSession

pytestmark = pytest.mark.usefixtures("device")


def test_preprocessing_and_linear_regression():
    source = model(
        """(float[N, 3] x) => (float[N, 2] y, float[N, 3] l1, float[N, 3] l2, float[N, 3] peak, float[N, 2] flags) {
        scaled = ai.onnx.ml.Scaler <offset = [1.0, 2.0, 3.0], scale = [0.5, -1.0, 2.0]> (x)
        y = ai.onnx.ml.LinearRegressor
            <targets = 2, coefficients = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0], intercepts = [7.0, 8.0]> (scaled)
        l1 = ai.onnx.ml.Normalizer <norm = "L1"> (x)
        l2 = ai.onnx.ml.Normalizer <norm = "L2"> (x)
        peak = ai.onnx.ml.Normalizer (x)
        picked = ai.onnx.ml.ArrayFeatureExtractor (x, columns)
        flags = ai.onnx.ml.Binarizer <threshold = 0.25> (picked) }""",
        columns=[2, 0],
    )
    assert_like_onnxruntime(source, {"x": floats(40, 3) * (np.arange(40) > 0)[:, None]})


def forest(trees=5, depth=4, **changed):
    """Each tree is complete, with the children of node n at 2n + 1 and 2n + 2."""
    size, modes = 2 ** (depth + 1) - 1, ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
    tree, node = np.divmod(np.arange(trees * size), size)
    is_leaf = node >= size // 2
    attributes = {
        "nodes_treeids": tree, "nodes_nodeids": node, "nodes_featureids": random.integers(0, 3, len(node)),
        "nodes_modes": np.where(is_leaf, "LEAF", np.char.add("BRANCH_", random.choice(modes, len(node)))),
        "nodes_values": floats(len(node)).round(), "nodes_missing_value_tracks_true": random.integers(0, 2, len(node)),
        "nodes_truenodeids": (2 * node + 1) * ~is_leaf, "nodes_falsenodeids": (2 * node + 2) * ~is_leaf,
        "target_treeids": tree[is_leaf], "target_nodeids": node[is_leaf], "target_weights": floats(is_leaf.sum()),
        # Every target has trees of its own, as ONNX Runtime leaves out the base value of a target that no leaf reached.
        "target_ids": np.where(tree < 2, tree, random.integers(0, 2, len(node)))[is_leaf],
        "n_targets": 2, "base_values": [1.0, 2.0],
    } | changed  # fmt: skip
    source = model("(float[N, 3] x) => (float[N, T] y) { y = ai.onnx.ml.TreeEnsembleRegressor (x) }")
    for name, value in attributes.items():
        source.graph.node[0].attribute.append(onnx.helper.make_attribute(name, np.asarray(value).tolist()))
    return source


AVERAGED = {"aggregate_function": "AVERAGE", "n_targets": 1, "target_ids": [0] * 80, "base_values": [3.0]}


@pytest.mark.parametrize("changed", [{}, AVERAGED])
def test_trees(changed):
    x = np.where(floats(200, 3) > 1, np.nan, floats(200, 3).round())
    assert_like_onnxruntime(forest(**changed), {"x": x})


def test_a_tree_with_a_cycle_is_refused():
    with pytest.raises(pu.FormatError, match="cycle"):
        InferenceSession(forest(1, 1, nodes_truenodeids=[0, 0, 0])).run(None, {"x": floats(2, 3)})


def test_determinants_and_mel_weights():
    source = model(
        """(float[N, 4, 4] x) => (float[N] y, float[201, 80] mels)
        { y = Det (x)  mels = MelWeightMatrix (bins, length, rate, low, high) }""",
        bins=80, length=400, rate=16000, low=np.float32(20), high=np.float32(7600),
    )  # fmt: skip
    assert_like_onnxruntime(source, {"x": floats(9, 4, 4)})


def test_categories_follow_their_logits():
    source = model("(float[2, 3] x) => (int32[2, 4000] y) { y = Multinomial <sample_size = 4000> (x) }")
    chances = np.float32([[0.1, 0.2, 0.7], [0.5, 1e-30, 0.5]])
    (drawn,) = InferenceSession(source).run(None, {"x": np.log(chances) + 3})
    assert drawn.dtype == np.int32
    np.testing.assert_allclose([np.bincount(row, minlength=3) / 4000 for row in drawn], chances, atol=0.04)
