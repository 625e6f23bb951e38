"""The training input pipeline of the image-level tasks: decoding, cropping and augmentation."""

import contextlib

import keras
import tensorflow as tf

from keras_resnet.config.preprocessing import Preprocessing, get_band_count
from keras_resnet.config.recipe import Augment
from keras_resnet.data import augmentation
from keras_resnet.data.arrays import TfDataSplit
from keras_resnet.data.center_crops import CenterCropLoader
from keras_resnet.data.image_dataset import SamplerConfig, Split
from keras_resnet.data.pipeline import Batch, BatchLoader, compute_example_seed
from keras_resnet.data.rng import StatelessRng
from keras_resnet.data.tf_options import PARALLEL_CALLS, disable_autograph
from keras_resnet.data.trivial_augment import apply_trivial_augment
from keras_resnet.image.decode import convert_channels, round_to_uint8, wrap_image_tensor
from keras_resnet.utils.errors import InputError
from keras_resnet.utils.types import Dataset, Tensor

# Each parallel call holds several copies of a batch, so their number must not grow with the core count.
MAX_PARALLEL_BATCHES = 8
_PARALLEL_BATCHES = min(PARALLEL_CALLS, MAX_PARALLEL_BATCHES)


class TrainingPipeline:
    """Builds augmented batches with a uint8 (batch, size, size, channels) "image" and a "label".

    With MixUp or CutMix, a batch also has a (batch,) "mix_weight": the weight of each image's original label.
    """

    def __init__(self, split: Split, augment: Augment, preprocessing: Preprocessing) -> None:
        self.split = split
        self.augment = augment
        self.preprocessing = preprocessing
        # A user's `tf.data.Dataset` may apply random augmentation, so it is read again in each epoch.
        keep_in_memory = augment.crop == "centre" and not isinstance(split, TfDataSplit)
        self.center_crops = CenterCropLoader(split, preprocessing, keep_in_memory)
        self._loader = BatchLoader()
        band_count = get_band_count(preprocessing.value_range)
        self._fill_color = preprocessing.with_channels(band_count).mean  # normalizes to zero
        # Traced once, instead of in each epoch.
        self._random_crop_fn = tf.function(self._load_random_crop, autograph=False)

    def get_failures(self) -> dict[str, str]:
        """Returns the error of each image that failed to decode, by file name."""
        return self.center_crops.get_failures() | self._loader.get_failures()

    def build_batches(
        self, sampler: SamplerConfig, batch_size: int, epoch: int = 0, progress: float = 1.0
    ) -> Dataset:
        """Returns the batches of `epoch`. `progress`, the run's completed fraction, drives progressive resizing."""
        image_size = self.preprocessing.crop
        if progress < self.augment.small_until:
            image_size = round(image_size * self.augment.small_scale)

        def augment_batch(batch: Batch) -> Batch:
            return self._augment_center_crops(batch, sampler, epoch, image_size)

        def load_example(content: Tensor, label: Tensor, seed: Tensor) -> Batch:
            return {"image": self._random_crop_fn(content, seed, image_size), "label": label}

        if self.augment.crop == "centre":
            batches = self.center_crops.build_batches(sampler, batch_size)
            batches = batches.map(disable_autograph(augment_batch), _PARALLEL_BATCHES, deterministic=True)
        else:
            examples = self.split.read_examples(sampler)
            batches = self._loader.build_batches(examples, sampler, load_example, batch_size)
        return self.apply_batch_transforms(batches, sampler).prefetch(2)

    def apply_batch_transforms(
        self, batches: Dataset, sampler: SamplerConfig, parallel_calls: int = _PARALLEL_BATCHES
    ) -> Dataset:
        """Applies the batch-level augmentations: rotation, the user's layers, random erasing, MixUp and CutMix."""
        configs = self.augment.layers
        layers = [_build_seeded_layer(config, sampler, index) for index, config in enumerate(configs)]
        if not all(map(_get_seed_states, layers)):
            # A layer without a `SeedGenerator` may have hidden random state, so it must run sequentially.
            parallel_calls = 1
        transform = disable_autograph(lambda batch: self._transform_batch(batch, sampler, layers))
        return batches.map(transform, parallel_calls, deterministic=True)

    def _apply_color_noise(self, image: Tensor, rng: StatelessRng) -> Tensor:
        strength = self.augment.colour_noise
        return augmentation.apply_pca_color_noise(image, strength, rng) if strength else image

    def _load_random_crop(self, content: Tensor, seed: Tensor, image_size: int) -> Tensor:
        encoded = wrap_image_tensor(self.split.read_encoded(content, self.preprocessing.value_range))
        rng = StatelessRng(seed)
        if self.augment.crop == "scale":
            image = augmentation.apply_scale_jitter_crop(encoded, image_size, rng)
        elif self.preprocessing.stretch:
            image = augmentation.apply_stretched_crop(encoded, image_size, self.augment.least_area, rng)
        else:
            image = augmentation.apply_random_resized_crop(encoded, image_size, self.augment.least_area, rng)
        if self.augment.flip:
            image = tf.cond(rng.sample_uniform() < 0.5, lambda: tf.reverse(image, [1]), lambda: image)
        if self.augment.trivial:
            image = apply_trivial_augment(image, rng)
        return self._apply_color_noise(image, rng)

    def _augment_center_crops(self, batch: Batch, sampler: SamplerConfig, epoch: int, size: int) -> Batch:
        def apply_seeded_trivial_augment(example: tuple[Tensor, Tensor]) -> Tensor:
            image, position = example
            seed = compute_example_seed(sampler, position)
            return apply_trivial_augment(image, StatelessRng(seed, stream=2))

        augment, images = self.augment, batch["image"]
        rng = StatelessRng(compute_example_seed(sampler, batch["position"][0]))
        if augment.alternate_flips:
            # Only the base name is hashed, since the directory differs between machines.
            base_names = tf.strings.regex_replace(batch["name"], r"^\C*[/\\]", "")
            flips = (tf.strings.to_hash_bucket_fast(base_names, 2) + epoch) % 2 == 1
        else:
            flips = rng.sample_uniform(images.shape[0]) < 0.5
        if augment.pad or augment.flip:
            flips &= augment.flip
            images = augmentation.apply_shift_and_flip(images, augment.pad, self._fill_color, flips, rng)
        if size != images.shape[1]:
            images = round_to_uint8(tf.image.resize(images, [size, size]))
        if augment.trivial:
            examples = (images, batch["position"])
            images = tf.map_fn(apply_seeded_trivial_augment, examples, fn_output_signature=tf.uint8)
        return {**batch, "image": self._apply_color_noise(images, rng)}

    def _transform_batch(self, batch: Batch, sampler: SamplerConfig, layers: list[keras.Layer]) -> Batch:
        augment, images = self.augment, batch["image"]
        targets = {"label": batch["label"]}
        seed = compute_example_seed(sampler, batch["position"][0])
        rng, layer_rng = StatelessRng(seed, stream=1), StatelessRng(seed, stream=3)
        if augment.turn:
            images = augmentation.apply_random_orientation(images, rng)
        for layer in layers:
            images = _apply_augmentation_layer(layer, images, layer_rng)
        if augment.erase:
            images = augmentation.apply_random_erasing(images, augment.erase, self._fill_color, rng)
        if augment.mixup or augment.cutmix:
            images, weight = augmentation.apply_mixup_or_cutmix(images, augment.mixup, augment.cutmix, rng)
            targets["mix_weight"] = tf.fill(tf.shape(batch["label"])[:1], weight)
        return {"image": convert_channels(images, len(self.preprocessing.mean)), **targets}


def _build_seeded_layer(config: dict, sampler: SamplerConfig, layer_index: int) -> keras.Layer:
    """Deserializes an entry of `augment.layers`, with a seed that depends on the epoch and the worker."""
    options = dict(config["config"])
    if "seed" in options:
        seed = (sampler.seed or 0) + sampler.skip_count + 7919 * sampler.worker_index + layer_index
        options["seed"] = seed % 2**31
    try:
        return keras.layers.deserialize({**config, "config": options})
    except (KeyError, TypeError, ValueError) as error:
        name = config.get("class_name")
        raise InputError(f"Keras cannot deserialize the layer {name!r}. Check augment.layers.") from error


def _get_seed_states(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the state variables of the layer's `keras.random.SeedGenerator`s."""
    return [variable for variable in layer.variables if variable.name == "seed_generator_state"]


def _apply_augmentation_layer(layer: keras.Layer, images: Tensor, rng: StatelessRng) -> Tensor:
    """Applies `layer` with seed states drawn from `rng`, since parallel calls would race on its variables."""
    variables = _get_seed_states(layer)
    states = [(variable, tf.cast(rng.sample_uniform(2) * 2**30, variable.dtype)) for variable in variables]
    with keras.StatelessScope(states) if states else contextlib.nullcontext():
        pixels = layer(tf.cast(images, tf.float32), training=True)
    return round_to_uint8(tf.cast(pixels, tf.float32))
