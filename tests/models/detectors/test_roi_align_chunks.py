"""RoIAlign in chunks of a static size, as used for inference."""

import numpy as np
import pytest
import tensorflow as tf
from stored_models import extract_stored_models

import keras_resnet
from keras_resnet.models.detectors.roi_align import apply_multiscale_roi_align
from keras_resnet.tasks.detection.runner import build_detection_runner


@pytest.mark.slow
def test_every_crop_op_of_a_detector_has_a_static_box_count(cached_directory_factory):
    """Grappler logs a PredictCost warning for a dynamic box count, at a level that the tests suppress."""
    model = keras_resnet.load(cached_directory_factory("stored_models", extract_stored_models) / "detector")
    graph = build_detection_runner(model).detect_objects.decoded_fn.get_concrete_function().graph
    graph_def = graph.as_graph_def(add_shapes=True)
    nodes = [
        *graph_def.node,
        *(node for function in graph_def.library.function for node in function.node_def),
    ]
    shapes = [node.attr["_output_shapes"].list.shape[0] for node in nodes if node.op == "CropAndResize"]
    assert shapes
    assert all(shape.dim[0].size > 0 for shape in shapes)


@pytest.mark.parametrize("box_count", [1, 40])
def test_chunked_pooling_matches_training_mode(box_count):
    strides = (8, 16)
    levels = [tf.random.normal([1, 256 // stride, 256 // stride, 2]) for stride in strides]
    corners = tf.random.uniform([1, box_count, 2], 0, 20)
    boxes = tf.concat([corners, corners + tf.random.uniform([1, box_count, 1], 200, 236)], 2)

    @tf.function(autograph=False)
    def pool_in_chunks():
        return apply_multiscale_roi_align(levels, strides, boxes, 7, training=False)

    expected = apply_multiscale_roi_align(levels, strides, boxes, 7)
    np.testing.assert_allclose(pool_in_chunks(), expected, atol=1e-4)
