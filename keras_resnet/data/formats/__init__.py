"""Dataset format detection and annotation parsing.

The directory tree is scanned once. Each format module has a `find_candidates` function that returns the
datasets that it recognizes in the tree, and `format_detection` accepts a candidate only if exactly one remains.
Only `tfds`, `tfds_detection` and `tfrecord` import TensorFlow.
"""
