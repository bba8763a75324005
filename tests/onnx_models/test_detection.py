"""Boxes, regions and distinct slices, with symbolic sizes, against ONNX Runtime."""

import numpy as np
import pumice as pu
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models.support import assert_like_onnxruntime, floats, model, random
from pumice.apps.onnx import InferenceSession

pytestmark = pytest.mark.usefixtures("device")


def detections(batch, classes, count, **numbers):
    """Whole coordinates and few different scores, so that there are ties of both kinds."""
    corner = random.integers(0, 3 * count**0.5, (batch, count, 2))
    boxes = np.concatenate([corner, corner + random.integers(-2, 12, corner.shape)], 2).astype(np.float32)
    scores = (random.integers(0, 200, (batch, classes, count)) / 200).astype(np.float32)
    given = {"most": 2**63 - 1, "overlap": 0.25, "least": 0.3} | numbers
    return {"boxes": boxes, "scores": scores} | {
        name: np.array([value], np.int64 if name == "most" else np.float32) for name, value in given.items()
    }


def suppression(shape, centred=0):
    return model(f"""
        (float[{shape[0]}, {shape[2]}, 4] boxes, float[{", ".join(map(str, shape))}] scores, int64[1] most,
         float[1] overlap, float[1] least) => (int64[K, 3] y)
        {{ y = NonMaxSuppression <center_point_box = {centred}> (boxes, scores, most, overlap, least) }}""")


def test_suppression_across_blocks():
    feeds = [detections(2, 3, 150, **numbers) for numbers in ({}, {"most": 40}, {"overlap": 0}, {"least": 0.99})]
    session = assert_like_onnxruntime(suppression((2, 3, 150)), *feeds)
    with pytest.raises(pu.ArgumentError, match="iou_threshold must be between 0 and 1"):
        session.run(None, detections(2, 3, 150, overlap=1.5))


@pytest.mark.slow
def test_suppression_of_many_boxes_and_of_none():
    feeds = [detections(1, 80, 8400, least=0.9), detections(2, 1, 3000, least=-1), detections(2, 2, 5)]
    feeds += [detections(1, 2, 40, least=1), detections(1, 2, 40, most=0), detections(1, 2, 0)]
    assert_like_onnxruntime(suppression("BCN", centred=1), *feeds, readings=None)


def regions(count, size):
    start = random.uniform(-4, size, (count, 2))
    return np.concatenate([start, start + random.uniform(-1, size, (count, 2))], 1).astype(np.float32)


@pytest.mark.parametrize(
    ("opset", "attributes"),
    [
        (16, 'mode = "avg"'),
        pytest.param(10, "sampling_ratio = 2", marks=pytest.mark.slow),
        pytest.param(16, 'mode = "max", coordinate_transformation_mode = "output_half_pixel"', marks=pytest.mark.slow),
    ],
)
def test_aligned_regions(opset, attributes):
    source = model(
        f"""(float[N, 3, H, W] x, float[R, 4] rois, int64[R] images) => (float[R, 3, 3, 2] y)
        {{ y = RoiAlign <output_height = 3, output_width = 2, spatial_scale = 0.5, {attributes}>
            (x, rois, images) }}""",
        opset,
    )
    feeds = [
        {"x": floats(2, 3, size, size + 3), "rois": regions(count, 2 * size), "images": random.integers(0, 2, count)}
        for size, count in ((9, 30), (20, 7))
    ]
    session = assert_like_onnxruntime(source, *feeds, tolerance=5e-5)
    with pytest.raises(pu.ArgumentError, match="out of range"):
        session.run(None, feeds[0] | {"images": feeds[0]["images"] + 1})


def test_pooled_regions():
    source = model("""(float[2, 3, H, W] x, float[R, 5] rois) => (float[R, 3, 7, 6] y)
        { y = MaxRoiPool <pooled_shape = [7, 6], spatial_scale = 0.5> (x, rois) }""")
    rois = np.concatenate([random.integers(0, 2, (300, 1)), regions(300, 140).round()], 1).astype(np.float32)
    assert_like_onnxruntime(source, {"x": floats(2, 3, 70, 64), "rois": rois}, tolerance=0)


@pytest.mark.slow
def test_deformed_convolution():
    source = model(
        """(float[N, 4, H, W] x, float[N, 24, P, Q] offsets, float[N, 12, P, Q] mask) => (float[N, 6, P, Q] y) {
        y = DeformConv <group = 2, offset_group = 2, strides = [2, 1], pads = [1, 1, 1, 1], dilations = [1, 2]>
            (x, w, offsets, b, mask) }""",
        w=floats(6, 2, 3, 2),
        b=floats(6),
    )
    feed = {"x": floats(2, 4, 7, 5), "offsets": floats(2, 24, 4, 5) * 2, "mask": floats(2, 12, 4, 5)}
    (expected,) = ReferenceEvaluator(source).run(None, feed)
    np.testing.assert_allclose(InferenceSession(source).run(None, feed)[0], expected, 1e-5, 1e-5)


def test_patches_into_an_image():
    source = model(
        """(float[N, 12, L] x, int64[2] size) => (float[N, 2, H, W] y)
        { y = Col2Im <strides = [2, 1], pads = [1, 0, 2, 1], dilations = [1, 2]> (x, size, block) }""",
        block=[3, 2],
    )
    sizes = (7, 5), (10, 9)
    assert_like_onnxruntime(
        source, *[{"x": floats(2, 12, (h // 2 + 1) * (w - 1)), "size": np.int64([h, w])} for h, w in sizes]
    )


@pytest.mark.slow
@pytest.mark.parametrize("attributes", ["sorted = 0", "axis = 1", "axis = 1, sorted = 0"])
def test_distinct_slices(attributes):
    source = model(f"""(int64[2, N, 2] x) => (int64[] y, int64[K] first, int64[M] inverse, int64[K] counts)
        {{ y, first, inverse, counts = Unique <{attributes}> (x) }}""")
    assert_like_onnxruntime(source, *[{"x": random.integers(-1, 3, (2, count, 2))} for count in (700, 9)])
