"""The built-in models under Keras's own training, distribution, dtype policies and export."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import build_small_model
from model_helpers import (
    IMAGES,
    LABELS,
    add_classifier_head,
    assert_tensors_close,
    call_unfolded,
    compile_classifier,
    mark_slow_except,
    use_dtype_policy,
)

POLICY_NAMES = ["float16", "bfloat16", "float64", "mixed_float16", "mixed_bfloat16"]


@pytest.fixture(scope="module")
def float32_backbone():
    return build_small_model("resnet", include_top=False)


@pytest.fixture
def backbone(policy_name, float32_backbone):
    """Yields a copy of `float32_backbone` while the global dtype policy is `policy_name`."""
    with use_dtype_policy(policy_name):
        model = build_small_model("resnet", include_top=False)
        model.set_weights(float32_backbone.get_weights())
        yield model


@pytest.mark.parametrize("policy_name", mark_slow_except(POLICY_NAMES, "float64", "mixed_float16"))
def test_features_under_dtype_policy_match_float32(backbone, float32_backbone):
    expected = call_unfolded(float32_backbone)
    assert_tensors_close(backbone(IMAGES), expected, tolerance=0.06)
    assert_tensors_close(call_unfolded(backbone), expected, tolerance=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("policy_name", POLICY_NAMES)
def test_train_step_under_dtype_policy_stays_finite(backbone):
    loss = compile_classifier(add_classifier_head(backbone)).train_on_batch(IMAGES, LABELS)
    assert np.isfinite(loss)
    for weight in backbone.get_weights():
        assert np.isfinite(weight.astype("float32")).all()


@pytest.mark.slow
@pytest.mark.parametrize("trainable", [False, True])
def test_train_step_on_two_replicas_matches_one_replica(trainable):
    def run_train_step(strategy):
        with strategy.scope():
            backbone = build_small_model("resnet", include_top=False, norm="frozen")
            backbone.trainable = trainable
            model = compile_classifier(add_classifier_head(backbone))
        model.fit(IMAGES, LABELS, shuffle=False, verbose=0)
        return model.get_weights(), model.predict(IMAGES, verbose=0), model(IMAGES)

    mirrored = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
    assert_tensors_close(
        run_train_step(mirrored), run_train_step(tf.distribute.get_strategy()), tolerance=1e-3
    )


@pytest.mark.slow
def test_keras_export_matches_the_model(tmp_path):
    model = build_small_model("resnext", input_shape=(16, 16, 3))
    expected = call_unfolded(model)
    model(IMAGES)  # caches a traced call, which the export must not be affected by
    model.export(tmp_path / "export", verbose=False)
    saved_model = tf.saved_model.load(tmp_path / "export")
    assert_tensors_close(saved_model.serve(IMAGES), expected)
