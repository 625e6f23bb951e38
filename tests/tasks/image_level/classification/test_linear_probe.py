"""Fitting a softmax head on frozen features, and temperature scaling."""

import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from helpers import build_small_model, make_random_pixels
from scipy.special import softmax

from keras_resnet.graph.outputs import find_last_dense
from keras_resnet.graph.steps import build_graph
from keras_resnet.tasks.image_level.classification import linear_probe
from keras_resnet.tasks.image_level.linear_probe import extract_head_features
from keras_resnet.utils import console


def make_clustered_features(labels, noise_std, seed):
    """Returns features around a fixed centroid for each class. Like pooled features, they have a nonzero mean."""
    centroids = np.random.default_rng(0).normal(5, 1, (1000, 64))
    return np.float32(centroids[labels] + np.random.default_rng(seed).normal(0, noise_std, (len(labels), 64)))


def predict_probabilities(features, head):
    kernel, bias = head
    return tf.nn.softmax(features @ kernel + bias).numpy()


@pytest.fixture(scope="module", params=[(10, 200), (300, 4), (300, 20)], ids=str)
def held_out_metrics(request):
    """A fitted head's top-1 and mean confidence, and the top-1 of a nearest-centroid classifier."""
    class_count, class_size = request.param
    train_labels, test_labels = (
        np.arange(class_count * class_size) % class_count,
        np.arange(3000) % class_count,
    )
    train_features = make_clustered_features(train_labels, noise_std=2, seed=1)
    test_features = make_clustered_features(test_labels, noise_std=2, seed=2)

    head = linear_probe.fit_linear_classifier(train_features, train_labels, class_count)
    probabilities = predict_probabilities(test_features, head)
    centroids = train_features.reshape(class_size, class_count, -1).mean(0)
    centroid_scores = test_features @ centroids.T - np.square(centroids).sum(1) / 2
    return {
        "top1": np.mean(probabilities.argmax(1) == test_labels),
        "confidence": probabilities.max(1).mean(),
        "centroid_top1": np.mean(centroid_scores.argmax(1) == test_labels),
    }


def test_head_accuracy_is_close_to_nearest_centroid(held_out_metrics):
    assert held_out_metrics["top1"] > held_out_metrics["centroid_top1"] - 0.06


def test_head_is_calibrated(held_out_metrics):
    # Leave-one-out scores underestimate the accuracy on classes of four examples, so the lower bound is looser.
    assert -0.2 < held_out_metrics["confidence"] - held_out_metrics["top1"] < 0.05


@pytest.fixture(scope="module", params=[20, 1000])
def one_shot_probabilities(request):
    """(class_count / 2, class_count) probabilities. Class `i` has one training example if row `i` exists."""
    class_count = request.param
    labels = np.arange(class_count // 2)
    train_features = make_clustered_features(labels, noise_std=0.3, seed=1)
    head = linear_probe.fit_linear_classifier(train_features, labels, class_count)
    return predict_probabilities(make_clustered_features(labels, noise_std=0.3, seed=2), head)


def test_classes_with_one_example_are_learned(one_shot_probabilities):
    labels = np.arange(len(one_shot_probabilities))
    assert np.mean(one_shot_probabilities.argmax(1) == labels) > 0.95
    assert one_shot_probabilities[labels, labels].mean() > 0.5


def test_classes_without_examples_keep_a_nonzero_probability(one_shot_probabilities):
    assert one_shot_probabilities[:, len(one_shot_probabilities) :].min() > 1e-20


@pytest.fixture(scope="module")
def large_fit_profile():
    """The progress bars and the peak memory of fitting a head for 1000 classes on 8000 images."""
    image_count, class_count = 8000, 1000
    graph = build_graph(build_small_model("resnet", classes=class_count, input_shape=(8, 8, 3)))
    images = tf.constant(np.uint8(make_random_pixels(image_count, 8, 8, 3)))
    progress_bars, create_progress_bar = [], console.create_progress_bar

    def record_progress_bar(*arguments, **options):
        progress_bars.append(create_progress_bar(*arguments, **options))
        return progress_bars[-1]

    def iter_batches():
        yield images, tf.range(image_count) % class_count
        tracemalloc.start()  # after the backbone runs, because tracemalloc slows graph tracing

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(console, "create_progress_bar", record_progress_bar)
        try:
            features, labels = extract_head_features(graph, find_last_dense(graph), iter_batches(), "float32")
            linear_probe.fit_classification_head(features, labels, class_count)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    logits_bytes = image_count * class_count * 4
    return {"progress_bars": progress_bars, "peak_bytes": peak_bytes, "logits_bytes": logits_bytes}


@pytest.mark.slow
def test_large_fit_does_not_allocate_all_logits(large_fit_profile):
    assert large_fit_profile["peak_bytes"] < large_fit_profile["logits_bytes"] / 2


@pytest.mark.slow
def test_large_fit_completes_its_progress_bars(large_fit_profile):
    progress_bars = large_fit_profile["progress_bars"]
    assert progress_bars
    assert all(bar.n == bar.total for bar in progress_bars)


@pytest.mark.parametrize("seed", range(5))
def test_fit_temperature_recovers_the_true_temperature(seed):
    rng = np.random.default_rng(seed)
    logits, temperature = rng.normal(0, 3, (4000, 5)), rng.uniform(0.5, 3)
    labels = np.array([rng.choice(5, p=row) for row in softmax(logits / temperature, 1)])
    assert linear_probe.fit_temperature(logits, labels, smoothing=0) == pytest.approx(temperature, rel=0.08)
