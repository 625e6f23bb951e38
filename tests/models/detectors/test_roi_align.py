"""RoIAlign and the assignment of regions to pyramid levels, compared with torchvision."""

import numpy as np
import pytest
import tensorflow as tf
from task_helpers import make_random_boxes

from keras_resnet.models.detectors.roi_align import apply_multiscale_roi_align, roi_align


@pytest.fixture(scope="module")
def torch():
    pytest.importorskip("torchvision")
    return pytest.importorskip("torch")


@pytest.mark.parametrize(("output_size", "sampling_ratio"), [(7, 2), (14, 1)])
@pytest.mark.parametrize("seed", range(3))
def test_roi_align_matches_torchvision(seed, output_size, sampling_ratio, torch):
    from torchvision import ops

    rng = np.random.default_rng(seed)
    features = np.float32(rng.normal(size=(2, 12, 15, 4)))
    regions = make_random_boxes(rng, 60, max_position=130) - 20  # some are out of bounds
    image_indices = rng.integers(0, 2, 60)

    actual = roi_align(features, regions, np.int32(image_indices), 8, output_size, sampling_ratio)

    rois = torch.from_numpy(np.float32(np.c_[image_indices, regions]))
    nchw_features = torch.from_numpy(features).permute(0, 3, 1, 2)
    expected = ops.roi_align(nchw_features, rois, output_size, 1 / 8, sampling_ratio, aligned=True)
    np.testing.assert_allclose(actual, expected.permute(0, 2, 3, 1), atol=1e-4)


def test_pyramid_level_assignment_matches_torchvision(torch):
    from torchvision.ops.poolers import LevelMapper

    regions = make_random_boxes(np.random.default_rng(0), 200, max_position=50, max_size=700)
    strides = (4, 8, 16, 32)
    feature_maps = [
        tf.fill([1, 768 // stride, 768 // stride, 1], float(level)) for level, stride in enumerate(strides)
    ]
    pooled = apply_multiscale_roi_align(feature_maps, strides, tf.constant(regions[None]), 7)
    np.testing.assert_allclose(pooled[:, 3, 3, 0], LevelMapper(2, 5)([torch.from_numpy(regions)]), atol=1e-5)
