"""Datasets from directories, tables, TFDS, TFRecords and memory, and the tf.data pipelines that read them."""
