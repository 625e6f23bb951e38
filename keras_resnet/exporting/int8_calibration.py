"""Calibrates the int8 quantization of a model's activations on sample images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from keras import layers

from keras_resnet.exporting.int8_ops import QuantizationParams
from keras_resnet.graph.executor import GraphExecutor
from keras_resnet.graph.fusion import FusedConv, is_standard_relu
from keras_resnet.graph.steps import Graph
from keras_resnet.utils.types import Tensor

_BIN_COUNT, _MAX_CHANNEL_GAIN = 2048, 8
# Per feature map and batch. A histogram of all values would take most of the export's time.
_MAX_HISTOGRAM_SAMPLES = 2**20


@dataclass(frozen=True)
class ActivationCalibration:
    """The quantization parameters and the per-channel means of each feature map, by its value ID."""

    qparams: dict[int, QuantizationParams]
    channel_means: dict[int, np.ndarray]


def calibrate_activations(graph: Graph, batches: Sequence[np.ndarray]) -> ActivationCalibration:
    """Returns the parameters that minimize each feature map's squared error on `batches`, all of one image size."""
    executor = GraphExecutor(graph)
    spec = tf.TensorSpec([None, *batches[0].shape[1:]], batches[0].dtype)

    def collect_stats(statistic: Callable[[int, Tensor], Tensor]) -> dict[int, np.ndarray]:
        @tf.function(input_signature=[spec], autograph=False)
        def compute_batch(images: Tensor) -> dict[int, Tensor]:
            values = {graph.input: executor.prepare_input(images)}
            executor(images, values.__setitem__)
            maps = {
                value_id: x for value_id, x in values.items() if x.shape.rank == 4 and x.dtype.is_floating
            }
            return {value_id: statistic(value_id, x) for value_id, x in maps.items()}

        results = [compute_batch(images) for images in batches]
        return {value_id: np.stack([result[value_id] for result in results]) for value_id in results[0]}

    reductions = (tf.reduce_min, tf.reduce_max, tf.reduce_mean)
    stats = collect_stats(lambda _, x: tf.stack([reduce(x, [0, 1, 2]) for reduce in reductions]))
    peaks = {value_id: np.abs(rows[:, :2]).max((0, 1)) + 1e-6 for value_id, rows in stats.items()}
    gains = {value_id: np.ones_like(peak) for value_id, peak in peaks.items()}
    # A few of the stem's channels are far larger than the rest, so a shared scale would leave the rest few levels.
    stem = next((step for step in executor.steps if isinstance(step, FusedConv)), None)
    if stem and not _is_residual_operand(executor, stem):
        stem_peaks = peaks[stem.outputs[0]]
        gains[stem.outputs[0]] = np.minimum(np.sqrt(stem_peaks.max() / stem_peaks), _MAX_CHANNEL_GAIN)
    limits = {value_id: float((peaks[value_id] * gains[value_id]).max()) for value_id in peaks}
    counts = collect_stats(
        lambda value_id, x: tf.histogram_fixed_width(
            tf.abs(_subsample_feature_map(x)) * gains[value_id], [0.0, limits[value_id]], _BIN_COUNT
        )
    )
    relu_output_ids = {
        step.outputs[0]
        for step in executor.steps
        if is_standard_relu(step.op) or (isinstance(step, FusedConv) and step.relu)
    }
    qparams = {}
    for value_id, rows in stats.items():
        is_signed = value_id not in relu_output_ids and rows[:, 0].min() < 0
        scale = _find_min_mse_scale(
            counts[value_id].sum(0, np.float64), limits[value_id], 127 if is_signed else 255
        )
        scales = scale / gains[value_id].astype(np.float64)
        qparams[value_id] = QuantizationParams(scales, -128 * scales * is_signed)
    return ActivationCalibration(qparams, {value_id: rows[:, 2].mean(0) for value_id, rows in stats.items()})


def _subsample_feature_map(x: Tensor) -> Tensor:
    """Returns evenly spaced pixels of `x`, as `[pixels, channels]`."""
    pixels = tf.reshape(x, [-1, x.shape[-1]])
    return pixels[:: (tf.size(x) // _MAX_HISTOGRAM_SAMPLES) | 1]


def _is_residual_operand(executor: GraphExecutor, conv: FusedConv) -> bool:
    """Returns whether the output of `conv`, pooled or not, is in a residual addition, which needs a single scale."""
    value_ids = set(conv.outputs)
    for step in (step for step in executor.steps if value_ids.intersection(step.inputs)):
        if isinstance(step.op, layers.ZeroPadding2D | layers.MaxPooling2D | layers.AveragePooling2D):
            value_ids.update(step.outputs)
        elif isinstance(step, FusedConv) and value_ids.intersection(step.inputs[1:]):
            return True
    return len(conv.inputs) > 1


def _find_min_mse_scale(counts: np.ndarray, peak: float, max_level: int) -> float:
    """Returns the scale with the least rounding and clipping error, from a histogram of magnitudes up to `peak`."""
    centers = (np.arange(_BIN_COUNT) + 0.5) / _BIN_COUNT * peak
    counts[0] = 0  # zero is exact at any scale

    def compute_error(limit: float) -> float:
        rounding_errors = np.minimum(centers**2, (limit / max_level) ** 2 / 12)
        return float(counts @ np.where(centers > limit, (centers - limit) ** 2, rounding_errors))

    return min((peak * np.linspace(0.1, 1, 46)).tolist(), key=compute_error) / max_level
