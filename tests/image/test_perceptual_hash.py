"""Nearest-neighbor search of perceptual hashes."""

import numpy as np

from keras_resnet.image import perceptual_hash


def test_hashes_match_only_within_the_hamming_radius():
    rng = np.random.default_rng(0)

    def make_random_hashes():
        return np.frombuffer(rng.bytes(12 * 20_000), perceptual_hash.HASH_DTYPE)

    train_hashes = perceptual_hash.merge_hashes([make_random_hashes()])
    queries, distances = train_hashes[:900, None].copy(), np.arange(900) % 9
    for query, distance in zip(queries, distances, strict=True):
        query["perceptual"] ^= np.uint64(sum(1 << int(bit) for bit in rng.permutation(64)[:distance]))
    unrelated_queries = make_random_hashes()[:, None]
    is_match = perceptual_hash.match_hashes(np.concatenate([queries, unrelated_queries]), train_hashes)
    np.testing.assert_array_equal(is_match[:900], distances <= perceptual_hash.HAMMING_RADIUS)
    assert not is_match[900:].any()
