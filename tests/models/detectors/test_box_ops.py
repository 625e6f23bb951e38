"""Box coding, IoU, matching, non-maximum suppression and anchors, compared with torchvision."""

import numpy as np
import pytest
import tensorflow as tf
from task_helpers import make_random_boxes

from keras_resnet.models.detectors import box_ops

BOX_COUNT = 400
CODER_WEIGHTS = (10.0, 10.0, 5.0, 5.0)


@pytest.fixture(scope="module")
def torch():
    pytest.importorskip("torchvision")
    return pytest.importorskip("torch")


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def box_coder(torch):
    from torchvision.models.detection._utils import BoxCoder

    return BoxCoder(CODER_WEIGHTS)


def test_encode_boxes_matches_torchvision(rng, torch, box_coder):
    boxes, anchors = make_random_boxes(rng, BOX_COUNT), make_random_boxes(rng, BOX_COUNT)
    expected = box_coder.encode_single(torch.from_numpy(boxes), torch.from_numpy(anchors))
    np.testing.assert_allclose(box_ops.encode_boxes(boxes, anchors, CODER_WEIGHTS), expected, atol=1e-3)


def test_decode_boxes_matches_torchvision(rng, torch, box_coder):
    anchors, offsets = make_random_boxes(rng, BOX_COUNT), np.float32(rng.normal(0, 12, (BOX_COUNT, 4)))
    expected = box_coder.decode_single(torch.from_numpy(offsets), torch.from_numpy(anchors))
    actual = box_ops.decode_boxes(tf.constant(offsets), anchors, CODER_WEIGHTS)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


def test_box_iou_matches_torchvision(rng, torch):
    from torchvision import ops

    boxes, anchors = make_random_boxes(rng, 9), make_random_boxes(rng, BOX_COUNT)
    expected = ops.box_iou(torch.from_numpy(boxes), torch.from_numpy(anchors))
    np.testing.assert_allclose(box_ops.compute_box_iou(boxes, anchors), expected, atol=1e-6)


@pytest.mark.parametrize("allow_low_quality", [False, True])
def test_match_boxes_matches_torchvision(allow_low_quality, rng, torch):
    from torchvision import ops
    from torchvision.models.detection._utils import Matcher

    boxes, anchors = make_random_boxes(rng, 9), make_random_boxes(rng, BOX_COUNT)
    ious = ops.box_iou(torch.from_numpy(boxes), torch.from_numpy(anchors))
    expected = Matcher(0.7, 0.3, allow_low_quality)(ious)
    np.testing.assert_array_equal(box_ops.match_boxes(ious.numpy(), 0.3, 0.7, allow_low_quality), expected)


def test_nms_matches_torchvision(rng, torch):
    from torchvision import ops

    boxes = make_random_boxes(rng, BOX_COUNT)
    scores, groups = np.float32(rng.permutation(BOX_COUNT)), rng.integers(0, 4, BOX_COUNT)
    expected = ops.batched_nms(*map(torch.from_numpy, (boxes, scores, groups)), 0.5)
    np.testing.assert_array_equal(box_ops.apply_nms(boxes, scores, groups, 0.5, BOX_COUNT), expected)


def test_anchors_match_torchvision(torch):
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.image_list import ImageList

    sizes, ratios = (32, 64, 128), (0.5, 1, 2)
    images = ImageList(torch.zeros(1, 3, 80, 112), [(80, 112)])
    (expected,) = AnchorGenerator((sizes,), (ratios,))(images, [torch.zeros(1, 1, 5, 7)])
    np.testing.assert_array_equal(box_ops.generate_anchors(5, 7, 16, sizes, ratios), expected)
