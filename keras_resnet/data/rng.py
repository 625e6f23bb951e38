"""Stateless random numbers, which depend only on a seed, so that a resumed run reproduces them."""

import tensorflow as tf

from keras_resnet.utils.types import Tensor


class StatelessRng:
    """Derives independent draws from an int64 `seed` of shape (2,). Each `stream` has 64 of its own."""

    def __init__(self, seed: Tensor, stream: int = 0) -> None:
        self._seed = seed
        self._counter = 64 * stream

    def generate_seed(self) -> Tensor:
        """Returns a new seed for a `tf.random.stateless_*` op."""
        self._counter += 1
        return self._seed + tf.constant([self._counter << 40, 0], tf.int64)

    def sample_uniform(self, *shape: Tensor) -> Tensor:
        """Returns float32 values of `shape`, uniform in [0, 1)."""
        return tf.random.stateless_uniform(shape, self.generate_seed(), alg="philox")

    def sample_index(self, weights: Tensor) -> Tensor:
        """Returns an index into the 1-D `weights`, with probability proportional to its weight."""
        cumulative = tf.cumsum(weights)
        return tf.argmax(tf.cast(cumulative >= self.sample_uniform() * cumulative[-1], tf.int32))

    def sample_beta(self, alpha: float) -> Tensor:
        """Returns a scalar from the Beta(alpha, alpha) distribution."""
        gammas = tf.random.stateless_gamma([2], self.generate_seed(), alpha) + 1e-30
        return gammas[0] / tf.reduce_sum(gammas)
